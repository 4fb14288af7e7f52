"""Assertions on shell commands in a sandbox."""

import errno
import os


async def run_successfully(seams, command, **options):
    """Run `command`, assert that it exits with 0, and return its result."""
    completed = await seams.shell.run(command, **options)
    assert completed.exit_code == 0, (command, completed)
    return completed


async def assert_fails_with(seams, command, *expected_errnos):
    """Run `command`, and assert that it fails and reports one of `expected_errnos`."""
    assert_failed_with(await seams.shell.run(command), *expected_errnos)


def assert_failed_with(completed, *expected_errnos):
    assert completed.exit_code, completed
    stderr = completed.stderr.decode().lower()
    assert any(_get_error_text(number) in stderr for number in expected_errnos), completed


def _get_error_text(error_number):
    """Return the part of the error's message that glibc and musl share."""
    return "cross-device link" if error_number == errno.EXDEV else os.strerror(error_number).lower()
