"""Extraction of the commands that wrappers such as env, xargs and `sh -c` run."""

import re
from collections.abc import Iterator
from itertools import takewhile
from typing import NamedTuple

from seamkit.policies.rules.bash_parser import parse_simple_commands

type Argv = tuple[str, ...]


class _WrapperSyntax(NamedTuple):
    value_options: str = ""
    """The options that take a value, separated by spaces."""
    leading_operand_count: int = 0
    """The number of operands that precede the wrapped command."""


MAX_NESTING_DEPTH = 16
_SHELLS = ("sh", "bash", "dash", "ash", "ksh", "zsh")
_FIND_ACTIONS = {"-exec", "-execdir", "-ok", "-okdir"}
_NO_OPTIONS = _WrapperSyntax()
_WRAPPERS: dict[str, _WrapperSyntax] = {
    **dict.fromkeys(_SHELLS, _WrapperSyntax("-o -O --rcfile")),
    **dict.fromkeys(("builtin", "busybox", "command", "coproc", "nohup", "setsid"), _NO_OPTIONS),
    **dict.fromkeys((".", "source", "unshare", "bundle exec", "yarn exec"), _NO_OPTIONS),
    **dict.fromkeys(("hatch run", "pdm run", "pipenv run", "poetry run"), _NO_OPTIONS),
    **dict.fromkeys(
        ("conda run", "mamba run", "micromamba run"), _WrapperSyntax("-n -p --name --prefix")
    ),
    **dict.fromkeys(("npx", "bunx", "npm exec"), _WrapperSyntax("-p -w --package --workspace")),
    **dict.fromkeys(("pnpm exec", "pnpm dlx", "yarn dlx"), _WrapperSyntax("-p --package")),
    **dict.fromkeys(
        ("uv run", "uvx", "pipx run"),
        _WrapperSyntax(
            "-p --python --with --from --spec --extra --group --project --directory --env-file"
        ),
    ),
    "chroot": _WrapperSyntax(leading_operand_count=1),
    "doas": _WrapperSyntax("-u -C"),
    "env": _WrapperSyntax("-u -C --unset --chdir"),
    "exec": _WrapperSyntax("-a"),
    "flock": _WrapperSyntax("-w -E --timeout", leading_operand_count=1),
    "ionice": _WrapperSyntax("-c -n"),
    "nice": _WrapperSyntax("-n --adjustment"),
    "parallel": _WrapperSyntax("-j -n -I --jobs"),
    "python": _WrapperSyntax("-c -W -X"),  # It runs a script, or the module after -m.
    "runuser": _WrapperSyntax("-u -g --user --group"),
    "stdbuf": _WrapperSyntax("-i -o -e"),
    "strace": _WrapperSyntax("-e -o -p -s"),
    "sudo": _WrapperSyntax("-u -g -h -p -C -D -R -T -U --user --group --chdir"),
    "taskset": _WrapperSyntax(leading_operand_count=1),
    "time": _WrapperSyntax("-f -o --format --output"),
    "timeout": _WrapperSyntax("-k -s --kill-after --signal", leading_operand_count=1),
    "watch": _WrapperSyntax("-n --interval"),
    "xargs": _WrapperSyntax(
        "-a -d -E -I -L -n -P -s --arg-file --delimiter --max-args --max-procs"
    ),
}
"""The programs that run their operands as a command."""
_COMMAND_LINE_OPTIONS = {
    **dict.fromkeys((*_SHELLS, "su", "runuser", "script", "flock"), ("-c", "--command")),
    "env": ("-S", "--split-string"),
}
"""By program, the options whose value is a command line."""


class NestingTooDeep(Exception):
    """Wrappers are nested deeper than `MAX_NESTING_DEPTH`."""


def expand_command_line(line: str, depth: int = 0) -> Iterator[Argv]:
    """Yield every command in `line`, and the commands that they wrap."""
    for command in parse_simple_commands(line):
        yield from expand_argv(command.argv, depth, command.stdin)


