"""Select the worker's Python: the image's own, or one that is mounted from a volume.

The worker is root and unconfined, so it must load nothing that a command could have changed.
"""

import json
import os
import platform
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import IO, NamedTuple

from docker.errors import APIError, NotFound

from seamkit.capabilities.errors import ProviderError
from seamkit.providers.docker import images, labels
from seamkit.providers.docker.daemon import Daemon, Json
from seamkit.providers.docker.mounts import build_volume_mount
from seamkit.providers.docker.settings import DEFAULT_DIRECTORY, DEFAULT_IMAGE, DockerSettings
from seamkit.providers.docker.temporary_containers import create_temporary_container, run_container
from seamkit.providers.docker.volumes import ensure_cache_volume
from seamkit.providers.portable.paths import is_within

MOUNT_POINT = "/.seamkit/python"
LIBRARY_DIRECTORY = f"{MOUNT_POINT}/shared"
MOUNTED_INTERPRETER_ARGV = [
    f"{LIBRARY_DIRECTORY}/ld.so",
    "--library-path",
    LIBRARY_DIRECTORY,
    f"{MOUNT_POINT}/bin/python3",
]

_interpreter_cache: dict[str, Interpreter] = {}


class UnusableInterpreterError(ProviderError):
    """The interpreter is missing, is older than 3.8, or lacks a required module."""


class _ProbeResult(NamedTuple):
    """Real paths in the image."""

    executable: str
    directory: str


@dataclass(frozen=True)
class Interpreter:
    """The field names are stored in container labels and in the cache file."""

    argv: list[str]
    volume: str | None = None
    volume_created: str | None = None
    directory: str = ""
    """The workspace's real path in the image."""

    @property
    def mounts(self) -> list[Json]:
        return [build_volume_mount(self.volume, MOUNT_POINT, read_only=True)] if self.volume else []


def get_loader_variables(image: Json) -> dict[str, str]:
    """Return the image's LD_* variables. They apply to commands, and are empty for the worker."""
    pairs = (entry.partition("=") for entry in image["Config"].get("Env") or ())
    return {name: value for name, _, value in pairs if name.startswith("LD_")}


def get_interpreter(
    daemon: Daemon, image: Json, settings: DockerSettings, state_directory: Path
) -> Interpreter:
    """Return the interpreter for `image`. Probing runs containers, so the result is cached."""
    relevant_settings = [
        settings.python,
        settings.python_image,
        settings.directory,
        settings.platform,
    ]
    key = labels.compute_digest(
        [daemon.address, image["Id"], relevant_settings, _get_script_arguments("probe")]
    )
    cache_path = state_directory / "docker" / "interpreters" / f"{key}.json"
    interpreter = _interpreter_cache.get(key) or _read_cache_file(cache_path)
    if not interpreter or not _is_available(daemon, interpreter):
        interpreter = _find_image_interpreter(
            daemon, image, settings
        ) or _create_mounted_interpreter(daemon, image, settings)
        cache_path.parent.mkdir(parents=True, exist_ok=True)
        cache_path.write_text(json.dumps(asdict(interpreter)))
    _interpreter_cache[key] = interpreter
    return interpreter


def _read_cache_file(cache_path: Path) -> Interpreter | None:
    with suppress(OSError, ValueError, TypeError):
        return Interpreter(**json.loads(cache_path.read_text()))
    return None


def _is_available(daemon: Daemon, interpreter: Interpreter) -> bool:
    """Return whether its volume, if any, is unchanged. `docker volume prune` can remove it."""
    if not interpreter.volume:
        return True
    with suppress(NotFound):
        return bool(
            daemon.api.inspect_volume(interpreter.volume)["CreatedAt"] == interpreter.volume_created
        )
    return False


def _find_image_interpreter(
    daemon: Daemon, image: Json, settings: DockerSettings
) -> Interpreter | None:
    candidate = Interpreter([settings.python or "python3"])
    try:
        result = _run_probe(daemon, image, candidate, settings)
    except UnusableInterpreterError as error:
        if not settings.python:
            return None
        raise ProviderError(
            f"provider.python: {settings.python} in {settings.image} is not Python 3.8 or later "
            f"with ctypes ({error}). Correct it, or unset it to have one mounted."
        ) from None
    if is_within(result.executable, result.directory) and not settings.python:
        return None
    return Interpreter([result.executable], directory=result.directory)


