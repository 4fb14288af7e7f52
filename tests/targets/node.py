"""Installs third-party programs from npm."""

import shutil
import subprocess

from tests.targets.services import skip_or_fail

INSTALL_COMMAND = (
    "npm install --no-package-lock --ignore-scripts --no-audit --no-fund --no-update-notifier"
)


def install_npm_packages(directory):
    if not shutil.which("npm"):
        skip_or_fail("install Node.js 26 and npm")
    result = subprocess.run(
        [*INSTALL_COMMAND.split(), "--prefer-offline"],
        cwd=directory,
        capture_output=True,
        text=True,
    )
    if result.returncode:
        skip_or_fail(f"npm install failed in {directory}: {result.stderr}")
