"""The `seamkit doctor` command."""

import os
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from fnmatch import fnmatchcase
from importlib.util import find_spec
from pathlib import Path
from typing import Literal, get_args

import anyio
import click

from seamkit.capabilities.errors import (
    CannotEnforce,
    ProviderError,
    SeamkitError,
    get_install_command,
)
from seamkit.capabilities.settings import Protection
from seamkit.cli.options import config_options, json_option
from seamkit.cli.output import print_json, style_text, to_single_line
from seamkit.config import Config
from seamkit.core import sandbox
from seamkit.providers.registry import BUILTIN_PROVIDERS, get_provider_name

Status = Literal["ok", "enforced", "waived", "off", "warning", "failed", "not tried"]

_PROVIDER_LIBRARIES = {"docker": "docker", "ssh": "paramiko", "e2b": "e2b"}
_COLORS = {"ok": "green", "enforced": "green", "waived": "yellow", "warning": "yellow"}
_PROTECTION_DESCRIPTIONS: dict[Protection, str] = {
    "files": "processes read and write only what is allowed",
    "masks": "processes cannot access denied paths",
    "network": "only allowed hosts can be reached",
    "processes": "processes outside the sandbox are inaccessible",
    "memory": "policy.limits.memory",
    "cpus": "policy.limits.cpus",
    "process-count": "policy.limits.processes",
}


@dataclass(frozen=True)
class Finding:
    check: str
    status: Status
    detail: str


@click.command("doctor")
@config_options
@json_option
def command(config: Config, as_json: bool) -> None:
    """Check what works and what is enforced, and show how to fix what is not.

    It opens the configured provider and local, and connects to no other. The exit code is 1 if
    the configured provider does not work.
    """
    configured_name = get_provider_name(config.provider)
    report = {}
    for name in dict.fromkeys((configured_name, *BUILTIN_PROVIDERS)):
        if name == configured_name:
            report[name] = [*anyio.run(_check_sandbox, config), *_check_unread_config(config)]
        else:
            report[name] = _check_other_provider(name)
        if not as_json:
            _print_findings(
                f"{name} (configured)" if name == configured_name else name, report[name]
            )
    is_working = all(finding.status != "failed" for finding in report[configured_name])
    if as_json:
        providers = {name: list(map(asdict, findings)) for name, findings in report.items()}
        print_json({"ok": is_working, "configured": configured_name, "providers": providers})
    sys.exit(0 if is_working else 1)


def _check_unread_config(config: Config) -> Iterator[Finding]:
    file = Path("seamkit.yaml")
    if os.path.isfile(file) and file.resolve() not in map(Path.resolve, config.files):
        yield Finding("config", "warning", f"{file} exists, but was not read. Add -c {file}.")


def _check_other_provider(name: str) -> list[Finding]:
    if name == "local":
        with tempfile.TemporaryDirectory() as empty_directory:
            return anyio.run(_check_sandbox, Config(workspace=Path(empty_directory), audit=None))
    if name in _PROVIDER_LIBRARIES and not find_spec(_PROVIDER_LIBRARIES[name]):
        return [Finding("open", "not tried", f"it needs: {get_install_command(name)}")]
    return [Finding("open", "not tried", "installed; to check it, set provider.type")]


async def _check_sandbox(config: Config) -> list[Finding]:
    findings: list[Finding] = []
    step, start_time = "open", time.monotonic()
    try:
        async with sandbox.open(config) as box:
            detail = (
                f"in {time.monotonic() - start_time:.2f} s; the workspace is {box.layout.workspace}"
            )
            findings.append(Finding(step, "ok", detail))
            for step, run_check in (
                ("commands", _check_commands),
                ("file calls", _check_file_operations),
            ):
                findings.append(Finding(step, *await run_check(box)))
            step, enforced, warnings = "close", box.layout.enforced, list(_find_warnings(box))
    except SeamkitError as error:
        return [*findings, Finding(step, "failed", str(error))]
    protections = [await _check_protection(config, name, enforced) for name in get_args(Protection)]
    return [*findings, *protections, *warnings]


async def _check_commands(box: sandbox.Sandbox) -> tuple[Status, str]:
    result = await box.shell.run("echo ready", timeout=min(box.config.policy.limits.timeout, 20))
    stderr = result.stderr[-300:].decode(errors="replace").strip()
    if not result.stdout.endswith(b"ready\n"):
        raise ProviderError(f"echo exited with status {result.status}. Check shell.init. {stderr}")
    if stderr:
        return "warning", f"commands run, but the shell or shell.init writes to stderr: {stderr}"
    return "ok", f"the shell is {box.layout.shell}"


async def _check_file_operations(box: sandbox.Sandbox) -> tuple[Status, str]:
    path = f"{box.policy.create_grant(box.layout).tmp}/doctor-{box.id}"
    await box.fs.write_text(path, "ready")
    if await box.fs.read_text(path) != "ready":
        raise ProviderError(f"{path} does not contain what was written to it")
    await box.fs.remove(path)
    return "ok", "wrote and read a temporary file"


async def _check_protection(config: Config, name: Protection, enforced: frozenset[str]) -> Finding:
    if name in enforced:
        return Finding(name, "enforced", _PROTECTION_DESCRIPTIONS[name])
    limits = config.policy.limits
    limit_values = {"memory": limits.memory, "cpus": limits.cpus, "process-count": limits.processes}
    if limit_values.get(name, True) is None:
        return Finding(name, "off", f"{_PROTECTION_DESCRIPTIONS[name]} is not set")
    if name not in config.policy.unenforced:
        hint = f"Use the docker provider, or add {name} to policy.unenforced."
        return Finding(name, "failed", f"requested, but not enforced. {hint}")
    # Open without the waiver: only the resulting CannotEnforce states the cause and the fix.
    strict_policy = replace(config.policy, unenforced=config.policy.unenforced - {name})
    try:
        async with sandbox.open(replace(config, policy=strict_policy)):
            return Finding(name, "waived", "by policy.unenforced; it opens without that waiver too")
    except CannotEnforce as error:
        return Finding(name, "waived", str(error))


def _find_warnings(box: sandbox.Sandbox) -> Iterator[Finding]:
    for path in box.layout.mounted_paths:
        detail = (
            f"{path} is untracked and over 1 GiB, so it is mounted in place instead of copied. "
            "Commands change it directly, and undo does not cover it."
        )
        yield Finding("workspace", "warning", detail)
    tools = [tool.name for tool in box.tools.list()]
    for rule in box.policy.get_rules("tools", "deny", "ask"):
        if not any(fnmatchcase(name, rule.pattern) for name in tools):
            detail = f"{rule.pattern} ({rule.origin}) matches none of: {', '.join(tools)}"
            yield Finding(f"{rule.effect}.tools", "warning", detail)
    for name in box.config.host_variable_names:
        if name not in os.environ:
            yield Finding("variables", "warning", f"{name} is not set on this machine. Export it.")


def _print_findings(title: str, findings: list[Finding]) -> None:
    click.echo(style_text(title, bold=True))
    for finding in findings:
        color = "red" if finding.status == "failed" else _COLORS.get(finding.status)
        status = style_text(f"{finding.status:9}", fg=color)
        click.echo(f"  {finding.check:13}  {status}  {to_single_line(finding.detail)}")
