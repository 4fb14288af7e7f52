"""What reaches the host's repository from the sandbox's, and what never does."""

import re
import subprocess
from pathlib import Path

import pytest

import seamkit
from seamkit.providers.workspace.formats import encode_state
from seamkit.providers.workspace.git import sync as git_sync
from seamkit.providers.workspace.git.commands import HostGit
from seamkit.providers.workspace.git.host_writer import create_record, merge_records, revert_changes
from seamkit.providers.workspace.git.validation import is_well_formed
from seamkit.testing.samples import run_shell
from tests.support.workspaces import (
    COPYING_PROVIDER,
    create_repository,
    get_copy_directory,
    run_git,
    write_files,
)

COMMIT_COMMAND = "git add -A && git commit -qm"
STATE_COMMAND = (
    "git for-each-ref refs/heads refs/tags refs/remotes; git stash list; git ls-files --stage; "
    "git status --porcelain=v2 --branch; git rev-parse -q --verify MERGE_HEAD; true"
)
CONFLICT_SCRIPT = (
    f"git checkout -qb side; echo side > a; {COMMIT_COMMAND} side; git checkout -q main; "
    f"echo main > a; echo 1 > b; {COMMIT_COMMAND} main; git checkout -q side; git merge main; true"
)
SCRIPTS = {
    "commit": f"echo 2 > a; {COMMIT_COMMAND} second; git tag -am one v1; git commit --amend -m x",
    "staged": "echo 2 > a; git add a; echo 3 > a; echo 1 > 'b *'; git add -N .; git mv d/c e",
    "directory-to-file": "git rm -qr d; echo 1 > d; ln -s a link; git add d; git add -N link",
    "detached": f"git checkout -q --detach; git branch -qd main; echo 2 > a; {COMMIT_COMMAND} x",
    "conflict": CONFLICT_SCRIPT,
    "stashes": "for n in 2 3 4; do echo $n > a; git stash -q; done; git stash drop -q stash@{1}",
    "index-version-4": "git update-index --index-version 4; echo 1 > b; git add -N b; git rm -q a",
    "split-index": "git update-index --split-index; echo 2 > a; git add a",
    "gc": f"echo 2 > a; {COMMIT_COMMAND} x; git tag t; git gc -q --prune=now; git worktree prune",
    "remote": "git remote add up https://example.com/r.git; git update-ref refs/remotes/up/main @; "
    "git remote set-head up main; git branch -qu up/main",
}
OBJECT_ID = "1" * 40


@pytest.fixture(autouse=True)
def host_repository(workspace):
    create_repository(workspace, {"a": "1", "d/c": "1"})
    run_git(workspace, "config", "user.name", "T")
    run_git(workspace, "config", "user.email", "t@example.com")
    return workspace


def run_on_host(directory, script):
    return subprocess.run(
        ["sh", "-c", script], cwd=directory, capture_output=True, text=True, check=True
    ).stdout


async def run_and_sync(box, script):
    """Return the notes of the call and the reasons in the sync's report, as one text."""
    result = await box.shell.run(script)
    assert result.exit_code == 0, result.stderr
    report = await box.sync()
    notes = [*result.notes, *(await box.shell.run("true")).notes]
    return "\n".join([*notes, *report.skipped.values()])


@pytest.mark.parametrize("name", SCRIPTS)
async def test_the_host_has_the_state_that_the_sandbox_created(open_copy, workspace, name):
    async with open_copy() as box:
        await run_shell(box, SCRIPTS[name])
        expected_state = await run_shell(box, STATE_COMMAND)
        assert (await box.sync()).skipped == {}
        assert run_on_host(workspace, STATE_COMMAND) == expected_state
    run_git(workspace, "fsck")


@pytest.mark.parametrize("name", SCRIPTS)
async def test_the_sandbox_has_the_state_that_the_host_created(open_copy, workspace, name):
    async with open_copy() as box:
        run_on_host(workspace, SCRIPTS[name])
        expected_state = run_on_host(workspace, STATE_COMMAND)
        assert (await box.sync()).skipped == {}
        assert await run_shell(box, STATE_COMMAND) == expected_state
    assert run_on_host(workspace, STATE_COMMAND) == expected_state


