"""Resolves the hops to a host from the user's ssh config."""

import getpass
import os
import re
import shutil
import socket
import subprocess
from dataclasses import dataclass, replace
from pathlib import Path

import paramiko

from seamkit.capabilities.errors import ConfigError
from seamkit.providers.ssh.settings import SSHSettings

MAX_HOPS = 8
CONNECT_TIMEOUT = 15

# Host and user names are inserted into a ProxyCommand's shell command and into ssh's arguments.
_NAME_PATTERN = re.compile(r"\w(?:[\w.@:%+-]|\\\w)*|::[\w.:%]+")
_JUMP_PATTERN = re.compile(r"(?:ssh://)?(?:(.+)@)?(?:\[(.+)\]|([^:]+))(?::(\d+))?")
_DEFAULT_OPTIONS = {
    "identityfile": ["~/.ssh/id_rsa", "~/.ssh/id_ecdsa", "~/.ssh/id_ed25519"],
    "userknownhostsfile": ["~/.ssh/known_hosts ~/.ssh/known_hosts2"],
    "globalknownhostsfile": ["/etc/ssh/ssh_known_hosts /etc/ssh/ssh_known_hosts2"],
}

type Options = dict[str, list[str]]


@dataclass(frozen=True, slots=True)
class Hop:
    hostname: str
    port: int
    user: str
    host_key_alias: str | None
    known_hosts_files: tuple[Path, ...]
    revoked_key_files: tuple[Path, ...]
    key_files: tuple[Path, ...]
    certificate_files: tuple[Path, ...]
    identities_only: bool
    """Of the agent's keys, offer only those that are among `key_files`."""
    agent_socket: str | None
    proxy_command: str | None
    proxy_jump: str | None
    timeout: float

    def __str__(self) -> str:
        return f"{self.user}@{self.hostname} port {self.port}"


def resolve_route(settings: SSHSettings) -> list[Hop]:
    """Return the jump hosts in connection order, followed by the destination."""
    hops: list[Hop] = []
    hop_settings: SSHSettings | None = settings
    while hop_settings:
        if len(hops) == MAX_HOPS:
            raise ConfigError(
                f"more than {MAX_HOPS} hops lead to {settings.host}. Look for a ProxyJump in "
                "the ssh config that also applies to the jump host itself.",
                key="provider.jump",
            )
        options = _read_options(hop_settings)
        hop = _build_hop(hop_settings, options)
        apply_overrides = _apply_jump_host_overrides if hops else _apply_destination_overrides
        hops.insert(0, apply_overrides(hop, settings))
        hop_settings = _parse_last_jump(hop_settings.jump or hop.proxy_jump, settings.config_file)
    return hops


def _apply_destination_overrides(hop: Hop, settings: SSHSettings) -> Hop:
    if settings.key_file:
        hop = replace(hop, key_files=(_expand_user(settings.key_file),), identities_only=True)
    if settings.known_hosts:
        hop = replace(hop, known_hosts_files=(_expand_user(settings.known_hosts),))
    return hop


def _apply_jump_host_overrides(hop: Hop, settings: SSHSettings) -> Hop:
    """Add to the jump host's own files instead of replacing them: it often has another key."""
    if settings.key_file:
        hop = replace(hop, key_files=(_expand_user(settings.key_file), *hop.key_files))
    if settings.known_hosts:
        hop = replace(
            hop, known_hosts_files=(_expand_user(settings.known_hosts), *hop.known_hosts_files)
        )
    return hop


def _parse_last_jump(jumps: str | None, config_file: Path | None) -> SSHSettings | None:
    if not jumps or jumps == "none":
        return None
    earlier_jumps, _, last_jump = jumps.rpartition(",")
    if (
        not (match := _JUMP_PATTERN.fullmatch(last_jump.strip()))
        or not 0 < int(match[4] or 22) < 65536
    ):
        raise ConfigError(f"{last_jump!r} is not [user@]host[:port]", key="provider.jump")
    user, address, name, port = match.groups()
    port_number = int(port) if port else None
    return SSHSettings(
        address or name, port_number, user, jump=earlier_jumps or None, config_file=config_file
    )


