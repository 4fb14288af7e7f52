"""Git works in the sandbox, and the sandbox cannot make the user's git run code."""

import os
from errno import EBUSY, EROFS

from tests.support.masks import (
    CREATE_REPOSITORY,
    any_target,
    assert_fails,
    assert_succeeds,
    each_backend,
    get_reported_paths,
    namespace_target,
)

__all__ = ["any_target", "each_backend", "namespace_target"]


async def test_commits_work_and_exclude_hidden_files(any_target):
    any_target.run_on_host(
        f"{CREATE_REPOSITORY}; mkdir vault; echo canary | tee .env 'vault/x' 'k [1]' >/dev/null"
    )
    async with any_target.open_sandbox(deny={"read": ["vault/", "k *"]}) as box:
        result = await assert_succeeds(box, "git status --short")
        assert result.stdout == result.stderr == b""
        await assert_succeeds(box, "echo 2 > a && touch b && git stash -u && git stash pop")
        await assert_succeeds(box, "git add -A && git commit -qm second && git checkout -qb topic")
    assert any_target.run_on_host("git ls-files; cat .env") == "a\nb\ncanary\n"


async def test_git_neither_commits_nor_deletes_tracked_hidden_files(any_target):
    any_target.run_on_host(
        f"mkdir vault; echo old | tee .env vault/x >/dev/null; {CREATE_REPOSITORY}"
    )
    any_target.run_on_host("echo canary | tee .env vault/x >/dev/null")
    index = (any_target.path / ".git/index").read_bytes()
    async with any_target.open_sandbox(deny={"read": ["vault/"]}) as box:
        await box.shell.start("sleep 60")
        await assert_succeeds(box, "true")
        assert (any_target.path / ".git/index").read_bytes() == index
        for command in ("git add -A; git commit -m all", "git commit -am all", "git reset --hard"):
            await box.shell.run(command)
        await assert_succeeds(box, "echo 2 > a && git add -A -- ':!.env' && git commit -qm second")
        assert any_target.run_on_host("git status --short") == " M .env\n M vault/x\n"
        assert any_target.run_on_host("git ls-files -t | cut -c1") == "H\nH\nH\n"
    assert any_target.run_on_host("git show HEAD:.env HEAD:vault/x") == "old\nold\n"
    assert any_target.run_on_host("cat .env vault/x") == "canary\n" * 2


async def test_commits_work_in_a_linked_worktree(any_target):
    any_target.run_on_host(
        f"mkdir ../main; cd ../main; {CREATE_REPOSITORY}; git worktree add -q ../workspace"
    )
    async with any_target.open_sandbox() as box:
        await assert_succeeds(box, "echo 2 > a && git commit -qam second")
        await assert_fails(box, "echo 'gitdir: /tmp' > .git", EROFS)
        await assert_fails(box, "touch $(git rev-parse --git-common-dir)/hooks/pre-push", EROFS)
        await assert_fails(box, "echo .. > $(git rev-parse --git-dir)/commondir", EROFS)
    assert any_target.run_on_host("git log --format=%s") == "second\nfirst\n"


async def test_nothing_that_git_runs_can_be_written(any_target):
    any_target.run_on_host(f"mkdir ../lib; (cd ../lib; {CREATE_REPOSITORY}); {CREATE_REPOSITORY}")
    any_target.run_on_host("git -c protocol.file.allow=always submodule -q add ../lib")
    any_target.run_on_host(
        "mkdir config hooks; touch shared check; ln -s ../../check .git/hooks/pre-commit"
    )
    any_target.run_on_host(
        "git config include.path ../shared; git config -f shared core.hooksPath hooks"
    )
    async with any_target.open_sandbox() as box:
        await assert_succeeds(
            box, "echo > config/app.yml && git -C lib commit -q --allow-empty -m x"
        )
        for path in (
            *(".git/hooks/pre-push", ".git/config", "shared", "hooks/pre-push", "check"),
            *("lib/.git", ".git/modules/lib/config", ".git/modules/lib/hooks/pre-push"),
        ):
            await assert_fails(box, f"echo >> {path}", EROFS)
        await assert_fails(box, "mv .git other", EBUSY)


async def test_a_new_pointer_in_the_users_repository_is_masked_and_reported(namespace_target):
    namespace_target.run_on_host(CREATE_REPOSITORY)
    async with namespace_target.open_sandbox() as box:
        result = await box.shell.run("echo ../other > .git/commondir; : > .git/config.worktree")
        assert get_reported_paths(result) == {".git/commondir", ".git/config.worktree"}
        await assert_fails(box, "echo > .git/commondir", EROFS)


async def test_a_command_can_finish_creating_a_repository_before_it_is_masked(any_target):
    async with any_target.open_sandbox() as box:
        result = await assert_succeeds(
            box,
            f"{CREATE_REPOSITORY} && git config user.name Me && git clone -q . copy"
            " && git -C copy config user.name Me && git worktree add -q tree",
        )
        assert get_reported_paths(result) >= {".git/config", ".git/hooks", "copy/.git/config"}
        await assert_fails(box, "touch copy/.git/hooks/pre-push", EROFS)
        await assert_succeeds(box, "git -C tree commit -q --allow-empty -m x")


async def test_a_checked_out_env_file_is_readable_in_a_new_worktree(namespace_target):
    namespace_target.run_on_host(f"echo PORT=1 > .env; {CREATE_REPOSITORY}")
    async with namespace_target.open_sandbox() as box:
        await assert_succeeds(box, "git worktree add -q tree")
        await assert_succeeds(box, "cat tree/.env")


async def test_a_repository_that_the_user_creates_after_opening_is_masked(each_backend):
    async with each_backend.open_sandbox() as box:
        each_backend.run_on_host(
            "git init -q; git config alias.mine status; touch .git/hooks/pre-push"
        )
        await assert_fails(box, "git config user.name Other", EBUSY)
    assert each_backend.run_on_host("git config alias.mine") == "status\n"
    assert "pre-push" in os.listdir(each_backend.path / ".git/hooks")


async def test_hooks_that_the_users_own_config_names_are_protected(each_backend, monkeypatch):
    monkeypatch.setenv("HOME", str(each_backend.parent))
    each_backend.run_on_host(
        "git init -q; mkdir hooks; git config -f ../.gitconfig core.hooksPath $PWD/hooks"
    )
    async with each_backend.open_sandbox() as box:
        await assert_fails(box, "touch hooks/pre-push", EROFS)
