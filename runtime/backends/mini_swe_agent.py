"""mini-swe-agent's `environment_class`, which opens a sandbox from the environment's config."""

import weakref
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from seamkit.blocking.sandbox import SyncSandbox, open_sync
from seamkit.capabilities.errors import ConfigError
from seamkit.consumers.backends.mini_swe_agent import Environment, EnvironmentConfig


class MiniSweEnvironmentConfig(EnvironmentConfig):
    config: str | Path | dict[str, Any] | None = None
    """A seamkit config, or the path of one."""
    profile: str | None = None


class MiniSweEnvironment(Environment):
    """Run commands in `box`, or in a new sandbox that closes on `cleanup` or at exit."""

    def __init__(self, box: SyncSandbox | None = None, **settings: Any) -> None:
        environment_config = MiniSweEnvironmentConfig(**settings)
        if box and (environment_config.config or environment_config.profile):
            raise ConfigError("box cannot be combined with config or profile, which open a sandbox")
        exit_stack = ExitStack()
        box = box or exit_stack.enter_context(
            open_sync(environment_config.config, profile=environment_config.profile)
        )
        self.cleanup = weakref.finalize(self, exit_stack.close)
        super().__init__(box, environment_config)
