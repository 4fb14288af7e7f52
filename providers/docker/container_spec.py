"""Compute the config of a sandbox's container: its mounts, privileges and labels."""

import json
import os
from concurrent.futures import Executor
from dataclasses import asdict, dataclass
from operator import itemgetter

from seamkit.capabilities.errors import CannotEnforce, ProviderError
from seamkit.capabilities.grant import Mask
from seamkit.capabilities.provider import CopyVolume, Launch, Place
from seamkit.providers.docker import (
    direct_socket,
    host_mounts,
    labels,
    masks,
    persistence,
    resources,
)
from seamkit.providers.docker.daemon import Daemon, Json
from seamkit.providers.docker.interpreter import Interpreter
from seamkit.providers.docker.mounted_directories import HostDirectory
from seamkit.providers.docker.mounts import build_bind_mount
from seamkit.providers.docker.settings import DEFAULT_DIRECTORY, DockerSettings
from seamkit.providers.portable.git.repository import find_code_paths, find_repository_directories
from seamkit.providers.portable.paths import is_within

WORKER_STATE_DIRECTORY = "/.seamkit/run"
REPOSITORY_COPY_ROOT = "/.seamkit/repository"
"""The copy's root if the workspace is a subdirectory of a repository."""
DEFAULT_COPY_USER = "1000:1000"
UNSAVED_WORK_TTL = 24 * 3600.0
HOSTNAME = "sandbox"
HOSTS_FILE_CONTENT = f"127.0.0.1 localhost {HOSTNAME}\n::1 ip6-localhost ip6-loopback\n"


@dataclass(frozen=True)
class ImageOrigin:
    """The settings that a sandbox takes from its image. Stored in the `labels.ORIGIN` label."""

    interpreter: Interpreter
    user: str
    loader_variables: dict[str, str]
    volumes: list[str]

    @classmethod
    def from_container(cls, container: Json) -> ImageOrigin:
        fields = json.loads(container["Config"]["Labels"][labels.ORIGIN])
        return cls(**fields | {"interpreter": Interpreter(**fields["interpreter"])})


