"""Start a sandbox's container: a new one, a stopped one, or a replacement with other mounts."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import replace

from docker.errors import APIError

from seamkit.capabilities.errors import ProviderError
from seamkit.capabilities.provider import Launch
from seamkit.providers.docker import (
    copy_volumes,
    direct_socket,
    host_mounts,
    images,
    inventory,
    labels,
    persistence,
)
from seamkit.providers.docker.container_spec import ContainerSpec, ImageOrigin
from seamkit.providers.docker.daemon import Daemon, Json, connect_daemon
from seamkit.providers.docker.direct_socket import SOCKET_NAME, DirectSocket
from seamkit.providers.docker.interpreter import get_interpreter, get_loader_variables
from seamkit.providers.docker.link import ContainerLink
from seamkit.providers.docker.mounted_directories import HostDirectory
from seamkit.providers.docker.settings import DockerSettings

MAX_RETRIES = 5


class MountSourceChangedError(ProviderError):
    """A mount source may have been replaced between its check and the container's start."""


def start_sandbox(daemon: Daemon, settings: DockerSettings, launch: Launch) -> ContainerLink:
    socket_argument = f"socket={direct_socket.MOUNT_POINT}/{SOCKET_NAME}"
    launch = replace(launch, arguments=(*launch.arguments, socket_argument))

    def try_start() -> ContainerLink:
        with ThreadPoolExecutor(1) as executor:
            spec = ContainerSpec(daemon, settings, launch, executor)
            return _ContainerStarter(daemon, settings, launch, spec).open_link()

    try:
        for _ in range(MAX_RETRIES):
            with suppress(MountSourceChangedError):
                return try_start()
        return try_start()
    except BaseException:
        if launch.state is None:
            direct_socket.remove_directory(launch)
        raise


def discard_link(link: ContainerLink, settings: DockerSettings, launch: Launch) -> None:
    """Close the link of a cancelled `connect`, and remove a new sandbox. This does not block."""

    def remove_new_sandbox() -> None:
        with suppress(ProviderError), connect_daemon(settings) as daemon:
            persistence.remove_sandbox(daemon, launch)

    link.discard()
    if launch.state is None:
        threading.Thread(target=remove_new_sandbox).start()


