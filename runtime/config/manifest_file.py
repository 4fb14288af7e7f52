"""Reads a plugin.yaml file."""

from dataclasses import dataclass
from pathlib import Path

from seamkit.capabilities.manifest import Manifest
from seamkit.config.model import ValidManifest
from seamkit.config.reader import read_file
from seamkit.config.validation import validate_node


@dataclass(frozen=True, slots=True)
class ManifestFile:
    """A plugin.yaml file."""

    plugin: ValidManifest


def read_manifest(path: Path) -> Manifest:
    return validate_node(ManifestFile, read_file(path)).plugin
