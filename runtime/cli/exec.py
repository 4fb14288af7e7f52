"""The `seamkit exec` command."""

import os
import signal
import sys
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, nullcontext, suppress

import anyio
import click

from seamkit.capabilities.errors import FileError, NotFound, SeamkitError
from seamkit.capabilities.guards import Answer, Approver, Question
from seamkit.capabilities.subprocess import Completed, Process, Subprocess
from seamkit.cli import stdio
from seamkit.cli.options import config_options, create_terminal_approver
from seamkit.cli.output import print_diagnostic
from seamkit.cli.signals import TERMINATION_SIGNALS, open_signal_receiver
from seamkit.config import Config
from seamkit.core import sandbox
from seamkit.policies.approval import TerminalApprover
from seamkit.providers.client.worker_client import LoggedNotice

_FORWARDED_SIGNALS = (*TERMINATION_SIGNALS, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)


@click.command("exec", context_settings={"allow_interspersed_args": False})
@config_options
@click.option(
    "--timeout",
    type=click.FloatRange(0, min_open=True),
    metavar="SECONDS",
    help="Kill it after this time. policy.limits.timeout, if set, is the default and maximum.",
)
@click.argument("argv", nargs=-1, required=True)
def command(config: Config, timeout: float | None, argv: tuple[str, ...]) -> None:
    """Run a program in the sandbox, with this command's stdin, stdout, stderr and signals.

    The exit code is the program's, or 124 if it timed out, 125 if the sandbox failed, 126 if it
    was denied or cannot be run, 127 if it was not found.

    \b
      seamkit exec -- pytest -x
      seamkit exec -- bash -c 'make 2>&1 | tail'
    """
    timeouts = filter(None, (timeout, config.policy.limits.max_timeout))
    sys.exit(anyio.run(_run_program, config, argv, min(timeouts, default=None)))


async def _run_program(config: Config, argv: tuple[str, ...], timeout: float | None) -> int:
    stdin = stdio.Stdin()
    approver = create_terminal_approver()
    sandbox_context = sandbox.open(
        config, approver=approver and _with_stdin_paused(stdin, approver)
    )
    async with AsyncExitStack() as exit_stack, sandbox_context as box:
        is_interactive = stdio.is_interactive()
        try:
            process = await _spawn_program(box.subprocess, argv, timeout, is_interactive)
        except FileError as error:
            hint = ". For a command line, use: bash -c '...'" if " " in argv[0] else ""
            print_diagnostic(f"cannot run {argv[0]}: {error.strerror or error}{hint}")
            return 127 if isinstance(error, NotFound) else 126
        signals = exit_stack.enter_context(
            open_signal_receiver(*_FORWARDED_SIGNALS, *[signal.SIGWINCH] * is_interactive)
        )
        async with process:
            with stdin.raw_mode() if is_interactive else nullcontext():
                result = await _relay_until_exit(process, stdin, signals)
        for notice in result.notes:
            if not isinstance(notice, LoggedNotice):
                print_diagnostic(notice, "yellow")
        if result.timed_out:
            print_diagnostic(f"timed out after {timeout:g} s")
        return 124 if result.timed_out else result.status


async def _spawn_program(
    subprocess: Subprocess, argv: tuple[str, ...], timeout: float | None, is_interactive: bool
) -> Process:
    if not is_interactive:
        return await subprocess.spawn(argv, timeout=timeout)
    env = {name: os.environ[name] for name in ("TERM", "COLORTERM") if name in os.environ}
    return await subprocess.spawn(argv, timeout=timeout, env=env, pty=stdio.get_terminal_size())


async def _relay_until_exit(
    process: Process, stdin: stdio.Stdin, signals: AsyncIterator[signal.Signals]
) -> Completed:
    # A background job that reads the terminal then gets end of file instead of being stopped.
    signal.signal(signal.SIGTTIN, signal.SIG_IGN)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(_forward_input, stdin, process)
        tasks.start_soon(_forward_signals, signals, process)
        async for output in process.output():
            await stdio.write_all(1 if output.stream == "stdout" else 2, output.data)
        result = await process.wait()
        tasks.cancel_scope.cancel()
    return result


async def _forward_input(stdin: stdio.Stdin, process: Process) -> None:
    # The program need not read its input. A lost connection is reported by `process.output`.
    with suppress(SeamkitError):
        while data := await stdin.read():
            await process.write(data)
        await process.close_stdin()


async def _forward_signals(signals: AsyncIterator[signal.Signals], process: Process) -> None:
    async for number in signals:
        with suppress(SeamkitError):  # The process has already exited.
            if number == signal.SIGWINCH:
                await process.resize(*stdio.get_terminal_size())
            else:
                await process.send_signal(number)


def _with_stdin_paused(stdin: stdio.Stdin, approver: TerminalApprover) -> Approver:
    """Wrap `approver`, so that the user's answer is not forwarded to the program."""

    async def ask_user(question: Question) -> Answer:
        async with stdin.pause_reading():
            return await approver(question)

    return ask_user
