"""The types of the values in a config or manifest file, and the functions that validate them.

Each type is a `type` alias, whose value is evaluated on first use. pydantic is therefore imported
only when a file is validated. Each function returns the value or raises `ValueError`.
"""

import math
import re
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, NoReturn

lazy from pydantic import AfterValidator, BeforeValidator, Field, GetPydanticSchema, ValidationInfo
lazy from pydantic.json_schema import SkipJsonSchema
lazy from pydantic_core import PydanticKnownError

VARIABLE_REFERENCE = r"^\$[{A-Z]"
VARIABLE_NOT_EXPANDED = "names a variable, and none is expanded. Write ~ for the home directory"

type RuleSyntax = Literal["path", "host", "command", "built-in"]
type RuleParsers = Mapping[RuleSyntax, Callable[[str], object]]
"""The validation context. The parsers are in `policies`, which this layer cannot import."""

type Text = Annotated[str, AfterValidator(check_text)]
type Name = Annotated[str, AfterValidator(check_name)]
type VariableName = Annotated[str, AfterValidator(check_variable_name)]
type VariablePattern = Annotated[str, AfterValidator(check_variable_pattern)]
type Variables = Annotated[Mapping[VariableName, Text], AfterValidator(check_variables)]
type LiteralPath = Annotated[str, AfterValidator(check_literal_path)]
type PathRuleText = Annotated[str, AfterValidator(check_path_pattern), _parse_as("path")]
type HostRuleText = Annotated[str, AfterValidator(check_name), _parse_as("host")]
type CommandRuleText = Annotated[
    str, AfterValidator(check_name), _parse_as("command"), AfterValidator(check_simple_command)
]
type BuiltInRuleName = Annotated[str, _parse_as("built-in")]

type Duration = Annotated[
    float, BeforeValidator(parse_duration, json_schema_input_type=float | str)
]
type Size = Annotated[int, BeforeValidator(parse_size, json_schema_input_type=int | str)]
type PositiveFloat = Annotated[float, Field(gt=0), BeforeValidator(check_not_boolean)]
type PositiveInt = Annotated[int, Field(gt=0), BeforeValidator(check_not_boolean)]
type Count = Annotated[int, Field(ge=0), BeforeValidator(check_not_boolean)]
type Port = Annotated[int, Field(gt=0, lt=65536), BeforeValidator(check_not_boolean)]

type SetByLoader[T] = Annotated[T, validate_as(Any), AfterValidator(_reject_key), SkipJsonSchema()]
"""A field that is not a key of the file."""

