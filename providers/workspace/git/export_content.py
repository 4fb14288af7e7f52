"""The generated files of the sandbox's git directory: config, refs, index, hooks and patterns."""

import os
import re
from collections.abc import Callable, Container

from seamkit.providers.portable.git.config import Setting
from seamkit.providers.portable.git.hook_managers import is_manager_hook, list_hook_names
from seamkit.providers.portable.paths import is_within
from seamkit.providers.workspace.git.configuration import (
    PATTERN_FILE_NAMES,
    UserConfig,
    get_last_value,
    read_exported_file,
    select_portable_settings,
)
from seamkit.providers.workspace.git.discovery import HostRepository
from seamkit.providers.workspace.git.export_index import (
    export_index,
    find_filtered_names,
    map_content_to_blobs,
)
from seamkit.providers.workspace.git.export_refs import export_refs
from seamkit.providers.workspace.git.filters import (
    create_filter_settings,
    describe_unavailable_filter,
    format_blob_map,
    list_filters,
)

_PATTERN_FILE_NAME_REGEX = r"(?i)ignore|exclude|attributes"
_COMMIT_HOOKS = ("pre-commit", "prepare-commit-msg", "commit-msg")


class GitDirectoryContent:
    """The constructor blocks, and raises `OSError` or `SubprocessError`.

    Args:
        sandbox_gitdir: The absolute path of the git directory in the sandbox.
        is_hidden: Takes a path in the workspace and whether it is a directory.
    """

    def __init__(
        self,
        repository: HostRepository,
        sandbox_gitdir: str,
        is_hidden: Callable[[str, bool], bool],
        synced_paths: Container[str],
        *,
        has_git_lfs: bool,
    ) -> None:
        self._repository = repository
        self._sandbox_gitdir = sandbox_gitdir
        self._is_hidden = is_hidden
        self._config = config = UserConfig.load(repository.working_tree, repository.gitdir)
        # HOME has the global settings of the workspace, whose conditional includes may differ.
        is_nested = bool(repository.path) and not repository.prefix
        has_conditions = any(setting.key.startswith("includeif.") for setting in config.settings)
        self._own_settings = (
            config.settings if is_nested and has_conditions else config.local_settings
        )
        self._settings = list(select_portable_settings(self._own_settings))
        self.notices: list[str] = []
        self.symlinks: dict[str, str] = {}
        self.files = export_refs(repository)
        """The text of each file, by its path in the git directory."""
        object_format = config.get_value("extensions.objectformat")
        self.index = export_index(
            repository, "sha256" if object_format == "sha256" else "sha1", synced_paths
        )
        self._add_pattern_files()
        self._add_filters(has_git_lfs)
        self._add_hooks()
        if repository.prefix:
            self._add_sparse_checkout()
        self.files["config"] = "".join(map(str, self._settings))

    def _add_setting(self, key: str, value: str) -> None:
        self._settings.append(Setting.from_key(key, value))

    def _resolve_path(self, path: str) -> str:
        """Return the absolute path that the value of a setting names."""
        return os.path.normpath(
            os.path.join(self._repository.working_tree, os.path.expanduser(path))
        )

    def _read_file(self, path: str) -> bytes:
        return read_exported_file(path, self._repository.workspace, self._is_hidden)

    def _get_copied_path(self, host_path: str) -> str | None:
        """Return `host_path` relative to the working tree, or None if the sandbox has no copy."""
        repository = self._repository
        directory = os.path.normpath(os.path.join(repository.working_tree, repository.prefix))
        if is_within(host_path, directory) and not is_within(host_path, repository.gitdir):
            return os.path.relpath(host_path, repository.working_tree)
        return None

    def _add_pattern_files(self) -> None:
        for key, name in PATTERN_FILE_NAMES.items():
            if (value := get_last_value(self._own_settings, key)) is None:
                continue
            path = self._resolve_path(value)
            if copied_path := value and self._get_copied_path(path):
                self._add_setting(key, copied_path)
                continue
            # The config of a downloaded repository could otherwise select any file of the user.
            real_name = os.path.basename(os.path.realpath(path))
            is_pattern_file = re.search(_PATTERN_FILE_NAME_REGEX, real_name)
            content = self._read_file(path) if is_pattern_file else b""
            self.files[f"info/user-{name}"] = os.fsdecode(content)
            self._add_setting(key, f"{self._sandbox_gitdir}/info/user-{name}")
            if not is_pattern_file and os.path.isfile(path):
                self.notices.append(
                    f"{key} does not apply in the sandbox: the file's name, {real_name!r}, "
                    "contains none of 'ignore', 'exclude' and 'attributes'"
                )

    def _add_filters(self, has_git_lfs: bool) -> None:
        filters = list_filters(self._config.settings)
        self._settings += create_filter_settings(filters, has_git_lfs=has_git_lfs)
        unavailable_filters = [driver for driver in filters if not (driver.is_lfs and has_git_lfs)]
        if not unavailable_filters:
            return
        synced_names = sorted(set(self.index.names) - set(self.index.unsynced_names))
        names_by_filter = find_filtered_names(self._repository, synced_names)
        for driver in unavailable_filters:
            if names := names_by_filter.get(driver.name):
                blob_ids = map_content_to_blobs(self._repository, self.index, names)
                self.files[driver.blob_map_path] = format_blob_map(blob_ids)
                self.notices.append(
                    f"git refuses to add or check out a changed file, such as {names[0]!r}, that "
                    f"needs {describe_unavailable_filter(driver)}"
                )

    def _add_hooks(self) -> None:
        """Only hooks that run files of the workspace are copied. Others may contain credentials."""
        default_directory = f"{self._repository.common_directory}/hooks"
        value = self._config.get_value("core.hookspath")
        directory = default_directory if value is None else self._resolve_path(value)
        if value and (copied_path := self._get_copied_path(directory)):
            self._add_setting("core.hookspath", copied_path)
            return
        for name in list_hook_names(directory):
            path = f"{directory}/{name}"
            if not os.access(path, os.X_OK):
                continue
            copied_path = self._get_copied_path(os.path.realpath(path))
            content = self._read_file(path)
            if copied_path:
                self.symlinks[f"hooks/{name}"] = f"../../{copied_path}"
            elif is_manager_hook(content) and not self._repository.prefix:
                self.files[f"hooks/{name}"] = os.fsdecode(content)
            elif name in _COMMIT_HOOKS:
                self.notices.append(
                    f"the host's git hook {name} does not run in the sandbox, because it is "
                    "neither in the workspace nor configured by a hook manager's file there"
                )

    def _add_sparse_checkout(self) -> None:
        """Keep git from creating the files outside the workspace, or recording their deletion."""
        patterns = [f"/{_escape_pattern(self._repository.prefix)}"]
        for name in self.index.unsynced_names:
            path = self._repository.get_workspace_path(name)
            if path and self._is_hidden(path, False):
                patterns.append(f"!/{_escape_pattern(name)}")
        self.files["info/sparse-checkout"] = "".join(f"{pattern}\n" for pattern in patterns)
        self._add_setting("core.sparsecheckout", "true")
        self._add_setting("core.sparsecheckoutcone", "false")
        # If the policy grants the host's files outside the workspace, git must not remove them.
        self._add_setting("sparse.expectfilesoutsideofpatterns", "true")


def _escape_pattern(path: str) -> str:
    return re.sub("[\r\n]", "?", re.sub(r"([\\*?\[ ])", r"\\\1", path))
