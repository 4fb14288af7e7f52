"""A hand-written loop in the Anthropic format, with a scripted model."""

from scripted import CALLS, TASK, create_project

import seamkit
from seamkit.adapters import AnthropicTools

remaining_calls = iter(CALLS)


def create_message(messages, tools):
    """A stub for `client.messages.create`."""
    for name, arguments in remaining_calls:
        call = {"type": "tool_use", "id": f"call{len(messages)}", "name": name, "input": arguments}
        return {"role": "assistant", "content": [call]}
    return {"role": "assistant", "content": [{"type": "text", "text": "Done."}]}


with create_project() as config, seamkit.open_sync(config) as box:
    tools = AnthropicTools(box)
    messages = [{"role": "user", "content": TASK}]
    while results := tools.dispatch_sync(reply := create_message(messages, tools.schemas())):
        messages += [reply, *results]
        print(results[0]["content"][0]["content"][0]["text"])