class _ContainerStarter:
    def __init__(
        self, daemon: Daemon, settings: DockerSettings, launch: Launch, spec: ContainerSpec
    ) -> None:
        self._daemon, self._settings, self._launch, self._spec = daemon, settings, launch, spec
        self._is_copy_cached = False

    def open_link(self) -> ContainerLink:
        if self._launch.state is None:
            return self._create_from_image()
        if any(self._launch.state.get(key) != value for key, value in self._spec.state.items()):
            raise ProviderError(
                f"Sandbox {self._launch.id} was created with another workspace, "
                "provider.directory or kind of daemon. Attach to it with its original config."
            )
        if self._launch.attaching:
            with persistence.acquire_stopped_container(
                self._daemon, self._launch
            ) as stopped_container:
                return self._resume_container(stopped_container)
        if container := inventory.find_container(self._daemon, self._launch.id):
            try:
                with persistence.lock_container(self._daemon, container):
                    return self._resume_container(container)
            except APIError:
                # It exits with its link, and may be doing so. A mounted workspace outlives it.
                if container["HostConfig"]["AutoRemove"] and self._spec.host_directories:
                    self._daemon.remove_container(container["Id"])
                elif inventory.find_container(self._daemon, self._launch.id):
                    raise
        if self._spec.host_directories:
            return self._create_from_image()
        raise persistence.create_lost_error(self._daemon, self._launch)

    def _create_from_image(self) -> ContainerLink:
        daemon, settings = self._daemon, self._settings
        with images.preparation_locks[settings.image]:
            base_image = images.ensure_image(daemon, settings.image, settings)
            image = images.apply_setup(daemon, base_image, settings)
            interpreter = get_interpreter(daemon, image, settings, self._launch.state_directory)
        user = base_image["Config"].get("User") or "0"
        volumes = persistence.build_image_volume_mounts(image, self._launch)
        origin = ImageOrigin(
            interpreter,
            user,
            get_loader_variables(base_image),
            [mount["Target"] for mount in volumes],
        )
        self._spec.resolve_directory(origin)
        try:
            return self._create_and_start(image["Id"], origin, volumes)
        except APIError:
            if self._spec.host_directories or not self._spec.mounts_host_files:
                raise
        # The daemon may not see this process's files, as when the client runs in a container.
        self._spec.mounts_host_files = False
        return self._create_and_start(image["Id"], origin, volumes)

    def _create_and_start(
        self, image_id: str, origin: ImageOrigin, volumes: list[Json]
    ) -> ContainerLink:
        def create_container(*copy_mounts: Json) -> str:
            config = self._spec.build_config(image_id, origin, [*volumes, *copy_mounts])
            name, platform = self._generate_name(), self._settings.platform
            return self._daemon.create_container(name, config, platform)

        if copy_root := self._spec.copy_root:
            volumes = copy_volumes.clear_nested_volumes(volumes, copy_root)
            # Sync cannot remove a mount point from the copy, so the host must have it too.
            workspace = HostDirectory(copy_root, str(self._launch.workspace))
            host_mounts.create_volume_directories(workspace, origin.volumes)
            container_id = self._create_with_cache(create_container, copy_root, origin)
            self._is_copy_cached = container_id is not None
            container_id = container_id or create_container(
                copy_volumes.build_private_mount(self._launch, copy_root)
            )
        else:
            container_id = create_container()
        return self._start_or_remove(container_id, origin, image_id)

    def _create_with_cache(
        self, create_container: Callable[[Json], str], copy_root: str, origin: ImageOrigin
    ) -> str | None:
        """Return a new container that alone mounts the cache volume, or None if that is in use."""
        has_nested_volume = any(path.startswith(f"{copy_root}/") for path in origin.volumes)
        if has_nested_volume or not self._launch.cache_key:
            return None
        user = self._spec.get_user(origin) or ""
        mount = copy_volumes.build_cached_mount(self._launch, copy_root, user)
        if copy_volumes.count_containers(self._daemon, mount["Source"]):
            return None
        container_id = create_container(mount)
        # Of two clients that passed the check above, at least one sees the other's container.
        if copy_volumes.count_containers(self._daemon, mount["Source"]) != 1:
            self._daemon.remove_container(container_id)
            return None
        return container_id

    def _resume_container(self, container: Json) -> ContainerLink:
        daemon, origin = self._daemon, ImageOrigin.from_container(container)
        self._spec.resolve_directory(origin)
        mounts = {mount["Destination"]: mount for mount in container["Mounts"]}
        if not self._spec.host_directories:
            self._spec.mounts_host_files &= direct_socket.MOUNT_POINT in mounts
        volume_name = mounts.get(self._spec.copy_root, {}).get("Name", "")
        self._is_copy_cached = volume_name.startswith(copy_volumes.NAME_PREFIX)
        with persistence.suspend_container(daemon, container):
            if not self._spec.matches_container(container, origin):
                image = persistence.create_snapshot(daemon, container)
                volumes = persistence.get_volume_mounts(container)
                config = self._spec.build_config(image, origin, volumes, container)
                replacement_id = persistence.create_replacement(
                    daemon, container, self._generate_name(), config
                )
                link = self._start_or_remove(replacement_id, origin, container["Image"])
                daemon.remove_container(container["Id"])
                return link
        return self._start_container(container["Id"], origin, container["Image"])

    def _generate_name(self) -> str:
        return labels.generate_container_name(self._launch.id)

    def _start_or_remove(
        self, container_id: str, origin: ImageOrigin, image_id: str
    ) -> ContainerLink:
        try:
            return self._start_container(container_id, origin, image_id)
        except BaseException:
            self._daemon.remove_container(container_id)
            raise

    def _start_container(
        self, container_id: str, origin: ImageOrigin, image_id: str
    ) -> ContainerLink:
        with ExitStack() as on_error:
            stream = on_error.enter_context(
                self._daemon.attach_container(container_id, transfer_ownership=True)
            )
            listener = DirectSocket(direct_socket.get_directory(self._launch))
            on_error.callback(listener.close)
            self._daemon.api.start(container_id)
            for directory in self._spec.host_directories:
                if path := directory.find_replaced_path():
                    raise MountSourceChangedError(
                        f"{path} keeps changing while Docker mounts it. Stop what changes it."
                    )
            on_error.pop_all()
        place = self._spec.build_place(origin, image_id, is_cached=self._is_copy_cached)
        return ContainerLink(stream, listener, place)
