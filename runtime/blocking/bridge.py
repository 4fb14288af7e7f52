"""Converts async methods to blocking ones, and preserves their signatures for type checkers."""

import functools
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import Any, Concatenate

from anyio.from_thread import BlockingPortal

from seamkit.capabilities.errors import ProviderError

_EXHAUSTED = sentinel("_EXHAUSTED")


class BlockingWrapper[Inner]:
    """Wraps `inner`, whose methods must run on the event loop of `portal`."""

    def __init__(self, portal: BlockingPortal, inner: Inner) -> None:
        self.portal, self.inner = portal, inner

    def run_on_loop[R](self, function: Callable[[], Awaitable[R]]) -> R:
        try:
            future = self.portal.start_task_soon(function)
        except RuntimeError as error:
            if "not running" not in str(error):
                raise
            raise ProviderError("the sandbox is closed") from None
        try:
            return future.result()
        finally:
            future.cancel()  # On KeyboardInterrupt, the command must not keep running.

    def iterate_on_loop[R](self, items: AsyncIterator[R]) -> Iterator[R]:
        async def get_next_item() -> Any:
            async for item in items:
                return item
            return _EXHAUSTED

        while (item := self.run_on_loop(get_next_item)) is not _EXHAUSTED:
            yield item


def make_blocking[**P, R](
    method: Callable[Concatenate[Any, P], Awaitable[R]],
) -> Callable[Concatenate[Any, P], R]:
    @functools.wraps(method)
    def call(self: BlockingWrapper[Any], /, *args: P.args, **kwargs: P.kwargs) -> R:
        bound_method: Callable[P, Awaitable[R]] = getattr(self.inner, method.__name__)
        return self.run_on_loop(functools.partial(bound_method, *args, **kwargs))

    return call


def make_blocking_factory[R, Wrapper, **P](
    wrap_result: Callable[[BlockingPortal, R], Wrapper],
    method: Callable[Concatenate[Any, P], Awaitable[R]],
) -> Callable[Concatenate[Any, P], Wrapper]:
    """Like `make_blocking`, for a method that returns another async object."""
    blocking_method = make_blocking(method)

    @functools.wraps(method)
    def call(self: BlockingWrapper[Any], /, *args: P.args, **kwargs: P.kwargs) -> Wrapper:
        return wrap_result(self.portal, blocking_method(self, *args, **kwargs))

    return call
