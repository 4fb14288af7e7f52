"""Pull images, and run the `setup` commands on them."""

import threading
from collections import defaultdict
from collections.abc import Iterable
from contextlib import closing, suppress

from anyio.from_thread import check_cancelled
from docker.errors import APIError, NotFound
lazy from tqdm import tqdm

from seamkit.capabilities.errors import ProviderError
from seamkit.providers.docker import labels
from seamkit.providers.docker.daemon import Daemon, Json
from seamkit.providers.docker.link import Demultiplexer
from seamkit.providers.docker.settings import DockerSettings
from seamkit.providers.docker.temporary_containers import create_temporary_container, stream_stdout

SETUP_REPOSITORY = "seamkit-setup"
MAX_ERROR_OUTPUT_LENGTH = 2000
SETUP_WRAPPER_SCRIPT = (
    "exec 3<&0 4>&1 </dev/null >&2; ( (trap '' TERM; read -r _ <&3; kill -KILL 0) & trap : TERM; "
    '/bin/sh -c "$1" 3<&- 4>&- && { echo 0 >&4; wait; } || echo $? >&4 ); exit'
)
"""Prints the command's exit status and, after a success, waits for the commit. It exits when stdin
closes, so a killed client leaves no container. It uses a subshell because a process in a container
cannot kill PID 1."""

preparation_locks: defaultdict[str, threading.RLock] = defaultdict(threading.RLock)
"""By image name, so that sandboxes which open together prepare an image once."""


def ensure_image(daemon: Daemon, name: str, settings: DockerSettings) -> Json:
    if settings.pull != "always" and (image := _find_local_image(daemon, name, settings.platform)):
        return image
    if settings.pull == "never":
        raise ProviderError(
            f"Docker at {daemon.address} has no image {name}"
            f"{f' for {settings.platform}' if settings.platform else ''}, and provider.pull is "
            "never. Pull or build it, or set provider.pull to missing."
        )
    try:
        _wait_for_pull(
            name, daemon.api.pull(name, stream=True, decode=True, platform=settings.platform)
        )
    except APIError as error:
        raise _create_pull_error(name, error.explanation or str(error)) from error
    return daemon.inspect_image(name, settings.platform)


def _find_local_image(daemon: Daemon, name: str, platform: str | None = None) -> Json | None:
    with suppress(NotFound):
        image = daemon.inspect_image(name, platform)
        if not platform or image["Architecture"] in map(
            get_docker_architecture, platform.split("/")
        ):
            return image
    return None


def get_docker_architecture(machine: str) -> str:
    """Return Docker's name for a `platform.machine()` value."""
    return {"x86_64": "amd64", "aarch64": "arm64"}.get(machine, machine)


def _wait_for_pull(name: str, events: Iterable[Json]) -> None:
    downloaded_bytes: dict[str, int] = {}
    total_bytes: dict[str, int] = {}
    with tqdm(desc=f"Pulling {name}", unit="B", unit_scale=True, leave=False, disable=None) as bar:
        for event in events:
            check_cancelled()
            if error := event.get("errorDetail", {}).get("message") or event.get("error"):
                raise _create_pull_error(name, error)
            if event.get("status") == "Downloading" and (progress := event.get("progressDetail")):
                downloaded_bytes[event["id"]] = progress.get("current", 0)
                total_bytes[event["id"]] = progress.get("total", 0)
                bar.total = sum(total_bytes.values())
                bar.update(sum(downloaded_bytes.values()) - bar.n)


def _create_pull_error(name: str, reason: str) -> ProviderError:
    return ProviderError(
        f"Cannot pull the image {name}: {reason.rstrip('.')}. "
        "Check its name and tag, and run `docker login` if it is private."
    )


def apply_setup(daemon: Daemon, image: Json, settings: DockerSettings) -> Json:
    """Return `image` after `settings.setup`. Each step is cached, like a line of a Dockerfile."""
    for command in settings.setup:
        tag = labels.compute_digest([image["Id"], settings.platform, command])
        cached_image = _find_local_image(daemon, f"{SETUP_REPOSITORY}:{tag}")
        image = cached_image or _run_setup_command(daemon, image, command, tag, settings.platform)
    return image


def _run_setup_command(
    daemon: Daemon, image: Json, command: str, tag: str, platform: str | None
) -> Json:
    argv = ["/bin/sh", "-c", SETUP_WRAPPER_SCRIPT, "sh", command]
    host_config = {"NetworkMode": "default", "AutoRemove": True}
    config = labels.build_container_config(image["Id"], argv, host_config)
    config["WorkingDir"] = image["Config"].get("WorkingDir")
    image_config = {"WorkingDir": config["WorkingDir"], "Labels": {labels.CACHE: "1"}}
    demultiplexer, exit_status = Demultiplexer(), b""
    with (
        create_temporary_container(daemon, config, platform=platform) as container_id,
        closing(stream_stdout(daemon, container_id, demultiplexer)) as stdout,
    ):
        for data in stdout:
            if (exit_status := exit_status + data) == b"0\n":
                committed = daemon.api.commit(
                    container_id, SETUP_REPOSITORY, tag, conf=image_config
                )
                return daemon.inspect_image(committed["Id"])
    outcome = f"failed with exit code {int(exit_status)}" if exit_status else "was killed"
    raise ProviderError(
        f"provider.setup: `{command}` {outcome}. End of its output:\n"
        f"{demultiplexer.stderr[-MAX_ERROR_OUTPUT_LENGTH:]}"
    )
