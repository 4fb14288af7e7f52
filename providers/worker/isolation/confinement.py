"""Confining a compartment: mounts, then its user, Landlock and seccomp, then a self-test."""

from __future__ import annotations

import contextlib
import ctypes
import os
import struct

from seamkit.providers.portable.protocol.errors import ErrorCode, WorkerError
from seamkit.providers.portable.protocol.messages.masks import MaskMessage
from seamkit.providers.portable.protocol.messages.supervisor import GrantMessage
from seamkit.providers.worker import processes, syscalls
from seamkit.providers.worker.environment import WorkerEnvironment
from seamkit.providers.worker.isolation import (
    landlock,
    namespaces,
    root_filesystem,
    seatbelt,
    seccomp,
)
from seamkit.providers.worker.isolation.namespaces import Isolation
from seamkit.providers.worker.operations.network import open_proxy_listener

PR_SET_KEEPCAPS, PR_CAPBSET_DROP, PR_SET_NO_NEW_PRIVS = 8, 24, 38
LINUX_CAPABILITY_VERSION_3 = 0x20080522
OWNERSHIP_CAPABILITIES = 0b1011
"""CAP_CHOWN, CAP_DAC_OVERRIDE and CAP_FOWNER, which override the masks applied by ownership."""


def confine_compartment(
    environment: WorkerEnvironment,
    isolation: Isolation,
    grant: GrantMessage,
    is_masked: bool,
    seatbelt_masks: list[MaskMessage],
) -> None:
    """Confine the calling process to `grant`, irreversibly.

    With namespaces this returns in a child process, which is pid 1 of a new pid namespace.
    """
    if grant["account"] and environment.ownership and environment.ownership.has_applied_masks:
        message = "cannot act as another user: denied paths are masked for the default user only"
        raise WorkerError(ErrorCode.CANNOT_ENFORCE, message, rule="masks")
    canary_path = environment.state_directory.path + "/canary"
    with open(canary_path, "w") as file:
        os.fchmod(file.fileno(), 0o666)
    try:
        if grant["proxy_port"]:
            open_proxy_listener(grant["proxy_port"])
        if is_masked:
            isolation.cgroups.add_current_process()
        if isolation.uses_seatbelt:
            _apply_seatbelt(grant, seatbelt_masks if is_masked else [])
        if isolation.has_namespaces:
            if not is_masked:
                namespaces.enter_unmasked_namespace(isolation)
            root_filesystem.enter_private_root(environment, isolation.accounts, grant)
        if processes.IS_LINUX:
            _apply_linux_restrictions(
                environment, grant, has_namespaces=isolation.has_namespaces, is_masked=is_masked
            )
    except OSError as error:
        message = f"the sandbox could not confine itself: {error}. Try the docker provider."
        raise WorkerError(ErrorCode.CANNOT_ENFORCE, message, rule="files") from None
    processes.disable_tracing()  # `setuid` resets the dumpable flag.
    requires_file_rule = "files" in isolation.enforced or (
        is_masked and "files" not in environment.unenforced
    )
    if requires_file_rule and "/" not in grant["write"]:
        _verify_unwritable(canary_path)
    os.chdir("/")


def _apply_seatbelt(grant: GrantMessage, masks: list[MaskMessage]) -> None:
    with namespaces.open_loopback_canary() as canary:
        seatbelt.apply_profile(seatbelt.build_profile(grant, masks))
        if namespaces.is_reachable(canary):
            message = "the rule 'network' does not hold: the target's loopback is reachable"
            raise WorkerError(ErrorCode.CANNOT_ENFORCE, message, rule="network")


def _apply_linux_restrictions(
    environment: WorkerEnvironment, grant: GrantMessage, *, has_namespaces: bool, is_masked: bool
) -> None:
    # Without namespaces, only Landlock protects the paths outside the grant.
    relies_on_landlock = not has_namespaces and "/" not in grant["write"]
    # ABI 1 forbids every rename across directories, so it is used only as a last resort.
    min_abi_version = 1 if relies_on_landlock and "files" not in environment.unenforced else 2
    abi_version = landlock.get_abi_version()
    ruleset_fd = None
    if abi_version >= min_abi_version:
        ruleset_fd = landlock.create_ruleset(
            grant, is_container=environment.is_container, has_namespaces=has_namespaces
        )
    _drop_privileges(environment, grant, has_namespaces=has_namespaces, is_masked=is_masked)
    if ruleset_fd is not None:
        landlock.apply_ruleset(ruleset_fd)
    if seccomp.IS_SUPPORTED:
        landlock_allows_truncation = ruleset_fd is not None and abi_version < 3
        seccomp.apply_filter(forbid_truncation=landlock_allows_truncation and relies_on_landlock)


def _drop_privileges(
    environment: WorkerEnvironment, grant: GrantMessage, *, has_namespaces: bool, is_masked: bool
) -> None:
    account = grant["account"]
    uid, gid, *groups = account["ids"] if account else (*environment.owner, *environment.groups)
    keeps_capabilities = (
        environment.is_disposable and environment.is_container and not has_namespaces
    )
    capabilities = OWNERSHIP_CAPABILITIES if environment.ownership and not is_masked else 0
    if capabilities:
        syscalls.prctl(PR_SET_KEEPCAPS, 1)
    if not keeps_capabilities:
        with contextlib.suppress(OSError):  # Fails after the last capability, or without SETPCAP.
            for capability in range(64):
                syscalls.prctl(PR_CAPBSET_DROP, capability)
    if not os.geteuid() and (uid, gid) != (0, os.getegid()):
        os.setgroups(groups)
        os.setgid(gid)
        os.setuid(uid)
    if capabilities or not keeps_capabilities:
        header = struct.pack("Ii", LINUX_CAPABILITY_VERSION_3, 0)
        sets = struct.pack("2I16x", capabilities, capabilities)  # Effective and permitted.
        syscalls.check_result(syscalls.libc.capset(ctypes.create_string_buffer(header), sets))
    syscalls.prctl(PR_SET_NO_NEW_PRIVS, 1)


def _verify_unwritable(canary_path: str) -> None:
    try:
        os.close(os.open(canary_path, os.O_WRONLY))
    except OSError:
        return
    raise WorkerError(
        ErrorCode.CANNOT_ENFORCE,
        "the rule 'files' does not hold: a file outside the grant could be written. "
        "The target needs Landlock or user namespaces. To run without the rule, add files to "
        "policy.unenforced.",
        rule="files",
    )
