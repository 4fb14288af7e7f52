"""The base types of the protocol: messages and operations.

To mypy a message is a `TypedDict`. At run time it is a plain `dict` subclass, because importing
`typing` and building the real classes would add about 14 ms to every start of the worker.
"""

from __future__ import annotations

__all__ = ["AbsolutePath", "Empty", "NulFreeText", "Operation", "TypedDict"]

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Generic, TypedDict, TypeVar

    RequestT = TypeVar("RequestT")
    ReplyT = TypeVar("ReplyT")
    AbsolutePath = str
    NulFreeText = str

    class _OperationBase(Generic[RequestT, ReplyT]): ...

else:
    RequestT = ReplyT = None

    class TypedDict(dict):
        __slots__ = ()

    class AbsolutePath(str):
        """In an annotation: the host rejects a value that is relative, too long or has a NUL."""

    class NulFreeText(str):
        """In an annotation: the host rejects a value that contains a NUL."""

    class _OperationBase:
        def __class_getitem__(cls, parameters):
            return cls


class Empty(TypedDict):
    """A request or a reply without fields."""


class Operation(_OperationBase[RequestT, ReplyT]):
    """Binds a name on the wire to its message types, so that mypy checks both ends against them.

    An operation that can block sets `in_executor` and gets a process to itself. Any other runs
    in the compartment's own process, one at a time.

    An operation that can create paths which no guard has authorized sets
    `creates_unchecked_paths`. The supervisor then checks the tree before and after each call.

    An operation that never changes a file sets `is_read_only`, and need not wait for a pull.
    """

    def __init__(
        self,
        name: str,
        request_type: type[RequestT],
        reply_type: type[ReplyT],
        *,
        in_executor: bool = False,
        creates_unchecked_paths: bool = False,
        is_read_only: bool = False,
    ) -> None:
        self.name = name
        self.request_type = request_type
        self.reply_type = reply_type
        self.in_executor = in_executor
        self.is_read_only = is_read_only
        self.creates_unchecked_paths = creates_unchecked_paths
