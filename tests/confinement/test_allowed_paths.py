"""Workspaces and allowed paths with unusual locations and file types."""

import os
import shutil
import sys
import tempfile
from pathlib import Path

import anyio
import pytest

import seamkit
from seamkit.providers.portable.granted_paths import looks_like_file
from seamkit.providers.worker import system_paths

on_local_docker_and_ssh = pytest.mark.parametrize(
    "provider", ["local", "docker", "ssh"], indirect=True
)


@pytest.fixture
def provider(request):
    return request.getfixturevalue(getattr(request, "param", "local") + "_provider")


@pytest.fixture
def outside_directory(workspace):
    path = workspace.parent / "outside"
    path.mkdir()
    (path / "a").write_text("one")
    (path / "b").write_text("two")
    return path


def open_with_allowed(config, **paths_by_access):
    allow = {access: list(map(str, paths)) for access, paths in paths_by_access.items()}
    return seamkit.open({**config, "policy": {"allow": allow}})


async def get_stdout(box, command):
    return (await box.shell.run(command)).stdout.decode()


@on_local_docker_and_ssh
async def test_a_workspace_may_have_any_name(provider, tmp_path):
    workspace = tmp_path / "a b\n\t:,'\"\\[é]*$x"
    workspace.mkdir()
    (workspace / ".env").write_text("private")
    async with seamkit.open({"workspace": str(workspace), "provider": provider}) as box:
        assert await get_stdout(box, "cat .env; echo made | tee new") == "made\n"
    assert (workspace / "new").read_text() == "made\n"


@pytest.mark.parametrize("parent", ["/var/tmp", "/dev/shm"])
async def test_a_workspace_may_be_on_another_mount(parent):
    with tempfile.TemporaryDirectory(dir=parent) as workspace:
        Path(workspace, ".env").write_text("private")
        async with seamkit.open({"workspace": workspace}) as box:
            assert await get_stdout(box, "cat .env; echo made | tee new") == "made\n"
        assert Path(workspace, "new").exists()


def test_a_workspace_or_home_in_a_system_directory_is_excluded_from_system_paths():
    readable_paths, _ = system_paths.inspect_machine("/usr/include", "/usr/share")
    assert "/usr/bin" in readable_paths
    assert not {"/usr", "/usr/include", "/usr/share"} & set(readable_paths)


async def test_one_file_can_be_allowed(config, outside_directory):
    async with open_with_allowed(config, read=[outside_directory / "a"]) as box:
        assert (
            await get_stdout(
                box,
                f"echo x >{outside_directory}/a; cat {outside_directory}/a {outside_directory}/b",
            )
            == "one"
        )


async def test_an_allowed_symlink_is_readable_through_its_own_path(
    config, outside_directory, tmp_path
):
    (tmp_path / "link").symlink_to("outside")
    async with open_with_allowed(config, read=[tmp_path / "link"]) as box:
        assert await get_stdout(box, f"cat {tmp_path}/link/a") == "one"
        assert await box.fs.read_text(tmp_path / "link/b") == "two"


async def test_the_root_can_be_allowed_for_reading(config):
    with tempfile.NamedTemporaryFile("w+", dir="/var/tmp") as canary:
        print("one", file=canary, flush=True)
        async with open_with_allowed(config, read=["/"]) as box:
            command = f"echo x >{canary.name}; touch new ~/a /tmp/a && cat {canary.name}"
            assert await get_stdout(box, command) == "one\n"


async def test_the_machines_tmp_can_be_allowed_by_name(config):
    with tempfile.NamedTemporaryFile("w+", dir="/tmp") as canary:
        print("one", file=canary, flush=True)
        async with open_with_allowed(config, read=["/tmp"]) as box:
            command = f"echo x >{canary.name}; mktemp >/dev/null && cat {canary.name}"
            assert await get_stdout(box, command) == "one\n"


async def test_a_granted_file_stays_accessible_after_an_atomic_replacement(
    config, workspace, outside_directory
):
    (workspace / "notes").write_text("old")
    async with open_with_allowed(config, read=[outside_directory / "a"], write=["notes"]) as box:
        assert await box.fs.read_text(outside_directory / "a") == "one"
        os.replace(outside_directory / "b", outside_directory / "a")
        (workspace / "draft").write_text("new ")
        os.replace(workspace / "draft", workspace / "notes")
        assert await get_stdout(box, f"cat {outside_directory}/a >>notes") == ""
    assert (workspace / "notes").read_text() == "new two"


