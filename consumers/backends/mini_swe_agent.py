"""A mini-swe-agent environment that runs commands in an open sandbox."""

from functools import cached_property, partial
from typing import Any

from pydantic import BaseModel, ConfigDict

from seamkit.capabilities.errors import SeamkitError, require_extra
from seamkit.capabilities.subprocess import Completed
from seamkit.consumers import loops
from seamkit.consumers.backends.errors import format_error, is_fatal_error
from seamkit.consumers.backends.output import format_combined_output, format_output
from seamkit.consumers.backends.protocols import AsyncSandbox

with require_extra("mini-swe-agent"):
    from minisweagent.exceptions import Submitted

SUBMISSION_MARKER = "COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"
UNAME_FLAGS = frozendict(system="-s", node="-n", release="-r", version="-v", machine="-m")
"""The `uname` option for each template variable."""


class EnvironmentConfig(BaseModel):
    # Ignoring a misspelled key could run the agent under an unintended policy.
    model_config = ConfigDict(extra="forbid")

    cwd: str = ""
    env: dict[str, str] = {}
    timeout: float | None = None
    interpreter: list[str] | None = None
    """The argv to which each command is appended. By default the sandbox's shell runs it."""


class Environment:
    """An implementation of the `minisweagent.Environment` protocol."""

    def __init__(self, box: loops.AnySandbox, config: EnvironmentConfig) -> None:
        self.config = config
        self._sandbox_loop = loops.SandboxLoop(box)
        self._sandbox: AsyncSandbox = self._sandbox_loop.box

    def execute(
        self, action: dict[str, Any], cwd: str = "", *, timeout: float | None = None
    ) -> dict[str, Any]:
        """Run the command of `action`.

        Raises:
            Submitted: the command succeeded, and its first line of stdout is `SUBMISSION_MARKER`.
        """
        sandbox = self._sandbox
        command = action.get("command", "")
        try:
            result = self._sandbox_loop.run_sync(partial(self._run_command, command, cwd, timeout))
        except SeamkitError as error:
            if is_fatal_error(sandbox, error):
                raise
            message = sandbox.redact(format_error(error))
            return {"output": "", "returncode": -1, "exception_info": message}
        first_line, _, submission = format_output(sandbox, result).stdout.lstrip().partition("\n")
        if first_line.strip() == SUBMISSION_MARKER and result.status == 0:
            extra = {"exit_status": "Submitted", "submission": submission}
            raise Submitted({"role": "exit", "content": submission, "extra": extra})
        output = format_combined_output(sandbox, result)
        return {"output": output, "returncode": result.status, "exception_info": ""}

    def get_template_vars(self, **kwargs: Any) -> dict[str, Any]:
        """Return variables that describe the target. The host's environment is not included."""
        cwd = self.config.cwd or self._sandbox.layout.workspace
        return {**self.config.model_dump(), "cwd": cwd, **self._platform_variables, **kwargs}

    def serialize(self) -> dict[str, Any]:
        config = {
            "environment": self.config.model_dump(mode="json"),
            "environment_type": f"{type(self).__module__}.{type(self).__name__}",
        }
        return {"info": {"config": config}}

    @cached_property
    def _platform_variables(self) -> dict[str, str]:
        return {
            name: self._sandbox_loop.run_sync(partial(self._run_uname, flag))
            for name, flag in UNAME_FLAGS.items()
        }

    async def _run_uname(self, flag: str) -> str:
        try:
            result = await self._sandbox.subprocess.run(["uname", flag])
        except OSError:  # The program is missing, or the policy denies it.
            return "unknown"
        return result.stdout.decode(errors="replace").strip()

    async def _run_command(self, command: str, cwd: str, timeout: float | None) -> Completed:
        config = self.config
        cwd = cwd or config.cwd or "."
        timeout = timeout or config.timeout
        if config.interpreter:
            argv = [*config.interpreter, command]
            return await self._sandbox.subprocess.run(
                argv, cwd=cwd, env=config.env, timeout=timeout
            )
        return await self._sandbox.shell.run(command, cwd=cwd, env=config.env, timeout=timeout)
