"""In a private copy, sync enforces the rules in both directions, and no job ends for a mask."""

import os
import subprocess
from contextlib import asynccontextmanager
from errno import EACCES, EROFS

import anyio
import pytest

import seamkit
from seamkit.capabilities.errors import ConfigError, Denied
from seamkit.policies.rules.case_sensitivity import is_case_insensitive
from tests.support.masks import CREATE_REPOSITORY, GIT_IDENTITY, WorkspaceFixture, assert_succeeds
from tests.support.waiting import wait_until

SAVE_COUNT = 1000
READ_EVERYTHING = """
import os
print("ready", flush=True)
while not os.path.exists("stop"):
    for name in [".env", *os.listdir()]:
        try:
            with open(name, "rb") as file:
                if b"canary" in file.read():
                    print("read", name, flush=True)
        except OSError:
            pass
"""


class CopyFixture(WorkspaceFixture):
    @asynccontextmanager
    async def open_sandbox(self, expose=(), options=None, **policy):
        config = {
            "workspace": str(self.path),
            "provider": self.provider,
            "policy": policy,
            "env": {"set": GIT_IDENTITY, "expose": list(expose)},
        }
        async with seamkit.open(config, **options or {}) as box:
            yield box

    @asynccontextmanager
    async def open_with_job(self, **policy):
        """Assert on exit that a job which started with the sandbox is still running."""
        async with self.open_sandbox(**policy) as box:
            argv = ["sh", "-c", "echo ready; read line"]
            async with await box.subprocess.spawn(argv) as process:
                await anext(process.output())
                yield box
                await process.write(b"\n")
                assert (await process.wait()).exit_code == 0


@pytest.fixture(params=["local", "docker", "ssh"])
def host(request, tmp_path):
    return CopyFixture(tmp_path.resolve(), request.getfixturevalue(f"{request.param}_provider"))


@pytest.fixture
def local_host(tmp_path, local_provider):
    return CopyFixture(tmp_path.resolve(), local_provider)


async def read_output(box, command):
    return (await assert_succeeds(box, command)).stdout.decode()


async def assert_no_canary(box):
    assert await read_output(box, "grep -rl --exclude-dir=.git canary . || true") == ""


async def assert_read_only(box, path):
    result = await box.shell.run(f"echo theirs > {path}")
    assert any(os.strerror(number).encode() in result.stderr for number in (EROFS, EACCES)), result


def save_as_vim(path, content):
    swap_path, backup_path = (path.with_name(path.name + suffix) for suffix in (".swp", "~"))
    swap_path.write_text(content)
    path.rename(backup_path)
    path.write_text(content)
    backup_path.unlink()
    swap_path.unlink()


def save_with_sed(path, content):
    subprocess.run(["sed", "-i", f"s/.*/{content}/", path], check=True)


def save_by_rename(path, content):
    temporary_path = path.with_name(f"tmp{os.urandom(4).hex()}")
    temporary_path.write_text(content)
    temporary_path.rename(path)


@pytest.mark.parametrize("name", [".env", ".env.development", "key.pem"])
async def test_a_spinning_process_reads_no_version_of_a_hidden_file(host, name):
    host.run_on_host(f"echo PORT=1 > .env.development; {CREATE_REPOSITORY}")
    host.run_on_host("echo canary | tee .env key.pem")
    save_functions = (save_as_vim, save_with_sed, save_by_rename)
    async with (
        host.open_sandbox(deny={"read": ["key.pem"]}) as box,
        await box.subprocess.spawn(["python3", "-c", READ_EVERYTHING]) as process,
        anyio.create_task_group() as tasks,
    ):

        async def push_continuously():
            while True:
                await box.fs.stat(".")

        await anext(process.output())
        tasks.start_soon(push_continuously)
        for index in range(SAVE_COUNT):
            # Every other version of the tracked file is the committed one, which may be copied.
            is_committed = name == ".env.development" and index % 2
            content = "PORT=1\n" if is_committed else f"KEY=canary{index}"
            save = save_by_rename if is_committed else save_functions[index % 3]
            await anyio.to_thread.run_sync(save, host.path / name, content)
        tasks.cancel_scope.cancel()
        with anyio.CancelScope(shield=True):
            await box.fs.write_text("stop", "")
            result = await process.wait()
            assert result.exit_code == 0
            assert b"read " not in result.stdout


