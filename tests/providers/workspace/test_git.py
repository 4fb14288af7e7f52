import os
import re

import pytest

import seamkit
from seamkit.testing.samples import run_shell
from tests.support.workspaces import (
    COPYING_PROVIDER,
    create_repository,
    get_copy_directory,
    read_files,
    run_git,
    write_files,
)

COMMIT_COMMAND = "git add -A && git -c user.name=T -c user.email=t@example.com commit -qm"


@pytest.fixture
def host_repository(workspace):
    create_repository(workspace, {"a": "1"})
    return workspace


async def test_a_repository_is_exported_without_credentials_hooks_or_includes(
    open_copy, host_repository
):
    for key, value in {
        "remote.origin.url": "https://me:SECRET@example.com/r.git?token=SECRET",
        "remote.origin.fetch": "+refs/heads/*:refs/remotes/origin/*",
        "http.extraheader": "Authorization: SECRET",
        "url.https://SECRET@example.com/.insteadof": "https://example.com/",
        "credential.helper": "store --file SECRET",
        "include.path": "SECRET",
    }.items():
        run_git(host_repository, "config", key, value)
    write_files(
        host_repository / ".git",
        dict.fromkeys(["hooks/pre-push", "FETCH_HEAD", "logs/x"], "SECRET"),
    )
    async with open_copy() as box:
        exported_paths = [
            path for path in (get_copy_directory(box) / ".git").rglob("*") if path.is_file()
        ]
        assert not [path for path in exported_paths if b"SECRET" in path.read_bytes()]
        assert await run_shell(box, "git remote get-url origin") == "https://example.com/r.git\n"
        assert (
            await run_shell(box, "git fsck && git status --short && git log --format=%s")
            == "first\n"
        )


async def test_commits_land_on_the_hosts_branches_without_running_hooks_or_filters(
    open_copy, host_repository, tmp_path
):
    script = f"#!/bin/sh\ntouch {tmp_path}/ran\n"
    for name in ("reference-transaction", "post-index-change", "program"):
        write_files(host_repository, {f".git/hooks/{name}": script})
        (host_repository / ".git/hooks" / name).chmod(0o755)
    for key in ("core.fsmonitor", "filter.probe.clean"):
        run_git(host_repository, "config", key, host_repository / ".git/hooks/program")
    async with open_copy() as box:
        await run_shell(box, "echo 'b filter=probe' > .gitattributes; echo 1 > b")
        await run_shell(
            box, "git update-index --add --cacheinfo 100644,$(git hash-object -w --no-filters b),b"
        )
        await box.sync()
        await run_shell(box, "rm .gitattributes")
        await run_shell(box, f"git checkout -qb work; echo 2 > a; {COMMIT_COMMAND} second")
        await box.sync()
        assert run_git(host_repository, "log", "--format=%s", "work") == "second\nfirst"
        await run_shell(box, "git checkout -q main; git merge -q work; git branch -qd work")
        await run_shell(box, "git branch work/done")
    for name in ("HEAD", "main", "work/done"):
        assert run_git(host_repository, "log", "--format=%s", name) == "second\nfirst"
    assert not (tmp_path / "ran").exists()
    assert run_git(host_repository, "status", "-sb") == "## main"
    assert run_git(host_repository, "for-each-ref", "refs/seamkit") == ""
    run_git(host_repository, "fsck")


@pytest.mark.parametrize(
    "git_arguments",
    [["worktree", "add"], ["clone", "--shared", "."]],
    ids=lambda arguments: arguments[0],
)
async def test_a_repository_with_external_objects_is_exported_self_contained(
    open_copy, host_repository, tmp_path, git_arguments
):
    run_git(host_repository, *git_arguments, tmp_path / "linked")
    async with open_copy(tmp_path / "linked") as box:
        assert await run_shell(box, "git fsck && git status --short") == ""
        await run_shell(box, f"echo 2 > a; {COMMIT_COMMAND} second")
    log = run_git(tmp_path / "linked", "log", "--format=%s")
    assert log == "second\nfirst"


async def test_a_submodule_is_exported_and_its_commits_are_fetched(
    open_copy, host_repository, tmp_path
):
    create_repository(tmp_path / "library", {"b": "1"})
    run_git(host_repository, "submodule", "add", tmp_path / "library", "lib")
    run_git(host_repository, "commit", "-m", "add")
    async with open_copy() as box:
        assert await run_shell(box, "git status --short") == ""
        await run_shell(box, f"cd lib; echo 2 > b; {COMMIT_COMMAND} second")
    assert run_git(host_repository / "lib", "log", "-1", "--format=%s") == "second"


async def test_files_that_the_hosts_git_would_execute_are_not_pulled(open_copy, host_repository):
    run_git(host_repository, "config", "core.hooksPath", "tools/hooks")
    async with open_copy() as box:
        write_files(
            get_copy_directory(box),
            {"tools/hooks/pre-commit": "x", "sub/.git/config": "x", ".git/x": "x"},
        )
        assert (await box.sync()).held["tools/hooks/pre-commit"].read_text() == "x"
    assert read_files(host_repository) == {"a": "1"}
    assert not (host_repository / "sub/.git").exists()
    assert not (host_repository / ".git/x").exists()


