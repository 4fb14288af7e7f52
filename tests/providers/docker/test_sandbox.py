"""End-to-end tests of sandboxes on the Docker provider."""

import asyncio
import io
import json
import os
import signal
import subprocess
import sys
import tarfile
from dataclasses import asdict
from pathlib import Path

import pytest

import seamkit
from tests.support.waiting import wait_until

GIT = "git -c user.name=a -c user.email=a@example.com"
CREATE_REPOSITORY_COMMAND = (
    f"git init -q && echo code > a.py && git add . && {GIT} commit -qm first"
)


def build_provider_config(provider):
    return {"type": "docker", **{key: value for key, value in asdict(provider).items() if value}}


async def get_output(box, command):
    result = await box.shell.run(f"exec 2>&1; {command}")
    return result.stdout.decode().strip()


@pytest.fixture
def provider(docker_provider):
    return docker_provider


async def test_a_repository_with_secrets_opens_with_one_container(
    mounted_config, workspace, docker_api
):
    subprocess.run(
        f"{CREATE_REPOSITORY_COMMAND} && echo secret > .env", shell=True, cwd=workspace, check=True
    )
    async with seamkit.open(mounted_config) as box:
        assert "Permission denied" in await get_output(box, "cat .env")
        assert "Read-only" in await get_output(box, "touch .git/hooks/pre-push")
        assert await get_output(
            box, f"touch b && git add . && {GIT} commit -qm b && git ls-files"
        ) == ("a.py\nb")
        assert docker_api.images(f"seamkit-files:{box.id}-*") == []


async def test_a_linked_worktree_can_commit_but_not_change_its_repositorys_config(
    mounted_config, workspace, tmp_path, docker_api
):
    command = f"{CREATE_REPOSITORY_COMMAND} && git worktree add -q ../linked"
    subprocess.run(command, shell=True, cwd=workspace, check=True)
    async with seamkit.open(mounted_config | {"workspace": str(tmp_path / "linked")}) as box:
        assert "Read-only" in await get_output(box, f"echo x >> {workspace}/.git/config")
        assert "Read-only" in await get_output(box, f"touch {workspace}/.git/hooks/pre-push")
        assert (
            await get_output(box, f"git worktree prune -v; {GIT} commit --allow-empty -qm b") == ""
        )
        assert docker_api.images(f"seamkit-files:{box.id}-*") == []


async def test_a_start_that_asyncio_cancels_leaves_no_resources(
    config, state_directory, list_resources
):
    start_task = asyncio.create_task(seamkit.start(config))
    while not (directories := list(state_directory.glob("docker/sockets/*"))):
        await asyncio.sleep(0.001)
    start_task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await start_task
    await wait_until(
        lambda: not directories[0].exists() and not list_resources(directories[0].name)
    )


async def test_a_new_secret_is_hidden_and_with_a_ttl_files_are_preserved(
    mounted_config, workspace, list_resources
):
    box = await seamkit.start(mounted_config | {"ttl": 600})
    await get_output(box, "echo one > /tmp/a; echo two > ~/b")
    (workspace / ".env").write_text("secret")
    output = await get_output(box, "cat /tmp/a ~/b .env")
    await box.destroy()
    assert output.startswith("one\ntwo\n") and "Permission denied" in output
    assert list_resources(box.id) == []


async def test_new_files_belong_to_the_workspaces_owner(mounted_config, workspace):
    if os.getuid():
        pytest.skip("chown to another user requires root")
    os.chown(workspace, 1234, 1234)
    async with seamkit.open(mounted_config) as box:
        await box.fs.write_text("a", "tool\n")
        assert await get_output(box, "echo shell >> a; touch b ~/c /tmp/d; id -u") == "1234"
    assert [(workspace / name).stat().st_uid for name in "ab"] == [1234, 1234]


async def test_commands_cannot_read_seamkits_own_files(box, state_directory):
    (state_directory / "docker/sockets" / box.id / "canary").write_text("secret")
    for path in ("/.seamkit/socket/canary", "/.seamkit/run/lease", "/proc/1/environ"):
        assert "Permission denied" in await get_output(box, f"cat {path}")


async def test_a_repository_in_the_image_is_protected_in_place(derive_image, list_resources):
    command = (
        f"mkdir /app && cd /app && {CREATE_REPOSITORY_COMMAND} && "
        "echo secret > .env && chown -R 1000 ."
    )
    async with seamkit.open(
        {"provider": build_provider_config(derive_image(command, directory="/app"))}
    ) as box:
        assert await get_output(box, "pwd; id -u; cat a.py") == "/app\n1000\ncode"
        assert "Permission denied" in await get_output(box, "cat .env")
        assert "Permission denied" in await get_output(box, "touch .git/hooks/pre-push")
        assert await get_output(
            box, f"echo x >> a.py && {GIT} commit -qam b && git log --format=%s"
        ) == ("b\nfirst")
    assert list_resources(box.id) == []


