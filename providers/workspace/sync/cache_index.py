"""The index of a cached copy: which files had the same version in both replicas.

It maps a digest of a path and its two stat signatures to that version. An entry therefore matches
only while neither file has changed, and an index that is stale or another copy's matches nothing.
"""

import hashlib
import re
from collections.abc import Mapping
from pathlib import Path

from seamkit.capabilities.errors import ProviderError
from seamkit.providers.portable.archive.stat_signatures import is_racy
from seamkit.providers.portable.fs.atomic import write_file
from seamkit.providers.workspace.formats import decode_state, encode_state

_match_content_version = re.compile(r"(?:link|[0-7]{3}):[0-9a-f]{40}").fullmatch


def make_index_key(path: str, host_signature: str, sandbox_signature: str) -> str:
    text = f"{host_signature}\0{sandbox_signature}\0{path}"
    return hashlib.sha256(text.encode("utf-8", "surrogatepass")).hexdigest()[:32]


def load_index(index_path: Path) -> dict[str, str]:
    """Return the versions by key. The result is empty if the file is missing or unusable."""
    try:
        versions = decode_state(index_path, index_path.read_bytes(), {"versions": dict})["versions"]
        return versions if all(map(_match_content_version, versions.values())) else {}
    except OSError, ProviderError, TypeError:
        return {}


def save_index(
    index_path: Path,
    base_versions: Mapping[str, str],
    host_signatures: Mapping[str, str],
    sandbox_signatures: Mapping[str, str],
) -> None:
    versions = {
        make_index_key(path, host_signature, sandbox_signature): version
        for path, version in base_versions.items()
        if ":" in version
        and (host_signature := host_signatures.get(path))
        and (sandbox_signature := sandbox_signatures.get(path))
        and not is_racy(host_signature + sandbox_signature)
    }
    index_path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    write_file(str(index_path), [encode_state({"versions": versions})], 0o600)
