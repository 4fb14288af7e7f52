"""Decode the worker's notices, and format them for the user."""

from seamkit.providers.client.decoding import decode
from seamkit.providers.portable.protocol.notices import (
    Notice,
    UserNotice,
    escape_unprintable,
)

MAX_NOTICE_LENGTH = 2000


def decode_notice(value: object) -> Notice:
    """Return the JSON `value` of a NOTICE frame as a notice, or raise `ProtocolError`."""
    notice: Notice = decode(Notice, value)  # type: ignore[arg-type]
    return notice


def format_notice(notice: UserNotice) -> str:
    """Return one printable line of at most `MAX_NOTICE_LENGTH` characters."""
    text = _build_text(notice)[:MAX_NOTICE_LENGTH]
    return escape_unprintable(text)[:MAX_NOTICE_LENGTH]


def _build_text(notice: UserNotice) -> str:
    match notice["kind"]:
        case "grant_creation_failed":
            return f"{notice['path']} is allowed, but cannot be created: {notice['error']}"
        case "grant_replaced":
            return "an allowed path was replaced; end the jobs to see the new one"
        case "new_match":
            return (
                f"{notice['path']} is new and matches {notice['rule']}, so it is masked. "
                "If you did not create it, review it before you use it."
            )
        case "mask_failed":
            return f"{notice['path']} is denied, but the worker cannot mask it: {notice['error']}."