@pytest.mark.parametrize(
    ("user", "command", "expected"),
    [
        ("task", "echo $HOME $COLOUR; touch ~/a /srv/b; whoami", "/home/task blue\ntask"),
        ("task", "id -Gn", "users staff"),
        ("root", "echo $HOME; touch /usr/bin/a /new && chown task /new && whoami", "/root\nroot"),
    ],
)
async def test_the_container_profile_keeps_the_images_user_and_environment(
    derive_image, user, command, expected
):
    provider = derive_image(
        "mkdir /home/task; echo task:x:1000:100::/home/task:/bin/sh >> /etc/passwd; "
        "sed -i '/^staff:/s/$/task/' /etc/group; "
        "chown task /home/task /srv",
        *(f"USER {user}", "ENV COLOUR=blue", 'ENTRYPOINT ["false"]'),
        directory="/srv",
    )
    async with seamkit.open(
        {"provider": build_provider_config(provider)}, profile="container"
    ) as box:
        assert await get_output(box, command) == expected


async def test_a_user_can_be_named(provider):
    async with seamkit.open({"provider": {**provider, "user": "nobody"}}) as box:
        assert await get_output(box, "touch a && whoami") == "nobody"


async def test_an_unknown_group_is_refused(provider):
    with pytest.raises(seamkit.ProviderError, match="no group called absent"):
        await seamkit.start({"provider": {**provider, "user": "root:absent"}})


async def test_a_missing_directory_is_refused(provider):
    with pytest.raises(seamkit.SeamkitError, match="/absent"):
        await seamkit.start({"provider": {**provider, "directory": "/absent"}})


async def test_an_invalid_python_setting_is_rejected_with_the_remedy(provider):
    with pytest.raises(seamkit.ProviderError, match=r"provider\.python"):
        await seamkit.start({"provider": {**provider, "python": "/absent"}})


async def test_exceeding_the_memory_limit_kills_only_the_command(config):
    async with seamkit.open({**config, "policy": {"limits": {"memory": "128MiB"}}}) as box:
        result = await box.subprocess.run(["python3", "-c", "b'x' * (1 << 29)"])
        assert result.signal == signal.SIGKILL
        assert await get_output(box, "echo alive") == "alive"


async def test_a_limit_that_the_daemon_lacks_is_refused_unless_waived(config, monkeypatch):
    monkeypatch.setattr("docker.APIClient.info", lambda _: {"PidsLimit": False})
    policy = {"limits": {"processes": 50}}
    with pytest.raises(seamkit.CannotEnforce, match="process-count"):
        await seamkit.start({**config, "policy": policy})
    waived = {**policy, "unenforced": ["process-count"]}
    async with seamkit.open({**config, "policy": waived}) as box:
        assert "process-count" not in box.layout.enforced


async def test_a_copy_has_no_secrets_and_its_changes_are_synced(config, workspace, list_resources):
    subprocess.run(
        f"{CREATE_REPOSITORY_COMMAND} && echo secret > .env", shell=True, cwd=workspace, check=True
    )
    async with seamkit.open(config) as box:
        assert await get_output(box, "ls -A; echo more >> a.py") == ".git\na.py"
    assert (workspace / "a.py").read_text() == "code\nmore\n"
    assert list_resources(box.id) == []


async def test_a_killed_client_leaves_no_container(mounted_config, list_resources):
    argv = [
        sys.executable,
        Path(__file__).with_name("blocking_client.py"),
        json.dumps(mounted_config),
    ]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as client:
        sandbox_id = client.stdout.readline().strip()
        assert sandbox_id and list_resources(sandbox_id)
        client.kill()
    await wait_until(lambda: not list_resources(sandbox_id))


@pytest.fixture
def list_setup_states(config, docker_api):
    """Add a blocking setup command, and return a function that lists its containers' states."""
    command = f"sleep 600 # {os.urandom(8).hex()}"
    config["provider"] = {**config["provider"], "setup": [command]}
    return lambda: [
        summary["State"]
        for summary in docker_api.containers(all=True)
        if command in summary["Command"]
    ]


async def test_a_client_killed_during_setup_leaves_no_container(config, list_setup_states):
    argv = [sys.executable, Path(__file__).with_name("blocking_client.py"), json.dumps(config)]
    with subprocess.Popen(argv) as client:
        try:
            await wait_until(lambda: list_setup_states() == ["running"])
        finally:
            client.kill()
    await wait_until(lambda: not list_setup_states())


