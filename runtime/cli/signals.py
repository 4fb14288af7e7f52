"""Exit on a signal. A second signal must not interrupt closing, which syncs the workspace."""

import signal
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractContextManager

import anyio
import click

TERMINATION_SIGNALS = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM)


def open_signal_receiver(
    *numbers: signal.Signals,
) -> AbstractContextManager[AsyncIterator[signal.Signals]]:
    """Receive the signals `numbers`, except those that are already ignored, as under nohup."""
    return anyio.open_signal_receiver(
        *(number for number in numbers if signal.getsignal(number) != signal.SIG_IGN)
    )


async def run_until_signal[R](function: Callable[[], Awaitable[R]]) -> R:
    """Await `function`. On a termination signal, cancel it and exit with 128 + its number."""
    signal_number = 0

    async def cancel_on_signal(signals: AsyncIterator[signal.Signals]) -> None:
        nonlocal signal_number
        signal_number = await anext(signals)
        tasks.cancel_scope.cancel()

    with open_signal_receiver(*TERMINATION_SIGNALS) as signals:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(cancel_on_signal, signals)
            result = await function()
            tasks.cancel_scope.cancel()
    if signal_number:
        raise click.exceptions.Exit(128 + signal_number)
    return result
