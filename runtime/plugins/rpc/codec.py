"""Serializes a value as tagged JSON, followed by the raw bytes that the JSON refers to.

Only the data types listed here can be decoded, so decoding runs none of the sender's code.
"""

import dataclasses
import io
import json
import os
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from seamkit.capabilities import errors, fs, llm
from seamkit.capabilities.errors import InvalidArgument, SeamkitError
from seamkit.capabilities.shell import JobOutput
from seamkit.capabilities.subprocess import Completed, Output
from seamkit.capabilities.tools import Image, ToolResult
from seamkit.plugins.rpc import messages

MAX_INLINE_TEXT_LENGTH = 4096
"""A longer string is sent as raw bytes, which avoids JSON escaping."""

_DATACLASSES: tuple[Any, ...] = (
    *(fs.FileInfo, fs.Page, fs.WriteResult, fs.EditResult, fs.Match),
    *(llm.Message, llm.ToolCall, llm.ToolSpec, llm.Reply, llm.Usage, llm.Delta, llm.Retry),
    *(Completed, Output, JobOutput, Image, ToolResult),
    *(messages.Initialize, messages.CallTool, messages.InvokeCallback, messages.JobExited),
    *(messages.CallMethod, messages.EndOfStream),
)
_DATACLASSES_BY_NAME = {cls.__name__: cls for cls in _DATACLASSES}
_FIELD_NAMES = {cls: [field.name for field in dataclasses.fields(cls)] for cls in _DATACLASSES}
_ERRORS_BY_NAME = {
    name: cls
    for name, cls in {**vars(errors), **vars(llm)}.items()
    if isinstance(cls, type) and issubclass(cls, SeamkitError)
}
_ERROR_ATTRIBUTES = ("rule", "retry_after", "filename")
_SCALAR_TYPES = (str, int, float, type(None))


class EncodedValue(NamedTuple):
    json_bytes: bytes
    buffers: list[bytes]


def encode_value(value: object) -> EncodedValue:
    """Raise `InvalidArgument` if `value` contains an unsupported type."""
    buffers: list[bytes] = []
    return EncodedValue(json.dumps(_encode_node(value, buffers)).encode(), buffers)


def decode_value(payload: bytes, json_size: int) -> Any:
    """Raise `ValueError` if `payload`, the JSON followed by the buffers, is malformed."""
    data = io.BytesIO(payload)
    try:
        return _decode_node(json.loads(data.read(json_size).decode()), data)
    except (TypeError, LookupError, OverflowError, RecursionError) as error:
        raise ValueError(f"invalid message: {error!r}") from None


def _encode_node(value: Any, buffers: list[bytes]) -> Any:
    if isinstance(value, _SCALAR_TYPES):
        if isinstance(value, str) and len(value) > MAX_INLINE_TEXT_LENGTH:
            buffers.append(value.encode(errors="surrogatepass"))
            return ["text", len(buffers[-1])]
        return value
    if isinstance(value, bytes | bytearray | memoryview):
        buffers.append(bytes(value))
        return ["bytes", len(buffers[-1])]
    tag, children = _split_composite(value)
    return [tag, *[_encode_node(child, buffers) for child in children]]


def _split_composite(value: Any) -> tuple[str, Iterable[Any]]:
    """Return the tag and the children of `value`."""
    cls = type(value)
    if (field_names := _FIELD_NAMES.get(cls)) is not None:
        return cls.__name__, [getattr(value, name) for name in field_names]
    if isinstance(value, fs.ResultList):
        return "found", (value.truncated, value.skipped, *value)
    if isinstance(value, list | tuple):
        return "list" if isinstance(value, list) else "tuple", value
    if isinstance(value, Mapping):
        return "dict", [child for item in value.items() for child in item]
    if isinstance(value, SeamkitError):
        error_class = next(base for base in cls.__mro__ if base in _ERRORS_BY_NAME.values())
        attributes = {
            name: attribute
            for name in _ERROR_ATTRIBUTES
            if isinstance(attribute := getattr(value, name, None), str | int | float)
        }
        args = [arg if isinstance(arg, _SCALAR_TYPES) else str(arg) for arg in value.args]
        return "error", (error_class.__name__, args, attributes)
    if isinstance(value, os.PathLike):
        return "path", [os.fspath(value)]
    raise InvalidArgument(f"a {cls.__name__} cannot be sent to or from a confined plugin")


def _decode_node(node: Any, data: io.BytesIO) -> Any:
    if not isinstance(node, list):
        if isinstance(node, dict):
            raise ValueError("invalid message: an untagged JSON object")
        return node
    match node[0], [_decode_node(child, data) for child in node[1:]]:
        case "list", items:
            return items
        case "tuple", items:
            return tuple(items)
        case "dict", items:
            return dict(zip(items[::2], items[1::2], strict=True))
        case "bytes", [size]:
            return data.read(size)
        case "text", [size]:
            return data.read(size).decode(errors="surrogatepass")
        case "path", [path]:
            return path
        case "found", [truncated, skipped, *items]:
            results = fs.ResultList(items)
            results.truncated, results.skipped = truncated, skipped
            return results
        case "error", [name, args, dict(attributes)]:
            if not all(isinstance(item, _SCALAR_TYPES) for item in (*args, *attributes.values())):
                raise ValueError("invalid message: an error contains a non-scalar value")
            error = _ERRORS_BY_NAME[name](*args)
            for attribute in attributes.keys() & _ERROR_ATTRIBUTES:
                setattr(error, attribute, attributes[attribute])
            return error
        case tag, fields:
            return _DATACLASSES_BY_NAME[tag](*fields)
