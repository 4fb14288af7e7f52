"""The narrowest manifest that permits a plugin's calls in the audit log."""

import posixpath
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from seamkit.capabilities.manifest import Filesystem, Manifest, Network, Permission
from seamkit.policies.audit.reader import AuditRecord
from seamkit.policies.evaluator import IMAGE_SUFFIXES, METADATA_OPERATIONS
from seamkit.policies.paths import get_display_path, get_outermost_paths
from seamkit.providers.portable.paths import is_within, is_within_any

_PARENT_WRITING_OPERATIONS = ("move", "remove", "mkdir")
"""These change a directory's entries, so they need write access to the directory."""


@dataclass(frozen=True, slots=True)
class Suggestion:
    manifest: Manifest
    call_count: int
    """The number of logged calls that the manifest is based on."""
    caveats: tuple[str, ...]
    """What the log cannot show, and the manifest may therefore omit."""


def suggest_manifest(
    plugin: str, records: Iterable[AuditRecord], workspace: str, implicit_roots: Iterable[str] = ()
) -> Suggestion:
    """Suggest a manifest for `plugin`. Every plugin is granted `implicit_roots` without asking."""
    plugin_records = [record for record in records if record["plugin"] == plugin]
    allowed_records = [record for record in plugin_records if record["decision"] != "denied"]
    implicit_roots = tuple(implicit_roots)

    def get_required_roots(kind: str) -> tuple[str, ...]:
        return get_outermost_paths(
            path
            for record in allowed_records
            if record["kind"] == kind
            and (path := _get_required_path(record, workspace, implicit_roots))
        )

    write_roots = get_required_roots("write")
    read_roots = [
        path for path in get_required_roots("read") if not is_within_any(path, write_roots)
    ]
    permissions = {
        permission for record in allowed_records if (permission := _get_permission(record))
    }
    if "fs.read" in permissions:
        permissions.discard("image.read")
    hosts = {record["target"] for record in allowed_records if record["kind"] == "host"}
    manifest = Manifest(
        plugin,
        permissions=tuple(sorted(permissions)),
        network=Network(allow=tuple(sorted(hosts))),
        filesystem=Filesystem(
            read=tuple(get_display_path(path, workspace) for path in read_roots),
            write=tuple(get_display_path(path, workspace) for path in write_roots),
        ),
    )
    caveats = _list_caveats(allowed_records, len(plugin_records) - len(allowed_records))
    return Suggestion(manifest, len(allowed_records), tuple(caveats))


def _get_required_path(
    record: AuditRecord, workspace: str, implicit_roots: tuple[str, ...]
) -> str | None:
    """Return the path that the manifest must request for `record`, or None if it needs none.

    A copied workspace and HOME have other paths in each run, so each record names its own.
    """
    path: str = record["target"]
    if record["call"] in _PARENT_WRITING_OPERATIONS:
        path = posixpath.dirname(path)
    if is_within(path, record["workspace"]):
        relative_path = posixpath.relpath(path, record["workspace"])
        return posixpath.normpath(posixpath.join(workspace, relative_path))
    private_roots = record["home"], posixpath.join(posixpath.dirname(record["home"]), "tmp")
    return None if is_within_any(path, (*implicit_roots, *private_roots)) else path


def _get_permission(record: AuditRecord) -> Permission | None:
    match record["kind"]:
        case "read":
            is_image = record["target"].lower().endswith(IMAGE_SUFFIXES)
            if record["call"] in METADATA_OPERATIONS or (is_image and record["call"] != "grep"):
                return "image.read"
            return "fs.read"
        case "write":
            return "fs.write"
        case "command":
            return "shell.run" if record["call"] == "shell" else "subprocess.spawn"
        case "model":
            return "model.invoke"
    return None


def _list_caveats(allowed_records: list[AuditRecord], denied_count: int) -> Iterator[str]:
    count_by_kind = Counter(record["kind"] for record in allowed_records)
    if count_by_kind["command"]:
        yield f"the files that its commands touched ({count_by_kind['command']} ran)"
    if count_by_kind["write"]:
        yield "whether a file was new: to create one, it needs the directory in write"
    yield "the files that its own code opened, and the secrets that it used"
    yield "anything that it did not do in these runs"
    if denied_count:
        yield f"what its denied calls ({denied_count}) would have led to; they are left out"
