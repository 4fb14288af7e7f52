from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from seamkit.capabilities.errors import InvalidArgument
from seamkit.capabilities.grant import Grant
from seamkit.capabilities.manifest import Filesystem, Manifest, Network
from seamkit.capabilities.settings import Limits
from seamkit.policies.policy import Policy
from seamkit.providers.portable.paths import is_within_any
from tests.support.policies import LAYOUT, build_policy, resolve_layout

WORKTREE_LAYOUT = replace(LAYOUT, git_directories=("/main/.git",))
SHARED_TMP_LAYOUT = replace(LAYOUT, has_private_tmp=False)


def build_grant(
    policy: Policy, manifest=None, compartment_name="main", layout=LAYOUT, symlinks=()
) -> Grant:
    layout = resolve_layout(policy, manifest, layout, symlinks)
    return policy.create_grant(layout, manifest, compartment_name=compartment_name)


def build_manifest(read=(), write=(), permissions=("fs.read", "fs.write")):
    return Manifest("p", permissions=permissions, filesystem=Filesystem(read, write))


def test_by_default_the_workspace_and_its_repository_are_writable():
    grant = build_grant(build_policy(), layout=WORKTREE_LAYOUT)
    assert (grant.read, grant.write, grant.hosts) == (("/usr", "/etc"), ("/main/.git", "/w"), ())
    assert grant.private == ("/compartments/main/home", "/tmp", "/dev/shm")


def test_write_replaces_the_default_and_read_adds_to_it():
    policy = build_policy("allow.write /workspace/out", "allow.read ~/data")
    grant = build_grant(policy, layout=WORKTREE_LAYOUT)
    assert grant.write == ("/w/out",)
    assert {*grant.read} == {"/w", "/main/.git", "/home/u/data", "/usr", "/etc"}


def test_without_a_private_tmp_only_the_main_compartment_has_tmp():
    assert build_grant(build_policy(), layout=SHARED_TMP_LAYOUT).tmp == "/tmp"
    plugin_grant = build_grant(build_policy(), build_manifest(), "p", layout=SHARED_TMP_LAYOUT)
    assert plugin_grant.private == ("/compartments/p/home", "/compartments/p/tmp")


def test_only_what_a_manifest_requests_is_granted():
    for manifest in (build_manifest(), build_manifest(("*",), ("*",), permissions=())):
        grant = build_grant(build_policy("allow.hosts a.test"), manifest)
        assert (grant.read, grant.write, grant.hosts) == (LAYOUT.system_paths, (), ())


def test_a_plugin_that_may_only_read_cannot_write():
    grant = build_grant(build_policy(), build_manifest(write=("*",), permissions=("fs.read",)))
    assert "/w" in grant.read
    assert grant.write == ()


def test_a_request_is_narrowed_to_what_the_operator_allows():
    grant = build_grant(
        build_policy("allow.write out"), build_manifest(("/", "src"), ("/workspace",))
    )
    assert (grant.read, grant.write) == (("/w", *LAYOUT.system_paths), ("/w/out",))


def test_a_symlink_in_a_manifest_cannot_extend_the_grant():
    grant = build_grant(
        build_policy(),
        build_manifest(("assets",), ("assets",)),
        symlinks={"assets": "/home/u/.ssh"},
    )
    assert (grant.read, grant.write) == (LAYOUT.system_paths, ())


def test_a_symlink_that_the_operator_allows_is_granted_with_its_target():
    policy, symlinks = build_policy("allow.read /data"), {"/data": "/mnt/data"}
    assert {"/data", "/mnt/data"} <= {*build_grant(policy, symlinks=symlinks).read}
    assert build_grant(policy, build_manifest(), symlinks=symlinks).read == LAYOUT.system_paths


def test_an_unresolved_manifest_path_is_an_invalid_argument():
    with pytest.raises(InvalidArgument, match="not resolved"):
        build_policy().create_grant(LAYOUT, build_manifest(("assets",)))


def test_hosts_are_narrowed_by_name_and_port():
    policy = build_policy("allow.hosts *.a.test:443", "allow.hosts b.test", "allow.hosts c.test:1")
    manifest = replace(build_manifest(), network=Network(("x.a.test", "*.test:80", "d.test")))
    assert {*build_grant(policy, manifest).hosts} == {"x.a.test:443", "b.test:80"}


def test_a_disposable_target_is_all_writable_with_its_own_home():
    grant = build_grant(build_policy(disposable=True))
    assert (grant.read, grant.write, grant.home, grant.denies) == ((), ("/",), "/root", ())
    assert "/root" not in grant.private


def test_the_hash_depends_on_the_rules_and_not_on_their_order():
    assert (
        build_policy("deny.read a", "ask.read b").hash
        == build_policy("ask.read b", "deny.read a").hash
    )
    assert build_policy("deny.read a").hash != build_policy("ask.read a").hash


def test_the_hash_has_the_value_that_audit_logs_store():
    assert build_policy().hash == "3db04d8cc05953c6"
    limits = Limits(processes=9)
    assert build_policy("deny.read é", "ask.commands rm", limits=limits).hash == "a3ca3a14cd5ccba1"


PATHS = st.lists(st.sampled_from([".", "a", "a/b", "..", "/", "/d", "/d/e", "~", "/workspace/a"]))


@given(PATHS, PATHS, PATHS, PATHS, st.booleans())
def test_no_manifest_gets_more_than_direct_calls(
    allowed_read, allowed_write, read, write, writes_everything
):
    policy = build_policy(
        *(f"allow.read {path}" for path in allowed_read),
        *(f"allow.write {path}" for path in allowed_write),
    )
    direct_grant = build_grant(policy)
    plugin_grant = build_grant(
        policy, build_manifest(tuple(read), (*write, *["*"] * writes_everything))
    )
    assert all(is_within_any(path, direct_grant.write) for path in plugin_grant.write)
    assert all(
        is_within_any(path, direct_grant.write + direct_grant.read) for path in plugin_grant.read
    )


def test_a_wildcard_does_not_grant_localhost_to_a_manifest():
    manifest = replace(build_manifest(), network=Network(("localhost", "localhost:80", "a.test")))
    assert build_grant(build_policy("allow.hosts *"), manifest).hosts == ("a.test",)
