from pathlib import Path

import pytest
from mcp import Client, types

import seamkit
from seamkit.adapters import mcp_server
from seamkit.consumers.mcp import calls

APPEND_ARGUMENTS = {"command": "echo x | tee -a log"}


def create_reply(allow):
    return types.ElicitResult(action="accept", content={"allow": allow})


class MockUser:
    def __init__(self, reply):
        self.reply, self.questions = reply, []

    async def __call__(self, context, params):
        self.questions.append(params.message)
        return self.reply


def connect_client(box, user, mode="auto", **options):
    return Client(mcp_server(box.tools, **options), mode=mode, elicitation_callback=user)


async def start_call(client, arguments=APPEND_ARGUMENTS):
    return await client.session.call_tool("bash", arguments, allow_input_required=True)


async def retry_call(client, request_state, arguments=APPEND_ARGUMENTS):
    return await client.session.call_tool(
        "bash",
        arguments,
        request_state=request_state,
        input_responses={"approval": create_reply("once")},
    )


@pytest.mark.parametrize(("allow", "question_count"), [("once", 3), ("always", 2)])
async def test_an_approval_applies_only_to_the_displayed_call(
    box, mode, workspace, allow, question_count
):
    async with connect_client(box, user := MockUser(create_reply(allow)), mode) as client:
        for arguments in (APPEND_ARGUMENTS, APPEND_ARGUMENTS, {"command": "echo y | tee -a log"}):
            assert not (await client.call_tool("bash", arguments)).is_error
    assert (workspace / "log").read_text() == "x\nx\ny\n"
    assert len(user.questions) == question_count
    assert APPEND_ARGUMENTS["command"] in user.questions[0]


async def test_any_reply_except_a_valid_approval_denies(box, mode, workspace):
    async with connect_client(box, user := MockUser(None), mode) as client:
        for user.reply in (
            create_reply("no"),
            create_reply(True),
            types.ElicitResult(action="accept"),
            types.ElicitResult(action="decline", content={"allow": "once"}),
            types.ElicitResult(action="cancel"),
        ):
            result = await client.call_tool("bash", APPEND_ARGUMENTS)
            assert result.is_error
            assert "The approver said no" in result.content[0].text
    assert not (workspace / "log").exists()


async def test_a_client_without_elicitation_is_denied(box, mode, workspace):
    async with connect_client(box, None, mode) as client:
        assert (
            "needs approval" in (await client.call_tool("bash", APPEND_ARGUMENTS)).content[0].text
        )
    assert not (workspace / "log").exists()


async def test_elicit_false_sends_no_question_to_the_client(config, mode):
    async with (
        seamkit.open(config, approver=lambda question: False) as box,
        connect_client(box, user := MockUser(create_reply("once")), mode, elicit=False) as client,
    ):
        assert (await client.call_tool("bash", APPEND_ARGUMENTS)).is_error
    assert user.questions == []


async def test_side_effects_before_an_approval_request_are_not_repeated(box, mode, workspace):
    await box.load(str(Path(__file__).with_name("sample_plugin")))
    async with connect_client(box, user := MockUser(create_reply("once")), mode) as client:
        assert not (await client.call_tool("append_lines")).is_error
    assert (workspace / "log").read_text() == "1\n2\n3\n"
    assert len(user.questions) == 2


async def test_an_approval_sent_twice_runs_once(box, workspace):
    async with connect_client(box, MockUser(None)) as client:
        request_state = (await start_call(client)).request_state
        assert not (await retry_call(client, request_state)).is_error
        assert "ran nothing" in (await retry_call(client, request_state)).content[0].text
    assert (workspace / "log").read_text() == "x\n"


async def test_an_approval_is_invalid_for_other_arguments(box, workspace):
    async with connect_client(box, MockUser(None)) as client:
        request_state = (await start_call(client)).request_state
        assert (await retry_call(client, request_state, {"command": "echo y | tee log"})).is_error
        assert (await retry_call(client, request_state)).is_error
    assert not (workspace / "log").exists()


async def test_an_unsolicited_reply_approves_nothing(box, workspace):
    async with connect_client(box, MockUser(None)) as client:
        assert (await retry_call(client, "unknown")).is_error
        result = await client.session.call_tool(
            "bash",
            APPEND_ARGUMENTS,
            input_responses={"approval": create_reply("once")},
            allow_input_required=True,
        )
    assert isinstance(result, types.InputRequiredResult)
    assert not (workspace / "log").exists()


async def test_suspended_calls_are_limited_and_block_no_other_call(box, monkeypatch):
    monkeypatch.setattr(calls, "MAX_SUSPENDED_CALLS", 2)
    async with connect_client(box, MockUser(None)) as client:
        first, _, third = [await start_call(client) for _ in range(3)]
        assert "others are waiting" in third.content[0].text
        assert (await client.call_tool("bash", {"command": "echo on"})).content[0].text == "on"
        assert not (await retry_call(client, first.request_state)).is_error
