"""In a container's own files, masks are applied by ownership, without a new container."""

import stat

import pytest

import seamkit

PERMISSION_ERRORS = ("Permission denied", "Operation not permitted")


@pytest.fixture
def provider(docker_provider):
    return docker_provider


def open_sandbox(config, approver=None, **policy):
    return seamkit.open(config | {"policy": policy}, approver=approver)


async def assert_denied(box, *commands):
    for command in commands:
        result = await box.shell.run(command)
        assert result.exit_code, command
        assert any(error in result.stderr.decode() for error in PERMISSION_ERRORS), result


async def get_output(box, command):
    result = await box.shell.run(command)
    assert result.exit_code == 0, result
    return result.stdout.decode().strip()


@pytest.mark.parametrize("user", [None, "root"])
@pytest.mark.parametrize("mode", [0o600, 0o666, 0o755])
async def test_a_write_protected_file_can_only_be_read(config, workspace, mode, user):
    (workspace / "a.lock").write_text("original")
    (workspace / "a.lock").chmod(mode)
    config["provider"] = config["provider"] | {"user": user}
    async with open_sandbox(config, deny={"write": ["*.lock"]}) as box:
        await assert_denied(
            box,
            *("echo x >> a.lock", "rm -f a.lock", "mv a.lock b", "chmod 777 a.lock"),
            *("touch new && mv -f new a.lock", "chmod -t ."),
        )
        assert await get_output(box, "rm new && mkdir d && rmdir d && cat a.lock") == "original"
    assert stat.S_IMODE((workspace / "a.lock").stat().st_mode) == mode


async def test_directories_symlinks_and_pinned_parents_are_protected(config, workspace):
    (workspace / "a/vendor/deep").mkdir(parents=True)
    (workspace / "a/vendor/deep/file").touch()
    (workspace / "target").touch()
    (workspace / "link").symlink_to("target")
    (workspace / "a").chmod(0o750)
    async with open_sandbox(config, deny={"write": ["a/vendor/", "link"]}) as box:
        await assert_denied(
            box,
            *("touch a/vendor/new", "echo x > a/vendor/deep/file", "rm -r a/vendor/deep"),
            *("mv a/vendor a/b", "mv a b", "rm link", "echo x > link", "rm -f target"),
        )
        await get_output(box, "touch a/other && mv a/other a/renamed")
    assert (workspace / "a/renamed").exists()
    assert stat.S_IMODE((workspace / "a").stat().st_mode) == 0o750


async def test_host_changes_are_protected_and_jobs_continue(config, workspace, docker_api):
    (workspace / "vendor").mkdir()
    (workspace / "a.lock").write_text("1")
    (workspace / "removed.lock").touch()
    async with open_sandbox(config, deny={"write": ["*.lock", "vendor/"]}) as box:
        containers = docker_api.containers(quiet=True, filters={"name": box.id})
        job = await box.shell.start("until [ -e stop ]; do sleep 0.05; done")
        (workspace / "vendor/new").mkdir()
        (workspace / "removed.lock").unlink()
        for name in ("a.lock", "b.lock", "vendor/new/file", ".env"):
            (workspace / name).write_text("2")
        await box.sync()
        assert (
            await get_output(box, "cat *.lock vendor/new/file; ls -A")
            == "222a.lock\nb.lock\nvendor"
        )
        await assert_denied(box, "echo x > a.lock", "rm -f b.lock", "echo x > vendor/new/file")
        await box.fs.write_text("stop", "")
        assert (await job.wait()).exit_code == 0
        assert docker_api.containers(quiet=True, filters={"name": box.id}) == containers


async def test_an_approved_call_needs_no_second_container(config, workspace, docker_api):
    (workspace / "private").write_text("old")
    (workspace / "private").chmod(0o600)
    policy = {"ask": {"read": ["private"], "write": ["private"]}}
    async with open_sandbox(config, approver=lambda *_: True, **policy) as box:
        assert await box.fs.read_text("private") == "old"
        await box.fs.write_text("private", "new")
        await assert_denied(box, "cat private", "echo x > private")
        assert len(docker_api.containers(filters={"name": box.id})) == 1
    assert (workspace / "private").read_text() == "new"
    assert stat.S_IMODE((workspace / "private").stat().st_mode) == 0o600


async def test_git_works_in_a_directory_with_a_protected_file(config, workspace):
    (workspace / "a.lock").touch()
    async with open_sandbox(config, deny={"write": ["a.lock"]}) as box:
        assert await get_output(box, "git init -q && git status --short") == "?? a.lock"


async def test_a_narrow_allow_write_holds(config, workspace):
    (workspace / "a").touch()
    async with open_sandbox(config, allow={"write": ["out/"]}) as box:
        await assert_denied(box, "echo x > a", "touch b", "rm -f a")
        await get_output(box, "touch out/b")
    assert (workspace / "out/b").exists()


async def test_a_narrow_allow_write_covers_files_that_the_host_creates(config, workspace):
    async with open_sandbox(config, allow={"write": ["src/out/", "notes.md"]}) as box:
        for name in ("src/new", "src/out/new", "notes.md"):
            (workspace / name).unlink(missing_ok=True)
            (workspace / name).parent.mkdir(parents=True, exist_ok=True)
            (workspace / name).write_text("host")
        await assert_denied(box, "chmod +x src/new", "chmod 700 src", "chmod 700 .")
        await get_output(box, "chmod +x src/out/new && echo sandbox > notes.md")
    assert (workspace / "notes.md").read_text() == "sandbox\n"


async def test_deny_write_overrides_a_narrow_allow_write(config, workspace):
    async with open_sandbox(config, allow={"write": ["a/out/"]}, deny={"write": ["a/"]}) as box:
        await assert_denied(box, "touch a/out/new")


async def test_a_path_in_the_image_can_be_hidden(mounted_config):
    async with open_sandbox(mounted_config, deny={"read": ["/usr/share/"]}) as box:
        await assert_denied(box, "ls /usr/share")


async def test_root_with_capabilities_is_refused_a_mask(config, workspace):
    (workspace / "a.lock").touch()
    with pytest.raises(seamkit.CannotEnforce) as error_info:
        await seamkit.start(
            config | {"policy": {"deny": {"write": ["*.lock"]}}}, profile="container"
        )
    assert error_info.value.rule == "masks"


async def test_a_later_sandbox_does_not_inherit_a_mask(config, workspace):
    (workspace / "target").touch()
    (workspace / "link").symlink_to("target")
    async with open_sandbox(config, deny={"write": ["link"]}) as box:
        await assert_denied(box, "echo x > target")
    (workspace / "link").unlink()
    async with open_sandbox(config, deny={"write": ["link"]}) as box:
        await get_output(box, "echo x > target && chmod 755 .")
