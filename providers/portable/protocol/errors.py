"""Errors that the worker reports to the host, and the payloads of their ERROR frames."""

from __future__ import annotations

import enum
import os

from seamkit.providers.portable.protocol.base import TypedDict
from seamkit.providers.portable.protocol.frames import InvalidFrame
from seamkit.providers.portable.protocol.messages.masks import MaskMessage


class ErrorCode(str, enum.Enum):
    """The host raises one exception class for each code."""

    CANNOT_ENFORCE = "cannot_enforce"
    CONNECTION_LOST = "connection_lost"
    EDIT_MISMATCH = "edit_mismatch"
    FILE_CHANGED = "file_changed"
    INVALID_ARGUMENT = "invalid_argument"
    MASKS_MISSING = "masks_missing"
    NEEDS_EXECUTOR = "needs_executor"
    NO_PERMISSION = "no_permission"
    NOT_FOUND = "not_found"
    NOT_STARTED = "not_started"
    OS_ERROR = "os_error"
    PROVIDER_ERROR = "provider_error"
    REDIRECT = "redirect"
    SANDBOX_IN_USE = "sandbox_in_use"
    SANDBOX_LOST = "sandbox_lost"
    TIMED_OUT = "timed_out"


class ErrorPayload(TypedDict):
    """The payload for every code that has no subclass below."""

    code: ErrorCode
    message: str


class CannotEnforcePayload(ErrorPayload):
    rule: str


class MasksMissingPayload(ErrorPayload):
    masks: list[MaskMessage]


class OSErrorPayload(ErrorPayload):
    errno: int | None
    path: str | None


class RedirectPayload(ErrorPayload):
    requested_path: str
    authorized_path: str
    real_path: str


class WorkerError(Exception):
    """Fails the current call with `code`. For `CANNOT_ENFORCE`, `rule` names the protection."""

    def __init__(self, code: ErrorCode, message: str = "", *, rule: str = "") -> None:
        super().__init__(message)
        self.code = code
        self.message = message
        self.rule = rule

    def to_payload(self) -> ErrorPayload:
        if self.code is ErrorCode.CANNOT_ENFORCE:
            return CannotEnforcePayload(code=self.code, message=self.message, rule=self.rule)
        return ErrorPayload(code=self.code, message=self.message)


class MasksMissingError(WorkerError):
    """The worker cannot mount masks itself, so the provider must re-create the target."""

    def __init__(self, masks: list[MaskMessage]) -> None:
        super().__init__(ErrorCode.MASKS_MISSING, "masks are missing")
        self.masks = masks

    def to_payload(self) -> MasksMissingPayload:
        return MasksMissingPayload(code=self.code, message=self.message, masks=self.masks)


class RedirectError(WorkerError):
    """`requested_path` resolves to `real_path`, but the host authorized `authorized_path`."""

    def __init__(self, requested_path: str, authorized_path: str, real_path: str) -> None:
        super().__init__(ErrorCode.REDIRECT)
        self.requested_path = requested_path
        self.authorized_path = authorized_path
        self.real_path = real_path

    def to_payload(self) -> RedirectPayload:
        return RedirectPayload(
            code=self.code,
            message=self.message,
            requested_path=self.requested_path,
            authorized_path=self.authorized_path,
            real_path=self.real_path,
        )


def build_error_payload(error: BaseException) -> ErrorPayload:
    """Return the payload that reports `error` to the host."""
    if isinstance(error, WorkerError):
        return error.to_payload()
    if isinstance(error, OSError):
        path = error.filename
        return OSErrorPayload(
            code=ErrorCode.OS_ERROR,
            message=error.strerror or str(error),
            errno=error.errno,
            path=os.fsdecode(path) if isinstance(path, (str, bytes)) else None,
        )
    if isinstance(error, InvalidFrame):
        return ErrorPayload(code=ErrorCode.INVALID_ARGUMENT, message=str(error))
    return ErrorPayload(code=ErrorCode.PROVIDER_ERROR, message=f"the worker failed: {error!r}")
