"""What the host exposes to a confined plugin, which is derived from the Protocols."""

from typing import get_protocol_members

import pytest

import seamkit
from seamkit.plugins.rpc.exports import validate_arguments
from seamkit.plugins.rpc.interface import HANDLE_PROTOCOLS, INTERFACES, SEAM_PROTOCOLS
from seamkit.plugins.rpc.proxies import PROXY_CLASSES


def test_only_the_reviewed_methods_are_exported():
    """A method added to a Protocol is exported, so check that it cannot access the host."""
    assert {name: " ".join(sorted(methods)) for name, methods in INTERFACES.items()} == {
        "fs": "edit exists glob grep list mkdir move read_bytes read_lines read_stream read_text "
        "remove stat write_bytes write_stream write_text",
        "subprocess": "run spawn",
        "shell": "run start",
        "llm": "complete stream",
        "session": "run start",
        "process": "aclose close_stdin kill output resize send_signal wait write",
        "job": "close_stdin kill read send_signal wait wait_for_exit write",
    }


@pytest.mark.parametrize(("name", "protocol"), (SEAM_PROTOCOLS | HANDLE_PROTOCOLS).items())
def test_a_proxy_has_every_member_of_its_protocol(name, protocol):
    assert get_protocol_members(protocol) - set(dir(PROXY_CLASSES[name])) == set()


def test_every_exported_method_rejects_an_unknown_argument():
    for methods in INTERFACES.values():
        for method in methods.values():
            assert validate_arguments(method, {}) == {}
            with pytest.raises(seamkit.InvalidArgument, match=r"^unknown: Extra inputs"):
                validate_arguments(method, {"unknown": 1})


@pytest.mark.parametrize(
    ("interface", "method", "name", "value"),
    [
        ("fs", "read_bytes", "path", 3),
        ("fs", "read_bytes", "command", "true"),
        ("fs", "write_bytes", "expect", {"a": ["b"]}),
        ("fs", "write_stream", "chunks", [b"a"]),
        ("fs", "grep", "timeout", "never"),
        ("subprocess", "run", "argv", "true"),
        ("subprocess", "run", "argv", [["true"]]),
        ("subprocess", "spawn", "env", {"A": 1}),
        ("session", "start", "pty", (1, 2, 3)),
        ("job", "send_signal", "signal", "KILL"),
        ("llm", "complete", "max_tokens", 0),
        ("llm", "complete", "route", ["default"]),
        ("llm", "stream", "messages", [seamkit.Message("user", images=("text",))]),
    ],
)
def test_an_argument_of_the_wrong_type_is_rejected(interface, method, name, value):
    with pytest.raises(seamkit.InvalidArgument, match=f"^{name}"):
        validate_arguments(INTERFACES[interface][method], {name: value})