async def test_asyncio_can_cancel_a_setup(config, list_setup_states):
    start_task = asyncio.create_task(seamkit.start(config))
    await wait_until(lambda: list_setup_states() == ["running"])
    start_task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await start_task
    await wait_until(lambda: not list_setup_states())


async def test_a_workspace_in_an_images_volume_outlives_its_containers(derive_image, docker_api):
    image = derive_image(
        f"mkdir -p /data/app && cd /data/app && {CREATE_REPOSITORY_COMMAND}", "VOLUME /data/"
    )
    config = {"provider": build_provider_config(image) | {"directory": "/data/app"}}
    box = await seamkit.start(config)
    await get_output(box, "echo more >> a.py")
    box = await seamkit.start(config, attach=await box.detach())
    output = await get_output(box, "cat a.py; touch .git/hooks/pre-push")
    await box.destroy()
    assert output.startswith("code\nmore\n") and "Permission denied" in output
    assert not docker_api.volumes({"label": f"seamkit.sandbox={box.id}"})["Volumes"]


async def test_attaching_keeps_the_user_of_a_directory_that_masks_changed(derive_image):
    image = derive_image(
        f"mkdir /app && cd /app && {CREATE_REPOSITORY_COMMAND} && chown -R 1234:1235 /app"
    )
    config = {"provider": build_provider_config(image) | {"directory": "/app"}}
    box = await seamkit.start(config)
    box = await seamkit.start(config, attach=await box.detach())
    output = await get_output(box, "echo more >> a.py && id -u && id -g; touch .git/hooks/pre-push")
    await box.destroy()
    assert output.startswith("1234\n1235\n") and "Permission denied" in output


async def test_an_image_volume_above_a_mounted_workspace_does_not_change_its_files(
    derive_image, workspace
):
    provider = build_provider_config(
        derive_image("true", "VOLUME /data", directory="/data/app", mount=True)
    )
    (workspace / "a").touch()
    inode = (workspace / "a").stat().st_ino
    async with seamkit.open({"workspace": str(workspace), "provider": provider}) as box:
        (workspace / ".env").write_text("secret")
        assert "Permission denied" in await get_output(box, "cat .env")
    assert ((workspace / "a").stat().st_ino, (workspace / ".env").read_text()) == (inode, "secret")


async def test_of_two_clients_that_attach_at_once_one_gets_the_sandbox(
    config, monkeypatch, list_resources
):
    monkeypatch.setattr("seamkit.providers.docker.persistence.TAKEOVER_TIMEOUT", 0)
    config = seamkit.load_config(config)
    ref = await (await seamkit.start(config)).detach()
    attach_calls = (seamkit.start(config, attach=ref) for _ in range(2))
    results = await asyncio.gather(*attach_calls, return_exceptions=True)
    box, error = sorted(results, key=lambda result: isinstance(result, Exception))
    result = await box.shell.run("true")
    await box.destroy()
    assert isinstance(error, seamkit.SandboxInUse)
    assert (result.exit_code, result.notes, list_resources(box.id)) == (0, (), [])


async def test_concurrent_attaches_to_a_copied_workspace_are_serialized(
    config, workspace, monkeypatch
):
    monkeypatch.setattr("seamkit.providers.docker.persistence.TAKEOVER_TIMEOUT", 60)
    subprocess.run(CREATE_REPOSITORY_COMMAND, shell=True, cwd=workspace, check=True)
    ref = await (await seamkit.start(config)).detach()

    async def append_to_log():
        async with seamkit.open(config, attach=ref) as box:
            await get_output(box, "echo x >> log")

    errors = await asyncio.gather(append_to_log(), append_to_log(), return_exceptions=True)
    await seamkit.destroy(config, ref)
    assert (errors, (workspace / "log").read_text()) == ([None, None], "x\nx\n")


@pytest.mark.parametrize("files", ["mounted", "copied", "in the image"])
async def test_the_directory_may_be_a_symlink_in_the_image(derive_image, workspace, files):
    command = "mkdir /srv/app && ln -s /srv/app /app"
    if files == "in the image":
        config = {
            "provider": build_provider_config(
                derive_image(f"{command} && cd /app && {CREATE_REPOSITORY_COMMAND}")
            )
        }
    else:
        subprocess.run(CREATE_REPOSITORY_COMMAND, shell=True, cwd=workspace, check=True)
        provider = build_provider_config(derive_image(command)) | {"mount": files == "mounted"}
        config = {"workspace": str(workspace), "provider": provider}
    config["provider"]["directory"] = "/app"
    config["policy"] = {"deny": {"write": ["a.py"]}}
    async with seamkit.open(config) as box:
        assert await get_output(box, "cat /app/a.py") == "code"
        expected_error = "Read-only" if files == "mounted" else "Permission denied"
        assert expected_error in await get_output(box, "touch /app/a.py")
        if files == "mounted":
            (workspace / ".env").write_text("secret")
            assert "Permission denied" in await get_output(box, "cat /app/.env")