async def test_a_malformed_commit_is_rejected_and_the_files_are_still_pulled(
    open_copy, host_repository
):
    forge_command = (
        "git cat-file commit HEAD | grep -v ^author | git hash-object -w --literally -t commit"
    )
    async with open_copy() as box:
        await run_shell(box, f"printf 2 > a; {forge_command} --stdin > .git/refs/heads/bad")
        assert "rejected the sandbox's commits" in (await box.sync()).skipped[".git"]
    assert run_git(host_repository, "for-each-ref", "refs/seamkit", "refs/heads/bad") == ""
    assert read_files(host_repository) == {"a": "2"}


@pytest.mark.parametrize("exists_on_host", [True, False])
@pytest.mark.parametrize(
    ("corrupt_command", "repair_command"),
    [
        ("mv .git/objects/$(git rev-parse HEAD:b | sed 's|..|&/|') .git/x", "git hash-object -w b"),
        ("printf %040d 1 > .git/refs/heads/a", "rm .git/refs/heads/a"),
    ],
    ids=["object", "ref"],
)
async def test_commits_that_cannot_be_pulled_at_close_are_recovered_by_attaching(
    workspace, exists_on_host, corrupt_command, repair_command
):
    if exists_on_host:
        create_repository(workspace, {"a": "1"})
    config = {"workspace": str(workspace), "provider": COPYING_PROVIDER}
    init_command = "true" if exists_on_host else "git init -q"
    with pytest.raises(seamkit.ProviderError, match="are only in the sandbox") as raised:
        async with seamkit.open(config) as box:
            await run_shell(
                box, f"{init_command}; printf 2 > b; {COMMIT_COMMAND} work; {corrupt_command}"
            )
    assert read_files(workspace)["b"] == "2"
    box = await seamkit.start(config, attach=raised.value.__notes__[0].partition("attach to ")[2])
    await run_shell(box, repair_command)
    await box.destroy()
    assert run_git(workspace, "log", "-1", "--format=%s") == "work"


async def test_a_repository_created_in_the_workspace_root_appears_without_its_hooks(
    open_copy, workspace
):
    async with open_copy() as box:
        await run_shell(box, f"git init -qb trunk; echo 1 > a; {COMMIT_COMMAND} only")
        await run_shell(box, "git config core.pager program; echo x > .git/hooks/pre-commit")
    assert run_git(workspace, "log", "--format=%s") == "only"
    assert run_git(workspace, "status", "-sb") == "## trunk"
    assert not (workspace / ".git/hooks/pre-commit").exists()
    assert not re.search("pager|worktree", (workspace / ".git/config").read_text())


async def test_a_new_repository_is_bundled_if_the_host_would_run_hooks_from_its_files(
    open_copy, workspace, state_directory, tmp_path, monkeypatch
):
    write_files(tmp_path, {"gitconfig": "[core]\nhooksPath = hooks\n"})
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(tmp_path / "gitconfig"))
    async with open_copy() as box:
        await run_shell(box, f"git init -q; echo 1 > a; {COMMIT_COMMAND} only")
    (bundle,) = state_directory.rglob("*.bundle")
    run_git(tmp_path, "clone", bundle, "clone")
    assert run_git(tmp_path / "clone", "log", "--format=%s") == "only"
    assert os.listdir(workspace) == ["a"]


async def test_a_hidden_tracked_file_is_not_committed_as_deleted(open_copy, workspace):
    create_repository(workspace, {"a": "1", "vault/key": "1", ".env": "1"})
    write_files(workspace, {".env": "2"})
    async with open_copy(deny={"read": ["vault/"]}) as box:
        await run_shell(box, f"echo 2 > a; {COMMIT_COMMAND} second")
    assert run_git(workspace, "diff", "--name-only", "HEAD~", "HEAD") == "a"
    assert run_git(workspace, "ls-files", "-t") == "H .env\nH a\nH vault/key"


async def test_every_stash_is_pulled(open_copy, host_repository):
    write_files(host_repository, {"a": "the user's own"})
    stash_command = "git -c user.name=T -c user.email=t@example.com stash -q"
    async with open_copy() as box:
        await run_shell(box, f"{stash_command}; printf later > a; {stash_command}")
    contents = [run_git(host_repository, "show", f"stash@{{{index}}}:a") for index in (0, 1)]
    assert contents == ["later", "the user's own"]


@pytest.mark.parametrize("git_arguments", ["init -q", "clone -q .", "worktree add -q --detach"])
async def test_a_repository_created_in_a_subdirectory_appears_on_the_host(
    open_copy, host_repository, git_arguments
):
    async with open_copy() as box:
        await run_shell(box, f"git {git_arguments} sub")
        await run_shell(box, f"cd sub; echo 1 > b; {COMMIT_COMMAND} work")
        assert (await box.sync()).bundles == {}
    assert run_git(host_repository / "sub", "log", "-1", "--format=%s") == "work"
    assert run_git(host_repository / "sub", "status", "-s") == ""
    assert not (host_repository / ".git/worktrees").exists()
    run_git(host_repository / "sub", "fsck")


