import signal
from pathlib import Path

import hypothesis
import pytest

import seamkit
from seamkit.providers.portable.fs.removal import remove_tree
from tests.targets import PLUGINS, TARGETS

pytest_plugins = PLUGINS

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.load_profile("seeded")

# A background job inherits SIGINT as ignored, and so would the programs that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(autouse=True)
def state_directory(tmp_path_factory, monkeypatch):
    """Isolate every test from the user's config, state directory and Docker daemon."""
    user = tmp_path_factory.mktemp("user")
    monkeypatch.setenv("SEAMKIT_STATE_DIR", str(user / "state"))
    monkeypatch.setenv("SEAMKIT_USER_CONFIG", str(user / "config.yaml"))
    (user / "config.json").write_text("{}")  # Without it, the SDK looks in the home directory.
    monkeypatch.setenv("DOCKER_CONFIG", str(user))
    monkeypatch.setenv("DOCKER_HOST", f"unix://{user}/docker.sock")
    yield user / "state"
    for record in (user / "state/copies").glob("*"):  # Every test target is on this machine.
        for entry in Path("/var/tmp").glob(f"seamkit-cache-*/{record.name}"):
            remove_tree(str(entry), force=True)


@pytest.fixture(autouse=True)
def isolate_current_directory(tmp_path_factory, monkeypatch):
    """Use an empty current directory, so that the default workspace is not this repository."""
    monkeypatch.chdir(tmp_path_factory.mktemp("cwd"))


@pytest.fixture(params=TARGETS)
def provider(request):
    return request.getfixturevalue(TARGETS[request.param])


@pytest.fixture
def workspace(tmp_path):
    path = tmp_path.resolve() / "workspace"
    path.mkdir()
    return path


@pytest.fixture
def config(workspace, provider):
    return {"workspace": str(workspace), "provider": provider}


@pytest.fixture
async def box(config):
    async with seamkit.open(config) as box:
        yield box
