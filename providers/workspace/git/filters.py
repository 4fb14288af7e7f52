"""Filter drivers, such as Git LFS and git-crypt. No path under one may bypass it in the sandbox.

A driver's commands and keys stay on the host. Git LFS needs neither, so it runs in the sandbox if
it is installed there. Any other driver is replaced by a fallback, which fails unless the content
is that of an unmodified file. So `git status` and commits of other files work.
"""

import os
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from seamkit.providers.portable.git.config import Setting

# Prints the blob that the file `blob_map` has for the content on stdin.
_LOOKUP_COMMAND = (
    'git cat-file blob "$(git config --file "$(git rev-parse --git-common-dir)/{blob_map}"'
    ' "content.$(git hash-object --no-filters --stdin).blob")" 2>/dev/null'
)
_FAILURE_COMMAND = "{{ echo seamkit: %f {message} >&2; exit 1; }}"
_IDENTITY_COMMANDS = ("", "cat")


class Filter(NamedTuple):
    name: str
    clean_command: str
    smudge_command: str

    @property
    def is_lfs(self) -> bool:
        return self.name == "lfs" and bool(re.search(r"git[- ]lfs", self.clean_command))

    @property
    def blob_map_path(self) -> str:
        """Relative to the git directory."""
        return f"info/filter-{os.fsencode(self.name).hex()}"


def list_filters(settings: Iterable[Setting]) -> list[Filter]:
    """Return the drivers that `settings` define."""
    values = {setting.key: setting.value for setting in settings}
    names = {key[len("filter.") :].rpartition(".")[0] for key in values if key[:7] == "filter."}
    filters = []
    for name in sorted(names - {""}):
        process = values.get(f"filter.{name}.process", "")
        clean, smudge = (
            process or values.get(f"filter.{name}.{direction}", "")
            for direction in ("clean", "smudge")
        )
        if clean or smudge:
            filters.append(Filter(name, clean, smudge))
    return filters


def create_filter_settings(
    filters: Iterable[Filter], *, has_git_lfs: bool | None = None
) -> Iterator[Setting]:
    """Yield the sandbox's definitions. `has_git_lfs` is None if the target was not inspected."""
    for driver in filters:
        if driver.is_lfs and has_git_lfs is not False:
            option = " --skip" if "--skip" in driver.smudge_command else ""
            values = {"clean": "git-lfs clean -- %f", "smudge": f"git-lfs smudge{option} -- %f"}
            if has_git_lfs:  # A scope of higher precedence could not replace it by the fallback.
                values["process"] = f"git-lfs filter-process{option}"
        else:
            values = _create_fallback_commands(driver)
        for name, value in {**values, "required": "true"}.items():
            yield Setting("filter", driver.name, name, value)


def format_blob_map(blob_ids: Mapping[str, str]) -> str:
    """`blob_ids` has the filtered blob for the object ID of each unfiltered content."""
    return "".join(str(Setting("content", key, "blob", blob_ids[key])) for key in sorted(blob_ids))


def describe_unavailable_filter(driver: Filter) -> str:
    remedy = (
        "Install git-lfs in the target."
        if driver.is_lfs
        else "Add or check out such a file on the host."
    )
    return f"the git filter {driver.name!r}, which does not run in the sandbox. {remedy}"


def _create_fallback_commands(driver: Filter) -> dict[str, str]:
    message = shlex.quote(f"needs {describe_unavailable_filter(driver)}").replace("%", "%%")
    failure = _FAILURE_COMMAND.format(message=message)
    lookup = _LOOKUP_COMMAND.format(blob_map=driver.blob_map_path)
    return {
        "clean": "cat" if driver.clean_command in _IDENTITY_COMMANDS else f"{lookup} || {failure}",
        "smudge": "cat" if driver.smudge_command in _IDENTITY_COMMANDS else failure,
    }