@on_local_docker_and_ssh
async def test_a_missing_writable_path_is_created_as_a_file_or_directory_by_its_name(
    config, workspace
):
    async with open_with_allowed(config, write=["docs/report.md", "out", "site.old/"]) as box:
        result = await box.tools.call("write", {"path": "docs/report.md", "content": "one"})
        assert not result.is_error, result.text
        command = "echo two >>docs/report.md && touch out/a site.old/a && echo ok; touch docs/b"
        assert await get_stdout(box, command) == "ok\n"
    assert (workspace / "docs/report.md").read_text() == "onetwo\n"
    assert not (workspace / "docs/b").exists()


def test_only_a_name_with_an_extension_looks_like_a_file():
    assert all(map(looks_like_file, ["a.md", "out/a.tar.gz", ".a.json"]))
    assert not any(map(looks_like_file, ["out", ".cache", "a/.b", "v1.2", "conf.d", "a.b/", "."]))


async def test_a_missing_writable_path_outside_the_workspace_is_created(config, outside_directory):
    async with open_with_allowed(config, write=[outside_directory / "new/cache"]) as box:
        await box.shell.run(f"touch {outside_directory}/new/cache/a")
    assert (outside_directory / "new/cache/a").exists()


@on_local_docker_and_ssh
@pytest.mark.parametrize("write", [[], ["out"]])
async def test_a_read_only_file_keeps_its_mode_and_mtime(config, workspace, write):
    await anyio.run_process(["git", "init", "-q", workspace])
    (workspace / "kept").write_text("")
    async with open_with_allowed(config, write=write) as box:
        command = (
            "for f in kept .git/HEAD; do chmod +x $f && echo $f; touch -cd @0 $f && echo $f; done"
        )
        assert await get_stdout(box, command) == ""


@pytest.fixture
def home(tmp_path, monkeypatch):
    path = tmp_path / "home"
    (path / "bin").mkdir(parents=True)
    monkeypatch.setenv("HOME", str(path))
    monkeypatch.setenv("PATH", f"{path}/bin:/usr/bin:/bin")
    return path


def create_program(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("#!/bin/sh\necho ran")
    path.chmod(0o755)
    return path


async def test_a_venv_finds_its_python_in_the_home_directory(config, workspace, home):
    prefix, version = home / "pythons/1", "python{}.{}".format(*sys.version_info)
    (prefix / "lib" / version).mkdir(parents=True)
    (prefix / "lib" / version / "os.py").write_text("library\n")
    (prefix / "notes").write_text("private")
    create_program(prefix / "bin" / version)
    (home / "pythons/current").symlink_to("1")
    (workspace / ".venv/bin").mkdir(parents=True)
    (workspace / ".venv/bin/python").symlink_to(home / "pythons/current/bin" / version)
    async with seamkit.open(config) as box:
        command = f".venv/bin/python; cat {prefix}/notes {prefix}/lib/*/os.py"
        assert await get_stdout(box, command) == "ran\nlibrary\n"


async def test_a_symlink_on_path_grants_only_its_target(config, home):
    (home / "bin/tool").symlink_to(create_program(home / "project/bin/tool"))
    create_program(home / "project/src/private")
    async with seamkit.open(config) as box:
        assert await get_stdout(box, f"tool; cat {home}/project/src/private") == "ran\n"


async def test_a_global_npm_command_grants_its_package(config, home):
    package = home / "npm/lib/node_modules/tool"
    (home / "bin/tool").symlink_to(create_program(package / "bin/tool"))
    async with seamkit.open(config) as box:
        assert await get_stdout(box, str(create_program(package / "lib/main"))) == "ran\n"


async def test_symlinks_in_the_workspace_grant_nothing(config, workspace, home):
    private = create_program(home / "project/bin/private")
    (workspace / ".venv/bin").mkdir(parents=True)
    (workspace / ".venv/bin/python").symlink_to(private)
    (workspace / "tool").symlink_to(private)
    (home / "bin/tool").symlink_to(workspace / "tool")
    async with seamkit.open(config) as box:
        assert await get_stdout(box, f"cat {private}") == ""
    shutil.rmtree(home / "bin")
    (workspace / "bin").symlink_to(private.parent)
    (home / "bin").symlink_to(workspace / "bin")
    async with seamkit.open(config) as box:
        assert await get_stdout(box, f"cat {private}") == ""


def test_find_private_paths_ignores_a_missing_directory(tmp_path):
    assert system_paths.find_private_paths(str(tmp_path / "gone")) == []
