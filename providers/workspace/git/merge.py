"""The three-way merge of a repository's state, in one direction."""

from collections.abc import Callable
from dataclasses import dataclass, field

from seamkit.providers.portable.git.state import (
    CONFIG_PREFIX,
    OPERATION_DIRECTORIES,
    REF_PREFIXES,
    STASH,
    UNSAFE_SETTING,
    GitCommandError,
)
from seamkit.providers.workspace.git.commands import HostGit
from seamkit.providers.workspace.git.replicas import GitReplica


@dataclass(slots=True)
class MergePlan:
    values: dict[str, str] = field(default_factory=dict)
    """What to write in the destination."""
    conflicts: list[str] = field(default_factory=list)
    """The keys whose changes would overwrite a change in the destination."""


def plan_merge(source: GitReplica, destination: GitReplica) -> MergePlan:
    """Compare the keys that changed in `source`. Advance the bases of those that need no write."""
    plan = MergePlan()
    for key in source.list_changed_keys():
        value, destination_value = source.get_value(key), destination.get_value(key)
        bases_differ = source.get_base(key) != destination.get_base(key)
        if value == destination_value:
            advance_bases(key, source, destination)
        elif _is_untransferable(key, value) or (key in OPERATION_DIRECTORIES and bases_differ):
            source.set_base(key, value)
        elif key == STASH:
            plan.values[key] = _merge_stashes(source.get_base(key), value, destination_value)
        elif destination.is_changed(key) or (bases_differ and key.startswith(REF_PREFIXES)):
            plan.conflicts.append(key)
        else:
            plan.values[key] = value
    return plan


def advance_bases(key: str, source: GitReplica, destination: GitReplica) -> None:
    """Record that `destination` has received the change of `key`."""
    value = source.get_value(key)
    source.set_base(key, value)
    destination.set_base(key, value)


def resolve_fast_forwards(
    plan: MergePlan,
    source: GitReplica,
    destination: GitReplica,
    is_allowed: Callable[[str], bool],
    git: HostGit,
) -> None:
    """Move each conflict that loses no commit to `plan.values`. This blocks."""
    for key in [key for key in plan.conflicts if key.startswith(REF_PREFIXES) and is_allowed(key)]:
        value, old_value = source.get_value(key), destination.get_value(key)
        if value and (not old_value or _is_ancestor(git, old_value, value)):
            plan.conflicts.remove(key)
            plan.values[key] = value


def _is_ancestor(git: HostGit, ancestor: str, commit: str) -> bool:
    if not (ancestor + commit).isalnum():
        return False
    try:
        git.run_blocking("merge-base", "--is-ancestor", ancestor, commit)
    except GitCommandError:
        return False
    return True


def _is_untransferable(key: str, value: str) -> bool:
    """A todo list holds commands, so only the end of a rebase is transferred."""
    if key.startswith(CONFIG_PREFIX):
        return UNSAFE_SETTING in value
    return key in OPERATION_DIRECTORIES and bool(value)


def _merge_stashes(base: str, source: str, destination: str) -> str:
    """Apply the drops and pushes between `base` and `source` to `destination`."""
    if base == destination:
        return source
    base_entries, source_entries = set(base.split("\n")), source.split("\n")
    dropped_entries = base_entries.difference(source_entries)
    entries = [entry for entry in destination.split("\n") if entry not in dropped_entries]
    known_entries = base_entries.union(entries)
    entries += [entry for entry in source_entries if entry not in known_entries]
    return "\n".join(filter(None, entries))
