"""Stores the last synchronized state of a repository, so that a later attach can resume.

The first line has the whole state. Each later line has the values that one sync changed.
"""

from collections.abc import Mapping
from pathlib import Path

from seamkit.providers.portable.fs.atomic import write_file
from seamkit.providers.workspace.formats import decode_state, encode_state

SECTIONS = ("both", "host", "sandbox", "properties")
"""The values in "both" belong to the host's base and to the sandbox's."""

type Sections = Mapping[str, Mapping[str, str]]


class BaseLog:
    """Methods block."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def load(self) -> dict[str, dict[str, str]]:
        """Return "host", "sandbox" and "properties". An incomplete last line is discarded."""
        state: dict[str, dict[str, str]] = {"host": {}, "sandbox": {}, "properties": {}}
        for line in self.path.read_bytes().split(b"\n")[:-1]:
            record = decode_state(self.path, line, dict.fromkeys(SECTIONS, dict), "Delete it.")
            for name, values in state.items():
                values |= record[name] if name == "properties" else record["both"] | record[name]
        self.replace(state)
        return state

    def replace(self, sections: Sections) -> None:
        write_file(str(self.path), [_encode_line(sections)], 0o600)

    def append(self, sections: Sections) -> None:
        with self.path.open("ab") as file:
            file.write(_encode_line(sections))


def load_legacy_refs(path: Path) -> dict[str, str]:
    """Return the refs in the state file of a version that did not write the host's branches."""
    refs = decode_state(path, path.read_bytes(), {"refs": dict}, "Delete it.")["refs"]
    return {str(name): str(value) for name, value in refs.items()}


def _encode_line(sections: Sections) -> bytes:
    record = {name: sections.get(name, {}) for name in SECTIONS}
    if record["host"] == record["sandbox"]:
        record |= {"both": record["host"], "host": {}, "sandbox": {}}
    return encode_state(record) + b"\n"
