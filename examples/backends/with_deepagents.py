"""deepagents' tools in a sandbox. The model is scripted, so no API key is needed."""

import tempfile

from deepagents import create_deep_agent
from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
from langchain_core.messages import AIMessage

import seamkit
from seamkit.backends import DeepAgentsBackend


class ScriptedModel(GenericFakeChatModel):
    def bind_tools(self, tools, **options):
        return self


def create_tool_call(name, **arguments):
    return AIMessage("", tool_calls=[{"name": name, "args": arguments, "id": name}])


script = [
    create_tool_call("execute", command="echo $((6 * 7))"),
    create_tool_call("read_file", file_path="/workspace/.env"),
    "done",
]

with tempfile.TemporaryDirectory() as workspace, seamkit.open_sync({"workspace": workspace}) as box:
    agent = create_deep_agent(ScriptedModel(messages=iter(script)), backend=DeepAgentsBackend(box))
    for message in agent.invoke({"messages": "Inspect the workspace."})["messages"]:
        if message.type == "tool":
            print(message.text)
