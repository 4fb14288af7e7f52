from dataclasses import replace
from pathlib import Path

import pytest

from seamkit.capabilities.errors import ConfigError
from seamkit.capabilities.guards import HostRequest, ModelRequest, ToolRequest
from seamkit.capabilities.manifest import Filesystem, Manifest
from tests.support.policies import (
    HOST_WORKSPACE,
    LAYOUT,
    build_command_request,
    build_enforcer,
    build_file_request,
    build_policy,
    get_violated_rule,
)


@pytest.mark.parametrize("path", [".env", "a/b/.env.local", ".env.example.bak", "a\n/.env.\n"])
@pytest.mark.parametrize("access", ["read", "write"])
def test_env_files_are_hidden(path, access):
    assert get_violated_rule(build_enforcer(), build_file_request(access, path)) == "env-files"


@pytest.mark.parametrize(
    "path", [".env.example", ".env.prod.sample", ".env/bin/python", "dist.env"]
)
def test_templates_and_directories_are_not_env_files(path):
    assert get_violated_rule(build_enforcer(), build_file_request("read", path)) is None


def test_exempt_paths_are_read_per_request_and_apply_only_to_env_files():
    exempt_paths = set()
    enforcer = build_enforcer("deny.read a/.env", exempt_paths=exempt_paths)
    assert get_violated_rule(enforcer, build_file_request("read", ".env")) == "env-files"
    exempt_paths |= {"/w/.env", "/w/a/.env"}
    assert get_violated_rule(enforcer, build_file_request("read", ".env")) is None
    assert get_violated_rule(enforcer, build_file_request("read", "a/.env")) == "deny.read a/.env"


GIT_LAYOUT = replace(LAYOUT, git_directories=("/main/.git",), git_code_paths=("/w/.husky",))


@pytest.mark.parametrize(
    "path",
    [
        ".git/hooks/pre-push",
        ".git/config",
        "sub/.git",
        "sub/.git/commondir",
        ".git/config.worktree",
        ".git/worktrees/x/gitdir",
        ".git/modules/libs/a/config",
        ".git/modules/a/modules/b/hooks/post-checkout",
        ".git/worktrees/x/modules/a/config",
        "/main/.git/hooks/pre-commit",
        ".husky/pre-commit",
    ],
)
def test_paths_from_which_git_loads_code_are_read_only(path):
    assert (
        get_violated_rule(build_enforcer(layout=GIT_LAYOUT), build_file_request("write", path))
        == "git-hooks"
    )
    assert (
        get_violated_rule(build_enforcer(layout=GIT_LAYOUT), build_file_request("read", path))
        is None
    )


@pytest.mark.parametrize(
    "path",
    [
        "config/app.yml",
        "hooks/a.ts",
        ".git/index.lock",
        ".git/refs/heads/config",
        ".git/modules/a/logs/refs/heads/hooks",
        ".git/modules/config/HEAD",
        ".git/worktrees/hooks/HEAD",
        "/main/.git/objects/ab/cd",
    ],
)
def test_the_rest_of_a_repository_can_be_written(path):
    assert (
        get_violated_rule(build_enforcer(layout=GIT_LAYOUT), build_file_request("write", path))
        is None
    )


@pytest.mark.parametrize("operation", ["move", "remove"])
def test_a_parent_that_a_rule_names_cannot_be_moved_or_removed(operation):
    enforcer = build_enforcer("deny.read a/b/key", "deny.read vault/")
    for path in (".git", ".git/modules", "a", "a/b", "vault"):
        assert get_violated_rule(enforcer, build_file_request("write", path, operation))
    assert get_violated_rule(enforcer, build_file_request("write", "a/other", operation)) is None


def test_without_disables_only_the_named_builtin_rule():
    enforcer = build_enforcer(policy=build_policy(without=frozenset({"env-files"})))
    assert get_violated_rule(enforcer, build_file_request("read", ".env")) is None
    assert get_violated_rule(enforcer, build_file_request("write", ".git/config")) == "git-hooks"


def test_own_config_protects_the_files_that_a_grant_covers():
    read_only_files = [HOST_WORKSPACE / "s[1].yaml", Path("/data/plugin"), Path("/far/away.yaml")]
    enforcer = build_enforcer(
        policy=build_policy(
            "allow.write .",
            "allow.write /data",
            read_only_files=read_only_files,
            hidden_files=[Path("/data/log")],
        )
    )
    for path in ("s[1].yaml", "/data/plugin/a.py"):
        assert get_violated_rule(enforcer, build_file_request("write", path)) == "own-config"
        assert get_violated_rule(enforcer, build_file_request("read", path)) is None
    for path in ("/data/log", "/data/log.1"):
        assert get_violated_rule(enforcer, build_file_request("read", path)) == "own-config"
    assert not any("far" in rule.regex for rule in enforcer.evaluator.grant.denies)


