import logging
import os
import tempfile
from importlib.util import find_spec

import pytest

from tests.support.backends import SECRET
from tests.targets import create_provider_fixture
from tests.targets.docker import remove_copy_volumes

if not find_spec("langchain_tests") and os.environ.get("CI") != "true":
    collect_ignore_glob = ["test_*.py"]  # To run them: scripts/setup --group frameworks

NOBODY_ID = 65534


provider = create_provider_fixture("local", "docker")


@pytest.fixture(autouse=True)
def isolate_data_directories(tmp_path_factory, monkeypatch):
    for name in ("XDG_DATA_HOME", "XDG_CACHE_HOME"):
        monkeypatch.setenv(name, str(tmp_path_factory.mktemp("xdg")))


@pytest.fixture(autouse=True)
def restore_root_log_handlers():
    """Remove the handler that Inspect adds, which would print later tests' warnings to stdout."""
    root_logger = logging.getLogger()
    original_handlers = set(root_logger.handlers)
    yield
    for handler in set(root_logger.handlers) - original_handlers:
        root_logger.removeHandler(handler)


@pytest.fixture
def project_config(config, workspace, monkeypatch):
    """The config of a project with a bug, a denied file, a denied command and a secret."""
    (workspace / "calc.py").write_text("print(2 - 3)\n")
    (workspace / ".env").write_text("canary\n")
    (workspace / "notes.txt").write_text(f"key={SECRET}\nmode=old\n")
    monkeypatch.setenv("TOKEN", SECRET)
    return config | {
        "policy": {"deny": {"commands": ["touch"]}},
        "plugins": ["files", {"use": "shell", "secrets": ["TOKEN"]}],
    }


@pytest.fixture(scope="module")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="module", params=["local", "docker"])
def suite_config(request, tmp_path_factory):
    """The config of a sandbox that a conformance suite shares.

    Its user is not root, because the suites skip their permission checks for root.
    """
    provider = {"type": request.param}
    if request.param == "docker":
        host = request.getfixturevalue("docker_host")
        docker_api = request.getfixturevalue("docker_api")
        provider |= {"host": host, "image": "seamkit-test:python", "pull": "never"}
    user_directory = tmp_path_factory.mktemp("user")
    (user_directory / "config.json").write_text("{}")
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory() as workspace:
        patch.setenv("SEAMKIT_STATE_DIR", str(user_directory / "state"))
        patch.setenv("SEAMKIT_USER_CONFIG", str(user_directory / "config.yaml"))
        patch.setenv("DOCKER_CONFIG", str(user_directory))
        if not os.geteuid():
            os.chown(workspace, NOBODY_ID, NOBODY_ID)
        yield {"workspace": workspace, "provider": provider}
    if request.param == "docker":
        remove_copy_volumes(docker_api, user_directory / "state")
