import os
import pwd

import pytest

from tests.targets.services import get_service_file


@pytest.fixture
def ssh_provider():
    return {
        "type": "ssh",
        "host": "127.0.0.1",
        "port": int(get_service_file("ssh/port").read_text()),
        "user": pwd.getpwuid(os.getuid()).pw_name,
        "key_file": str(get_service_file("ssh/client_key")),
        "known_hosts": str(get_service_file("ssh/known_hosts")),
        "config_file": os.devnull,
    }
