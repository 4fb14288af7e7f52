"""A tool's argument schema, and validation against it."""

import inspect
import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from types import SimpleNamespace
from typing import Annotated, Any, get_origin, get_type_hints

import pydantic
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema
lazy from jsonschema import Draft202012Validator
lazy from jsonschema.protocols import Validator
lazy from jsonschema.validators import validator_for
lazy from referencing import Registry

from seamkit.capabilities.errors import InvalidArgument

MAX_TEXT_LENGTH = 64 << 20
"""The maximum number of characters in all the strings of one call."""
MAX_VALUE_COUNT = 100_000
MAX_DEPTH = 64
MAX_REPORTED_VIOLATIONS = 10
_TEXT_TOO_LONG = f"they contain over {MAX_TEXT_LENGTH:,} characters"


@dataclass(frozen=True, slots=True)
class _Violation:
    message: str
    location: Sequence[str | int] = ()

    def __str__(self) -> str:
        location = ".".join(map(str, self.location))
        return f"{location:.100}: {self.message:.300}" if self.location else self.message[:300]


class _ToolSchemaGenerator(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        """Omit titles, which repeat the names and cost tokens."""
        return False

    def default_schema(self, schema: Any) -> dict[str, Any]:
        """Omit a non-finite default: it is invalid JSON, so an API would reject the tool list."""
        json_schema = super().default_schema(schema)
        if isinstance(default := json_schema.get("default"), float) and not math.isfinite(default):
            del json_schema["default"]
        return json_schema


class ArgumentValidator:
    """Validates against `schema` or, if that is None, against the signature of `function`."""

    def __init__(
        self, tool_name: str, function: Callable[..., Any], schema: Mapping[str, Any] | None
    ) -> None:
        self._tool_name = tool_name
        self._function = function
        self._explicit_schema = schema

    @cached_property
    def schema(self) -> dict[str, Any]:
        if self._explicit_schema is not None:
            return dict(self._explicit_schema)
        schema = self._model.model_json_schema(schema_generator=_ToolSchemaGenerator)
        del schema["title"]
        return schema

    def validate(self, arguments: Mapping[str, Any] | str | None) -> dict[str, Any]:
        """Return the keyword arguments for the tool's function, or raise `InvalidArgument`."""
        values = self._parse_arguments(arguments or {})
        if self._explicit_schema is not None:
            errors = self._schema_validator.iter_errors(values)
            if violations := [_Violation(error.message, error.absolute_path) for error in errors]:
                raise self._create_error(*violations)
            return values
        try:
            instance = self._model.model_validate(values)
        except pydantic.ValidationError as error:
            violations = [_Violation(detail["msg"], detail["loc"]) for detail in error.errors()]
            raise self._create_error(*violations) from None
        return dict(zip(self._parameters, vars(instance).values(), strict=True))

    def _parse_arguments(self, arguments: Mapping[str, Any] | str) -> dict[str, Any]:
        # Allows for escapes.
        if isinstance(arguments, str) and len(arguments) > 2 * MAX_TEXT_LENGTH:
            raise self._create_error(_Violation(_TEXT_TOO_LONG))
        try:
            values = json.loads(arguments) if isinstance(arguments, str) else arguments
        except (ValueError, RecursionError) as error:
            raise self._create_error(_Violation(f"not valid JSON: {error}")) from None
        if not isinstance(values, Mapping):
            raise self._create_error(_Violation("they must be a JSON object"))
        if message := _describe_exceeded_limit(values):
            raise self._create_error(_Violation(message))
        return dict(values)

    def _create_error(self, *violations: _Violation) -> InvalidArgument:
        details = "; ".join(map(str, violations[:MAX_REPORTED_VIOLATIONS]))
        names = ", ".join(self.schema.get("properties", ())) or "no arguments"
        return InvalidArgument(f"bad arguments for {self._tool_name}: {details}. It takes {names}.")

    @cached_property
    def _parameters(self) -> dict[str, inspect.Parameter]:
        """The function's parameters after the context."""
        parameters = list(inspect.signature(self._function).parameters.values())[1:]
        for parameter in parameters:
            if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                raise TypeError(
                    f"{parameter.name} is {parameter.kind.description}, "
                    "but each argument needs a name"
                )
        return {parameter.name: parameter for parameter in parameters}

    @cached_property
    def _model(self) -> type[pydantic.BaseModel]:
        hints = _resolve_type_hints(self._function, self._parameters)
        # Fields use aliases, so that an argument may share a name with a method of BaseModel.
        fields: dict[str, Any] = {
            f"field_{name}": _define_field(hints.get(name, Any), parameter)
            for name, parameter in self._parameters.items()
        }
        config = pydantic.ConfigDict(extra="forbid")
        return pydantic.create_model(self._tool_name, __config__=config, **fields)

    @cached_property
    def _schema_validator(self) -> Validator:
        validator_class = validator_for(self.schema, Draft202012Validator)
        # The registry is empty so that a plugin's schema cannot make the host fetch a `$ref`.
        return validator_class(self.schema, registry=Registry())


def _resolve_type_hints(
    function: Any, parameters: Mapping[str, inspect.Parameter]
) -> dict[str, Any]:
    """Resolve only `parameters`: the types of `ctx` and the result may be undefined at run time."""
    annotations = {
        name: parameter.annotation
        for name, parameter in parameters.items()
        if parameter.annotation is not parameter.empty
    }
    while isinstance(function := inspect.unwrap(function), partial):
        function = function.func
    namespace = getattr(function, "__globals__", None) or function.__call__.__globals__
    annotated = SimpleNamespace(__annotations__=annotations)
    return get_type_hints(annotated, namespace, include_extras=True)


def _define_field(hint: Any, parameter: inspect.Parameter) -> tuple[Any, Any]:
    """Return a field definition for `pydantic.create_model`.

    A `Field` may be the default or be in `Annotated`. A string in `Annotated` is the description.
    """
    metadata = hint.__metadata__ if get_origin(hint) is Annotated else ()
    descriptions = [pydantic.Field(description=item) for item in metadata if isinstance(item, str)]
    default = ... if parameter.default is parameter.empty else parameter.default
    default_field = default if isinstance(default, FieldInfo) else pydantic.Field(default)
    return Annotated[hint, *descriptions, default_field], pydantic.Field(alias=parameter.name)


def _describe_exceeded_limit(values: Mapping[str, Any]) -> str | None:
    """Describe the size limit that `values` exceeds, or return None.

    Validating oversized arguments would block the event loop, and with it every other call.
    """
    level: list[Any] = [values]
    text_length = value_count = 0
    for _ in range(MAX_DEPTH + 1):
        next_level: list[Any] = []
        for value in level:
            if isinstance(value, str | bytes):
                text_length += len(value)
            elif isinstance(value, list | tuple | Mapping):
                if (value_count := value_count + len(value)) > MAX_VALUE_COUNT:
                    return f"they contain over {MAX_VALUE_COUNT:,} values"
                next_level += [*value, *value.values()] if isinstance(value, Mapping) else value
        if not (level := next_level):
            return _TEXT_TOO_LONG if text_length > MAX_TEXT_LENGTH else None
    return f"they are nested over {MAX_DEPTH} levels deep"