def expand_argv(argv: Argv, depth: int = 0, stdin: str = "") -> Iterator[Argv]:
    """Yield `argv`, and the commands that it wraps."""
    if depth > MAX_NESTING_DEPTH:
        raise NestingTooDeep
    if not argv:
        return
    yield argv
    program, arguments = get_program_aliases(argv[0])[-1], argv[1:]
    wrapped_lines = _find_wrapped_lines(program, arguments, stdin)
    for line in wrapped_lines:
        yield from expand_command_line(line, depth + 1)
    for wrapped_argv in _find_wrapped_argvs(program, arguments):
        # The operand of `sh -c` is a command line, not the path of a program.
        if wrapped_argv and wrapped_argv[0] not in wrapped_lines:
            yield from expand_argv(wrapped_argv, depth + 1, stdin)


def get_program_aliases(path: str) -> tuple[str, ...]:
    """Return a program's names, the most general last: pip3.12, pip3 and pip for /bin/pip3.12."""
    name = path.rpartition("/")[2][:255]
    if versioned_match := re.fullmatch(r"(python|pip)(?:3[.\d]*)?", name):
        return name, f"{versioned_match[1]}3", versioned_match[1]
    return name, name.partition("@")[0]  # As in `npx prisma@latest`.


def split_flags(word: str) -> list[str]:
    """Return -r and -f for -rf, --force=yes and --force for --force=yes, and [] for an operand."""
    if re.fullmatch(r"-[A-Za-z0-9]+", word):
        return [f"-{letter}" for letter in word[1:]]
    return list(dict.fromkeys((word, word.partition("=")[0]))) if word.startswith("-") else []


def _find_wrapped_lines(program: str, arguments: Argv, stdin: str) -> list[str]:
    if program == "eval":
        return [" ".join(arguments)]
    if program == "watch":
        return [" ".join(_skip_options(program, arguments))]
    if program == "trap":
        return list(_skip_options(program, arguments)[:1])
    if program == "alias":  # Checked where it is defined, as a function is.
        return [word.partition("=")[2] for word in arguments]
    if program not in _COMMAND_LINE_OPTIONS:
        return []
    for index, word in enumerate(arguments):
        if any(option in split_flags(word) for option in _COMMAND_LINE_OPTIONS[program]):
            if inline_value := word.partition("=")[2]:
                return [inline_value]
            return list(_skip_options(program, arguments[index + 1 :])[:1])
    return [stdin] if stdin and program != "env" else []


def _find_wrapped_argvs(program: str, arguments: Argv) -> Iterator[Argv]:
    if arguments and (two_word_program := f"{program} {arguments[0]}") in _WRAPPERS:
        program, arguments = two_word_program, arguments[1:]
    if program == "find":
        for index, word in enumerate(arguments):
            if word in _FIND_ACTIONS:
                action_words = arguments[index + 1 : index + 100]
                yield tuple(takewhile(lambda word: word not in (";", "+"), action_words))
    elif program == "uv" and arguments[:1] == ("pip",):
        yield arguments
    elif program in _WRAPPERS and not (program == "command" and {"-v", "-V"} & set(arguments[:1])):
        operands = _skip_options(program, arguments)[_WRAPPERS[program].leading_operand_count :]
        # Skip assignments, and the brace of `time { ...; }`, which the parser treats as a word.
        prefix_length = sum(1 for _ in takewhile(re.compile(r"\w+=|\{$").match, operands))
        yield operands[prefix_length:]


def _skip_options(program: str, words: Argv) -> Argv:
    value_options = _WRAPPERS.get(program, _NO_OPTIONS).value_options.split()
    index = 0
    while index < len(words) and words[index].startswith("-"):
        # In -nu, the value of -u is the next word. In -uroot, it is not.
        takes_value = [flag in value_options for flag in split_flags(words[index])]
        index += 2 if takes_value[-1] and sum(takes_value) == 1 and "=" not in words[index] else 1
    return words[index:]
