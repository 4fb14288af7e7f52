"""Extraction of the simple commands from a bash command line."""

import re
from collections.abc import Iterator
from typing import NamedTuple

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

_BASH = Language(tree_sitter_bash.language())
_KEYWORD_COMMAND_TYPES = ("declaration_command", "unset_command")
_MAX_UNPARSED_WORDS = 20


class SimpleCommand(NamedTuple):
    argv: tuple[str, ...]
    """The words, unquoted but not expanded."""
    stdin: str = ""
    """The here-document or here-string that the command reads."""


def parse_simple_commands(line: str) -> Iterator[SimpleCommand]:
    # The parser splits a word at a line continuation, whereas bash joins it. Parse both forms.
    for text in dict.fromkeys((line, line.replace("\\\n", ""))):
        root = Parser(_BASH).parse(text.encode(errors="replace")).root_node
        pending: list[tuple[Node, list[Node]]] = [(root, [])]
        while pending:
            node, redirects = pending.pop()
            if node.type == "heredoc_body":
                yield from _parse_heredoc_substitutions(node)
                continue
            pending += _assign_redirects_to_children(node, redirects)
            if node.type == "command":
                yield _parse_command(node, redirects)
            elif node.type in _KEYWORD_COMMAND_TYPES:
                yield SimpleCommand(tuple(map(_unquote_word, node.children)))
            elif node.is_error or (node.type == "file_redirect" and node.has_error):
                yield from _guess_commands(_get_text(node))


def _guess_commands(text: str) -> Iterator[SimpleCommand]:
    """Treat every word as the start of a command, since bash may run what the parser rejects."""
    for segment in re.split(r"[;&|\n(){}`]", text):
        words = tuple(re.sub(r"""["'\\]""", "", segment).split())
        for index in range(len(words)):
            yield SimpleCommand(words[index : index + _MAX_UNPARSED_WORDS])


def _parse_heredoc_substitutions(body: Node) -> Iterator[SimpleCommand]:
    """Parse `body` as a quoted string, since the parser misses many substitutions in a heredoc."""
    text, siblings = _get_text(body), body.parent.children if body.parent else []
    is_delimiter_quoted = any(
        sibling.type == "heredoc_start" and re.search(r"""['"\\]""", _get_text(sibling))
        for sibling in siblings
    )
    if not is_delimiter_quoted and ("`" in text or "$(" in text):
        yield from parse_simple_commands('a="' + text.replace('"', "'") + '\n"')


def _assign_redirects_to_children(
    node: Node, redirects: list[Node]
) -> list[tuple[Node, list[Node]]]:
    """Pair each child with its redirects.

    The parser attaches a command's redirects to the whole list or pipeline that the command ends.
    """
    children = node.named_children
    redirected_child = None
    if node.type == "redirected_statement":
        redirected_child = node.child_by_field_name("body")
        redirects = redirects + node.children_by_field_name("redirect")
    elif node.type in ("list", "pipeline", "negated_command") and children:
        redirected_child = children[-1]
    return [(child, redirects if child == redirected_child else []) for child in children]


def _parse_command(node: Node, inherited_redirects: list[Node]) -> SimpleCommand:
    words = node.children_by_field_name("name") + node.children_by_field_name("argument")
    stdin = ""
    for redirect in node.children_by_field_name("redirect") + inherited_redirects:
        # The parser treats the arguments that follow a redirect as part of the redirect.
        words += redirect.children_by_field_name("destination")[1:]
        words += redirect.children_by_field_name("argument")
        for child in redirect.named_children:
            if child.type == "heredoc_body" or redirect.type == "herestring_redirect":
                stdin += _unquote_word(child)
    words.sort(key=lambda word: word.start_byte)
    return SimpleCommand(tuple(map(_unquote_word, words)), stdin)


def _unquote_word(node: Node) -> str:
    text = _get_text(node)
    match node.type:
        case "command_name" | "concatenation":
            return "".join(map(_unquote_word, node.children))
        case "raw_string":
            return text[1:-1]
        case "string":
            return re.sub(r'\\([$`"\\])', r"\1", text[1:-1])
        case "ansi_c_string":
            return re.sub(r"\\(x[0-9a-fA-F]{1,2}|[0-7]{1,3}|.)", _decode_escape, text[2:-1])
        case "word":
            return re.sub(r"\\(.)", r"\1", text) if "\\" in text else text
    return text


def _decode_escape(escape_match: re.Match[str]) -> str:
    code = escape_match[1]
    if code[0] in "01234567":
        return chr(int(code, 8))
    return chr(int(code[1:], 16)) if code[1:] else {"n": "\n", "t": "\t"}.get(code, code)


def _get_text(node: Node) -> str:
    return (node.text or b"").decode(errors="replace")
