"""A script leaves the same tree and git state whether it runs natively or in a sandbox."""

import os
import stat
import subprocess

import pytest

import seamkit
from tests.differential.scripts import SETUP, generate_script
from tests.targets import create_provider_fixture

provider = create_provider_fixture("local", "docker", "ssh")

SEED_COUNT = int(os.environ.get("SEAMKIT_TEST_SEED_COUNT", 3))
STEP_COUNT = 60

# With these fixed, equal histories have equal commit ids.
GIT_ENVIRONMENT = {
    f"GIT_{role}_{field}": value
    for role in ("AUTHOR", "COMMITTER")
    for field, value in (
        ("NAME", "test"),
        ("EMAIL", "test@localhost"),
        ("DATE", "1800000000 +0000"),
    )
}
PRINT_GIT_STATE = """
git symbolic-ref -q HEAD || git rev-parse HEAD
git rev-parse -q --verify MERGE_HEAD
git for-each-ref
git stash list --format='%H %gs'
git ls-files --stage -v
git --no-optional-locks status --porcelain
"""


def run_natively(command, directory):
    env = {"PATH": os.environ["PATH"], "HOME": os.environ["HOME"], **GIT_ENVIRONMENT}
    argv = ["bash", "-c", command]
    return subprocess.run(
        argv, cwd=directory, env=env, capture_output=True, stdin=subprocess.DEVNULL
    )


def snapshot_tree(root):
    tree = {}
    for directory, directory_names, file_names in root.walk():
        directory_names[:] = set(directory_names) - {".git"}
        tree[str(directory.relative_to(root))] = "directory"
        for path in (directory / name for name in file_names):
            content = os.readlink(path) if path.is_symlink() else path.read_bytes()
            tree[str(path.relative_to(root))] = stat.filemode(path.lstat().st_mode), content
    return tree


def read_git_state(directory):
    return run_natively(PRINT_GIT_STATE, directory).stdout.decode().splitlines()


@pytest.mark.parametrize("seed", range(SEED_COUNT))
async def test_the_host_equals_a_native_run_after_every_step(
    seed, config, workspace, tmp_path, monkeypatch
):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    (reference := tmp_path / "reference").mkdir()
    for directory in (reference, workspace):
        assert run_natively(f"set -e; {SETUP}", directory).returncode == 0

    history = []
    async with seamkit.open(config | {"env": {"set": GIT_ENVIRONMENT}}) as box:
        for step in generate_script(seed, STEP_COUNT):
            history.append(f"{'host' if step.on_host else 'sandbox'}$ {step.command}")
            context = "\n".join(history[-12:])
            expected = run_natively(step.command, reference)
            if step.on_host:
                run_natively(step.command, workspace)
                continue
            result = await box.shell.run(step.command)
            context += f"\n{result.stderr.decode()}{result.notes}"
            assert (result.status, result.stdout) == (expected.returncode, expected.stdout), context
            assert snapshot_tree(workspace) == snapshot_tree(reference), context
            assert read_git_state(workspace) == read_git_state(reference), context

    assert snapshot_tree(workspace) == snapshot_tree(reference)
    assert read_git_state(workspace) == read_git_state(reference)
    assert run_natively("git fsck --strict", workspace).returncode == 0
