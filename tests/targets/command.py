import os

import pytest


def build_openssh_command(settings):
    """Return the OpenSSH command that is equivalent to an `ssh` provider with `settings`."""
    return [
        *("ssh", "-T", "-F", os.devnull, "-p", str(settings["port"]), "-l", settings["user"]),
        *("-i", str(settings["key_file"]), "-o", f"UserKnownHostsFile={settings['known_hosts']}"),
        *("-o", "BatchMode=yes", "-o", "IdentityAgent=none"),
        *("-o", "KexAlgorithms=curve25519-sha256"),  # The default takes 0.1 s longer.
        settings["host"],
    ]


@pytest.fixture
def command_provider(ssh_provider):
    return {"type": "command", "argv": build_openssh_command(ssh_provider)}
