"""Fixtures that run a shell in place of the worker, so tests can inspect the container itself."""

import os
from dataclasses import dataclass, replace

import anyio
import pytest

from seamkit.capabilities.provider import Launch, Link
from seamkit.providers.docker import Docker

SHELL_ARGUMENTS = ("-I", "-S", "-c", "import os; os.execv('/bin/sh', ['sh'])")
END_MARKER = b"\0end\0"


@dataclass
class ShellContainer:
    provider: Docker
    launch: Launch
    link: Link

    async def run_shell(self, command):
        await self.link.send(f"({command}) 2>&1 </dev/null; printf '\\0end\\0'\n".encode())
        output = b""
        while not output.endswith(END_MARKER):
            data = await self.link.receive()
            assert data, await self.link.diagnose()
            output += data
        return output.removesuffix(END_MARKER).decode().strip()

    async def reconnect(self, **changes):
        launch = replace(self.launch, state=self.link.place.state, **changes)
        link, previous_link = await self.provider.connect(launch), self.link
        self.link = link
        await previous_link.aclose()

    async def release(self, ttl=None):
        await self.provider.release(replace(self.launch, state=self.link.place.state, ttl=ttl))

    async def close(self):
        await self.link.aclose()
        await self.release()


@pytest.fixture
def docker(docker_provider):
    return Docker(image=docker_provider["image"], host=docker_provider["host"], pull="never")


@pytest.fixture
def mounting_docker(docker):
    return replace(docker, mount=True)


@pytest.fixture
def mounted_config(docker_provider, workspace):
    return {"workspace": str(workspace), "provider": docker_provider | {"mount": True}}


@pytest.fixture
async def start_container(docker, derive_image, state_directory):
    """Depends on `derive_image`, so that containers are removed before their images."""
    containers = []

    async def start_container(provider=docker, **fields):
        launch = Launch(os.urandom(8).hex(), SHELL_ARGUMENTS, state_directory, **fields)
        containers.append(ShellContainer(provider, launch, await provider.connect(launch)))
        return containers[-1]

    yield start_container
    for container in containers:
        await container.close()


@pytest.fixture
def list_resources(docker_api):
    """Return a function that lists a sandbox's containers, images and volumes by name."""

    def list_resources(sandbox_id):
        names = [str(entry["Names"]) for entry in docker_api.containers(all=True)]
        names += [str(entry["RepoTags"]) for entry in docker_api.images(all=True)]
        names += [entry["Name"] for entry in docker_api.volumes()["Volumes"] or ()]
        return [name for name in names if sandbox_id in name]

    return list_resources


@pytest.fixture
def derive_image(docker, docker_api):
    """Return a factory of providers whose image has a command and Dockerfile lines applied."""
    image_names = []

    def derive_image(command="true", *changes, **settings):
        container = docker_api.create_container(
            docker.image, ["sh", "-c", command], network_disabled=True
        )
        docker_api.start(container)
        assert docker_api.wait(container)["StatusCode"] == 0
        image_names.append(f"seamkit-test-derived:{os.urandom(8).hex()}")
        docker_api.commit(container["Id"], *image_names[-1].split(":"), changes=list(changes))
        docker_api.remove_container(container)
        return replace(docker, image=image_names[-1], **settings)

    yield derive_image
    for name in image_names:
        docker_api.remove_image(name, force=True, noprune=True)


async def wait_until(condition):
    with anyio.fail_after(20):
        while not condition():
            await anyio.sleep(0.05)
