"""LangChain, with a scripted model. Needs seamkit[langchain]."""

from langchain.agents import create_agent
from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import AIMessage
from scripted import CALLS, TASK, create_project

import seamkit
from seamkit.adapters import langchain_tools


class ScriptedModel(GenericFakeChatModel):
    def bind_tools(self, tools, **options):
        return self


replies = [
    AIMessage("", tool_calls=[{"id": f"call{index}", "name": name, "args": arguments}])
    for index, (name, arguments) in enumerate(CALLS)
]
with create_project() as config, seamkit.open_sync(config) as box:
    agent = create_agent(ScriptedModel(messages=iter([*replies, "Done."])), langchain_tools(box))
    for message in agent.invoke({"messages": [TASK]})["messages"]:
        if message.type == "tool":
            print(message.content)
