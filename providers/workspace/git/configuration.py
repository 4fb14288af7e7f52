"""The user's effective git config, and the part of it that is copied to the sandbox."""

import os
import re
import subprocess
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Self

from seamkit.capabilities.grant import PathRule
from seamkit.providers.portable.fs.nofollow import read_file
from seamkit.providers.portable.git.config import Setting, remove_url_credentials
from seamkit.providers.portable.paths import is_within, iterate_symlinks
from seamkit.providers.portable.protocol.messages.git_export import GitFiles
from seamkit.providers.workspace.git.filters import create_filter_settings, list_filters
from seamkit.providers.workspace.git.queries import query_git, split_fields
from seamkit.providers.workspace.sync.rules import WorkspaceRules

CONFIG_TIMEOUT = 5
PATTERN_FILE_NAMES = frozendict(
    {"core.excludesfile": "ignore", "core.attributesfile": "attributes"}
)
"""The default name, in `~/.config/git`, of the file that each setting selects."""

_DEFAULT_IDENTITY = frozendict(name="seamkit", email="seamkit@localhost")
_REPOSITORY_SCOPES = ("local", "worktree")
_PREFERENCE_KEY_REGEX = r"""(?x)
    core\.(commentchar|commentstring|checkroundtripencoding|bigfilethreshold|warnambiguousrefs)
    | (am|apply|blame|branch|checkout|clean|column|grep|i18n|pretty|rebase|revert|stash|tag
        |versionsort|worktree)\.[a-z0-9-]+
    | add\.ignoreerrors | commit\.(cleanup|status|verbose) | format\.pretty | user\.useconfigonly
    | diff\.(colormoved|colormovedws|context|ignoresubmodules|indentheuristic|interhunkcontext
        |mnemonicprefix|noprefix|relative|renamelimit|submodule|.+\.(binary|wordregex|xfuncname))
    | fetch\.(all|prunetags|recursesubmodules) | push\.(recursesubmodules|useforceifincludes)
    | merge\.(autostash|defaulttoupstream|directoryrenames|log|renamelimit|renames|renormalize)
    | pull\.autostash | remote\.pushdefault | submodule\.recurse | protocol\.file\.allow
    | lfs\.(url|fetchinclude|fetchexclude) | remote\..+\.lfsurl
"""
_HOST_SPECIFIC_KEY_REGEX = r"""(?x)
    core\.(bare|ignorecase|precomposeunicode|symlinks) | index\.(sparse|skiphash)
    | extensions\.(refstorage|relativeworktrees|worktreeconfig)
    | .*\.(gpgsign|forcesignannotated) | .*://.*
"""
"""A key with a URL, which can be the name of a remote, may contain credentials."""
_UNSAFE_ALIAS_REGEX = r"(?is)^\s*!|://[^/\s]*@|authorization|extraheader|credential|password|token"


class UserConfig:
    """The settings of every scope, with includes resolved, lowest precedence first."""

    def __init__(self, global_settings: list[Setting], local_settings: list[Setting]) -> None:
        self.global_settings = global_settings
        self.local_settings = local_settings
        self.settings = [*global_settings, *local_settings]

    @classmethod
    def load(cls, directory: str, gitdir: str | None = None) -> Self:
        """Return what applies in `directory`, or raise `OSError` or `SubprocessError`."""
        location = [f"--git-dir={gitdir}"] if gitdir else []
        arguments = [*location, "config", "--list", "--null", "--show-scope"]
        fields = split_fields(query_git(arguments, directory, timeout=CONFIG_TIMEOUT))
        global_settings: list[Setting] = []
        local_settings: list[Setting] = []
        for scope, entry in zip(fields[::2], fields[1::2], strict=True):
            key, separator, value = entry.partition("\n")
            settings = local_settings if scope in _REPOSITORY_SCOPES else global_settings
            settings.append(Setting.from_key(key, value if separator else "true"))
        return cls(global_settings, local_settings)

    def get_value(self, key: str) -> str | None:
        return get_last_value(self.settings, key)


def get_last_value(settings: list[Setting], key: str) -> str | None:
    return next((setting.value for setting in reversed(settings) if setting.key == key), None)


def select_portable_settings(settings: Iterable[Setting]) -> Iterator[Setting]:
    """Yield the settings that have no credential, command or property of the host."""
    for setting in settings:
        if re.fullmatch(_HOST_SPECIFIC_KEY_REGEX, setting.key):
            continue
        if setting.key.startswith("alias."):
            if not re.search(_UNSAFE_ALIAS_REGEX, setting.value):
                yield setting
        elif setting.is_harmless or re.fullmatch(_PREFERENCE_KEY_REGEX, setting.key):
            is_url = setting.name.endswith(("url", "remote", "pushdefault", "partialclone"))
            value = remove_url_credentials(setting.value) if is_url else setting.value
            yield Setting.from_key(setting.key, value)


def read_exported_file(
    path: str, workspace: str | None, is_hidden: Callable[[str, bool], bool]
) -> bytes:
    """Return the content of a host file that git's config selects, or b"" if it is unreadable.

    The result is also empty if the file is hidden in `workspace`, which is a real path, or if
    `path` follows a symlink that a sandbox could have created there.
    """
    real_path = os.path.realpath(path)
    if workspace:
        redirected_paths = [link for link, _ in iterate_symlinks(path)]
        if os.path.normpath(path) != real_path:
            redirected_paths.append(os.path.normpath(path))
        if any(_is_sandbox_writable(link, workspace) for link in redirected_paths):
            return b""
        name = os.path.relpath(real_path, workspace)
        if is_within(real_path, workspace) and is_hidden(name, False):
            return b""
    return read_file(real_path) or b""


def _is_sandbox_writable(path: str, workspace: str) -> bool:
    return is_within(path, workspace) and ".git" not in os.path.relpath(path, workspace).split("/")


def generate_global_files(workspace: Path | None, denies: Sequence[PathRule] = ()) -> GitFiles:
    """Return the global config, ignore and attributes files of the sandbox. This blocks."""
    directory = os.path.realpath(workspace or "/")
    is_hidden = WorkspaceRules(directory, denies).is_hidden
    try:
        settings = UserConfig.load(directory).global_settings
    except OSError, subprocess.SubprocessError:
        settings = []
    config = [
        *(Setting.from_key(f"user.{name}", value) for name, value in _DEFAULT_IDENTITY.items()),
        *select_portable_settings(settings),
        *_read_environment_identity(),
        *create_filter_settings(list_filters(settings)),
        # In a container another user may own the workspace, which git rejects by default.
        Setting.from_key("safe.directory", "*"),
    ]

    def read_patterns(key: str) -> str:
        path = os.path.join(directory, _get_global_pattern_path(settings, key))
        return os.fsdecode(read_exported_file(path, directory if workspace else None, is_hidden))

    return GitFiles(
        config="".join(map(str, config)),
        ignore_patterns=read_patterns("core.excludesfile"),
        attributes=read_patterns("core.attributesfile"),
    )


def _get_global_pattern_path(settings: list[Setting], key: str) -> str:
    path = get_last_value(settings, key)
    if path is None:
        path = f"{os.environ.get('XDG_CONFIG_HOME') or '~/.config'}/git/{PATTERN_FILE_NAMES[key]}"
    return os.path.expanduser(path)


def _read_environment_identity() -> Iterator[Setting]:
    for name in _DEFAULT_IDENTITY:
        if value := os.environ.get(f"GIT_AUTHOR_{name.upper()}"):
            yield Setting.from_key(f"user.{name}", value)