async def test_commits_flow_both_ways_on_every_target(config, workspace):
    async with seamkit.open(config) as box:
        if (await box.shell.run("command -v git")).exit_code:
            await run_and_sync(box, "echo 2 > a")
            run_git(workspace, "commit", "-am", "second")
            assert (await box.sync()).skipped == {}
            return
        await run_and_sync(box, f"echo 2 > a; {COMMIT_COMMAND} second")
        run_on_host(workspace, f"echo 3 > a; {COMMIT_COMMAND} third")
        await box.sync()
        log = await run_shell(box, "git log --format=%s; git status -s")
        assert log == "third\nsecond\nfirst\n"


async def test_a_merge_from_the_sandbox_can_be_aborted_on_the_host(open_copy, workspace):
    async with open_copy() as box:
        await run_shell(box, CONFLICT_SCRIPT)
    run_git(workspace, "merge", "--abort")
    assert run_git(workspace, "status", "-sb") == "## side"


async def test_a_sync_without_git_changes_starts_no_process(open_copy, workspace, monkeypatch):
    async with open_copy() as box:
        await run_and_sync(box, f"echo 2 > a; {COMMIT_COMMAND} second")
        run_on_host(workspace, "touch a; git status")
        monkeypatch.setattr(HostGit, "run_blocking", None)
        monkeypatch.setattr(subprocess, "run", None)
        await run_and_sync(box, "touch a; git status")


@pytest.mark.parametrize("script", ["rm -rf .git", "rm -rf .git/refs", "rm -rf .git; git init -q"])
async def test_the_loss_of_the_sandboxs_git_directory_is_not_a_change(open_copy, workspace, script):
    run_on_host(workspace, "git branch other; echo 2 > a; git stash -q; echo 3 > a; git add a")
    expected_state = run_on_host(workspace, STATE_COMMAND)
    async with open_copy() as box:
        assert "rebuilt" in await run_and_sync(box, script)
        assert await run_shell(box, STATE_COMMAND) == expected_state
    assert run_on_host(workspace, STATE_COMMAND) == expected_state


async def test_the_commits_of_a_replacement_git_directory_are_bundled(open_copy, state_directory):
    async with open_copy() as box:
        await run_shell(box, f"rm -rf .git; git init -q; {COMMIT_COMMAND} replacement")
    assert len(list(state_directory.rglob("*.bundle"))) == 1


async def test_the_sandbox_can_replace_a_repository_that_it_created(open_copy, workspace):
    async with open_copy() as box:
        await run_and_sync(box, "git clone -q --depth 1 file://$PWD sub")
        assert run_git(workspace / "sub", "log", "--format=%s") == "first"
        await run_and_sync(box, f"(cd sub; rm -rf .git; git init -q; {COMMIT_COMMAND} new)")
        assert run_git(workspace / "sub", "log", "--format=%s") == "new"
        await run_and_sync(box, "rm -rf sub")
        assert not (workspace / "sub/.git").exists()


async def test_a_repository_that_the_host_creates_is_exported(open_copy, workspace):
    async with open_copy() as box:
        create_repository(workspace / "sub", {"b": "1"})
        await box.sync()
        assert (
            await run_shell(box, "git -C sub log --format=%s; git -C sub ls-files") == "first\nb\n"
        )


async def test_a_lock_on_the_host_defers_the_changes(open_copy, workspace):
    async with open_copy() as box:
        (workspace / ".git/index.lock").touch()
        await run_and_sync(box, f"echo 2 > a; {COMMIT_COMMAND} second")
        assert run_git(workspace, "log", "--format=%s") == "first"
        (workspace / ".git/index.lock").rename(workspace / ".git/refs/heads/main.lock")
        await box.sync()
        assert run_git(workspace, "status", "-s") == "M a"
        (workspace / ".git/refs/heads/main.lock").unlink()
    assert run_git(workspace, "log", "--format=%s") == "second\nfirst"
    assert run_git(workspace, "status", "-s") == ""


