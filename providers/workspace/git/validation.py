"""The allow-list: which keys and values of the sandbox's state may be written on the host."""

import glob
import os
import re
from collections.abc import Container, Mapping

from seamkit.providers.portable.fs.nofollow import read_file
from seamkit.providers.portable.git.staged import INTENT_TO_ADD
from seamkit.providers.portable.git.state import (
    COMMIT_FILES,
    CONFIG_PREFIX,
    HEAD,
    INDEX_PREFIX,
    MESSAGE_FILES,
    OBJECT_ID_REGEX,
    OPERATION_DIRECTORIES,
    SETTING_KEY_REGEX,
    SHALLOW,
    STASH,
    SYMBOLIC_PREFIX,
)
from seamkit.providers.workspace.git.commands import HostGit

MAX_NAME_LENGTH = 4096
MAX_VALUE_LENGTH = 1 << 20

_NAME = r"(?!-)[^\x00-\x20\x7f~^:?*\[\\]+"
_FILE_ENTRY = rf"(?:100644|100755|120000|160000) {OBJECT_ID_REGEX}"
_STAGES = "".join(rf"(?!(?:.* {stage}\b){{2}})" for stage in "123")
_VALUE_PATTERNS = [
    (re.compile(key), re.compile(value))
    for key, value in {
        rf"(?s){INDEX_PREFIX}.+": rf"|{_FILE_ENTRY} 0(?:{INTENT_TO_ADD})?"
        rf"|(?=.{{,300}}$){_STAGES}{_FILE_ENTRY} [123](?:,{_FILE_ENTRY} [123])*",
        HEAD: rf"{OBJECT_ID_REGEX}|{SYMBOLIC_PREFIX}refs/heads/{_NAME}",
        STASH: rf"|{OBJECT_ID_REGEX} .*(?:\n{OBJECT_ID_REGEX} .*)*",
        rf"refs/remotes/{_NAME}/HEAD": rf"|{OBJECT_ID_REGEX}|{SYMBOLIC_PREFIX}refs/remotes/{_NAME}",
        rf"refs/(?:heads|tags|remotes)/{_NAME}": rf"|{OBJECT_ID_REGEX}",
        "|".join((*COMMIT_FILES, SHALLOW)): rf"(?:{OBJECT_ID_REGEX}\n)*",
        "|".join(MESSAGE_FILES): r"(?s).*",
        "|".join(OPERATION_DIRECTORIES): r"",
        CONFIG_PREFIX + SETTING_KEY_REGEX: r"(?s).*",
    }.items()
]
_HOST_NAME = r"(?:\w[\w.-]*@)?\w[\w.-]*"
_ORDINARY_URL = (
    rf"(?a)(?:(?:https?|ssh|git)://{_HOST_NAME}(?::\d+)?/|{_HOST_NAME}:(?![:-]|//))[\w./~+%@-]+"
)


def is_well_formed(key: str, value: str) -> bool:
    """Return whether `key` is on the allow-list, and `value` has the syntax that it requires."""
    if len(key) > MAX_NAME_LENGTH or len(value) > MAX_VALUE_LENGTH:
        return False
    if re.search("[\0\ud800-\udc7f\udd00-\udfff]", key + value):
        return False
    if key.startswith(INDEX_PREFIX) and {"", ".", ".."}.intersection(key.split("/")):
        return False
    for key_pattern, value_pattern in _VALUE_PATTERNS:
        if key_pattern.fullmatch(key):
            return value_pattern.fullmatch(value) is not None
    return False


def find_rejected_settings(
    values: Mapping[str, str], host_settings: Mapping[str, str], added_keys: Container[str]
) -> dict[str, str]:
    """Return the reason for each of the sandbox's settings in `values` that is not harmless.

    Args:
        host_settings: The user's effective config.
        added_keys: The keys of the URLs that this sandbox added, which it may also change.
    """
    reasons = {}
    urls = {key: value for key, value in host_settings.items() if key.endswith(".url")}
    for key in sorted(values, key=lambda key: not key.endswith(".url")):
        setting_key, value = key.removeprefix(CONFIG_PREFIX), values[key]
        section, name = setting_key.rpartition(".")[0], setting_key.rpartition(".")[2]
        url_key = f"{section}.url"
        if not setting_key.isprintable():
            reasons[key] = "its name has control characters"
        elif url_key in host_settings and CONFIG_PREFIX + url_key not in added_keys:
            reasons[key] = "only a remote or submodule that the sandbox added can be changed"
        elif name == "url" and value and not re.fullmatch(_ORDINARY_URL, value):
            reasons[key] = "only an http, https, ssh or git URL is copied"
        elif name == "url":
            urls[setting_key] = value
        elif value and not _is_harmless_value(section, name, value, urls):
            reasons[key] = "its value is not known to be harmless"
    return reasons


def list_other_checked_out_branches(git: HostGit, head: str) -> set[str]:
    """Return the case-folded branches that other worktrees have checked out. This blocks."""
    if not os.path.isdir(f"{git.common_directory}/worktrees"):
        return set()
    listing = os.fsdecode(git.run_blocking("worktree", "list", "--porcelain"))
    branches = re.findall(r"(?m)^branch (.+)$", listing)
    if (own_branch := head.removeprefix(SYMBOLIC_PREFIX)) in branches:
        branches.remove(own_branch)
    for pattern in ("rebase-*/head-name", "worktrees/*/rebase-*/head-name"):
        for name in glob.glob(pattern, root_dir=git.common_directory):
            path = f"{git.common_directory}/{name}"
            if os.path.dirname(os.path.dirname(path)) != git.gitdir:
                branches.append(os.fsdecode(read_file(path) or b"").strip())
    return {branch.casefold() for branch in branches}


def _is_harmless_value(section: str, name: str, value: str, urls: Mapping[str, str]) -> bool:
    match name:
        case "remote" | "pushremote":  # Git reads the name of an unknown remote as a path.
            return value == "." or bool(urls.get(f"remote.{value}.url"))
        case "merge":
            return re.fullmatch(f"refs/{_NAME}", value) is not None
        case "fetch":
            destination = re.escape(f"refs/remotes/{section.removeprefix('remote.')}/")
            refspec = rf"\+?refs/heads/[\w./*-]+:{destination}[\w./*-]+"
            is_valid = all(re.fullmatch(refspec, line) for line in value.split("\n"))
            return is_valid and bool(urls.get(f"{section}.url"))
        case "active":
            return value in ("true", "false") and bool(urls.get(f"{section}.url"))
    return value in ("true", "false", "merges")
