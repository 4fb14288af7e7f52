"""The exception hierarchy. The builtin in parentheses is also a base class.

SeamkitError
├── ConfigError             a config or a manifest is invalid (ValueError)
├── InvalidArgument         an argument is invalid or exceeds a limit (ValueError)
├── Denied                  a rule or a guard denied the call (PermissionError)
├── CannotEnforce           the target cannot enforce a rule
├── TimedOut                a search or a tool exceeded its timeout (TimeoutError)
├── ProviderError           the target is unreachable or violated the protocol
│   ├── ConnectionLost      the call's outcome is unknown (ConnectionError)
│   ├── SandboxInUse        another client is attached
│   └── SandboxLost         the sandbox's files no longer exist
└── FileError               a file operation failed in the target (OSError)
    ├── NotFound            ENOENT (FileNotFoundError)
    ├── AlreadyExists       EEXIST (FileExistsError)
    ├── IsADirectory        EISDIR (IsADirectoryError)
    ├── NotADirectory       ENOTDIR (NotADirectoryError)
    ├── NoPermission        EACCES or EPERM, by the file's mode, not the policy (PermissionError)
    ├── FileChanged         the file's version is not the expected one
    └── EditMismatch        the text to replace is absent or ambiguous

The errors of the LLM seam are in `llm.py`.
"""

import errno
import sys
from collections.abc import Iterator
from contextlib import contextmanager
lazy import shlex
lazy from importlib.util import find_spec


class SeamkitError(Exception):
    pass


class ConfigError(SeamkitError, ValueError):
    def __init__(
        self,
        reason: str,
        *,
        file: str | None = None,
        line: int | None = None,
        key: str | None = None,
    ) -> None:
        location = f"{file}:{line}" if file and line else file
        super().__init__(": ".join(part for part in (location, key, reason) if part))
        self.reason, self.file, self.line, self.key = reason, file, line, key


class InvalidArgument(SeamkitError, ValueError):
    pass


class Denied(SeamkitError, PermissionError):
    def __init__(self, message: str, *, rule: str = "") -> None:
        super().__init__(message)
        self.rule = rule


class CannotEnforce(SeamkitError):
    def __init__(self, message: str, *, rule: str = "") -> None:
        super().__init__(message)
        self.rule = rule


class TimedOut(SeamkitError, TimeoutError):
    pass


class ProviderError(SeamkitError):
    pass


class ConnectionLost(ProviderError, ConnectionError):
    pass


class SandboxInUse(ProviderError):
    pass


class SandboxLost(ProviderError):
    pass


class FileError(SeamkitError, OSError):
    pass


class NotFound(FileError, FileNotFoundError):
    pass


class AlreadyExists(FileError, FileExistsError):
    pass


class IsADirectory(FileError, IsADirectoryError):
    pass


class NotADirectory(FileError, NotADirectoryError):
    pass


class NoPermission(FileError, PermissionError):
    pass


class FileChanged(FileError):
    pass


class EditMismatch(FileError):
    pass


_FILE_ERROR_BY_ERRNO: dict[int | None, type[FileError]] = {
    errno.ENOENT: NotFound,
    errno.EEXIST: AlreadyExists,
    errno.EISDIR: IsADirectory,
    errno.ENOTDIR: NotADirectory,
    errno.EACCES: NoPermission,
    errno.EPERM: NoPermission,
}


def create_file_error(
    error_number: int | None, message: str | None, path: str | None = None
) -> FileError:
    """Return the `FileError` subclass for the errno `error_number`."""
    return _FILE_ERROR_BY_ERRNO.get(error_number, FileError)(error_number, message, path)


@contextmanager
def require_extra(extra: str) -> Iterator[None]:
    """Wrap the import of an optional dependency. If it is missing, raise `ConfigError`."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ConfigError(
            f"{error.name} is not installed. Add the {extra} extra: {get_install_command(extra)}"
        ) from error


def get_install_command(extra: str) -> str:
    """Return the command that installs `extra` into the running interpreter.

    It names `sys.executable`: in an environment without seamkit, the installer would resolve the
    name "seamkit" on a package index.
    """
    python = shlex.quote(sys.executable)
    if find_spec("pip"):
        return f"{python} -m pip install 'seamkit[{extra}]'"
    return f"uv pip install 'seamkit[{extra}]' --python {python}"