async def test_a_lock_that_outlasts_closing_keeps_the_sandbox(workspace, monkeypatch):
    monkeypatch.setattr(git_sync, "LOCK_TIMEOUT", 0)
    config = {"workspace": str(workspace), "provider": COPYING_PROVIDER}
    with pytest.raises(seamkit.ProviderError, match="holds a lock") as raised:
        async with seamkit.open(config) as box:
            (workspace / ".git/index.lock").touch()
            await run_shell(box, f"echo 2 > a; {COMMIT_COMMAND} second")
    (workspace / ".git/index.lock").unlink()
    box = await seamkit.start(config, attach=raised.value.__notes__[0].partition("attach to ")[2])
    await box.destroy()
    assert run_git(workspace, "log", "--format=%s") == "second\nfirst"


async def test_gc_keeps_the_commits_of_a_branch_that_the_sandbox_deleted(open_copy, workspace):
    run_on_host(
        workspace, f"git checkout -qb old; echo 2 > a; {COMMIT_COMMAND} x; git checkout -q -"
    )
    run_on_host(workspace, "git reflog expire --expire=now --all; git gc -q")
    run_on_host(workspace, "touch -t 200001010000 .git/objects/pack/*")
    commit = run_git(workspace, "rev-parse", "old")
    async with open_copy() as box:
        await run_shell(box, "git branch -qD old")
    run_git(workspace, "gc")
    assert run_git(workspace, "branch", "--list", "old") == ""
    assert run_git(workspace, "show", f"{commit}:a") == "2"


async def test_the_host_enforces_a_rule_that_protects_the_git_directory(open_copy, workspace):
    async with open_copy(deny={"write": [".git/"]}) as box:
        run_git(get_copy_directory(box), "branch", "new")
        assert "protects it" in (await box.sync()).skipped[".git"]
    assert run_git(workspace, "branch", "--list", "new") == ""


async def test_a_submodule_that_the_sandbox_initializes_works_on_the_host(
    open_copy, workspace, tmp_path
):
    create_repository(workspace / "upstream", {"b": "1"})
    run_git(workspace, "submodule", "add", "./upstream", "lib")
    run_git(workspace, "commit", "-m", "add")
    run_on_host(workspace, "git submodule -q deinit lib; rm -rf .git/modules")
    async with open_copy() as box:
        await run_shell(box, "git -c protocol.file.allow=always submodule update --init")
    assert run_git(workspace / "lib", "ls-files") == "b"
    assert run_git(workspace, "status", "-s") == "?? upstream/"


async def test_a_workspace_in_a_subdirectory_commits_only_inside_it(open_copy, workspace):
    async with open_copy(workspace / "d") as box:
        await run_shell(box, f"echo 2 > c; {COMMIT_COMMAND} second")
        assert run_git(workspace, "show", "--format=%s", "--name-only") == "second\n\nd/c"
        run_on_host(workspace, f"echo 2 > a; echo 1 > b; {COMMIT_COMMAND} third")
        assert await run_shell(box, "git status -s; git log -1 --format=%s") == "third\n"
        script = "git -C .. update-index --force-remove a; git commit -qm outside"
        assert "outside the workspace" in await run_and_sync(box, script)
    assert run_git(workspace, "log", "-1", "--format=%s") == "third"
    assert run_git(workspace, "ls-files", "-t") == "H a\nH b\nH d/c"


async def test_a_branch_in_another_worktree_of_the_host_is_not_moved(
    open_copy, workspace, tmp_path
):
    run_git(workspace, "worktree", "add", "-b", "feature", tmp_path / "feature")
    async with open_copy() as box:
        script = f"git checkout -q feature; echo 2 > a; {COMMIT_COMMAND} second; git worktree prune"
        assert "another worktree" in await run_and_sync(box, script)
    assert run_git(tmp_path / "feature", "log", "--format=%s") == "first"
    assert run_git(workspace, "branch", "--show-current") == "main"
    saved_ref = f"refs/seamkit/{box.id}/heads/feature"
    assert run_git(workspace, "log", "-1", "--format=%s", saved_ref) == "second"


