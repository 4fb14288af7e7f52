"""Converts the payload of an ERROR frame to the exception that the call raises."""

from seamkit.capabilities import errors
from seamkit.capabilities.errors import ProviderError, SeamkitError
from seamkit.providers.client.decoding import decode
from seamkit.providers.portable.protocol.errors import (
    CannotEnforcePayload,
    ErrorCode,
    ErrorPayload,
    MasksMissingPayload,
    OSErrorPayload,
    RedirectPayload,
)


class Redirect(ProviderError):
    """The path that was authorized is not the real path. The operation had no effect."""

    def __init__(self, requested_path: str, authorized_path: str, real_path: str) -> None:
        super().__init__(f"{requested_path} leads to {real_path}")
        self.requested_path = requested_path
        self.authorized_path = authorized_path
        self.real_path = real_path


class NeedsExecutor(ProviderError):
    """An inline operation is too large or would block. It had no effect."""


class NotStarted(ProviderError):
    """The call did not start. It can be retried once its compartment has been restarted."""


class MasksMissing(NotStarted):
    """A denied path has no mask, and the worker cannot add one. Only a new target may have it."""

    def __init__(self, message: str, path: str) -> None:
        super().__init__(message)
        self.path = path


_EXCEPTION_TYPES: dict[ErrorCode, type[SeamkitError]] = {
    ErrorCode.CONNECTION_LOST: errors.ConnectionLost,
    ErrorCode.EDIT_MISMATCH: errors.EditMismatch,
    ErrorCode.FILE_CHANGED: errors.FileChanged,
    ErrorCode.INVALID_ARGUMENT: errors.InvalidArgument,
    ErrorCode.NEEDS_EXECUTOR: NeedsExecutor,
    ErrorCode.NO_PERMISSION: errors.NoPermission,
    ErrorCode.NOT_FOUND: errors.NotFound,
    ErrorCode.NOT_STARTED: NotStarted,
    ErrorCode.PROVIDER_ERROR: ProviderError,
    ErrorCode.SANDBOX_IN_USE: errors.SandboxInUse,
    ErrorCode.SANDBOX_LOST: errors.SandboxLost,
    ErrorCode.TIMED_OUT: errors.TimedOut,
}


def decode_error(value: object) -> SeamkitError:
    """Return the exception for the payload `value`, or raise `ProtocolError`."""
    code = decode(ErrorCode, value.get("code") if isinstance(value, dict) else value)
    match code:
        case ErrorCode.OS_ERROR:
            os_error = decode(OSErrorPayload, value)
            return errors.create_file_error(
                os_error["errno"], os_error["message"], os_error["path"]
            )
        case ErrorCode.REDIRECT:
            redirect = decode(RedirectPayload, value)
            return Redirect(
                redirect["requested_path"], redirect["authorized_path"], redirect["real_path"]
            )
        case ErrorCode.MASKS_MISSING:
            missing = decode(MasksMissingPayload, value)
            masks = missing["masks"]
            return MasksMissing(missing["message"], masks[0]["path"] if masks else "a denied path")
        case ErrorCode.CANNOT_ENFORCE:
            unenforceable = decode(CannotEnforcePayload, value)
            return errors.CannotEnforce(unenforceable["message"], rule=unenforceable["rule"])
        case _:
            return _EXCEPTION_TYPES[code](decode(ErrorPayload, value)["message"])
