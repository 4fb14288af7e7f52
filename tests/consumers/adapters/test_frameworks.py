"""Each framework's agent loop, with a scripted model. Imports are lazy because they are slow."""

import asyncio

import anyio
import pytest
lazy import agents
lazy from agents.testing import ScriptedModel, assistant_message, function_call
lazy from langchain.agents import create_agent
lazy from langchain_core.language_models import GenericFakeChatModel
lazy from langchain_core.messages import AIMessage
lazy from langgraph.graph import MessagesState, StateGraph
lazy from langgraph.prebuilt import ToolNode, tools_condition
lazy from pydantic_ai import Agent as PydanticAgent
lazy from pydantic_ai import ModelResponse, TextPart, ToolCallPart
lazy from pydantic_ai.models.function import FunctionModel

import seamkit
from tests.support.sample_project import PNG_BASE64, PNG_BYTES, TOOL_CALLS, assert_expected_results
from tests.support.sandbox_processes import SleepCommand
from tests.support.waiting import wait_until
lazy from seamkit.adapters import PydanticAIToolset, langchain_tools, openai_agents_tools

EXPECTED_ERROR_FLAGS = [False, False, False, True, True, False]


class OpenAIAgentsHarness:
    def __init__(self, box, calls=TOOL_CALLS):
        steps = [[function_call(*call, call_id=f"call{index}")] for index, call in enumerate(calls)]
        self.model = ScriptedModel([*steps, [assistant_message("Done.")]])
        agent = agents.Agent("coder", model=self.model, tools=openai_agents_tools(box))
        self.run = lambda: agents.Runner.run(agent, "Go.")
        self.run_sync = lambda: agents.Runner.run_sync(agent, "Go.")

    def get_results(self):
        return [item["output"] for item in self.model.calls[-1].input if "output" in item]

    def assert_result_metadata(self):
        assert self.get_results()[-1][-1]["image_url"] == f"data:image/png;base64,{PNG_BASE64}"


class PydanticAIHarness:
    def __init__(self, box, calls=TOOL_CALLS):
        parts = iter([*(ToolCallPart(*call) for call in calls), TextPart("Done.")])

        async def generate_reply(messages, info):
            self.parts = [
                part
                for message in messages
                for part in message.parts
                if part.part_kind == "tool-return"
            ]
            return ModelResponse([next(parts)])

        agent = PydanticAgent(FunctionModel(generate_reply), toolsets=[PydanticAIToolset(box)])
        self.run = lambda: agent.run("Go.")
        self.run_sync = lambda: agent.run_sync("Go.")

    def get_results(self):
        return [part.content for part in self.parts]

    def assert_result_metadata(self):
        assert self.get_results()[-1][-1].data == PNG_BYTES
        assert [part.outcome == "failed" for part in self.parts] == EXPECTED_ERROR_FLAGS


class LangChainHarness:
    def __init__(self, box, calls=TOOL_CALLS):
        class ToolCallingModel(GenericFakeChatModel):
            def bind_tools(self, tools, **options):
                return self

        def record_messages(state):
            self.messages = [message for message in state["messages"] if message.type == "tool"]

        async def run():
            record_messages(await agent.ainvoke({"messages": ["Go."]}))

        replies = [
            AIMessage("", tool_calls=[{"id": f"call{index}", "name": name, "args": arguments}])
            for index, (name, arguments) in enumerate(calls)
        ]
        agent = self.build_agent(
            ToolCallingModel(messages=iter([*replies, "Done."])), langchain_tools(box)
        )
        self.run, self.run_sync = run, lambda: record_messages(agent.invoke({"messages": ["Go."]}))

    def build_agent(self, model, tools):
        return create_agent(model, tools)

    def get_results(self):
        return [message.content for message in self.messages]

    def assert_result_metadata(self):
        assert self.messages[-1].content_blocks[-1]["base64"] == PNG_BASE64
        assert [message.status == "error" for message in self.messages] == EXPECTED_ERROR_FLAGS


class LangGraphHarness(LangChainHarness):
    def build_agent(self, model, tools):
        graph = StateGraph(MessagesState)
        graph.add_node("model", lambda state: {"messages": [model.invoke(state["messages"])]})
        graph.add_node("tools", ToolNode(tools))
        graph.add_conditional_edges("model", tools_condition)
        return graph.set_entry_point("model").add_edge("tools", "model").compile()


@pytest.fixture(params=[OpenAIAgentsHarness, PydanticAIHarness, LangChainHarness, LangGraphHarness])
def framework(request):
    return request.param


@pytest.fixture
def default_event_loop():
    """The frameworks' sync APIs use the thread's default loop, and leave it open."""
    asyncio.set_event_loop(loop := asyncio.new_event_loop())
    yield
    asyncio.set_event_loop(None)
    loop.close()


local_only = pytest.mark.parametrize("provider", ["local"], indirect=True)


async def test_an_agent_reads_edits_runs_and_is_denied(framework, box, workspace):
    agent = framework(box)
    await agent.run()
    assert_expected_results(agent.get_results(), workspace)
    agent.assert_result_metadata()


def test_the_sync_api_returns_the_same_results(framework, config, workspace, default_event_loop):
    with seamkit.open_sync(config) as box:
        agent = framework(box)
        agent.run_sync()
    assert_expected_results(agent.get_results(), workspace)
    agent.assert_result_metadata()


@local_only
async def test_an_agent_created_in_a_thread_uses_an_async_sandbox(framework, box):
    def run_agent():
        with asyncio.Runner():  # It closes the loop that the sync API leaves open.
            agent = framework(box, [("bash", {"command": "echo hi"})])
            agent.run_sync()
        return agent.get_results()

    assert await anyio.to_thread.run_sync(run_agent) == ["hi"]


@local_only
async def test_cancelling_a_run_kills_its_command(framework, box):
    sleep_command = SleepCommand()
    task = asyncio.create_task(framework(box, [("bash", {"command": sleep_command.command})]).run())
    await wait_until(sleep_command.is_running)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    await wait_until(sleep_command.has_exited)


@local_only
async def test_failing_commands_do_not_end_the_run(framework, box):
    agent = framework(box, [("bash", {"command": "exit 3"})] * 4)
    await agent.run()
    assert agent.get_results() == ["[exit code 3]"] * 4


@local_only
async def test_an_argument_may_have_a_name_that_the_framework_uses(framework, box):
    @seamkit.tool
    async def echo(ctx, config: str, self: str, run_manager: str):
        return config + self + run_manager

    await box.load(echo)
    agent = framework(box, [("echo", {"config": "a", "self": "b", "run_manager": "c"})])
    await agent.run()
    assert agent.get_results() == ["abc"]
