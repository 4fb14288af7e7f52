"""Run where seamkit has no extra: each part that needs one must give the command that adds it."""

import importlib
import os
import sys
from functools import partial
from importlib.metadata import metadata
from importlib.util import find_spec

import seamkit
from seamkit import adapters, backends


def open_and_complete(**config):
    with seamkit.open_sync(config) as box:
        box.llm.complete("Hello.")


def use_provider(type, **settings):
    return partial(open_and_complete, provider={"type": type, **settings})


def use_model(type):
    route = {"type": type, "model": "m", "base_url": "http://127.0.0.1:1", "api_key_env": "NO_KEY"}
    return partial(open_and_complete, llm={"default": route})


USES = {
    "docker": use_provider("docker", host="unix:///nonexistent", pull="never"),
    "ssh": use_provider("ssh", host="127.0.0.1", port=1),
    "e2b": use_provider("e2b", api_key_env="NO_KEY", api_url="http://127.0.0.1:1"),
    "openai": use_model("openai"),
    "anthropic": use_model("anthropic"),
    "mcp": lambda: adapters.mcp_server,
    "claude-agent": lambda: adapters.claude_agent_options,
    "langchain": lambda: adapters.langchain_tools,
    "openai-agents": lambda: adapters.openai_agents_tools,
    "pydantic-ai": lambda: adapters.PydanticAIToolset,
    "deepagents": lambda: backends.DeepAgentsBackend,
    "inspect": lambda: backends.InspectSandbox,
    "mini-swe-agent": lambda: backends.MiniSweEnvironment,
    "testing": partial(importlib.import_module, "seamkit.testing"),
}

os.environ["NO_KEY"] = "none"
assert {*USES, "all"} == set(metadata("seamkit").get_all("Provides-Extra"))
for sdk in "docker", "paramiko", "e2b", "openai", "anthropic":
    assert not find_spec(sdk), f"the core install includes {sdk}"
for extra, use in USES.items():
    try:
        use()
        sys.exit(f"{extra}: no error")
    except seamkit.ConfigError as error:
        assert f"'seamkit[{extra}]'" in str(error) and sys.executable in str(error), error
