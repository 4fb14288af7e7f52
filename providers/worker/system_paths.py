"""The readable paths and environment variables that the target's programs need to run."""

from __future__ import annotations

import contextlib
import os

from seamkit.providers.portable.paths import is_within, iterate_symlinks, list_paths_excluding
from seamkit.providers.worker.calls import get_real_path

SYSTEM_PATHS = (
    *("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32", "/etc", "/proc"),
    *("/nix/store", "/gnu/store", "/snap", "/sys/devices/system", "/sys/fs/cgroup"),
    *("/var/lib/dpkg", "/var/lib/gems", "/var/lib/ghc", "/var/lib/texmf", "/var/cache/fontconfig"),
    "/etc/resolv.conf",  # Often a symlink into /run.
    *("/System", "/Library", "/private/etc", "/opt/homebrew", "/home/linuxbrew/.linuxbrew"),
)

# For each: its root variable, its default root, and the entries there that contain no credentials.
VERSION_MANAGERS = (
    ("PYENV_ROOT", ".pyenv", ("bin", "libexec", "plugins", "pyenv.d", "shims", "version*")),
    ("RBENV_ROOT", ".rbenv", ("bin", "libexec", "plugins", "rbenv.d", "shims", "version*")),
    ("NVM_DIR", ".nvm", ("alias", "nvm.sh", "versions")),
    (
        "RUSTUP_HOME",
        ".rustup",
        ("settings.toml", "toolchains", "update-hashes", "downloads", "tmp"),
    ),
    ("ASDF_DATA_DIR", ".asdf", ("bin", "installs", "lib", "plugins", "shims")),
    ("SDKMAN_DIR", ".sdkman", ("candidates",)),
    ("", ".local/share/uv", ("python", "tools")),
    ("", ".local/share/pipx", ("venvs",)),
    ("", ".local/share/mise", ("installs",)),
)

# A directory on PATH that has one of these belongs to a toolchain, which needs its siblings.
TOOLCHAIN_PROGRAMS = ("python3", "node", "go", "java", "ruby", "gcc", "clang", "cmake", "conda")
TOOLCHAIN_ENTRIES = (
    *("bin", "lib", "lib64", "libexec", "include", "share", "conf", "ssl", "src", "pkg"),
    *("pyvenv.cfg", "conda-meta", "compiler_compat", "*-conda-*", "go.env", "VERSION"),
    *("jre", "jmods", "release"),
)

CODE_ENTRIES = ("bin", "boot", "lib", "lib64", "libexec", "include", "pyvenv.cfg")
NPM_GLOBAL_DIRECTORY = "/lib/node_modules/"
SYSTEM_BIN_DIRECTORIES = ("/usr/bin", "/usr/sbin", "/bin", "/sbin")

INHERITED_VARIABLES = (
    *("PATH", "LANG", "LANGUAGE", "TZ"),
    *("VIRTUAL_ENV", "CONDA_PREFIX", "JAVA_HOME", "GOROOT"),
)
VERSION_VARIABLES = ("PYENV_VERSION", "RBENV_VERSION", "RUSTUP_TOOLCHAIN")
DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


def inspect_container(workspace: str, state_path: str) -> tuple[list[str], dict[str, str]]:
    """Return the readable paths and the environment in a container: those of the whole image."""
    state_root = "/.seamkit" if is_within(state_path, "/.seamkit") else state_path
    excluded_paths = {workspace, state_root, "/tmp", "/dev"}
    readable_paths = [
        path
        for path in list_paths_excluding(excluded_paths)
        if not _overlaps_any(path, excluded_paths)
    ]
    env = {"PATH": DEFAULT_PATH, **os.environ}
    env.pop("HOSTNAME", None)
    return [*readable_paths, "/.seamkit/python"], env


def inspect_machine(workspace: str, home: str) -> tuple[list[str], dict[str, str]]:
    """Return the readable paths and the environment on a machine: the system and toolchains."""
    env = {"PATH": DEFAULT_PATH}
    for name, value in os.environ.items():
        if name in INHERITED_VARIABLES or name in VERSION_VARIABLES or name.startswith("LC_"):
            env[name] = value
    toolchain_paths = []
    for variable, default_root, patterns in VERSION_MANAGERS:
        root = os.environ.get(variable) or os.path.join(home, default_root)
        if os.path.isdir(root):
            toolchain_paths += _list_matching_entries(root, patterns)
            if variable:
                env[variable] = root
    if user_packages := _list_matching_entries(home + "/.local/lib", ("python*", "node_modules")):
        toolchain_paths += user_packages
        env["PYTHONUSERBASE"] = home + "/.local"
    for directory in dict.fromkeys(map(os.path.normpath, env["PATH"].split(":"))):
        if os.path.isabs(directory) and not _traverses_workspace(directory, workspace):
            toolchain_paths += _find_program_paths(directory, home, workspace)
    for venv in {workspace + "/.venv", workspace + "/venv", env.get("VIRTUAL_ENV", workspace)}:
        toolchain_paths += _find_base_python_paths(venv, home)
    readable_paths = _list_system_paths(workspace, home)
    for path in dict.fromkeys(toolchain_paths):
        if os.path.exists(path) and not _traverses_workspace(path, workspace):
            real_path = get_real_path(path)
            if not is_within(home, real_path) and not is_within(workspace, real_path):
                readable_paths += [path, real_path]
    return list(dict.fromkeys(readable_paths)), env