async def test_the_images_loader_variables_are_for_commands_only(derive_image, workspace):
    for name in ("libm.so.6", "libz.so.1"):  # Python needs these, and bash does not.
        (workspace / name).write_text("a canary that no program can load")
    provider = build_provider_config(
        derive_image("true", "ENV LD_LIBRARY_PATH=/workspace", mount=True)
    )
    async with seamkit.open({"workspace": str(workspace), "provider": provider}) as box:
        assert await get_output(box, "echo $LD_LIBRARY_PATH") == "/workspace"
        (workspace / ".env").write_text("forces a new container")
        assert await get_output(box, "echo $LD_LIBRARY_PATH") == "/workspace"


async def test_the_workers_python_is_not_reached_through_the_workspace(derive_image, docker_api):
    command = "mkdir -p /srv/app/bin && ln -s /srv/app /app && ln -s /usr/bin/python3 /app/bin"
    provider = derive_image(command, "ENV PATH=/srv/app/bin:/usr/bin:/bin", directory="/app")
    async with seamkit.open({"provider": build_provider_config(provider)}) as box:
        (container,) = docker_api.containers(filters={"label": f"seamkit.sandbox={box.id}"})
        assert container["Command"].startswith("/usr/bin/python3")


async def test_a_workspace_whose_name_is_not_utf8_is_copied_or_refused(provider, tmp_path):
    (workspace := tmp_path / os.fsdecode(b"caf\xe9")).mkdir()
    with pytest.raises(seamkit.ProviderError, match=r"not UTF-8.*provider\.mount"):
        await seamkit.start({"workspace": str(workspace), "provider": provider | {"mount": True}})
    copied = {"workspace": str(workspace), "provider": provider}
    async with seamkit.open(copied) as box:
        await box.fs.write_text("a", "text")
    assert (workspace / "a").read_text() == "text"


async def test_an_empty_image_name_is_refused(provider):
    with pytest.raises(seamkit.ConfigError, match=r"provider\.image: name an image"):
        await seamkit.start({"provider": provider | {"image": ""}})


async def test_an_image_volume_in_a_mounted_workspace_does_not_divert_writes(
    derive_image, workspace
):
    (workspace / "data").mkdir()
    (workspace / "data/in").write_text("text")
    provider = build_provider_config(
        derive_image("true", "VOLUME /workspace/data /workspace/new/v1.0", mount=True)
    )
    async with seamkit.open({"workspace": str(workspace), "provider": provider}) as box:
        assert await get_output(box, "cp data/in new/v1.0/first") == ""
        (workspace / "data/.env").write_text("forces a new container")
        assert "Permission denied" in await get_output(box, "cp data/in data/second; cat data/.env")
    assert (workspace / "new/v1.0/first").read_text() == "text"
    assert (workspace / "data/second").read_text() == "text"


async def test_an_image_volume_in_a_read_only_workspace_is_read_only(derive_image, workspace):
    provider = build_provider_config(derive_image("true", "VOLUME /workspace/data", mount=True))
    config = {"workspace": str(workspace), "provider": provider}
    async with seamkit.open(config | {"policy": {"allow": {"write": []}}}) as box:
        assert "Read-only" in await get_output(box, "chmod 700 data")


async def test_a_killed_client_leaves_the_copy_recoverable(config, workspace, docker_api):
    argv = [sys.executable, Path(__file__).with_name("blocking_client.py"), json.dumps(config)]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as client:
        sandbox_id = client.stdout.readline().strip()
        client.kill()
    await wait_until(lambda: not docker_api.containers(filters={"name": sandbox_id}))
    [summary] = docker_api.containers(all=True, filters={"name": sandbox_id})
    with tarfile.open(fileobj=(archive := io.BytesIO()), mode="w") as tar:
        tar.addfile(tarfile.TarInfo("unsynced"))
    docker_api.put_archive(summary["Id"], "/workspace", archive.getvalue())
    async with seamkit.open(config) as box:
        assert await get_output(box, "ls") == ""
    state = json.loads(summary["Labels"]["seamkit.state"])
    ref = {
        "version": 1,
        "id": sandbox_id,
        "provider": "docker",
        "workspace": str(workspace),
        "state": state,
    }
    await (await seamkit.start(config, attach=ref)).destroy()
    assert (workspace / "unsynced").exists()