async def test_backups_and_symlink_targets_of_hidden_files_are_not_copied(host):
    names = [
        *(".envrc", "prod.env", ".env-prod", ".env~", ".env.swp", "#.env#", ".#.env"),
        *(".env___jb_tmp___", ".prod.env.swp", "prod.env.bak", "sedAb12Cd", ".goutputstream-AB12"),
        *("key.pem", "key.pem~", ".key.pem.swp", "#key.pem#", "key.pem.tmp.1", "real", "real~"),
        "vault/key",
    ]
    visible_names = [".env.example", "example.env", "vite.env.d.ts", "Makefile", "template.py"]
    host.run_on_host("mkdir vault; ln -s real .env; ln -s key.pem alias; ln -s vault link")
    for name in names:
        (host.path / name).write_text("canary")
    for name in visible_names:
        (host.path / name).write_text("text")
    async with host.open_sandbox(deny={"read": ["key.pem", "link/key"]}) as box:
        await assert_no_canary(box)
        await assert_succeeds(box, f"cat {' '.join(visible_names)}")
        host.run_on_host("echo canary > later; ln -s later .env.later")
        await assert_no_canary(box)


async def test_the_sandbox_has_its_own_env_file(host):
    host.run_on_host("echo canary > .env")
    async with host.open_sandbox() as box:
        for path in (".env", ".env.missing"):
            with pytest.raises(Denied, match=rf"read {path} \(built-in rule env-files\)"):
                await box.fs.read_text(path)
        assert "env-files" in (await box.shell.run("cat .env")).notes[0]
        result = await assert_succeeds(box, "echo A=1 > .env")
        assert any(".env" in note and "env-files" in note for note in result.notes)
        await box.fs.write_text(".env.local", "B=2\n")
        host.run_on_host("echo canary >> .env")
        assert await box.fs.read_text(".env") == "A=1\n"
        assert await read_output(box, "cat .env .env.local") == "A=1\nB=2\n"
        await assert_succeeds(box, "rm .env")
    assert host.run_on_host("ls -A; cat .env") == ".env\ncanary\ncanary\n"
    async with host.open_sandbox() as box:
        assert await read_output(box, "ls -A") == ""


async def test_a_denied_name_that_a_command_creates_is_reported_and_not_copied_back(host):
    async with host.open_with_job(deny={"read": ["*.pem"], "write": ["*.lock"]}) as box:
        result = await assert_succeeds(box, "echo > a.pem; echo > a.lock")
        for name in ("a.pem", "a.lock"):
            assert any(name in note and "deny." in note for note in result.notes), result.notes
        with pytest.raises(Denied):
            await box.fs.read_text("a.pem")
    assert os.listdir(host.path) == []


async def test_write_rules_bind_processes_after_sync_replaces_or_creates_a_file(host):
    host.run_on_host("echo old > a.lock")
    async with host.open_with_job(deny={"write": ["*.lock"]}, ask={"write": ["*.toml"]}) as box:
        await assert_read_only(box, "a.lock")
        host.run_on_host("echo new | tee a.lock b.lock c.toml")
        assert await read_output(box, "cat a.lock b.lock c.toml") == "new\n" * 3
        for name in ("a.lock", "b.lock", "c.toml"):
            await assert_read_only(box, name)
    assert host.run_on_host("cat a.lock b.lock c.toml") == "new\n" * 3


async def test_jobs_continue_and_nothing_of_the_users_moves(host):
    host.run_on_host(f"mkdir src; touch src/x; {CREATE_REPOSITORY}; echo canary > .env")
    host.run_on_host("git checkout -qb lock; touch uv.lock; git add uv.lock; git commit -qm lock")
    host.run_on_host("git checkout -q -; git init -q --bare ../remote")
    async with host.open_with_job(deny={"write": ["*.lock"]}) as box:
        for command in (
            "sed -i s/y/y2/ .env; echo canary > .env.local",
            "git config alias.mine status; git remote add o ../remote; git push -qu o HEAD",
            "git clone -q . clone; touch clone/.git/hooks/pre-push",
            "git checkout -q lock; git sparse-checkout set src",
            "git worktree add -q .worktrees/a",
        ):
            host.run_on_host(command)
            await assert_no_canary(box)
    host.run_on_host("ls .env.local uv.lock clone/.git/hooks/pre-push .git/config.worktree")
    assert host.run_on_host("git -C .worktrees/a branch --show-current") == "a\n"


