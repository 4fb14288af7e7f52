from dataclasses import replace

import pytest

from seamkit.capabilities.settings import Limits
from tests.support.policies import LAYOUT, build_enforcer, build_policy

ENFORCER = build_enforcer("deny.write *.lock", "deny.read vault/", "allow.read /data")


@pytest.mark.parametrize(
    ("output", "expected_text"),
    [
        ("cat: .env: Permission denied", "env-files"),
        ("cat: can't open 'a b/.env': Permission denied", "env-files"),
        ("PermissionError: [Errno 13] Permission denied: '/w/vault/a'", "deny.read vault/"),
        ("ls: cannot open directory 'vault': Permission denied", "deny.read vault/"),
        ("bash: line 1: uv.lock: Read-only file system", "deny.write *.lock"),
        ("sh: 1: cannot create uv.lock: Read-only file system", "deny.write *.lock"),
        ("error: could not write config file .git/config: Device or resource busy", "git-hooks"),
        ("mv: cannot move '.git' to 'x': Device or resource busy", "git-hooks"),
        ("touch: cannot touch '/usr/a': Read-only file system", "allow.write"),
        ("cat: ../vault/a: Permission denied", "deny.read vault/"),
        ("ls: /mnt/disk: No such file or directory", "allow.read"),
        ("cat: /home/u/notes: No such file or directory", "allow.read"),
        ("tar: ./a/.env: Cannot open: Permission denied", "env-files"),
        ("awk: cannot open .env (Permission denied)", "env-files"),
        ("sed: cannot rename ./sedNFjKjK: Device or resource busy", "a rule denies writing"),
        ("Error: getaddrinfo ENOTFOUND a.test", "allow.hosts"),
        ("wget: unable to resolve host address 'a.test'", "allow.hosts"),
        ("gaierror: [Errno -3] Temporary failure in name resolution", "allow.hosts"),
        ("curl: (6) Could not resolve host: a.test", "allow.hosts"),
    ],
)
def test_a_failure_caused_by_a_rule_names_that_rule(output, expected_text):
    assert expected_text in ENFORCER.diagnose_failure(f"noise\n{output}\nmore", "/w")


@pytest.mark.parametrize(
    "output",
    [
        "bash: line 1: read-only.txt: Permission denied",
        "bash: ./script.sh: Permission denied",
        "cat: missing: No such file or directory",
        "cat: .env: No such file or directory",
        "cat: /nowhere/at/all: No such file or directory",
        "cat: /etc/shadow: Permission denied",
        "cat: /data/mode-000: Permission denied",
        "bash: /dev/tty: Permission denied",
        "me@host: Permission denied (publickey).",
        "curl: (7) Failed to connect to 127.0.0.1 port 9: Connection refused",
        "ModuleNotFoundError: No module named 'a'",
        "FileNotFoundError: [Errno 2] No such file or directory: 'a'",
        "npm error Could not resolve dependency:",
        'ERROR: Could not resolve "./a"',
        "FAILED testFilePermissions('.env')",
        "FAILED test_reads_.env",
        "",
    ],
)
def test_an_unrelated_failure_gets_no_diagnosis(output):
    assert ENFORCER.diagnose_failure(output, "/w") is None


def test_a_network_error_gets_no_diagnosis_if_the_network_is_unenforced():
    enforcer = build_enforcer(layout=replace(LAYOUT, enforced=frozenset()))
    assert not enforcer.diagnose_failure("Network is unreachable", "/w")


def test_without_mounts_permission_denied_may_come_from_a_write():
    enforcer = build_enforcer("allow.read /data", layout=replace(LAYOUT, has_private_tmp=False))
    assert "allow.write" in enforcer.diagnose_failure(
        "bash: line 1: /data/a: Permission denied", "/w"
    )


def test_a_fork_error_is_diagnosed_only_if_a_process_limit_is_set():
    output = "bash: fork: retry: Resource temporarily unavailable"
    limited_enforcer = build_enforcer(policy=build_policy(limits=Limits(processes=9)))
    assert "limits.processes" in limited_enforcer.diagnose_failure(output, "/w")
    assert not ENFORCER.diagnose_failure(output, "/w")
    linker_error = "undefined reference to `pthread_create'"
    assert not limited_enforcer.diagnose_failure(linker_error, "/w")
