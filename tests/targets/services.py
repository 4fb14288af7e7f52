"""Locates the services that `scripts/services` started."""

import os
from pathlib import Path

import pytest


def skip_or_fail(reason):
    """Skip the test because a backend is missing. In CI, where all are required, fail it."""
    if os.environ.get("CI") == "true":
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)


def get_service_file(name):
    directory = os.environ.get("SEAMKIT_TEST_SERVICES")
    if not directory:
        skip_or_fail("no services: run `scripts/services start DIR`, set SEAMKIT_TEST_SERVICES=DIR")
    path = Path(directory).absolute() / name
    if not os.access(path, os.R_OK):
        skip_or_fail(f"cannot read {path}: run `scripts/services start {directory}`")
    return path


@pytest.fixture(scope="session")
def old_python():
    """The oldest Python that the worker supports."""
    return os.environ.get("SEAMKIT_TEST_OLD_PYTHON") or skip_or_fail(
        "set SEAMKIT_TEST_OLD_PYTHON to a Python 3.8"
    )