def _list_system_paths(workspace: str, home: str) -> list[str]:
    """Return `SYSTEM_PATHS` without `workspace` and `home`, which may be in /usr/src, say."""
    paths = []
    for path in filter(os.path.exists, SYSTEM_PATHS):
        real_path = get_real_path(path)
        if path != real_path:
            paths.append(path)
        paths += list_paths_excluding({workspace, home} - {real_path}, real_path)
    return paths


def _traverses_workspace(path: str, workspace: str) -> bool:
    """Return whether resolving `path` enters `workspace`, where a command can plant a symlink."""
    real_path = get_real_path(path)
    symlinks = [] if real_path == path else [symlink for symlink, _ in iterate_symlinks(path)]
    return any(is_within(step, workspace) for step in (real_path, *symlinks))


def _find_program_paths(directory: str, home: str, workspace: str) -> list[str]:
    """Return a PATH `directory`, the programs that its symlinks point to, and their libraries."""
    if directory in SYSTEM_BIN_DIRECTORIES:  # Thousands of symlinks, which point into /usr.
        candidates = [os.path.join(directory, program) for program in TOOLCHAIN_PROGRAMS]
    else:
        candidates = _list_external_symlinks(directory)
    paths, bin_directories = [directory], {directory}
    for symlink in filter(os.path.islink, candidates):
        target = os.path.realpath(symlink)
        if is_within(target, "/usr") or not os.path.isfile(target):
            continue
        if os.access(target, os.X_OK) and not _traverses_workspace(symlink, workspace):
            prefix, npm_directory, _ = target.partition(NPM_GLOBAL_DIRECTORY)
            paths += [symlink, os.path.normpath(prefix + npm_directory)]
            bin_directories.add(os.path.dirname(target))
    for bin_directory in sorted(bin_directories):
        paths += _find_installation_paths(bin_directory, home)
    return paths


def _find_installation_paths(bin_directory: str, home: str) -> list[str]:
    """Return the siblings of `bin_directory` that its programs need."""
    prefix, name = os.path.split(bin_directory)
    if name != "bin" or not _is_dedicated_prefix(prefix, home):
        return []
    if _list_matching_entries(bin_directory, TOOLCHAIN_PROGRAMS):
        return _list_matching_entries(prefix, TOOLCHAIN_ENTRIES)
    return _list_matching_entries(prefix, CODE_ENTRIES) if is_within(prefix, "/opt") else []


def _list_external_symlinks(directory: str) -> list[str]:
    """Return the symlinks in `directory` whose target is in another directory."""
    with contextlib.suppress(OSError), os.scandir(directory) as entries:
        return [entry.path for entry in entries if entry.is_symlink() and "/" in os.readlink(entry)]
    return []


def _is_dedicated_prefix(prefix: str, home: str) -> bool:
    """Return whether `prefix` can be one program's installation, without any user data."""
    real_path = get_real_path(prefix)
    is_shared = is_within(real_path, "/usr") or real_path == home + "/.local"
    return not (is_shared or is_within(home, real_path))


def _find_base_python_paths(venv: str, home: str) -> list[str]:
    """Return the code of the Python installation that `venv` is based on.

    A command can point a venv anywhere, so a target without a standard library is ignored.
    """
    venv_python = venv + "/bin/python"
    interpreter = os.path.realpath(venv_python)
    prefix, name = os.path.split(os.path.dirname(interpreter))
    if name != "bin" or not _is_dedicated_prefix(prefix, home):
        return []
    libraries = _list_matching_entries(prefix + "/lib", ("python*",))
    if not any(os.path.isfile(library + "/os.py") for library in libraries):
        return []
    # The interpreter's other paths may pass through a symlink such as `current`.
    targets = (
        os.path.normpath(os.path.join(symlink, "..", target))
        for symlink, target in iterate_symlinks(venv_python)
    )
    aliases = [path for path in targets if os.path.realpath(path) == interpreter]
    return [*_list_matching_entries(prefix, CODE_ENTRIES), *aliases]


def _list_matching_entries(directory: str, patterns: tuple[str, ...]) -> list[str]:
    """Return the matching paths in `directory`. A pattern with `*` matches as a substring."""
    try:
        names = os.listdir(directory)
    except OSError:
        return []
    substrings = [pattern.strip("*") for pattern in patterns if "*" in pattern]
    return [
        os.path.join(directory, name)
        for name in names
        if name in patterns or any(substring in name for substring in substrings)
    ]


def _overlaps_any(path: str, other_paths: set[str]) -> bool:
    real_path = os.path.realpath(path) if os.path.islink(path) else path
    return any(is_within(real_path, other) or is_within(other, real_path) for other in other_paths)


def find_private_paths(directory: str) -> list[str]:
    """Return the outermost paths under `directory` that are not world-readable."""
    paths = []
    missing_errors = (FileNotFoundError, NotADirectoryError)
    with contextlib.suppress(*missing_errors), os.scandir(directory) as entries:
        for entry in entries:
            if entry.is_symlink():  # Most entries in /etc. On Linux their mode is always 0o777.
                continue
            try:
                mode = entry.stat(follow_symlinks=False).st_mode
            except missing_errors:
                continue
            is_directory = entry.is_dir(follow_symlinks=False)
            required_bits = 0o005 if is_directory else 0o004
            if mode & required_bits != required_bits:
                paths.append(entry.path)
            elif is_directory:
                paths += find_private_paths(entry.path)
    return paths


def find_shell(search_path: str) -> str:
    """Return the path of bash, or /bin/sh if there is none."""
    for directory in [*search_path.split(":"), "/bin", "/usr/bin"]:
        if os.path.isabs(directory) and os.access(directory + "/bash", os.X_OK):
            return directory + "/bash"
    return "/bin/sh"
