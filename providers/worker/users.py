"""The users that compartments run as. Only a disposable container can have more than one."""

from __future__ import annotations

import contextlib
import grp
import json
import os
import pwd

from seamkit.providers.portable.fs.reserved_owner import is_reserved_uid
from seamkit.providers.portable.protocol.errors import ErrorCode, WorkerError
from seamkit.providers.portable.protocol.messages.supervisor import AccountMessage
from seamkit.providers.worker.environment import WorkerEnvironment

IDENTITY_UID_MAP = ["0", "0", "4294967295"]
"""The fields of /proc/self/uid_map if uids are not remapped."""
OVERFLOW_UID = 65534
"""The uid that the kernel reports for an owner without a mapping."""
OWNER_FILE_VERSION = 1


class Owner:
    """The user that compartments run as by default."""

    def __init__(self, uid: int, gid: int, home: str, name: str) -> None:
        self.ids = (uid, gid)
        self.home = home
        self.name = name


def resolve_owner(user: str | None, directory: str | None) -> Owner:
    """Return the worker's own user or, for root, `user` or else the owner of `directory`.

    `user` has the form `name[:group]`, where each part may be numeric.
    """
    user_part, _, group_part = (user or "").partition(":")
    if not os.geteuid() and not user and directory and os.path.isdir(directory):
        stat_result = os.stat(directory)
        user_part, group_part = str(stat_result.st_uid), str(stat_result.st_gid)
    return _resolve_user(user_part, group_part, uses_worker_home=not user)


def _resolve_user(user_part: str, group_part: str, *, uses_worker_home: bool) -> Owner:
    uid, gid = os.geteuid(), os.getegid()
    is_switching = not uid and bool(user_part)
    try:
        key = user_part if is_switching else str(uid)
        entry = pwd.getpwuid(int(key)) if key.isdigit() else pwd.getpwnam(key)
        home, name = entry.pw_dir, entry.pw_name
        if is_switching:
            uid, gid = entry.pw_uid, entry.pw_gid
    except KeyError:
        if is_switching and not user_part.isdigit():
            message = f"the target has no user called {user_part}"
            raise WorkerError(ErrorCode.PROVIDER_ERROR, message) from None
        home, name = "/nonexistent", "user"
        if is_switching:
            uid = int(user_part)
    if is_switching and group_part:
        gid = _resolve_gid(group_part)
    if uid == os.geteuid() or uses_worker_home:
        home = os.environ.get("HOME") or home
    return Owner(uid, gid, os.path.realpath(home), name)


def resolve_unmasked_owner(directory: str, state_path: str) -> Owner:
    """Return the owner that `directory` had before masks by ownership gave it a reserved uid.

    The owner is recorded in `state_path` for the next worker. Without a record it is root.
    """
    owner_path = state_path + "/owner.json"
    owner = resolve_owner(None, directory)
    if not is_reserved_uid(owner.ids[0]):
        with open(owner_path, "w", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
            json.dump({"version": OWNER_FILE_VERSION, "uid": owner.ids[0]}, file)
        return owner
    uid = 0
    with contextlib.suppress(FileNotFoundError), open(owner_path) as file:
        record = json.load(file)
        if record["version"] == OWNER_FILE_VERSION:
            uid = record["uid"]
    return _resolve_user(str(uid), str(owner.ids[1]), uses_worker_home=True)


def _resolve_gid(group: str) -> int:
    try:
        return int(group) if group.isdigit() else grp.getgrnam(group).gr_gid
    except KeyError:
        message = f"the target has no group called {group}"
        raise WorkerError(ErrorCode.PROVIDER_ERROR, message) from None


def require_mapped_owner(workspace: str) -> None:
    """Raise if the owner of the mounted `workspace` has no uid in this user namespace."""
    with contextlib.suppress(FileNotFoundError), open("/proc/self/uid_map") as uid_map:
        if uid_map.read().split() != IDENTITY_UID_MAP and os.stat(workspace).st_uid == OVERFLOW_UID:
            raise WorkerError(
                ErrorCode.PROVIDER_ERROR,
                "the daemon remaps users, and the container cannot act as the workspace's owner. "
                "Set provider.mount to false, so that the workspace is copied.",
            )


def find_account(environment: WorkerEnvironment, user: str) -> AccountMessage | None:
    """Return the account of `user`, or None if that is the default user.

    The result is not cached, because commands can add and remove accounts.
    """
    numeric_uid = int(user) if user.isascii() and user.isdigit() and int(user) < 1 << 31 else None
    try:
        entry = pwd.getpwnam(user) if numeric_uid is None else pwd.getpwuid(numeric_uid)
    except (KeyError, ValueError):
        entry = None
    if (entry.pw_uid if entry else numeric_uid) == environment.owner[0]:
        return None
    require_user_switching(environment, user)
    if entry:
        groups = os.getgrouplist(entry.pw_name, entry.pw_gid)
        ids = [entry.pw_uid, entry.pw_gid, *groups]
        return AccountMessage(name=entry.pw_name, ids=ids, home=entry.pw_dir)
    if numeric_uid is not None:
        return AccountMessage(name=user, ids=[numeric_uid, numeric_uid], home="/")
    raise WorkerError(ErrorCode.NOT_FOUND, f"the target has no user called {user}")


def require_user_switching(environment: WorkerEnvironment, user: str) -> None:
    """Raise unless the worker is root in a disposable container."""
    if not (environment.is_disposable and environment.is_container) or os.geteuid():
        raise WorkerError(
            ErrorCode.CANNOT_ENFORCE,
            f"cannot act as the user {user}: only a disposable container can switch users. "
            "Use the docker provider with the container profile (policy.disposable).",
            rule="disposable",
        )
