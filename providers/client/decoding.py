"""The one decoder for what the worker sends. The worker is untrusted, so every field is checked."""

import enum
import types
from collections.abc import Callable, Sequence
from functools import cache
from operator import itemgetter
from typing import Any, Literal, TypeAliasType, get_args, get_origin, get_type_hints

from seamkit.capabilities.errors import ProviderError
from seamkit.providers.portable.protocol.base import AbsolutePath, NulFreeText

MAX_PATH_LENGTH = 4096
MIN_COLUMNAR_ROW_COUNT = 8
"""A list of at least this many rows is checked a field at a time, without a call per row."""

type _Decoder = Callable[[Any], Any]


class ProtocolError(ProviderError):
    """The worker sent a value that the protocol does not allow."""

    def __init__(self, value: object, expected: str) -> None:
        super().__init__(f"the worker broke the protocol: got {value!r:.200}; expected {expected}")


def decode[T](message_type: type[T], value: object) -> T:
    """Return the JSON `value` as a `message_type`, or raise `ProtocolError`.

    `value` is never modified. The result may share the parts of it that need no conversion.
    """
    decoded: T = _build_decoder(message_type)(value)  # type: ignore[arg-type]
    return decoded


@cache
def _build_decoder(annotation: Any) -> _Decoder:
    origin, parameters = get_origin(annotation), get_args(annotation)
    if isinstance(annotation, TypeAliasType):
        return _build_decoder(annotation.__value__)
    if scalar_types := _get_scalar_types(annotation):
        return _build_scalar_decoder(scalar_types, annotation)
    if annotation is AbsolutePath:
        return _decode_absolute_path
    if annotation is NulFreeText:
        return _decode_nul_free_text
    if origin is Literal:
        return _build_choice_decoder({choice: choice for choice in parameters})
    if origin is types.UnionType:
        return _build_union_decoder(annotation)
    if origin is list:
        return _build_list_decoder(*parameters)
    if origin is tuple:
        return _build_tuple_decoder(parameters)
    if origin is dict:
        return _build_dict_decoder(*parameters)
    if issubclass(annotation, enum.Enum):
        return _build_choice_decoder({member.value: member for member in annotation})
    if issubclass(annotation, dict):
        return _build_message_decoder(annotation)
    raise TypeError(f"a message field cannot have the type {annotation}")


def _get_scalar_types(annotation: Any) -> frozenset[type]:
    """Return the allowed types if a type check is all that `annotation` needs, or an empty set."""
    if annotation in (bool, int, str, types.NoneType):
        return frozenset({annotation})
    if annotation is float:
        return frozenset({float, int})
    if get_origin(annotation) is types.UnionType:
        member_types = list(map(_get_scalar_types, get_args(annotation)))
        if all(member_types):
            return frozenset().union(*member_types)
    return frozenset()


@cache
def _get_field_types(message_type: type) -> dict[str, Any]:
    # Message modules import `Literal` for mypy only, because the worker loads them too.
    return get_type_hints(message_type, localns={"Literal": Literal})


def _build_scalar_decoder(allowed_types: frozenset[type], annotation: Any) -> _Decoder:
    def decode_scalar(value: Any) -> Any:
        if type(value) not in allowed_types:
            raise ProtocolError(
                value, annotation.__name__ if type(annotation) is type else annotation
            )
        return value

    return decode_scalar


def _decode_absolute_path(value: Any) -> str:
    # A resolved path can be longer than the longest path that a call accepts.
    is_path = type(value) is str and value.startswith("/") and "\0" not in value
    if not is_path or len(value) > 2 * MAX_PATH_LENGTH:
        raise ProtocolError(value, "an absolute path")
    return str(value)


def _decode_nul_free_text(value: Any) -> str:
    if type(value) is not str or "\0" in value:
        raise ProtocolError(value, "a string without NUL")
    return value


def _build_choice_decoder(choices: dict[str, Any]) -> _Decoder:
    def decode_choice(value: Any) -> Any:
        if type(value) is not str or value not in choices:
            raise ProtocolError(value, f"one of {', '.join(choices)}")
        return choices[value]

    return decode_choice


def _build_union_decoder(annotation: Any) -> _Decoder:
    members = get_args(annotation)
    is_optional = types.NoneType in members
    decoders = [_build_decoder(member) for member in members if member is not types.NoneType]

    def decode_union(value: Any) -> Any:
        if value is None and is_optional:
            return None
        for decode_member in decoders:
            try:
                return decode_member(value)
            except ProtocolError:
                continue
        raise ProtocolError(value, str(annotation))

    return decode_union


def _build_list_decoder(item_type: Any) -> _Decoder:
    decode_item, decode_column = _build_decoder(item_type), _build_column_decoder(item_type)

    def decode_list(value: Any) -> list[Any]:
        if type(value) is not list:
            raise ProtocolError(value, "a list")
        if len(value) < MIN_COLUMNAR_ROW_COUNT:
            return list(map(decode_item, value))
        return list(decode_column(value))

    return decode_list


