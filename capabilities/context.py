"""The context that a tool receives as its first argument."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from seamkit.capabilities.fs import FileSystem
from seamkit.capabilities.llm_seam import LLM
from seamkit.capabilities.shell import Shell
from seamkit.capabilities.subprocess import Subprocess


@dataclass(frozen=True, slots=True)
class Context:
    """A plugin's access to the sandbox. The plugin's manifest is enforced on every call."""

    fs: FileSystem
    subprocess: Subprocess
    shell: Shell
    llm: LLM
    workspace: str
    """The workspace's absolute path in the target."""
    tmp: str
    secrets: Mapping[str, str] = field(default_factory=dict, repr=False)
    state: dict[str, Any] = field(default_factory=dict, repr=False)
    """Storage for the plugin, kept from its start until it stops."""
