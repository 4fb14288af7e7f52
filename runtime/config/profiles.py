"""A profile is a named list of bundles, and a bundle is a config file."""

from dataclasses import dataclass
from pathlib import Path

from seamkit.capabilities.errors import ConfigError
from seamkit.capabilities.formats import Name
from seamkit.config.nodes import Node, suggest_name
from seamkit.config.reader import read_file
from seamkit.config.validation import validate_node
from seamkit.state.paths import get_user_config_path

_BUILT_IN_BUNDLES = Path(__file__).with_name("bundles")


@dataclass(frozen=True, slots=True)
class Profile:
    bundles: list[Path]
    file: Path | None = None
    """The file that lists the bundles. A bundle that is used as a profile has none."""


@dataclass(frozen=True, slots=True)
class _ProfileFile:
    bundles: tuple[Name, ...]


def find_profile(name: str) -> Profile:
    """Return the profile `name`. Each bundle is also a profile, of that bundle alone."""
    directory = get_user_config_path().parent
    bundles = _list_yaml_files(directory / "bundles") | _list_yaml_files(_BUILT_IN_BUNDLES)
    profiles = _list_yaml_files(directory / "profiles")
    if name in profiles:
        root = read_file(profiles[name])
        validate_node(_ProfileFile, root)
        items = root.value["bundles"].value
        return Profile([_find_bundle(item, bundles) for item in items], profiles[name])
    if name in bundles:
        return Profile([bundles[name]])
    raise ConfigError(f"there is no profile {name!r}. {suggest_name(name, bundles | profiles)}")


def _find_bundle(item: Node, bundles: dict[str, Path]) -> Path:
    if "/" in item.value or item.value.endswith((".yaml", ".yml")):
        return item.resolve_path(item.value)
    if item.value not in bundles:
        problem = f"there is no bundle {item.value!r}. {suggest_name(item.value, bundles)}"
        raise item.make_error(problem, ("bundles",))
    return bundles[item.value]


def _list_yaml_files(directory: Path) -> dict[str, Path]:
    return {file.stem: file for file in sorted(directory.glob("*.yaml"))}
