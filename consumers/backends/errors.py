"""Conversion of seamkit's errors to the results and messages that frameworks show to a model."""

from collections.abc import Awaitable, Iterator
from contextlib import contextmanager

from seamkit.capabilities.errors import Denied, FileError, InvalidArgument, NotFound, SandboxLost
from seamkit.capabilities.subprocess import Completed
from seamkit.consumers.backends.protocols import AsyncSandbox

EXIT_CANNOT_EXECUTE = 126
EXIT_COMMAND_NOT_FOUND = 127


def is_fatal_error(sandbox: AsyncSandbox, error: Exception) -> bool:
    """Return whether every later call would fail too, so that the agent's run must end.

    `ConnectionLost` is not fatal, because the next call reconnects.
    """
    return sandbox.closed or isinstance(error, SandboxLost)


def format_error(error: Exception) -> str:
    return f"Denied: {error}" if isinstance(error, Denied) else str(error)


@contextmanager
def prefix_denial_messages() -> Iterator[None]:
    """Add "Denied: " to a denial, for a framework that shows the message but not the class."""
    try:
        yield
    except Denied as error:
        raise Denied(format_error(error).removesuffix("."), rule=error.rule) from None


def create_failure_result(error: Exception) -> Completed:
    """Return the result that a shell reports for a command that it cannot start."""
    exit_code = EXIT_COMMAND_NOT_FOUND if isinstance(error, NotFound) else EXIT_CANNOT_EXECUTE
    return Completed(exit_code, stderr=f"{format_error(error)}\n".encode(errors="replace"))


async def capture_start_failure(command: Awaitable[Completed]) -> Completed:
    """Await `command`, and return a failure result if its program cannot start.

    A `PermissionError`, which includes `Denied`, and `ConnectionLost` are still raised.
    """
    try:
        return await command
    except PermissionError:
        raise
    except (FileError, InvalidArgument) as error:
        return create_failure_result(error)