@pytest.mark.parametrize("name", ["uv.lock", "hooks/pre-commit", ".env"])
async def test_protected_content_reaches_neither_a_branch_nor_the_index(open_copy, workspace, name):
    run_git(workspace, "config", "core.hooksPath", "hooks")
    expected_state = run_on_host(workspace, STATE_COMMAND)
    stage_command = "git update-index --add --cacheinfo 100755,$(git rev-parse @:a)"
    async with open_copy(deny={"write": ["*.lock"]}) as box:
        script = f"{stage_command},{name}; git commit -qm second; git tag t; git checkout -qb new"
        assert f"a commit changes {name!r}" in await run_and_sync(box, script)
    assert run_on_host(workspace, STATE_COMMAND) == expected_state
    saved_ref = f"refs/seamkit/{box.id}/heads/main"
    assert run_git(workspace, "log", "-1", "--format=%s", saved_ref) == "second"


async def test_the_users_own_change_to_a_protected_file_can_be_committed(open_copy, workspace):
    write_files(workspace, {"uv.lock": "1"})
    async with open_copy(deny={"write": ["/uv.lock"]}) as box:
        await run_shell(box, f"{COMMIT_COMMAND} second")
    assert run_git(workspace, "log", "-1", "--format=%s") == "second"
    assert run_git(workspace, "status", "-s") == ""


async def test_a_staged_file_does_not_displace_a_hidden_directorys_entries(open_copy, workspace):
    async with open_copy(deny={"read": ["d/c"]}) as box:
        await run_shell(
            box, "git update-index --add --replace --cacheinfo 100644,$(git rev-parse @:a),d"
        )
    assert run_git(workspace, "ls-files", "-t") == "H a\nH d/c"


async def test_a_tracked_file_that_becomes_hidden_is_not_committed_as_deleted(open_copy, workspace):
    run_on_host(workspace, f"echo 1 > .env.development; {COMMIT_COMMAND} second")
    async with open_copy() as box:
        write_files(workspace, {".env.development": "secret"})
        await box.sync()
        await run_and_sync(box, f"echo 2 > a; {COMMIT_COMMAND} third")
        assert run_git(workspace, "show", "--format=%s", "--name-only") == "third\n\na"
        run_git(workspace, "commit", "-am", "fourth")
    assert run_git(workspace, "show", "@:.env.development") == "secret"


@pytest.mark.parametrize(
    "arguments",
    [
        "core.pager program",
        "remote.origin.url https://other.example.com/r.git",
        "remote.origin.pushurl https://other.example.com/r.git",
        "remote.origin.fetch +refs/heads/*:refs/heads/*",
        "remote.new.url ./repository",
        "remote.new.url ext::program",
        "remote.new.url ssh://-oProxyCommand=program/r",
        "branch.main.remote directory",
        "--unset remote.origin.url",
    ],
)
async def test_a_setting_that_is_not_harmless_stays_in_the_sandbox(open_copy, workspace, arguments):
    run_git(workspace, "remote", "add", "origin", "https://example.com/r.git")
    config_text = (workspace / ".git/config").read_text()
    async with open_copy() as box:
        await run_shell(box, f"set -f; git config {arguments}")
    assert (workspace / ".git/config").read_text() == config_text


async def test_credentials_in_a_remote_that_the_host_adds_are_not_pushed(open_copy, workspace):
    async with open_copy() as box:
        run_git(workspace, "remote", "add", "up", "https://me:SECRET@example.com/r.git?t=SECRET")
        await box.sync()
        assert await run_shell(box, "git remote get-url up") == "https://example.com/r.git\n"
    assert "SECRET" in run_git(workspace, "remote", "get-url", "up")


async def test_replace_refs_and_todo_lists_stay_in_the_sandbox(open_copy, workspace):
    async with open_copy() as box:
        await run_shell(box, f"echo 2 > a; {COMMIT_COMMAND} second; git replace @ @~")
        await run_shell(box, "git --no-replace-objects rebase -q --exec false @~; true")
    assert run_git(workspace, "replace", "-l") == ""
    assert not (workspace / ".git/rebase-merge").exists()


