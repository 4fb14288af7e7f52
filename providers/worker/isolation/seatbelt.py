"""A grant as a Seatbelt profile, for macOS."""

from __future__ import annotations

import ctypes
import errno
import os

from seamkit.providers.portable.protocol.messages.masks import MaskMessage
from seamkit.providers.portable.protocol.messages.supervisor import GrantMessage
from seamkit.providers.worker import syscalls

BASE_RULES = (
    "(version 1)",
    "(deny default)",
    "(allow process-exec process-fork sysctl-read pseudo-tty ipc-posix-sem file-read-metadata)",
    "(allow signal process-info* (target same-sandbox))",
    '(allow mach-lookup (global-name "com.apple.system.opendirectoryd.libinfo"))',
    '(allow file-read* (literal "/") (literal "/dev") (subpath "/private/var/db/timezone"))',
    '(allow file-read* (subpath "/private/var/select") (subpath "/Applications/Xcode.app"))',
    '(allow file-read* file-write* file-ioctl (subpath "/dev/fd")'
    ' (regex #"^/dev/(null|zero|u?random|tty|ptmx|ttys[0-9]+)$"))',
)
RULE_BY_MASK_KIND = {
    "hidden": "(deny file-read* file-write* (subpath {}))",
    "read-only": "(deny file-write* (subpath {}))",
    "pinned": "(deny file-write-unlink (literal {}))",
}


def build_profile(grant: GrantMessage, masks: list[MaskMessage]) -> str:
    """Return the profile's source. The last matching rule wins.

    The loopback interface is the host's, so only the proxy port is allowed.
    """
    rules = list(BASE_RULES)
    rules += [f"(allow file-read* (subpath {_quote_path(path)}))" for path in grant["read"]]
    for path in (*grant["write"], *grant["private"]):
        rules.append(f"(allow file-read* file-write* (subpath {_quote_path(path)}))")
    rules += [RULE_BY_MASK_KIND[mask["kind"]].format(_quote_path(mask["path"])) for mask in masks]
    if proxy_port := grant["proxy_port"]:
        rules.append(f'(allow network-outbound (remote ip "localhost:{proxy_port}"))')
        rules.append(f'(allow network-inbound (local ip "localhost:{proxy_port}"))')
    return "\n".join(rules)


def apply_profile(profile: str) -> None:
    message = ctypes.c_char_p()
    if syscalls.libc.sandbox_init(os.fsencode(profile), ctypes.c_uint64(0), ctypes.byref(message)):
        raise OSError(errno.EINVAL, f"Seatbelt rejected the profile: {message.value!r}")


def _quote_path(path: str) -> str:
    return '"' + path.replace("\\", "\\\\").replace('"', '\\"') + '"'
