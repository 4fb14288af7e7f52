"""Entries in /etc/passwd, /etc/group and /etc/hosts for the sandbox's user and host name.

A directory service and DNS are unreachable, and Java and ssh read the home from /etc/passwd.
"""

from __future__ import annotations

import contextlib
import grp
import os
import re
import stat

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Iterator

PASSWD_PATH = "/etc/passwd"


class _Entry:
    def __init__(self, path: str, pattern: str, line: str) -> None:
        self.path = path
        self.pattern = os.fsencode(pattern)
        """Matches an existing entry for the same id or host name."""
        self.line = os.fsencode(line + "\n")


class AccountFiles:
    def __init__(self, owner: tuple[int, int], user_name: str, shell: str) -> None:
        """Call before entering the namespaces, while a directory service is still reachable."""
        self._owner, self._user_name, self._shell = owner, user_name, shell
        try:
            self._group_name = grp.getgrgid(owner[1]).gr_name
        except KeyError:
            self._group_name = user_name

    def render_files(self, home: str) -> Iterator[tuple[str, bytes]]:
        """Yield the real path and new content of each file that needs an entry for `home`."""
        for entry in self._build_entries(home):
            with contextlib.suppress(OSError):
                if os.stat(entry.path).st_mode & stat.S_IROTH:  # Otherwise it is masked.
                    content = _read_file(entry.path)
                    if entry.path == PASSWD_PATH:
                        content = re.sub(entry.pattern + b".*\n?", b"", content)
                    if not re.search(entry.pattern, content):
                        yield os.path.realpath(entry.path), entry.line + content

    def append_missing_entries(self, home: str) -> None:
        """Append the missing entries to the files themselves. Only for use in a container."""
        for entry in self._build_entries(home):
            with contextlib.suppress(OSError):
                content = _read_file(entry.path) if os.path.exists(entry.path) else b""
                if not re.search(entry.pattern, content):
                    with open(entry.path, "ab") as file:
                        file.write(entry.line if content[-1:] in b"\n" else b"\n" + entry.line)

    def _build_entries(self, home: str) -> list[_Entry]:
        (uid, gid), hostname = self._owner, os.uname().nodename
        id_pattern = "(?m)^[^:\n]*:[^:\n]*:{}:"
        hostname_pattern = rf"(?m)^127\..*\s{re.escape(hostname)}(\s|$)"
        passwd_line = f"{self._user_name}:x:{uid}:{gid}::{home}:{self._shell}"
        return [
            _Entry(PASSWD_PATH, id_pattern.format(uid), passwd_line),
            _Entry("/etc/group", id_pattern.format(gid), f"{self._group_name}:x:{gid}:"),
            _Entry("/etc/hosts", hostname_pattern, f"127.0.1.1 {hostname}"),
        ]


def _read_file(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read()