async def test_the_hosts_rebase_directory_and_autostash_are_saved(open_copy, workspace):
    script = f"echo 2 > a; {COMMIT_COMMAND} x; echo unsaved > a; git rebase --autostash -x false @~"
    run_on_host(workspace, f"{script}; true")
    object_id = (workspace / ".git/rebase-merge/autostash").read_text().strip()
    async with open_copy() as box:
        notes = await run_and_sync(box, "rm -r .git/rebase-merge")
    saved_directory = Path(re.search(r"saved in (\S+),", notes)[1])
    assert (saved_directory / "autostash").read_text().strip() == object_id
    assert run_git(workspace, "for-each-ref", "--points-at", object_id).split()[-1] in notes
    assert not (workspace / ".git/rebase-merge").exists()


async def test_a_commit_that_would_have_been_signed_gets_a_note(open_copy, workspace):
    run_git(workspace, "config", "commit.gpgsign", "true")
    async with open_copy() as box:
        assert "not signed" in await run_and_sync(box, f"echo 2 > a; {COMMIT_COMMAND} second")


async def test_a_sha256_repository_is_synchronized(open_copy, workspace):
    script = f"git init -q --object-format=sha256 sub; cd sub; echo 1 > b; {COMMIT_COMMAND} x"
    async with open_copy() as box:
        expected_state = await run_shell(box, f"{script}; touch c; git add -N c; {STATE_COMMAND}")
    assert run_on_host(workspace / "sub", STATE_COMMAND) == expected_state


async def test_attaching_with_a_version_1_state_file_pulls_the_commits(workspace, state_directory):
    config = {"workspace": str(workspace), "provider": COPYING_PROVIDER}
    commit = run_git(workspace, "rev-parse", "HEAD")
    box = await seamkit.start(config)
    copy_directory, ref = get_copy_directory(box), await box.detach()
    (log_path,) = state_directory.rglob("git-*.jsonl")
    log_path.unlink()
    refs = {"HEAD": commit, "refs/heads/main": commit, "current": "refs/heads/main"}
    log_path.with_suffix(".json").write_bytes(encode_state({"refs": refs}))
    run_on_host(copy_directory, f"echo 2 > a; {COMMIT_COMMAND} second")
    await (await seamkit.start(config, attach=ref)).destroy()
    assert run_git(workspace, "log", "--format=%s") == "second\nfirst"
    assert run_git(workspace, "status", "-s") == ""


def test_reverting_restores_only_the_values_that_are_unchanged_since(workspace):
    git = HostGit(str(workspace), f"{workspace}/.git", f"{workspace}/.git")
    commit, blob = run_git(workspace, "rev-parse", "@", "@:a").split()
    run_on_host(workspace, f"echo 2 > a; {COMMIT_COMMAND} second; git tag t")
    new_commit, new_blob = run_git(workspace, "rev-parse", "@", "@:a").split()
    changes = {
        "refs/heads/main": [commit, new_commit],
        "refs/tags/t": ["", commit],
        "index/a": [f"100644 {blob} 0", f"100644 {new_blob} 0"],
    }
    (record,) = merge_records([create_record(git, changes)])
    inverse, skipped = revert_changes(record)
    assert list(skipped) == ["refs/tags/t"]
    assert run_git(workspace, "rev-parse", "@", ":a").split() == [commit, blob]
    assert revert_changes(inverse).skipped == {}
    assert run_git(workspace, "rev-parse", "@", ":a").split() == [new_commit, new_blob]


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("hooks/pre-commit", "x"),
        ("../config", "x"),
        ("refs/replace/" + OBJECT_ID, OBJECT_ID),
        ("refs/heads/a", "ref: refs/heads/b"),
        ("HEAD", ""),
        ("HEAD", "ref: refs/seamkit/x"),
        ("index/../a", f"100644 {OBJECT_ID} 0"),
        ("index//a", f"100644 {OBJECT_ID} 0"),
        ("index/a", f"040000 {OBJECT_ID} 0"),
        ("index/a", f"100644 {OBJECT_ID} 1,100755 {OBJECT_ID} 1"),
        ("index/a\0b", f"100644 {OBJECT_ID} 0"),
        ("rebase-merge", "in progress"),
        ("config/core.pager", "program"),
    ],
)
def test_a_key_or_value_outside_the_allow_list_is_malformed(key, value):
    assert not is_well_formed(key, value)