def _build_tuple_decoder(item_types: tuple[Any, ...]) -> _Decoder:
    decoders = list(map(_build_decoder, item_types))

    def decode_tuple(value: Any) -> tuple[Any, ...]:
        if type(value) is not list or len(value) != len(decoders):
            raise ProtocolError(value, f"a list of {len(decoders)} items")
        return tuple([decode_item(item) for decode_item, item in zip(decoders, value, strict=True)])

    return decode_tuple


def _build_dict_decoder(key_type: Any, item_type: Any) -> _Decoder:
    decode_keys, decode_items = _build_column_decoder(key_type), _build_column_decoder(item_type)

    def decode_dict(value: Any) -> dict[Any, Any]:
        if type(value) is not dict:
            raise ProtocolError(value, "an object")
        if not value:
            return {}
        keys, items = decode_keys(list(value)), decode_items(list(value.values()))
        return dict(zip(keys, items, strict=True))

    return decode_dict


def _build_message_decoder(message_type: type) -> _Decoder:
    field_types = _get_field_types(message_type)
    field_names = field_types.keys()
    fields = [
        (name, _get_scalar_types(field_type), _build_decoder(field_type))
        for name, field_type in field_types.items()
    ]

    def decode_message(value: Any) -> dict[str, Any]:
        if type(value) is not dict or value.keys() != field_names:
            raise ProtocolError(value, f"the fields of {message_type.__name__}")
        message = value.copy()
        for name, scalar_types, decode_field in fields:
            if type(value[name]) not in scalar_types:
                message[name] = decode_field(value[name])
        return message

    return decode_message


type _ColumnDecoder = Callable[[Sequence[Any]], Sequence[Any]]


def _build_column_decoder(annotation: Any) -> _ColumnDecoder:
    """Build a decoder for a non-empty sequence of values of one type.

    It returns that same sequence if no value needs conversion. Wherever a bulk check fails or
    does not apply, the values are decoded one by one, which also produces the error.
    """
    decode_item = _build_decoder(annotation)

    def decode_each(values: Sequence[Any]) -> Sequence[Any]:
        return list(map(decode_item, values))

    origin, parameters = get_origin(annotation), get_args(annotation)
    if scalar_types := _get_scalar_types(annotation):
        return lambda values: values if _have_types(values, scalar_types) else decode_each(values)
    if origin is Literal:
        choices = frozenset(parameters)
        return lambda values: (
            values if _have_types(values, {str}) and choices >= set(values) else decode_each(values)
        )
    if annotation is AbsolutePath:
        return lambda paths: paths if _are_absolute_paths(paths) else decode_each(paths)
    if origin is tuple:
        return _build_tuple_column_decoder(parameters, decode_each)
    if isinstance(annotation, type) and issubclass(annotation, dict):
        return _build_message_column_decoder(annotation, decode_each)
    return decode_each


def _have_types(values: Sequence[Any], allowed_types: frozenset[type] | set[type]) -> bool:
    return allowed_types.issuperset(map(type, values))


def _are_absolute_paths(values: Sequence[Any]) -> bool:
    return (
        _have_types(values, {str})
        and set(map(itemgetter(slice(1)), values)) == {"/"}
        and max(map(len, values)) <= 2 * MAX_PATH_LENGTH
        and "\0" not in "".join(values)
    )


def _build_tuple_column_decoder(
    item_types: tuple[Any, ...], decode_each: _ColumnDecoder
) -> _ColumnDecoder:
    decoders = list(map(_build_column_decoder, item_types))

    def decode_rows(rows: Sequence[Any]) -> Sequence[Any]:
        if not _have_types(rows, {list}) or set(map(len, rows)) != {len(decoders)}:
            return decode_each(rows)
        columns = zip(decoders, zip(*rows, strict=True), strict=True)
        return list(zip(*[decode_column(column) for decode_column, column in columns], strict=True))

    return decode_rows


def _build_message_column_decoder(
    message_type: type, decode_each: _ColumnDecoder
) -> _ColumnDecoder:
    decoders = {
        name: _build_column_decoder(field_type)
        for name, field_type in _get_field_types(message_type).items()
    }

    def decode_rows(rows: Sequence[Any]) -> Sequence[Any]:
        if not _have_types(rows, {dict}) or set(map(len, rows)) != {len(decoders)}:
            return decode_each(rows)
        try:
            columns = {name: list(map(itemgetter(name), rows)) for name in decoders}
        except KeyError:
            return decode_each(rows)
        decoded_rows = rows
        for name, column in columns.items():
            decoded_column = decoders[name](column)
            if decoded_column is not column:
                if decoded_rows is rows:
                    decoded_rows = list(map(dict.copy, rows))
                for row, item in zip(decoded_rows, decoded_column, strict=True):
                    row[name] = item
        return decoded_rows

    return decode_rows
