"""The encoding of state files on the host: a JSON object with a "format" version number."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from seamkit.capabilities.errors import ProviderError

FORMAT_VERSION = 1


class CorruptStateFile(ProviderError):
    """A state file is not valid JSON, or lacks a required field."""


def encode_state(fields: Mapping[str, Any]) -> bytes:
    return json.dumps({"format": FORMAT_VERSION, **fields}, separators=(",", ":")).encode()


def decode_state(
    path: Path, content: bytes, field_types: Mapping[str, type], recovery_hint: str = ""
) -> dict[str, Any]:
    """Return the fields in `content`, which was read from `path`.

    Raises:
        CorruptStateFile: `content` does not have the fields in `field_types`.
        ProviderError: The format is newer than `FORMAT_VERSION`.
    """
    try:
        fields = json.loads(content)
    except ValueError:
        fields = None
    match fields:
        case {"format": int(format_version)} if format_version > FORMAT_VERSION:
            raise ProviderError(
                f"{path} was written by a newer seamkit (format {format_version}; this one reads "
                f"{FORMAT_VERSION}). Upgrade seamkit."
            )
        case {"format": int()} if all(
            isinstance(fields.get(name), field_type) for name, field_type in field_types.items()
        ):
            return dict(fields)
    raise CorruptStateFile(f"{path} is corrupt. {recovery_hint}".rstrip())