def test_stat_is_allowed_where_listing_the_parent_would_reveal_the_path():
    enforcer = build_enforcer("deny.read vault/", "allow.read /data/deep/set")
    for path in (".env", "vault", "/data", "/"):
        assert get_violated_rule(enforcer, build_file_request("read", path, "stat")) is None
    assert (
        get_violated_rule(enforcer, build_file_request("read", "vault/a", "exists"))
        == "deny.read vault/"
    )
    assert (
        get_violated_rule(enforcer, build_file_request("read", "/data/other", "stat"))
        == "allow.read"
    )
    assert get_violated_rule(enforcer, build_file_request("read", "/data/", "list")) == "allow.read"


def test_a_read_only_workspace_under_tmp_stays_read_only():
    enforcer = build_enforcer(
        policy=build_policy(replaced=frozenset({"write"})),
        layout=replace(LAYOUT, workspace="/tmp/w"),
    )
    assert get_violated_rule(enforcer, build_file_request("write", "/tmp/w/a")) == "allow.write"
    assert get_violated_rule(enforcer, build_file_request("write", "/tmp/a")) is None


def test_an_allowed_symlink_can_be_used_by_its_own_name():
    enforcer = build_enforcer("allow.read /data", symlinks={"/data": "/mnt/data"})
    assert get_violated_rule(enforcer, build_file_request("read", "/data/a")) is None
    assert get_violated_rule(enforcer, build_file_request("write", "/data/a")) == "allow.write"
    enforcer = build_enforcer("allow.write /data", symlinks={"/data": "/mnt/data"})
    assert get_violated_rule(enforcer, build_file_request("write", "/data/a")) is None


def test_the_home_of_another_compartment_is_denied():
    enforcer = build_enforcer(layout=replace(LAYOUT, compartments_directory="/tmp/compartments"))
    assert (
        get_violated_rule(enforcer, build_file_request("read", "/tmp/compartments/other/home/a"))
        == "allow.read"
    )
    assert (
        get_violated_rule(enforcer, build_file_request("write", "/tmp/compartments/main/home/a"))
        is None
    )


def test_a_deny_takes_precedence_over_an_earlier_ask():
    enforcer = build_enforcer(
        "ask.read *.pem", "deny.write a.pem", "ask.commands rm", "deny.commands rm -r"
    )
    assert not enforcer.evaluator.authorize_request(
        build_file_request("write", "a.pem")
    ).requires_approval
    assert enforcer.evaluator.authorize_request(
        build_file_request("read", "a.pem")
    ).requires_approval
    assert not enforcer.evaluator.authorize_request(
        build_command_request("rm -r a")
    ).requires_approval


def test_a_manifest_gets_only_the_seams_that_it_names():
    manifest = Manifest("p", permissions=("image.read",), filesystem=Filesystem(("*",), ("*",)))
    enforcer = build_enforcer(manifest=manifest)
    assert get_violated_rule(enforcer, build_file_request("read", "a.PNG")) is None
    for request in (
        build_file_request("read", "a.txt"),
        build_file_request("read", "a.png", "grep"),
        build_file_request("write", "a.png"),
        build_command_request("true"),
        build_command_request(("true",)),
        ModelRequest("p", "default", "m"),
    ):
        assert get_violated_rule(enforcer, request) == "manifest.permissions"


@pytest.mark.parametrize(
    ("host", "port", "rule"),
    [
        ("A.example.com.", 80, None),
        ("example.com", 80, "allow.hosts"),
        ("badexample.com", 80, "allow.hosts"),
        ("one.test", 443, None),
        ("one.test", 80, "allow.hosts"),
        ("ADMIN.example.com.", 1, "deny.hosts admin.example.com"),
        ("ａdmin.example.com", 1, "deny.hosts admin.example.com"),
        ("0:0:0:0:0:0:0:1", 8, None),
    ],
)
def test_hosts_match_by_name_and_port(host, port, rule):
    allow_rules = [
        f"allow.hosts {pattern}" for pattern in ("*.example.com", "one.test:443", "[::1]:8")
    ]
    enforcer = build_enforcer(*allow_rules, "deny.hosts admin.example.com")
    assert get_violated_rule(enforcer, HostRequest("", host, port)) == rule


def test_only_its_own_entry_allows_a_private_address():
    enforcer = build_enforcer("allow.hosts *", "allow.hosts 10.0.0.1")
    assert get_violated_rule(enforcer, HostRequest("", "10.0.0.1", 80)) is None
    for address in ("10.0.0.2", "::ffff:127.0.0.1", "fe80::1"):
        assert get_violated_rule(enforcer, HostRequest("", address, 80)) == "allow.hosts"


@pytest.mark.parametrize("host", ["https://a.test", "a.test/b", "a*.test", "a.test:0", "a:99999"])
def test_an_invalid_host_is_a_config_error(host):
    with pytest.raises(ConfigError, match="not a host"):
        build_policy(f"deny.hosts {host}")


def test_tools_and_models_match_by_name():
    enforcer = build_enforcer("deny.tools job_*", "allow.models small")
    assert get_violated_rule(enforcer, ToolRequest("", "job_kill", {})) == "deny.tools job_*"
    assert get_violated_rule(enforcer, ToolRequest("", "bash", {})) is None
    assert get_violated_rule(enforcer, ModelRequest("", "small", "m-1")) is None
    assert get_violated_rule(enforcer, ModelRequest("", "default", "m-2")) == "allow.models"