async def test_the_hosts_index_gets_no_flag_for_a_modified_tracked_env_file(host):
    host.run_on_host(f"mkdir app; echo A=1 > app/.env.development; {CREATE_REPOSITORY}")
    async with host.open_with_job() as box:
        assert await box.fs.read_text("app/.env.development") == "A=1\n"
        host.run_on_host("echo canary > app/.env.development")
        await assert_no_canary(box)
        await box.shell.run("git mv app web")
        assert "S" not in host.run_on_host("git ls-files -t | cut -c1")
        host.run_on_host("git add app; git commit -qam second")
    assert host.run_on_host("git show HEAD:app/.env.development") == "canary\n"


async def test_the_sandbox_may_change_its_git_directory_but_not_the_hosts(host):
    host.run_on_host(CREATE_REPOSITORY)
    async with host.open_sandbox() as box:
        await assert_succeeds(box, "git config core.fsmonitor false && mkdir -p .git/hooks")
        await box.fs.write_text(".git/hooks/pre-push", "exit 1")
    assert "fsmonitor" not in host.run_on_host("git config -l")
    assert not (host.path / ".git/hooks/pre-push").exists()


async def test_a_change_to_a_hook_managers_file_works_in_the_sandbox_and_is_held(host):
    host.run_on_host(f"mkdir -p .husky/_; echo old > .husky/pre-commit; {CREATE_REPOSITORY}")
    host.run_on_host("git config core.hooksPath .husky/_")
    async with host.open_sandbox() as box:
        result = await assert_succeeds(box, "echo new > .husky/pre-commit")
        assert any("for review" in note for note in result.notes), result.notes
        assert await box.fs.read_text(".husky/pre-commit") == "new\n"
    assert host.run_on_host("cat .husky/pre-commit") == "old\n"


async def test_exposed_keys_follow_the_host_and_are_never_copied_back(host):
    host.run_on_host(f"echo PORT=0 > .env.development; {CREATE_REPOSITORY}; mkdir web")
    host.run_on_host("printf 'PORT=1\\nKEY=canary\\n' | tee .env .env~ web/.env.local")
    async with host.open_sandbox(expose=["PORT", "VITE_*"]) as box:
        assert await read_output(box, "cat .env web/.env.local; test ! -e .env~") == "PORT=1\n" * 2
        host.run_on_host("rm web/.env.local; echo VITE_A=2 >> .env; cp .env .env.development")
        assert await box.fs.read_text(".env") == "PORT=1\nVITE_A=2\n"
        result = await assert_succeeds(box, "cat .env.development; ls -A web")
        assert (result.stdout, list(result.notes)) == (b"PORT=1\nVITE_A=2\n", [])
        await assert_no_canary(box)
        await assert_succeeds(box, "echo PORT=9 > .env; rm .env.development")
    assert host.run_on_host("cat .env .env.development") == "PORT=1\nKEY=canary\nVITE_A=2\n" * 2


async def test_a_running_job_sees_a_change_to_an_exposed_key(local_host):
    local_host.run_on_host("echo PORT=1 > .env")
    async with local_host.open_sandbox(expose=["PORT"]) as box:
        await box.shell.start("until grep -q PORT=2 .env; do sleep .05; done; touch done")
        local_host.run_on_host("sed -i s/1/2/ .env")
        await wait_until((local_host.path / "done").exists)


async def test_expose_is_refused_in_place(local_host):
    local_host.provider = {"type": "local", "mount": True}
    with pytest.raises(ConfigError, match="private copy"):
        async with local_host.open_sandbox(expose=["PORT"]):
            pass


async def test_rules_ignore_case_where_the_hosts_file_system_does(host, monkeypatch):
    monkeypatch.setattr("seamkit.policies.policy.is_case_insensitive", lambda directory: True)
    host.run_on_host(f"{CREATE_REPOSITORY}; mkdir Vault; echo canary | tee .ENV Vault/key")
    host.run_on_host("echo old > A.LOCK")
    async with host.open_sandbox(deny={"read": ["vault/key"], "write": ["*.lock"]}) as box:
        await assert_no_canary(box)
        with pytest.raises(Denied):
            await box.fs.read_text(".ENV")
        await assert_read_only(box, "A.LOCK")
        await assert_succeeds(box, "mkdir .GIT; echo >> .GIT/config; echo > B.Lock")
    assert not {".GIT", "B.Lock"} & set(os.listdir(host.path))


def test_names_that_differ_only_in_case_do_not_imply_a_case_insensitive_file_system(workspace):
    for name in ("a", "A"):
        (workspace / name).touch()
    assert is_case_insensitive(str(workspace)) == (len(os.listdir(workspace)) == 1)
