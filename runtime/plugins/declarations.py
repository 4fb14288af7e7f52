"""Validates the tools that an untrusted process declares, and converts them to `Tool`s."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from seamkit.capabilities.errors import ProviderError
from seamkit.capabilities.tools import Tool
from seamkit.plugins.loader import TOOL_NAME_PATTERN

MAX_TOOLS = 512
MAX_SCHEMA_DEPTH = 64
JSON_TYPES = ("string", "number", "integer", "boolean", "array", "object", "null")


class UntrustedModel(BaseModel):
    """Also validates the fields of dataclass instances, which the sender constructed."""

    model_config = ConfigDict(revalidate_instances="always")


class ObjectSchema(UntrustedModel):
    """The subset of a JSON Schema that the host validates."""

    type: Literal["object"] = "object"
    dialect: str = Field("", alias="$schema")
    properties: dict[str, dict[str, Any] | bool] = Field(default_factory=dict)
    required: list[str] = Field(default_factory=list)


class ToolDeclaration(UntrustedModel):
    name: Annotated[str, Field(pattern=TOOL_NAME_PATTERN)]
    description: Annotated[str, Field(max_length=30_000)] = ""
    input_schema: dict[str, Any]
    read_only: bool = False
    idempotent: bool = False
    timeout: Annotated[float, Field(gt=0, le=86_400)] | None = None

    @field_validator("input_schema")
    @classmethod
    def _require_serializable(cls, schema: dict[str, Any]) -> dict[str, Any]:
        """One schema that cannot be serialized would break the whole tool list for a client."""
        if _exceeds_depth(schema, MAX_SCHEMA_DEPTH):
            raise ValueError(f"it is nested over {MAX_SCHEMA_DEPTH} levels deep")
        try:
            return dict(json.loads(json.dumps(schema, ensure_ascii=False).encode()))
        except (TypeError, UnicodeError) as error:
            raise ValueError(f"it is not JSON: {error}") from None


class _ToolList(UntrustedModel):
    tools: Annotated[list[ToolDeclaration], Field(max_length=MAX_TOOLS)]


@dataclass(frozen=True)
class RemoteTool(Tool):
    """The host validates only the arguments' names and types, and the plugin validates the rest.

    Evaluating a `pattern` or a `$ref` in the plugin's schema could block the host indefinitely.
    """

    declared_schema: Mapping[str, Any] = field(default_factory=dict)

    @property
    def input_schema(self) -> dict[str, Any]:
        return dict(self.declared_schema)


def validate_response[Model: BaseModel](model: type[Model], response: object) -> Model:
    try:
        return model.model_validate(response)
    except ValidationError as error:
        raise ProviderError(
            f"the plugin's response is not valid: {format_first_error(error)}"
        ) from None


def validate_declarations(tools: object) -> list[ToolDeclaration]:
    return validate_response(_ToolList, {"tools": tools}).tools


def format_first_error(error: ValidationError) -> str:
    detail = error.errors()[0]
    return f"{'.'.join(map(str, detail['loc']))[:200]}: {detail['msg']}".removeprefix(": ")


def create_remote_tool(declaration: ToolDeclaration, function: Callable[..., Any]) -> Tool:
    declared_schema = declaration.input_schema
    try:
        subset = ObjectSchema.model_validate(declared_schema)
    except ValidationError as error:
        raise ProviderError(
            f"the schema of its tool {declaration.name} is not valid: {format_first_error(error)}"
        ) from None
    host_schema = {
        "properties": {name: _extract_type(schema) for name, schema in subset.properties.items()},
        "required": subset.required,
        "additionalProperties": "patternProperties" in declared_schema
        or declared_schema.get("additionalProperties") is not False,
    }
    return RemoteTool(
        declaration.name,
        declaration.description,
        function,
        declaration.read_only,
        declaration.idempotent,
        schema=host_schema,
        declared_schema=declared_schema,
    )


def _exceeds_depth(value: object, max_depth: int) -> bool:
    if not isinstance(value, dict | list | tuple):
        return False
    items = value.values() if isinstance(value, dict) else value
    return not max_depth or any(_exceeds_depth(item, max_depth - 1) for item in items)


def _extract_type(schema: Mapping[str, Any] | bool) -> dict[str, Any]:
    json_type = None if isinstance(schema, bool) else schema.get("type")
    return {"type": json_type} if json_type in JSON_TYPES else {}
