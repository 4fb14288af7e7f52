"""The entry point for Inspect's `sandbox="seamkit"`, which opens one sandbox for each sample."""

import tempfile
from contextlib import AsyncExitStack
from dataclasses import replace
from pathlib import Path

import anyio

from seamkit.capabilities.errors import ConfigError, require_extra
from seamkit.config import Config, load_config
from seamkit.consumers.backends.inspect import Environment
from seamkit.core.sandbox import Sandbox, start
from seamkit.providers.local import Local

with require_extra("inspect"):
    from inspect_ai.util import SandboxEnvironment, SandboxEnvironmentConfigType, sandboxenv


@sandboxenv(name="seamkit")
class InspectSandbox(Environment):
    """Inspect's sandbox `config` is the path of a seamkit config file, with no default file."""

    def __init__(self, box: Sandbox) -> None:
        super().__init__(box)
        self._exit_stack = AsyncExitStack()

    @classmethod
    async def task_init(cls, task_name: str, config: SandboxEnvironmentConfigType | None) -> None:
        _load_sandbox_config(config)  # Report an invalid config once, not for each sample.

    @classmethod
    async def sample_init(
        cls, task_name: str, config: SandboxEnvironmentConfigType | None, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        sandbox_config = _load_sandbox_config(config)
        async with AsyncExitStack() as exit_stack:
            if isinstance(sandbox_config.provider, Local) and not sandbox_config.workspace:
                workspace_directory = tempfile.TemporaryDirectory(prefix="seamkit-sample-")
                exit_stack.push_async_callback(
                    anyio.to_thread.run_sync, workspace_directory.cleanup
                )
                sandbox_config = replace(sandbox_config, workspace=Path(workspace_directory.name))
            environment = cls(await exit_stack.enter_async_context(await start(sandbox_config)))
            environment._exit_stack = exit_stack.pop_all()
        return {"default": environment}

    @classmethod
    async def sample_cleanup(
        cls,
        task_name: str,
        config: SandboxEnvironmentConfigType | None,
        environments: dict[str, SandboxEnvironment],
        interrupted: bool,
    ) -> None:
        with anyio.CancelScope(shield=True):
            for environment in environments.values():
                await environment.as_type(cls)._exit_stack.aclose()


def _load_sandbox_config(config: SandboxEnvironmentConfigType | None) -> Config:
    if config is not None and not isinstance(config, str):
        raise ConfigError(
            f"expected the path of a config file, not {type(config).__name__}. "
            'Use sandbox=("seamkit", "seamkit.yaml").'
        )
    return load_config(config)
