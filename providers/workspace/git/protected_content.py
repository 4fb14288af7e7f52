"""Applies the write rules to staged and committed content, which a checkout would write."""

import hashlib
import os
import re
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from seamkit.providers.portable.archive.content_versions import (
    ABSENT_VERSION,
    DIRECTORY_VERSION,
    SYMLINK_PREFIX,
)
from seamkit.providers.portable.fs.nofollow import read_file
from seamkit.providers.portable.git.state import INDEX_PREFIX
from seamkit.providers.workspace.git.discovery import HostRepository
from seamkit.providers.workspace.git.objects import encode_revisions, list_tips
from seamkit.providers.workspace.git.replicas import HostGitReplica
from seamkit.providers.workspace.sync.rules import SyncRules

MAX_COMPARED_FILE_SIZE = 64 << 20
MAX_HISTORY_PATHS = 100
DIFF_TIMEOUT = 120
MAX_DIFF_MEMORY_SIZE = 1 << 30
"""A few nested trees can expand to billions of paths, which git buffers before any output."""

_ABSENT_MODE = "000000"
_VERSIONS_BY_MODE = {
    "160000": DIRECTORY_VERSION,
    "120000": SYMLINK_PREFIX + "0" * 40,
}
_FILE_VERSION = "644:" + "0" * 40
"""Also stands for a deletion, since the rules need a type and a hidden file has no version."""
_RAW_DIFF_REGEX = r":+(?:\d{6} )+?(\d{6}) (?:[0-9a-f]{40,} )+?([0-9a-f]{40,}) [A-Z]+\0([^\0]+)\0"


class TreeEntry(NamedTuple):
    name: str
    mode: str
    object_id: str


class ContentChecker:
    """Content at a protected path is accepted only if it came from the host. Methods block."""

    def __init__(
        self,
        host: HostGitReplica,
        repository: HostRepository,
        rules: SyncRules,
        synced_versions: Mapping[str, str],
    ) -> None:
        self._host = host
        self._repository = repository
        self._rules = rules
        self._synced_versions = synced_versions

    def refresh_rules(self) -> None:
        """Call before the checks: no file may have been pulled since the user's config changed."""
        self._rules.refresh_git_code_paths()

    def check_staged_value(self, key: str, value: str) -> str | None:
        """Return the reason why the index key `key` may not have `value`, or None."""
        for entry in value.split(","):
            mode, object_id, *_ = entry.split(" ") if entry else (_ABSENT_MODE, "")
            if reason := self._check_entry(
                TreeEntry(key.removeprefix(INDEX_PREFIX), mode, object_id)
            ):
                return reason
        return None

    def list_new_commits(self, tips: Collection[str]) -> bytes:
        """Return a line for each commit in the history of `tips` that no ref of the host has."""
        revisions = encode_revisions(tips, list_tips(self._host.values))
        return self._host.git.run_blocking("rev-list", "--stdin", input=revisions) if tips else b""

    def check_commits(self, commits: bytes, *, is_first_import: bool) -> str | None:
        """Return the reason why `commits` may not be on a ref, or None.

        With `is_first_import`, a path is only checked if it exists on the host, because the
        history of a cloned repository often has names that a rule denies.
        """
        reasons = {
            entry: reason
            for entry in set(self._iterate_changes(commits))
            if (reason := self._check_entry(entry))
            and (not is_first_import or os.path.lexists(self._get_host_path(entry)))
        }
        known_entries = self._list_known_blobs({entry.name for entry in reasons})
        for entry, reason in sorted(reasons.items()):
            is_file = entry.mode.startswith("100")
            if not is_file or f"{entry.object_id} {entry.name}" not in known_entries:
                return f"a commit changes {entry.name!r}, and {reason}"
        return None

    def _iterate_changes(self, commits: bytes) -> Iterator[TreeEntry]:
        """For a merge, yield only the entries that differ from those of every parent."""
        options = ("-r", "-c", "--raw", "-z", "--root", "--no-renames", "--ignore-submodules=none")
        diff = self._host.git.run_blocking(
            *("diff-tree", "--stdin", "--no-commit-id", "--no-abbrev", *options),
            input=commits,
            timeout=DIFF_TIMEOUT,
            max_memory_size=MAX_DIFF_MEMORY_SIZE,
        )
        for mode, object_id, name in re.findall(_RAW_DIFF_REGEX, os.fsdecode(diff)):
            yield TreeEntry(name, mode, object_id)

    def _check_entry(self, entry: TreeEntry) -> str | None:
        path = self._repository.get_workspace_path(entry.name)
        if path is None:
            reason = "it is outside the workspace"
        elif rule_name := self._rules.find_rule_denying_pull(
            path,
            self._synced_versions.get(path, ABSENT_VERSION),
            _VERSIONS_BY_MODE.get(entry.mode, _FILE_VERSION),
        ):
            reason = f"the rule {rule_name} protects it"
        elif self._rules.is_held(path):
            reason = "the host's git would run it"
        else:
            return None
        return None if self._matches_host(entry, path) else reason

    def _matches_host(self, entry: TreeEntry, path: str | None) -> bool:
        """Return whether the host's index or working tree has `entry`."""
        staged_value = self._host.get_value(INDEX_PREFIX + entry.name)
        host_path = self._get_host_path(entry)
        if entry.mode == _ABSENT_MODE:
            return not staged_value or not os.path.lexists(host_path)
        if staged_value.startswith(f"{entry.mode} {entry.object_id} "):
            return True
        # The result must not confirm a guess at the content of a hidden file.
        is_visible = path in self._synced_versions and path not in self._rules.exposed_paths
        if not is_visible or not entry.mode.startswith("100"):
            return False
        content = read_file(host_path, MAX_COMPARED_FILE_SIZE)
        if content is None or (entry.mode == "100755") != os.access(host_path, os.X_OK):
            return False
        algorithm = hashlib.sha1 if len(entry.object_id) == 40 else hashlib.sha256
        return algorithm(b"blob %d\0%s" % (len(content), content)).hexdigest() == entry.object_id

    def _list_known_blobs(self, names: Collection[str]) -> set[str]:
        """Return "<object ID> <name>" for the versions in the host's history, as a rebase uses."""
        tips = list_tips(self._host.values)
        if not (names and tips):
            return set()
        listing = self._host.git.run_blocking(
            *("rev-list", "--objects", "--stdin", "--", *sorted(names)[:MAX_HISTORY_PATHS]),
            input=encode_revisions(tips),
            env={"GIT_LITERAL_PATHSPECS": "1"},
        )
        return set(os.fsdecode(listing).split("\n"))

    def _get_host_path(self, entry: TreeEntry) -> str:
        return f"{self._host.git.working_tree}/{entry.name}"