def _build_hop(settings: SSHSettings, options: Options) -> Hop:
    hostname, port, user = options["hostname"][0], options["port"][0], options["user"][0]
    if re.fullmatch(r"[^:]+:\d+", hostname):
        reason = f"{hostname!r} is not a valid host name. Give the port in provider.port"
        raise ConfigError(reason, key="provider.host")
    alias = _get_option(options, "hostkeyalias")
    tokens = {"h": hostname, "p": port, "r": user, "n": settings.host.rpartition("@")[2], "%": "%"}
    tokens |= {"d": str(Path.home()), "u": getpass.getuser(), "i": str(os.getuid())}
    tokens |= {"l": socket.gethostname(), "k": alias or tokens["n"]}
    tokens["L"] = tokens["l"].partition(".")[0]

    def expand_tokens(text: str) -> str:
        return re.sub(r"%(.)", lambda token: tokens.get(token[1], token[0]), text)

    def expand_paths(values: list[str]) -> tuple[Path, ...]:
        return tuple(
            _expand_user(os.path.expandvars(expand_tokens(value)))
            for value in values
            if value != "none"
        )

    known_hosts_lines = options["userknownhostsfile"] + options["globalknownhostsfile"]
    proxy, jump = _get_option(options, "proxycommand"), _get_option(options, "proxyjump")
    return Hop(
        hostname=hostname,
        port=int(port),
        user=user,
        host_key_alias=alias,
        # `ssh -G` puts the files on one line, unquoted.
        known_hosts_files=expand_paths(
            [path for line in known_hosts_lines for path in re.split(r" (?=[/~%])", line)]
        ),
        revoked_key_files=expand_paths(options.get("revokedhostkeys", [])),
        key_files=expand_paths(options["identityfile"]),
        certificate_files=expand_paths(options.get("certificatefile", [])),
        identities_only=_get_option(options, "identitiesonly") == "yes",
        agent_socket=_resolve_agent_socket(
            expand_tokens(options.get("identityagent", ["SSH_AUTH_SOCK"])[0])
        ),
        proxy_command=expand_tokens(proxy) if proxy else None,
        proxy_jump=expand_tokens(jump) if jump else None,
        timeout=float(_get_option(options, "connecttimeout") or 0) or CONNECT_TIMEOUT,
    )


def _resolve_agent_socket(setting: str) -> str | None:
    if setting == "SSH_AUTH_SOCK":
        return os.environ.get(setting)
    return None if setting == "none" else str(_expand_user(os.path.expandvars(setting)))


def _read_options(settings: SSHSettings) -> Options:
    for key, name in (("host", settings.host), ("user", settings.user)):
        if name is not None and not _NAME_PATTERN.fullmatch(name):
            raise ConfigError(f"{name!r} is not a valid {key} name", key=f"provider.{key}")
    if settings.config_file and (
        (file := _expand_user(settings.config_file)).is_dir() or not file.exists()
    ):
        raise ConfigError(f"{settings.config_file} is not a file", key="provider.config_file")
    ssh_executable = shutil.which("ssh")
    return _DEFAULT_OPTIONS | (
        _read_options_with_openssh(ssh_executable, settings)
        if ssh_executable
        else _read_options_with_paramiko(settings)
    )


def _read_options_with_openssh(ssh_executable: str, settings: SSHSettings) -> Options:
    """Run `ssh -G`. Only OpenSSH implements Include, Match and canonical names in full."""
    flags = {
        "-F": settings.config_file and _expand_user(settings.config_file),
        "-p": settings.port,
        "-l": settings.user,
    }
    arguments = [word for flag, value in flags.items() if value for word in (flag, str(value))]
    result = subprocess.run(
        [ssh_executable, "-G", "-T", *arguments, "--", settings.host],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="surrogateescape",
    )
    if result.returncode:
        raise ConfigError(
            f"ssh cannot read its config for {settings.host}: {result.stderr.strip()}"
        )
    options: Options = {}
    for line in result.stdout.splitlines():
        key, _, value = line.partition(" ")
        options.setdefault(key, []).append(value)
    return options


def _read_options_with_paramiko(settings: SSHSettings) -> Options:
    user, _, host = settings.host.rpartition("@")
    file = _expand_user(settings.config_file or "~/.ssh/config")
    overrides = {"User": settings.user or user, "Port": settings.port}
    # The first value of an option wins, so the overrides come first.
    text = "".join(f"{key} {value}\n" for key, value in overrides.items() if value)
    try:
        text += file.read_text() if file.exists() else ""
        host_options = paramiko.SSHConfig.from_text(text).lookup(host)
    except (OSError, ValueError, paramiko.SSHException) as error:
        raise ConfigError(str(error), file=str(file)) from error
    values = {"port": "22", "user": getpass.getuser(), **host_options}
    return {
        key: [value] if isinstance(value, str) else value for key, value in values.items() if value
    }


def _get_option(options: Options, key: str) -> str | None:
    value = options.get(key, ["none"])[0]
    return None if value == "none" else value


def _expand_user(path: str | Path) -> Path:
    return Path(os.path.expanduser(path))