async def test_the_hosts_commits_and_checkouts_are_pushed_with_their_files(
    open_copy, host_repository
):
    async with open_copy(deny={"read": ["vault/"]}) as box:
        await run_shell(box, "echo 1 > staged; git add staged")
        await box.sync()
        write_files(host_repository, {"a": "2", "vault/key": "1"})
        run_git(host_repository, "checkout", "-b", "next")
        run_git(host_repository, "add", "a", "vault")
        run_git(host_repository, "commit", "-m", "second", "a", "vault")
        run_git(host_repository, "tag", "-am", "one", "v1")
        assert (await box.sync()).skipped == {}
        assert await run_shell(box, "git describe; git status -sb") == "v1\n## next\nA  staged\n"
    assert run_git(host_repository, "for-each-ref", "refs/seamkit") == ""


async def test_the_hosts_first_commit_is_pushed(open_copy, workspace):
    run_git(workspace, "init", "-b", "main")
    async with open_copy() as box:
        create_repository(workspace, {"a": "1"})
        await box.sync()
        assert await run_shell(box, "git log --format=%s; git status -s") == "first\n"


async def test_commits_made_while_detached_are_pushed_on_attach(host_repository):
    config = {"workspace": str(host_repository), "provider": COPYING_PROVIDER}
    box = await seamkit.start(config)
    await run_shell(box, f"echo 2 > a; {COMMIT_COMMAND} second")
    ref = await box.detach()
    write_files(host_repository, {"a": "3"})
    run_git(host_repository, "commit", "-am", "third")
    box = await seamkit.start(config, attach=ref)
    output = await run_shell(box, "git log --format=%s; git status -s")
    await box.destroy()
    assert output == "third\nsecond\nfirst\n"


async def test_a_diverged_branch_keeps_both_commits(host_repository):
    config = {"workspace": str(host_repository), "provider": COPYING_PROVIDER}
    box = await seamkit.start(config)
    copy_directory, ref = get_copy_directory(box), await box.detach()
    run_git(copy_directory, "commit", "--allow-empty", "-m", "theirs")
    run_git(host_repository, "commit", "--allow-empty", "-m", "ours")
    box = await seamkit.start(config, attach=ref)
    try:
        result = await box.shell.run("git show -s --format=%s main refs/seamkit/host/heads/main")
        assert result.stdout == b"theirs\nours\n"
        assert any("both sides" in note for note in result.notes)
        subjects = run_git(
            host_repository,
            "show",
            "-s",
            "--format=%s",
            "main",
            f"refs/seamkit/{box.id}/heads/main",
        )
        assert subjects == "ours\ntheirs"
        await run_shell(box, "git merge -qm merged refs/seamkit/host/heads/main")
    finally:
        await box.destroy()
    assert run_git(host_repository, "log", "-1", "--format=%s") == "merged"


async def test_a_read_only_copy_syncs_and_skips_the_refs(open_copy, host_repository):
    async with open_copy(allow={"write": []}) as box:
        run_git(host_repository, "commit", "--allow-empty", "-m", "second")
        assert list((await box.sync()).skipped) == [".git"]


async def test_a_linked_worktree_in_the_workspace_has_its_own_head(open_copy, host_repository):
    run_git(host_repository, "worktree", "add", "--detach", "trees/fix")
    async with open_copy() as box:
        await run_shell(
            box, f"git checkout -q --detach; {COMMIT_COMMAND} outer --allow-empty 2> /dev/null"
        )
        await run_shell(box, f"cd trees/fix; {COMMIT_COMMAND} inner --allow-empty")
    directories = (host_repository, host_repository / "trees/fix")
    assert [run_git(path, "log", "-1", "--format=%s") for path in directories] == ["outer", "inner"]


@pytest.mark.parametrize(
    ("command", "log"),
    [("merge", "Merge branch 'side'"), ("rebase", "main"), ("cherry-pick", "side")],
)
async def test_a_git_conflict_started_on_the_host_can_be_resolved_in_the_sandbox(
    open_copy, host_repository, command, log
):
    run_git(host_repository, "branch", "side")
    for branch in ("side", "main"):
        run_git(host_repository, "checkout", branch)
        write_files(host_repository, {"a": branch})
        run_git(host_repository, "commit", "-am", branch)
    with pytest.raises(AssertionError):
        run_git(host_repository, command, "side")
    continue_command = (
        f"GIT_EDITOR=true git -c user.name=T -c user.email=t@example.com {command} --continue"
    )
    async with open_copy() as box:
        await run_shell(box, f"echo both > a; git add a; {continue_command}")
    assert run_git(host_repository, "log", "-1", "--format=%s", "main") == log
    assert run_git(host_repository, "status").endswith("working tree clean")
    assert not (host_repository / ".git/rebase-merge").exists()
