"""An Inspect sandbox environment that delegates to an open sandbox."""

import io
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Literal, overload

from seamkit.capabilities.errors import CannotEnforce, NotFound, ProviderError, require_extra
from seamkit.consumers.backends.errors import capture_start_failure, prefix_denial_messages
from seamkit.consumers.backends.output import format_output, join_output
from seamkit.consumers.backends.protocols import AsyncSandbox, Seams

with require_extra("inspect"):
    from inspect_ai.util import (
        ExecResult,
        OutputLimitExceededError,
        SandboxEnvironment,
        SandboxEnvironmentLimits,
        SandboxTimeoutError,
        SandboxUnavailableError,
        SandboxUserUnsupportedError,
    )

POLLING_INTERVAL = 0.2


class Environment(SandboxEnvironment):
    def __init__(self, box: AsyncSandbox) -> None:
        super().__init__()
        self._sandbox = box

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> ExecResult[str]:
        async with self._use_seams(user) as seams:
            result = await capture_start_failure(
                seams.subprocess.run(
                    cmd, input=input or b"", cwd=cwd or ".", env=env, timeout=timeout or None
                )
            )
        stdout, stderr = format_output(self._sandbox, result)
        max_size = SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE
        if result.timed_out:
            output_tail = join_output(stdout, stderr)[-max_size:]
            raise SandboxTimeoutError("the command timed out", output_tail, reason="command")
        if max(len(result.stdout), len(result.stderr)) > max_size:
            output_tail = join_output(stdout, stderr)[-max_size:]
            raise OutputLimitExceededError(
                SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE_STR, output_tail
            )
        return ExecResult(result.status == 0, result.status, stdout, stderr)

    async def write_file(
        self, file: str, contents: str | bytes, *, user: str | None = None
    ) -> None:
        data = contents.encode() if isinstance(contents, str) else contents
        async with self._use_seams(user) as seams:
            await seams.fs.write_bytes(file, data)

    @overload
    async def read_file(
        self, file: str, text: Literal[True] = True, *, user: str | None = None
    ) -> str: ...
    @overload
    async def read_file(
        self, file: str, text: Literal[False], *, user: str | None = None
    ) -> bytes: ...
    async def read_file(
        self, file: str, text: bool = True, *, user: str | None = None
    ) -> str | bytes:
        content = io.BytesIO()
        async with self._use_seams(user) as seams, seams.fs.read_stream(file) as chunks:
            async for chunk in chunks:
                content.write(chunk)
                if content.tell() > SandboxEnvironmentLimits.MAX_READ_FILE_SIZE:
                    raise OutputLimitExceededError(
                        SandboxEnvironmentLimits.MAX_READ_FILE_SIZE_STR, None
                    )
        return self._sandbox.redact(content.getvalue().decode()) if text else content.getvalue()

    def default_polling_interval(self) -> float:
        return POLLING_INTERVAL

    @asynccontextmanager
    async def _use_seams(self, user: str | None) -> AsyncIterator[Seams]:
        """Yield the seams of `user`, and translate errors to those that Inspect expects."""
        try:
            try:
                seams: Seams = await self._sandbox.as_user(user) if user else self._sandbox
            except (CannotEnforce, NotFound) as error:
                raise SandboxUserUnsupportedError(str(error)) from error
            with prefix_denial_messages():
                yield seams
        except ProviderError as error:
            raise SandboxUnavailableError(str(error)) from error
