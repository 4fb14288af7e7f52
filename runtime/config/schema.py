"""JSON Schemas for editors. `python -m seamkit.config.schema docs/schemas` writes them."""

import json
import sys
from dataclasses import is_dataclass
from pathlib import Path
from typing import Any

from pydantic.json_schema import GenerateJsonSchema

from seamkit.capabilities.llm import Route
from seamkit.config.manifest_file import ManifestFile
from seamkit.config.model import Config
from seamkit.config.validation import get_adapter
from seamkit.policies.rules import builtin
from seamkit.providers.registry import BUILTIN_PROVIDERS, load_provider_class

type Schema = dict[str, Any]

_SECTION_CLASSES = (
    "PolicySettings",
    "AllowLists",
    "RestrictionLists",
    "Limits",
    "EnvSettings",
    "ShellSettings",
)


class _EditorSchemaGenerator(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def dataclass_schema(self, schema: Any) -> Schema:
        # pydantic before 2.14 omits this, and an editor would then accept a misspelled key.
        return super().dataclass_schema(schema) | {"additionalProperties": False}

    def default_schema(self, schema: Any) -> Schema:
        # Omit defaults: writing `write: []` is not the same as omitting the key.
        return self.generate_inner(schema["schema"])


def generate_schemas() -> dict[str, str]:
    """Return the text of each schema, by file name."""
    schemas = {
        "config.json": _generate_config_schema(),
        "manifest.json": _generate_schema(ManifestFile),
    }
    return {
        name: json.dumps({"$schema": GenerateJsonSchema.schema_dialect, **schema}, indent=2) + "\n"
        for name, schema in schemas.items()
    }


def _generate_config_schema() -> Schema:
    schema = _generate_schema(Config)
    definitions = schema["$defs"]
    definitions["ProviderSection"] = {
        "type": "object",
        "properties": {"type": {"anyOf": [{"enum": list(BUILTIN_PROVIDERS)}, {"type": "string"}]}},
        "allOf": [_generate_provider_schema(name, definitions) for name in BUILTIN_PROVIDERS],
    }
    definitions["RouteSection"] = _generate_section_schema(Route, definitions)
    definitions["BuiltInRuleName"]["enum"] = list(builtin.RULE_NAMES)
    for name in _SECTION_CLASSES:
        definitions[name]["type"] = ["object", "null"]  # Null if all its lines are commented out.
    return schema


def _generate_provider_schema(name: str, definitions: dict[str, Schema]) -> Schema:
    provider_class: Any = load_provider_class(name)
    schema = _generate_section_schema(provider_class, definitions)
    # pydantic does not read the docstrings of inherited fields.
    for base_class in filter(is_dataclass, provider_class.__bases__):
        schema["properties"] |= _generate_schema(base_class)["properties"]
    schema["properties"]["type"] = {"const": name}
    return {"if": {"properties": {"type": {"const": name}}, "required": ["type"]}, "then": schema}


def _generate_section_schema(model: Any, definitions: dict[str, Schema]) -> Schema:
    schema = _generate_schema(model)
    definitions |= schema.pop("$defs")
    schema.pop("required", None)  # Another layer may set the required keys.
    return schema


def _generate_schema(model: Any) -> Schema:
    adapter = get_adapter(model, with_descriptions=True)
    list_schema = adapter.json_schema(schema_generator=_EditorSchemaGenerator)
    definitions = list_schema["$defs"]
    model_name = list_schema["items"]["$ref"].rpartition("/")[2]
    return {**definitions.pop(model_name), "$defs": definitions}


if __name__ == "__main__":
    output_directory = Path(*sys.argv[1:2])
    output_directory.mkdir(parents=True, exist_ok=True)
    for file_name, text in generate_schemas().items():
        (output_directory / file_name).write_text(text, encoding="utf-8")
