from contextlib import closing, suppress

import pytest

from seamkit.providers.docker import labels
from tests.targets.services import get_service_file, skip_or_fail


@pytest.fixture(scope="session")
def docker_host():
    return f"unix://{get_service_file('docker.sock')}"


@pytest.fixture(scope="session")
def docker_api(docker_host):
    """The SDK's low-level client, for the private daemon."""
    import docker

    with closing(docker.APIClient(docker_host, version="auto")) as api:
        yield api


def list_copy_volumes(docker_api, state_directory):
    """Return the cached copies of the sandboxes that use `state_directory`."""
    label = f"{labels.COPY}={labels.get_host_id(state_directory)}"
    return docker_api.volumes({"label": label})["Volumes"] or []


def remove_copy_volumes(docker_api, state_directory):
    for volume in list_copy_volumes(docker_api, state_directory):
        # A killed client leaves a stopped container.
        for container in docker_api.containers(all=True, filters={"volume": volume["Name"]}):
            docker_api.remove_container(container, v=True, force=True)
        with suppress(OSError):  # Another test's sandbox may have collected it.
            docker_api.remove_volume(volume["Name"])


@pytest.fixture
def provider_for_image(docker_host, docker_api, state_directory):
    def build_provider_config(image):
        if not docker_api.images(image, quiet=True):
            skip_or_fail(f"no image {image}: run `scripts/services start`")
        return {"type": "docker", "host": docker_host, "image": image, "pull": "never"}

    yield build_provider_config
    remove_copy_volumes(docker_api, state_directory)


@pytest.fixture
def docker_provider(provider_for_image):
    """Debian with bash, Python, git, curl and procps."""
    return provider_for_image("seamkit-test:python")


@pytest.fixture
def busybox_provider(provider_for_image):
    """No bash, no Python, no git, no C library."""
    return provider_for_image("seamkit-test:busybox")


@pytest.fixture
def toolchain_provider(provider_for_image):
    """Like `docker_provider`, plus gcc, make, pip, venv, pytest, node and npm."""
    return provider_for_image("seamkit-test:toolchain")
