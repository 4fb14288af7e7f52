"""The state of one repository on each side, and its changes since the last sync."""

import json
import os
from collections.abc import Iterable, Mapping

from seamkit.providers.client.decoding import ProtocolError, decode
from seamkit.providers.portable.git.state import (
    HOST_REF_PREFIX,
    OBJECT_FORMAT,
    SKIP_WORKTREE_PREFIX,
    RepositoryLost,
    StateReader,
)
from seamkit.providers.portable.protocol.messages.git import (
    GIT_APPLY_CHANGES,
    GIT_READ_STATE,
    MAX_GIT_STDERR_LENGTH,
    GitApplyRequest,
    GitStateRequest,
)
from seamkit.providers.workspace.git.commands import (
    GitError,
    HostGit,
    SandboxGit,
    translate_git_errors,
)
from seamkit.providers.workspace.host_io import run_host_io

LOCAL_KEY_PREFIXES = (SKIP_WORKTREE_PREFIX, HOST_REF_PREFIX, OBJECT_FORMAT)
"""The keys that are never copied from one replica to the other."""


class HostRepositoryLost(Exception):
    """The host's git directory was removed or replaced."""


class SandboxRepositoryLost(Exception):
    """The sandbox's git directory was removed or replaced."""


class WorkingTreeRemoved(SandboxRepositoryLost):
    """The directory that contained it was removed too."""


class GitUnavailable(Exception):
    """Git is not installed in the target."""


class GitReplica:
    """See `portable.git.state` for the keys and values."""

    def __init__(self) -> None:
        self.values: dict[str, str] = {}
        self.base: dict[str, str] = {}
        """Each value when it was last synchronized. The two bases differ where a ref diverged."""
        self.unsaved_base: dict[str, str] = {}
        self.change_count = 0
        self._candidate_keys: set[str] = set()

    def get_value(self, key: str) -> str:
        return self.values.get(key, "")

    def get_base(self, key: str) -> str:
        return self.base.get(key, "")

    def is_changed(self, key: str) -> bool:
        return self.get_value(key) != self.get_base(key)

    def list_changed_keys(self) -> list[str]:
        self._candidate_keys = {
            key
            for key in self._candidate_keys
            if self.is_changed(key) and not key.startswith(LOCAL_KEY_PREFIXES)
        }
        return sorted(self._candidate_keys)

    def set_base(self, key: str, value: str) -> None:
        self.base[key] = self.unsaved_base[key] = value
        self._candidate_keys.add(key)

    def reset_base(self, base: Mapping[str, str]) -> None:
        self.base = dict(base)
        self._candidate_keys = {key for key, _ in self.base.items() ^ self.values.items()}

    def record_changes(self, keys: Iterable[str]) -> None:
        if keys := set(keys):
            self._candidate_keys |= keys
            self.change_count += 1


class HostGitReplica(GitReplica):
    def __init__(self, git: HostGit) -> None:
        super().__init__()
        self.git = git
        self.reader = StateReader(git.gitdir, git.common_directory, git.run_blocking)
        self.values = self.reader.values

    async def refresh(self) -> None:
        try:
            with translate_git_errors():
                await run_host_io(self.reader.refresh)
        except RepositoryLost:
            raise HostRepositoryLost from None
        self.collect_changes()

    def collect_changes(self) -> None:
        """Record what `reader` has read, which includes the results of writes."""
        self.record_changes(self.reader.changed_keys)
        self.reader.changed_keys.clear()


class SandboxGitReplica(GitReplica):
    def __init__(self, git: SandboxGit) -> None:
        super().__init__()
        self.git = git
        self.marker = ""
        self._cursor = ""

    @property
    def object_format(self) -> str:
        return "sha256" if self.get_value(OBJECT_FORMAT) == "sha256" else "sha1"

    async def refresh(self, *, renew_marker: bool = False) -> None:
        """With `renew_marker`, accept whichever git directory the sandbox has."""
        request = GitStateRequest(
            repository_path=self.git.repository_path,
            env=self.git.env,
            cursor=self._cursor,
            new_marker=os.urandom(8).hex() if renew_marker else "",
        )
        reply, output = await self.git.call(GIT_READ_STATE, request)
        if renew_marker and reply["outcome"] != "failed":
            self.marker = reply["marker"][:64]
        match reply["outcome"]:
            case "no_git":
                raise GitUnavailable
            case "no_working_tree":
                raise WorkingTreeRemoved
            case outcome if outcome == "lost" or (self.marker and reply["marker"] != self.marker):
                raise SandboxRepositoryLost
            case "failed":
                error = reply["error"][-MAX_GIT_STDERR_LENGTH:]
                raise GitError(f"the sandbox's repository cannot be read: {error!r}")
        changes = _decode_mapping(output) if output else {}
        if reply["outcome"] == "whole_state":
            changes = dict.fromkeys(self.values, "") | changes
        self._update_values(changes)
        self._cursor = reply["cursor"]

    async def apply_values(self, values: Mapping[str, str]) -> dict[str, str]:
        """Write each value unless its key changed since `refresh`. Return the failures' reasons."""
        changes = {key: (self.get_value(key), value) for key, value in values.items()}
        request = GitApplyRequest(
            repository_path=self.git.repository_path, env=self.git.env, marker=self.marker
        )
        reply, output = await self.git.call(
            GIT_APPLY_CHANGES, request, json.dumps(changes).encode()
        )
        if error := reply["error"][-MAX_GIT_STDERR_LENGTH:]:
            raise GitError(f"the sandbox's repository cannot be written: {error!r}")
        reasons = _decode_mapping(output)
        failures = {key: reasons[key][-MAX_GIT_STDERR_LENGTH:] for key in values if key in reasons}
        self._update_values({key: value for key, value in values.items() if key not in failures})
        return failures

    def _update_values(self, values: Mapping[str, str]) -> None:
        changed_keys = [key for key, value in values.items() if self.get_value(key) != value]
        for key in changed_keys:
            if values[key]:
                self.values[key] = values[key]
            else:
                del self.values[key]
        self.record_changes(changed_keys)


def _decode_mapping(content: bytes) -> dict[str, str]:
    try:
        return decode(dict[str, str], json.loads(content))
    except ValueError, RecursionError:
        raise ProtocolError(content[:200], "a JSON object") from None
