"""The parts of the masks that need no mounts: the scan, and reading git's files."""

import os
import subprocess
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from seamkit.policies.rules import builtin
from seamkit.policies.rules.paths import PathPattern
from seamkit.providers.portable.git import config, index, repository
from seamkit.providers.portable.mask_scan import find_required_masks
from seamkit.providers.worker.masks.manager import MaskManager
from tests.support.masks import CREATE_REPOSITORY, WorkspaceFixture


@pytest.fixture
def fixture(tmp_path):
    return WorkspaceFixture(tmp_path.resolve())


def build_rule(fixture, text, hides=True):
    pattern = PathPattern.parse(text)
    stem = os.path.normpath(fixture.path / pattern.stem)
    pattern = PathPattern(stem, pattern.wildcard_components, pattern.is_directory_only)
    return pattern.compile(text, str(fixture.path), hides=hides).to_message()


def list_masks(fixture, rules, roots=(".",)):
    masks = find_required_masks(rules, [os.path.normpath(fixture.path / root) for root in roots])
    return [(os.path.relpath(mask["path"], fixture.path), mask["kind"]) for mask in masks]


def test_parents_are_mounted_first_and_redundant_masks_are_omitted(fixture):
    fixture.run_on_host("mkdir -p a/b ro/d vault; touch a/b/key ro/d/key ro/x.lock vault/key")
    rules = [
        build_rule(fixture, "a/b/key"),
        build_rule(fixture, "ro/d/key"),
        build_rule(fixture, "vault/"),
    ]
    rules += [build_rule(fixture, "ro/", hides=False), build_rule(fixture, "*.lock", hides=False)]
    assert list_masks(fixture, rules) == [
        ("a", "pinned"),
        ("a/b", "pinned"),
        ("a/b/key", "hidden"),
        ("ro", "read-only"),
        ("ro/d/key", "hidden"),
        ("vault", "hidden"),
    ]


def test_only_granted_trees_are_masked(fixture):
    fixture.run_on_host("mkdir -p a b vault/in; touch a/key b/key key")
    rules = [build_rule(fixture, "key"), build_rule(fixture, "vault/")]
    assert [path for path, _ in list_masks(fixture, rules, ["a", "key", "vault/in"])] == [
        "a/key",
        "key",
        "vault/in",
    ]


def test_a_rule_whose_base_is_a_link_masks_the_real_path(fixture):
    fixture.run_on_host("mkdir real; touch real/key; ln -s real link")
    assert ("real/key", "hidden") in list_masks(fixture, [build_rule(fixture, "link/key")])


def test_links_to_the_system_or_to_a_parent_hide_nothing(fixture):
    fixture.run_on_host(
        "mkdir d; ln -s /etc/passwd key1; ln -s . key2; ln -s ../d d/key3; ln -s no key4"
    )
    assert list_masks(fixture, [build_rule(fixture, "key*")], [".", "/etc"]) == []


def test_a_fifo_in_place_of_a_git_file_does_not_block(fixture):
    fixture.run_on_host("mkdir .git; mkfifo .git/index .git/config .env.pipe; touch .env")
    assert repository.find_code_paths(str(fixture.path), "/nonexistent") in ([], ["/etc/gitconfig"])
    assert (
        len(list_masks(fixture, [builtin.create_env_files_rule(str(fixture.path)).to_message()]))
        == 2
    )


@pytest.mark.parametrize("version", [2, 3, 4])
def test_a_file_is_tracked_unchanged_only_under_its_own_name(fixture, version):
    fixture.run_on_host("git init -q; mkdir d; echo 1 | tee d/.ena d/.env >/dev/null; git add .")
    fixture.run_on_host(f"touch n; git add -N n; git update-index --index-version {version}")
    fixture.run_on_host("cp d/.env d/.env.x; cp d/.env .env; echo 2 > d/.ena")
    names = ["d/.env", "d/.env.x", ".env", "d/.ena"]
    assert [name for name in names if index.is_tracked_unchanged(f"{fixture.path}/{name}")] == [
        "d/.env"
    ]


