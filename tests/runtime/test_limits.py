import json

import pytest

from seamkit import InvalidArgument
from seamkit.capabilities import arguments
from seamkit.providers.seams.launcher import MAX_COMMAND_SIZE
from tests.targets import create_provider_fixture

provider = create_provider_fixture("local")


async def test_a_command_over_the_size_limit_is_rejected_before_the_guards(box):
    command = "echo ran #".ljust(MAX_COMMAND_SIZE, "x")
    assert (await box.shell.run(command)).stdout == b"ran\n"
    guard_requests = []
    box.enforcers[""].enforcement.guards.append(guard_requests.append)
    with pytest.raises(InvalidArgument, match="2 MiB"):
        await box.shell.run(command + "x")
    assert not guard_requests


async def test_a_lone_surrogate_raises_invalid_argument(box):
    for command, input in (("echo \ud800", ""), ("cat", "\ud800")):
        with pytest.raises(InvalidArgument, match="not valid text"):
            await box.shell.run(command, input=input)


async def test_tool_arguments_over_each_limit_are_rejected(box):
    circular = []
    circular.append(circular)
    for tool_arguments, expected_message in (
        ({"content": "x" * (arguments.MAX_TEXT_LENGTH + 1)}, "characters"),
        (dict.fromkeys(map(str, range(arguments.MAX_VALUE_COUNT + 1))), "values"),
        ({"content": json.loads("[" * 100 + "]" * 100)}, "nested"),
        ({"content": circular}, "nested"),
    ):
        result = await box.tools.call("write", tool_arguments)
        assert result.is_error
        assert expected_message in result.text