def _create_mounted_interpreter(
    daemon: Daemon, image: Json, settings: DockerSettings
) -> Interpreter:
    def verify_interpreter(interpreter: Interpreter) -> Interpreter:
        return replace(
            interpreter, directory=_run_probe(daemon, image, interpreter, settings).directory
        )

    is_same_architecture = (
        images.get_docker_architecture(platform.machine()) == image["Architecture"]
    )
    if sys.platform == "linux" and is_same_architecture and not settings.python_image:
        with suppress(subprocess.CalledProcessError, UnusableInterpreterError):
            cache_key = [sys.version, os.path.realpath(sys.executable), platform.machine()]
            return verify_interpreter(
                _install_in_volume(daemon, image, cache_key, _pack_host_python)
            )
    name = settings.python_image or DEFAULT_IMAGE
    try:
        python_image = images.ensure_image(daemon, name, settings)
        write_archive = partial(_pack_image_python, daemon, python_image, settings)
        return verify_interpreter(
            _install_in_volume(
                daemon, image, [python_image["Id"], settings.platform], write_archive
            )
        )
    except ProviderError as error:
        raise ProviderError(
            f"{settings.image} has no Python 3.8 or later, and mounting that of {name} failed "
            f"({error}). Set provider.python to a Python in the image, or provider.python_image "
            "to an image that has one."
        ) from None


def _install_in_volume(
    daemon: Daemon, image: Json, cache_key: object, write_archive: Callable[[IO[bytes]], None]
) -> Interpreter:
    def open_archive() -> IO[bytes]:
        with ExitStack() as on_error:
            file = on_error.enter_context(tempfile.TemporaryFile())
            write_archive(file)
            file.seek(0)
            on_error.pop_all()
        return file

    name = f"seamkit-python-{labels.compute_digest([cache_key, _get_script_arguments('bundle')])}"
    return Interpreter(
        MOUNTED_INTERPRETER_ARGV,
        name,
        ensure_cache_volume(daemon, name, image["Id"], open_archive)["CreatedAt"],
    )


def _pack_host_python(file: IO[bytes]) -> None:
    argv = [os.path.realpath(sys.executable), *_get_script_arguments("bundle")]
    subprocess.run(argv, stdout=file, stderr=subprocess.DEVNULL, check=True)


def _pack_image_python(
    daemon: Daemon, python_image: Json, settings: DockerSettings, file: IO[bytes]
) -> None:
    config = labels.build_container_config(
        python_image["Id"], ["python3", *_get_script_arguments("bundle")], {}
    )
    with create_temporary_container(daemon, config, platform=settings.platform) as container_id:
        try:
            stderr = run_container(daemon, container_id, file.write)
        except APIError as error:
            raise ProviderError(error.explanation) from error
        if daemon.api.wait(container_id)["StatusCode"]:
            raise ProviderError(stderr.rpartition("\n")[2])


def _run_probe(
    daemon: Daemon, image: Json, candidate: Interpreter, settings: DockerSettings
) -> _ProbeResult:
    """Run probe.py with `candidate` in `image`, or raise `UnusableInterpreterError`."""
    argv = [
        *candidate.argv,
        *_get_script_arguments("probe"),
        settings.directory or DEFAULT_DIRECTORY,
    ]
    host_config = {"Mounts": candidate.mounts, "AutoRemove": True, "CapDrop": ["ALL"]}
    config = labels.build_container_config(image["Id"], argv, host_config)
    config |= {"NetworkDisabled": True, "Env": [f"{name}=" for name in get_loader_variables(image)]}
    output = bytearray()
    with create_temporary_container(daemon, config, platform=settings.platform) as container_id:
        try:
            stderr = run_container(daemon, container_id, output.extend)
        except APIError as error:
            stderr = error.explanation or str(error)
    path, _, directory = output.decode(errors="replace").partition("\0")
    if not (path.startswith("/") and directory):
        raise UnusableInterpreterError(
            stderr.rpartition("\n")[2] or "the version is older than 3.8"
        )
    return _ProbeResult(path, directory)


@cache
def _get_script_arguments(name: str) -> list[str]:
    return ["-I", "-S", "-c", Path(__file__).with_name(f"{name}.py").read_text("utf-8")]
