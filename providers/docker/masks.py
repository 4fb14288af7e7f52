"""Convert the masks of a mounted workspace to mounts."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from seamkit.capabilities.errors import CannotEnforce
from seamkit.capabilities.grant import Mask, PathRule
from seamkit.providers.docker.daemon import Json
from seamkit.providers.docker.mounted_directories import HostDirectory
from seamkit.providers.docker.mounts import build_bind_mount
from seamkit.providers.portable.paths import is_within, iterate_parents
lazy from seamkit.providers.portable.mask_scan import find_required_masks

MAX_MASKS = 2000
KINDS_BY_STRICTNESS = ("pinned", "read-only", "hidden")


def scan_for_masks(rules: Sequence[PathRule], directories: Sequence[HostDirectory]) -> list[Mask]:
    """Return the masks that the host's `directories` require, with container paths."""
    messages = [rule.to_message() for rule in rules]
    return [
        Mask(directory.get_container_path(mask["path"]), mask["kind"], mask["is_directory"])
        for mask in find_required_masks(messages, [directory.source for directory in directories])
        for directory in directories
        if is_within(mask["path"], directory.source)
    ]


def normalize_masks(masks: Iterable[Mask]) -> list[Mask]:
    """Validate and sort `masks`, and drop those that a read-only or hidden mask already covers.

    A pin below a read-only mask would make its path writable again.
    """
    masks_by_path: dict[str, Mask] = {}
    valid_masks = map(_validate_mask, masks)
    for mask in sorted(valid_masks, key=lambda mask: (mask.path, -_get_strictness(mask))):
        parent_masks = filter(None, map(masks_by_path.get, iterate_parents(mask.path)))
        inherited_strictness = max(map(_get_strictness, parent_masks), default=0)
        if not inherited_strictness or _get_strictness(mask) > inherited_strictness:
            masks_by_path.setdefault(mask.path, mask)
    if len(masks_by_path) > MAX_MASKS:
        raise _create_mask_error(f"{len(masks_by_path)} paths: the limit is {MAX_MASKS}")
    return list(masks_by_path.values())


def _get_strictness(mask: Mask) -> int:
    return KINDS_BY_STRICTNESS.index(mask.kind)


def _validate_mask(mask: Mask) -> Mask:
    if not is_utf8(mask.path):
        raise _create_mask_error(f"{mask.path!r}, whose name is not UTF-8")
    return mask


def is_utf8(path: str) -> bool:
    return not any("\ud800" <= character <= "\udfff" for character in path)


def _create_mask_error(description: str) -> CannotEnforce:
    return CannotEnforce(
        f"Docker cannot mask {description}. Change the deny rule, or enforce such rules only on "
        "the file tools with policy.unenforced: [masks].",
        rule="masks",
    )


def build_mask_mounts(
    masks: Iterable[Mask], directories: Sequence[HostDirectory], state_directory: Path
) -> list[Json]:
    """Return the mounts for `masks`, each of which must be within one of `directories`."""
    return [mount for mask in masks if (mount := _build_mount(mask, directories, state_directory))]


def _build_mount(
    mask: Mask, directories: Sequence[HostDirectory], state_directory: Path
) -> Json | None:
    parents = [parent for parent in directories if is_within(mask.path, parent.target)]
    source = max(parents, key=lambda parent: len(parent.target)).find_source(mask.path)
    if not source:
        return None  # Docker would create a missing path. If it reappears, the worker notices.
    if mask.kind != "hidden":
        return build_bind_mount(source.path, mask.path, read_only=mask.kind != "pinned")
    name = "directory" if source.is_directory else "file"
    placeholder = f"{_create_placeholders(state_directory)}/{name}"
    return build_bind_mount(placeholder, mask.path, read_only=True)


def _create_placeholders(state_directory: Path) -> str:
    """Create an empty file and directory of mode 0 to mount on hidden paths. Return the parent."""
    directory = state_directory / "docker" / "blank"
    (directory / "directory").mkdir(mode=0, parents=True, exist_ok=True)
    with suppress(FileExistsError):
        (directory / "file").touch(mode=0, exist_ok=False)
    return str(directory)