class ContainerSpec:
    def __init__(
        self, daemon: Daemon, settings: DockerSettings, launch: Launch, executor: Executor
    ):
        self._daemon, self._settings, self._launch = daemon, settings, launch
        self._directory = settings.directory and settings.directory.rstrip("/")
        self.host_directories: list[HostDirectory] = []
        """The workspace, then its external git directories. Empty if it is not mounted."""
        # A sandbox keeps the mode that it was created with, whatever `settings.mount` is.
        is_mounted = bool(launch.state.get("mounted")) if launch.state else settings.mount
        is_mounted &= daemon.is_local
        if launch.workspace and is_mounted:
            self._directory = self._directory or DEFAULT_DIRECTORY
            self.host_directories = _find_host_directories(
                os.path.realpath(launch.workspace), self._directory
            )
        self.has_copy_volume = bool(launch.workspace and not is_mounted) and (
            launch.state is None or "copy" in launch.state
        )
        """False for a copy among the container's own files, as earlier releases made."""
        if self.has_copy_volume:
            self._directory = self._directory or DEFAULT_DIRECTORY
        self.state = {
            "directory": self._directory or "",
            "mounted": self.host_directories[0].source if self.host_directories else "",
            **({"copy": "volume"} if self.has_copy_volume else {}),
        }
        self.mounts_host_files = bool(launch.workspace) and daemon.is_local
        """Whether to mount the direct socket and the hosts file, which only add speed."""
        self._executor = executor
        self._masks_future = executor.submit(self._find_masks)
        self._limit_config = resources.build_limit_config(daemon, launch.limits)

    def resolve_directory(self, origin: ImageOrigin) -> None:
        """Resolve `directory`, which may be a symlink in the image. Masks use real paths."""
        if self._directory and self._directory != origin.interpreter.directory:
            self._masks_future.result()  # Wait for the scan, which reads these attributes.
            self._directory = origin.interpreter.directory
            if self.host_directories:
                self.host_directories[0] = HostDirectory(
                    self._directory, self.host_directories[0].source
                )
            self._masks_future = self._executor.submit(self._find_masks)

    @property
    def copy_root(self) -> str | None:
        """The mount point of the volume that holds the private copy, if there is one."""
        if not self.has_copy_volume:
            return None
        return REPOSITORY_COPY_ROOT if self._launch.repository_prefix else self._directory

    def get_user(self, origin: ImageOrigin) -> str | None:
        """Return the user of commands, or None for the owner of the workspace."""
        if self._settings.user is not None:
            return str(self._settings.user)
        if self._launch.disposable:
            return origin.user
        if not self.has_copy_volume:
            return None
        return DEFAULT_COPY_USER if origin.user.partition(":")[0] in ("0", "root") else origin.user

    def _get_ttl(self, previous_container: Json | None) -> float | None:
        """Return the seconds for which the container outlives a link that ends unreleased."""
        if self._launch.ttl is not None:
            return self._launch.ttl
        if previous_container and (ttl_label := previous_container["Config"]["Labels"][labels.TTL]):
            return float(ttl_label)
        return UNSAVED_WORK_TTL if self._launch.workspace and not self.host_directories else None

    def build_config(
        self,
        image: str,
        origin: ImageOrigin,
        volumes: list[Json],
        previous_container: Json | None = None,
    ) -> Json:
        """Return the container's config. Of two mounts on one path, the later takes effect."""
        launch, ttl = self._launch, self._get_ttl(previous_container)
        bind_mounts = [*self._build_internal_mounts(), *self._build_workspace_mounts(origin)]
        mounts = [*volumes, *origin.interpreter.mounts, *bind_mounts]
        host_config = {
            "AutoRemove": ttl is None,
            "Mounts": sorted(
                {mount["Target"]: mount for mount in mounts}.values(), key=itemgetter("Target")
            ),
            **resources.build_privilege_config(disposable=launch.disposable),
            **resources.build_gpu_config(self._settings),
            **self._limit_config.host_config,
        }
        argv = [*origin.interpreter.argv, *launch.arguments]
        container_labels = {
            labels.SANDBOX: launch.id,
            labels.TTL: "" if ttl is None else str(float(ttl)),
            labels.STATE: json.dumps(self.state),
            labels.ORIGIN: json.dumps(asdict(origin)),
        }
        # Without the volumes, which every container of a sandbox shares.
        spec = [argv, host_config | {"Mounts": bind_mounts}, container_labels]
        container_labels[labels.SPEC] = labels.compute_digest(spec)
        config = labels.build_container_config(image, argv, host_config, container_labels)
        config["Env"] = [f"{name}=" for name in origin.loader_variables]
        if self._mounts_hosts_file():
            config |= {"NetworkDisabled": True, "Hostname": HOSTNAME}
        return config

    def _mounts_hosts_file(self) -> bool:
        """Return whether to skip network setup: it takes half a start and adds only /etc/hosts."""
        return self.mounts_host_files and not self._launch.disposable

    def _build_internal_mounts(self) -> list[Json]:
        if not self.mounts_host_files:
            return []
        socket_directory = direct_socket.create_directory(self._launch)
        mounts = [build_bind_mount(socket_directory, direct_socket.MOUNT_POINT, read_only=True)]
        if self._mounts_hosts_file():
            mounts.append(build_bind_mount(self._ensure_hosts_file(), "/etc/hosts", read_only=True))
        return mounts

    def _ensure_hosts_file(self) -> str:
        path = self._launch.state_directory / "docker" / "hosts"
        if not path.exists():
            path.parent.mkdir(exist_ok=True)
            temporary_path = path.with_suffix(f".{self._launch.id}")
            temporary_path.write_text(HOSTS_FILE_CONTENT)
            temporary_path.chmod(0o644)
            temporary_path.replace(path)
        return str(path)

    def _build_workspace_mounts(self, origin: ImageOrigin) -> list[Json]:
        """Return the mounts of the host directories, then those of the masks."""
        if not (directories := self.host_directories):
            return []
        mounts = [
            build_bind_mount(directory.source, directory.target)
            for directory in self.host_directories
        ]
        if self.host_directories[1:] and (
            git_file := directories[0].find_source(f"{directories[0].target}/.git")
        ):
            # Git prunes a linked worktree unless this file is where the repository recorded it.
            mounts.append(build_bind_mount(git_file.path, git_file.path, read_only=True))
        pins = host_mounts.create_volume_pins(directories[0], origin.volumes)
        required_masks = masks.normalize_masks([*self._masks_future.result(), *pins])
        mounts += masks.build_mask_mounts(required_masks, directories, self._launch.state_directory)
        return host_mounts.restrict_writes(mounts, directories[0], self._launch.writable)

    def matches_container(self, previous_container: Json, origin: ImageOrigin) -> bool:
        """Return whether restarting the container is equivalent to creating a new one."""
        if previous_container["HostConfig"]["AutoRemove"]:
            return False
        config = self.build_config(
            previous_container["Image"],
            origin,
            persistence.get_volume_mounts(previous_container),
            previous_container,
        )
        return bool(
            config["Labels"][labels.SPEC] == previous_container["Config"]["Labels"][labels.SPEC]
        )

    def _find_masks(self) -> list[Mask]:
        directories = self.host_directories
        if not directories:
            return []
        required_masks = [*host_mounts.find_socket_masks(directories, self._launch.writable)]
        if self._launch.denies:
            try:
                scanned_masks = masks.scan_for_masks(self._launch.denies, directories)
                return masks.normalize_masks([*required_masks, *scanned_masks])
            except CannotEnforce:
                if "masks" not in self._launch.unenforced:
                    raise
        return masks.normalize_masks(required_masks)

    def build_place(self, origin: ImageOrigin, image_id: str, *, is_cached: bool) -> Place:
        link_path = self._directory if self.copy_root == REPOSITORY_COPY_ROOT else None
        return Place(
            directory=None if self.has_copy_volume else self._directory,
            copy_volume=CopyVolume(self.copy_root, link_path, is_cached)
            if self.copy_root
            else None,
            masks_by_ownership=True,
            shared=bool(self.host_directories),
            repository=tuple(directory.target for directory in self.host_directories[1:]),
            user=self.get_user(origin),
            container=True,
            enforces=frozenset({"network", "processes", *self._limit_config.protections}),
            scratch=WORKER_STATE_DIRECTORY,
            git_code=_find_git_code_paths(self.host_directories),
            env=origin.loader_variables,
            state=self.state,
            identity=repr((self._daemon.address, image_id, origin.interpreter, self._settings)),
        )


def _find_git_code_paths(directories: list[HostDirectory]) -> tuple[str, ...]:
    """Return git's code paths. The worker sees neither the user's git config nor host paths."""
    if not directories:
        return ()
    return tuple(
        directory.get_container_path(path)
        for path in find_code_paths(directories[0].source, os.path.expanduser("~"))
        for directory in directories
        if is_within(path, directory.source)
    )


def _find_host_directories(workspace: str, target: str) -> list[HostDirectory]:
    if not masks.is_utf8(workspace):
        raise ProviderError(
            f"Docker cannot mount {workspace!r}, whose name is not UTF-8. Rename it, or remove "
            "provider.mount."
        )
    repository = [HostDirectory(path, path) for path in find_repository_directories(workspace)]
    return [HostDirectory(target, workspace), *repository]