_SECONDS_PER_UNIT = {"ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
# A bare k, m or g is binary, as it is for Docker and ulimit.
_BYTES_PER_UNIT = {"b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in (("", 1024), ("i", 1024), ("ib", 1024), ("b", 1000))
}
_NUMBER_AND_UNIT = r"([0-9]*\.?[0-9]+) *([a-z]+) *"


def validate_as(file_type: Any) -> GetPydanticSchema:
    """Return the annotation for a field that a file writes as `file_type`."""
    return GetPydanticSchema(lambda _, handler: handler.generate_schema(file_type))


def check_not_blank[T](value: T) -> T:
    if isinstance(value, str) and not value.strip():
        raise ValueError("the value is empty")
    return value


def check_not_boolean[T](value: T) -> T:
    if isinstance(value, bool):  # pydantic would convert true to 1.
        raise ValueError(f"expected a number; found {str(value).lower()}")
    return value


def check_text(value: str) -> str:
    _reject_match(value, "\0", "contains a NUL character")
    return value


def check_name(value: str) -> str:
    check_not_blank(value)
    if not value.isprintable():
        raise ValueError(f"{value!r:.80} contains a line break or an invisible character")
    _reject_match(value, r"^ |(?<!\\) $", "has a leading or trailing space. Remove it")
    _reject_match(value, r"^[“”‘’„«]", "is in typographic quotes. Use ASCII quotes")
    return value


def check_variable_name(value: str) -> str:
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", value):
        # The message omits the value, which may be a secret that was pasted instead of its name.
        raise ValueError("expected the name of one variable: letters, digits and _")
    return value


def check_variable_pattern(value: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_.*?-]+", value):
        raise ValueError("expected the name of a variable, or a pattern such as VITE_*")
    return value


def check_variables(variables: Mapping[str, str]) -> Mapping[str, str]:
    for name, value in variables.items():
        if re.search(rf"\$\{{?{name}\b", value):
            raise ValueError(
                f"the value of {name} refers to ${name}, and no variable is expanded. "
                "List it under env.pass to forward the host's value, or modify it in shell.init"
            )
    return variables


def check_literal_path(value: str) -> str:
    _check_path(value)
    _reject_match(value, r"^!|\*", "is a pattern. This list takes literal paths, such as src")
    return value


def check_path_pattern(value: str) -> str:
    _check_path(value)
    for regex, problem in (
        ("^!", r"starts with !, but rules have no exceptions. For a file name, use \!"),
        ("^#", r"is a comment in gitignore syntax. For a file name, use \#"),
        (r"(?<!\\)\{.*,.*\}", "has braces, which gitignore syntax lacks. List each pattern"),
        (r"(?<!\\), ", r"looks like several patterns. List each one, or write \,"),
    ):
        _reject_match(value, regex, problem)
    return value


def check_simple_command(value: str) -> str:
    unquoted = re.sub(r"""\\.|"[^"]*"|'[^']*'""", "x", value)
    if re.search(r"[|&;<>()]|^\w+=", unquoted):
        raise ValueError(
            f"{value!r:.80} is not one simple command, so it would match nothing. "
            "Write a program and its arguments, as in git push, and list each command"
        )
    return value


def parse_duration(value: object) -> float:
    """Return the seconds in a number, or in text such as 1h30m."""
    expected = "seconds above 0, or a duration such as 30s, 10m or 1h30m"
    return _parse_quantity(value, _SECONDS_PER_UNIT, expected)


def parse_size(value: object) -> int:
    """Return the bytes in a number, or in text such as 2GiB."""
    size = int(_parse_quantity(value, _BYTES_PER_UNIT, "a size such as 512MiB or 2GiB"))
    if size < 1 << 20:
        raise ValueError(f"{size} bytes is less than 1MiB. Add a unit, as in 512MiB or 2GiB")
    return size


def _parse_quantity(value: object, units: Mapping[str, float], expected: str) -> float:
    text = str(value).strip().lower()
    if re.fullmatch(r"\+?[0-9]*\.?[0-9]+(e[-+]?[0-9]+)?", text[:50]):
        total = float(text)
    elif len(text) < 50 and re.fullmatch(f"({_NUMBER_AND_UNIT})+", text):
        terms = re.findall(_NUMBER_AND_UNIT, text)
        total = sum(float(number) * units.get(unit, math.nan) for number, unit in terms)
    else:
        total = math.nan
    if not 0 < total < 2**63:
        raise ValueError(f"expected {expected}; found {value!r:.80}")
    return total


def _check_path(value: str) -> None:
    check_name(value)
    _reject_match(value, VARIABLE_REFERENCE, VARIABLE_NOT_EXPANDED)
    _reject_match(value, r"\\\w", "uses a backslash as the path separator. Use /")
    _reject_match(value, r"^~[^/$]\w*/", "names another user's home. Write its absolute path")


def _reject_match(value: str, regex: str, problem: str) -> None:
    if re.search(regex, value):
        raise ValueError(f"{value!r:.80} {problem}")


def _reject_key(value: object) -> NoReturn:
    raise PydanticKnownError("unexpected_keyword_argument")


def _parse_as(syntax: RuleSyntax) -> AfterValidator:
    def check_syntax(value: str, info: ValidationInfo[RuleParsers | None]) -> str:
        if info.context:
            info.context[syntax](value)
        return value

    return AfterValidator(check_syntax)