def test_a_git_directory_is_granted_only_if_it_points_back(fixture):
    fixture.run_on_host(
        f"{CREATE_REPOSITORY}; git worktree add -q ../tree; mkdir ../planted ../fake ../fake/g"
    )
    fixture.run_on_host("git -c protocol.file.allow=always submodule -q add $PWD lib")
    fixture.run_on_host("cp ../tree/.git ../planted; cd ../fake; echo 'gitdir: g' > .git")
    fixture.run_on_host("echo $PWD/.git > ../fake/g/commondir; echo ../.git > ../fake/g/gitdir")
    names = ["tree", "workspace/lib", "workspace", "planted", "fake"]
    assert [
        repository.find_repository_directories(f"{fixture.parent}/{name}") for name in names
    ] == [
        [f"{fixture.path}/.git"],
        [f"{fixture.path}/.git/modules/lib"],
        [],
        [],
        [],
    ]


def test_code_paths_follow_includes_whatever_their_condition(fixture):
    fixture.run_on_host("git init -q; git config includeIf.onbranch:x.path ../one")
    (fixture.path / "one").write_text('[include] path = "t w o" ; note\n[include]path=one')
    (fixture.path / "t w o").write_text("[CORE]\n  HooksPath = .husky/_\n[include]\npath = ~/three")
    paths = set(repository.find_code_paths(str(fixture.path), "/home/x")) - {"/etc/gitconfig"}
    names = ("one", "t w o", ".husky", ".husky/_")
    assert paths == {"/home/x/three", *(f"{fixture.path}/{name}" for name in names)}


CONFIG_TOKENS = [
    "[user]",
    "[core]",
    '[remote "o"]',
    "[remote.o]",
    "name",
    "pager",
    "url",
    "ext::",
    "x",
]
CONFIG_TOKENS += [
    "\n",
    "\n",
    " = ",
    "=",
    " ",
    '"',
    "\\",
    "\\\n",
    "#",
    ";",
    "\r",
    "\0",
    "\t",
    "\v",
    "]",
]
CONFIG_LINES = ["\n[user]\nname = ", "\n[core]\npager = x", '\n[remote "o"]\nurl = ']


@settings(max_examples=150)
@given(st.lists(st.sampled_from(CONFIG_TOKENS + CONFIG_LINES * 3), max_size=12).map("".join))
def test_git_finds_only_harmless_settings_in_a_sanitized_config(text):
    parsed = list(config.parse_config(text.encode()))
    if not all(setting.is_harmless for setting in parsed):
        text = "".join(str(setting) for setting in parsed if setting.is_harmless)
    command = ["git", "config", "-f", "-", "--list", "-z"]
    stdout = subprocess.run(command, input=text.encode(), capture_output=True).stdout
    for entry in stdout.decode().split("\0")[:-1]:
        key, _, value = entry.partition("\n")
        assert key in ("user.name", "remote.o.url")
        assert key == "user.name" or not value.startswith("ext::")


def create_manager_without_mounts(fixture, rules):
    return MaskManager(
        rules,
        [str(fixture.path)],
        workspace=str(fixture.path),
        state_directory=f"{fixture.parent}/state",
        can_mount=False,
        send_notice=print,
    )


def test_no_change_is_missed_when_events_overflow(fixture):
    limit = int(Path("/proc/sys/fs/inotify/max_queued_events").read_text())
    fixture.run_on_host("mkdir plain; touch f plain/a")
    masks = create_manager_without_mounts(
        fixture, [build_rule(fixture, "key"), build_rule(fixture, "ci/", hides=False)]
    )
    try:
        assert not masks.has_missing_masks
        for _ in range(limit // 4 + 1):
            os.rename(fixture.path / "f", fixture.path / "g")
            os.rename(fixture.path / "g", fixture.path / "f")
        fixture.run_on_host("touch key; mv plain ci")
        masks.reconcile_masks()
        assert masks.has_missing_masks
        assert [Path(mask["path"]).name for mask in masks.get_required_masks()] == ["ci", "key"]
    finally:
        os.close(masks.fileno())


def test_without_inotify_every_call_rescans(fixture, monkeypatch):
    monkeypatch.setattr(
        "seamkit.providers.portable.watch.inotify._libc.inotify_init1", lambda flags: -1
    )
    fixture.run_on_host("mkdir plain; touch old.lock plain/a")
    masks = create_manager_without_mounts(
        fixture,
        [build_rule(fixture, "*.lock", hides=False), build_rule(fixture, "ci/", hides=False)],
    )
    assert masks.fileno() == -1
    fixture.run_on_host("touch users.lock")
    masks.reconcile_masks()
    fixture.run_on_host("touch made.lock; mv plain ci")
    masks.reconcile_masks()
    assert sorted(os.listdir(fixture.path)) == ["ci", "made.lock", "old.lock", "users.lock"]
    assert len(masks.get_required_masks()) == 4
