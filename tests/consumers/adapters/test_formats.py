import json

import pydantic
import pytest
lazy from anthropic import types
lazy from openai.types import chat, responses

import seamkit
from seamkit.adapters import (
    AnthropicTools,
    OpenAIChatTools,
    OpenAIResponsesTools,
)
from tests.support.sample_project import PNG_BASE64, TOOL_CALLS, assert_expected_results

CALLS_WITH_IDS = [(f"call{index}", *call) for index, call in enumerate(TOOL_CALLS)]
local_only = pytest.mark.parametrize("provider", ["local"], indirect=True)


def assert_matches_type(values, sdk_type):
    """Assert that each of `values` passes validation as `sdk_type` unchanged."""
    adapter = pydantic.TypeAdapter(sdk_type)
    for value in values:
        validated = adapter.validate_python(value)
        assert json.loads(json.dumps(validated, default=list)) == value


async def test_chat_completions_messages_match_the_sdk_types(box, workspace):
    calls = [
        {
            "id": id,
            "type": "function",
            "function": {"name": name, "arguments": json.dumps(arguments)},
        }
        for id, name, arguments in CALLS_WITH_IDS
    ]
    tools = OpenAIChatTools(box)
    reply = chat.ChatCompletionMessage(role="assistant", tool_calls=calls)
    *results, image_message = await tools.dispatch(reply)
    assert_expected_results([result["content"] for result in results], workspace)
    assert [result["tool_call_id"] for result in results] == [call["id"] for call in calls]
    assert image_message["content"][-1]["image_url"]["url"].endswith(PNG_BASE64)
    assert_matches_type(tools.schemas(), chat.ChatCompletionFunctionToolParam)
    assert_matches_type(results, chat.ChatCompletionToolMessageParam)
    assert_matches_type([image_message], chat.ChatCompletionUserMessageParam)


def test_responses_items_match_the_sdk_types(config, workspace):
    calls = [
        responses.ResponseFunctionToolCall(
            type="function_call", call_id=id, name=name, arguments=json.dumps(arguments)
        )
        for id, name, arguments in CALLS_WITH_IDS
    ]
    with seamkit.open_sync(config) as box:
        tools = OpenAIResponsesTools(box)
        results = tools.dispatch_sync({"output": [{"type": "reasoning"}, *calls]})
        assert_matches_type(tools.schemas(), responses.FunctionToolParam)
    assert_expected_results([result["output"] for result in results], workspace)
    assert results[-1]["output"][-1]["image_url"].endswith(PNG_BASE64)
    assert_matches_type(results, responses.response_input_param.FunctionCallOutput)


async def test_anthropic_messages_match_the_sdk_types(box, workspace):
    calls = [
        types.ToolUseBlock(type="tool_use", id=id, name=name, input=arguments)
        for id, name, arguments in CALLS_WITH_IDS
    ]
    tools = AnthropicTools(box)
    [message] = await tools.dispatch({"content": [{"type": "text", "text": "Well."}, *calls]})
    blocks = message["content"]
    assert_expected_results([block["content"][0]["text"] for block in blocks], workspace)
    assert [block["is_error"] for block in blocks] == [False, False, False, True, True, False]
    assert blocks[-1]["content"][-1]["source"]["data"] == PNG_BASE64
    assert_matches_type(tools.schemas(), types.ToolParam)
    assert_matches_type(blocks, types.ToolResultBlockParam)


@local_only
async def test_a_reply_without_calls_returns_no_messages_and_a_wrong_object_raises(box):
    for format_class in (OpenAIChatTools, OpenAIResponsesTools, AnthropicTools):
        assert (
            await format_class(box).dispatch({"role": "assistant", "content": [], "output": []})
            == []
        )
        with pytest.raises(seamkit.InvalidArgument, match="Pass "):
            await format_class(box).dispatch({"choices": []})


@local_only
async def test_truncated_arguments_return_an_error_result(box):
    call = {"id": "a", "function": {"name": "bash", "arguments": '{"command": "ec'}}
    [result] = await OpenAIChatTools(box).dispatch({"role": "assistant", "tool_calls": [call]})
    assert "not valid JSON" in result["content"]
