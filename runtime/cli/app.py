"""The table of subcommands, and the mapping from exceptions to exit codes."""

import atexit
import gc
import importlib
import io
import logging
import os
import sys
from typing import Any

import click

from seamkit.capabilities import errors
from seamkit.cli.output import print_diagnostic
lazy from seamkit.config.nodes import suggest_name

# A module is imported only when its command runs, so the summaries for --help are kept here.
COMMAND_SUMMARIES = {
    "exec": "Run a program in the sandbox.",
    "call": "Call one tool.",
    "tools": "List the tools, and what each plugin may access.",
    "mcp": "Serve the tools to an MCP client.",
    "agent": "Run a model on a task, with the sandbox's tools.",
    "init": "Write a commented seamkit.yaml.",
    "config": "Show the merged config, each value with its origin.",
    "explain": "Show whether a call is allowed, and by which rule.",
    "doctor": "Check what works and what is enforced.",
    "log": "Read the audit log.",
    "undo": "Revert what a sandbox changed in the workspace.",
    "ps": "List sandboxes.",
    "gc": "Remove expired sandboxes.",
}

EXIT_CODES: dict[type[BaseException], int] = {
    errors.ConfigError: 2,
    errors.InvalidArgument: 2,
    errors.TimedOut: 124,
    errors.ProviderError: 125,
    errors.CannotEnforce: 125,
    errors.Denied: 126,
    errors.SeamkitError: 1,
    KeyboardInterrupt: 130,
    BrokenPipeError: 141,
    OSError: 1,
}


class _LazyCommandGroup(click.Group):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # Imports allocate many objects but no garbage, and a collection at exit is unnecessary.
        gc.set_threshold(100_000)
        atexit.register(gc.freeze)
        _reopen_closed_streams()
        if isinstance(sys.stdout, io.TextIOWrapper):  # The locale may be unable to encode a path.
            sys.stdout.reconfigure(errors="backslashreplace")
        return super().__call__(*args, **kwargs)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except click.NoSuchOption as error:
            if error.option_name not in ("-c", "--config", "--profile", "--set"):
                raise
            ctx.fail(f"{error.option_name} must follow the command's name, as in: exec -c FILE")

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMAND_SUMMARIES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMAND_SUMMARIES:
            if ctx.resilient_parsing:
                return None
            ctx.fail(f"No such command {cmd_name!r}. {suggest_name(cmd_name, COMMAND_SUMMARIES)}")
        command: click.Command = importlib.import_module(f"seamkit.cli.{cmd_name}").command
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(COMMAND_SUMMARIES.items()))

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BaseException as exception:
            error = _get_first_exception(exception)
            exit_code = _find_exit_code(error)
            if exit_code is None:
                raise
            if not isinstance(error, KeyboardInterrupt | BrokenPipeError):
                print_diagnostic(
                    f"Denied: {error}" if isinstance(error, errors.Denied) else str(error)
                )
            ctx.exit(exit_code)


class _WarningHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if record.name == "seamkit":  # Child loggers carry the output of providers' SDKs.
            print_diagnostic(record.getMessage(), "yellow")


_WARNING_HANDLER = _WarningHandler(logging.WARNING)


def _reopen_closed_streams() -> None:
    """Open /dev/null on closed standard streams, so that the link cannot reuse descriptors 0-2."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    sys.stdin = sys.stdin or os.fdopen(0, closefd=False)
    sys.stdout = sys.stdout or os.fdopen(1, "w", closefd=False)
    sys.stderr = sys.stderr or os.fdopen(2, "w", errors="backslashreplace", closefd=False)


def _find_exit_code(error: BaseException) -> int | None:
    matches = (code for error_type, code in EXIT_CODES.items() if isinstance(error, error_type))
    return next(matches, None)


def _get_first_exception(error: BaseException) -> BaseException:
    return (
        _get_first_exception(error.exceptions[0])
        if isinstance(error, BaseExceptionGroup)
        else error
    )


@click.group(
    "seamkit", cls=_LazyCommandGroup, context_settings={"help_option_names": ["-h", "--help"]}
)
@click.version_option(package_name="seamkit", message="seamkit %(version)s")
def main() -> None:
    """Run an AI agent's tools in a sandbox (local, Docker, SSH or E2B), under one policy.

    By default a command can access the current directory and system programs, but no network.
    A config file is read only when -c names it.

    \b
      seamkit exec -- make test
      seamkit exec -c seamkit.yaml -- python3 app.py
      seamkit call read '{"path": "README.md"}'
    """
    logging.getLogger("seamkit").addHandler(_WARNING_HANDLER)
