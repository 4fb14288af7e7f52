import os
import sys

import anyio
import pytest

import seamkit
from seamkit.providers.workspace import progress
from seamkit.testing.trees import LARGE_CONTENT, snapshot_tree
from tests.support.workspaces import read_files, write_files


@pytest.fixture
def open_sandbox(workspace):
    def open_with_policy(policy=None, *, mount=False, **options):
        config = {"workspace": str(workspace), "provider": {"type": "local", "mount": mount}}
        return seamkit.open(config | {"policy": policy or {}}, **options)

    return open_with_policy


def deny_drafts(request):
    if isinstance(request, seamkit.FileRequest) and request.path.endswith("/drafts"):
        return "not ready"
    return None


@pytest.mark.parametrize(
    ("mount", "vault_error"), [(True, seamkit.Denied), (False, seamkit.NotFound)]
)
async def test_a_download_omits_members_that_a_rule_or_a_guard_denies(
    open_sandbox, workspace, tmp_path, mount, vault_error
):
    write_files(workspace, dict.fromkeys([".env", "vault/a", "d/drafts/a", "d/asked", "d/ok"], "1"))
    policy = {"deny": {"read": ["vault/"]}, "ask": {"read": ["asked"]}}
    async with open_sandbox(policy, mount=mount, guards=[deny_drafts]) as box:
        await box.fs.download(".", tmp_path / "back")
        with pytest.raises(vault_error):
            await box.fs.download("vault", tmp_path / "denied")
        for path in (".env", "d/drafts"):
            with pytest.raises(seamkit.Denied):
                await box.fs.download(path, tmp_path / "denied")
    assert sorted(snapshot_tree(tmp_path / "back")) == ["d", "d/ok"]
    assert not (tmp_path / "denied").exists()


async def test_an_upload_is_authorized_at_the_symlink_target(open_sandbox, workspace, tmp_path):
    write_files(tmp_path, {"out/key": "1", "workspace/real/other": "1"})
    (workspace / "link").symlink_to("real")
    async with open_sandbox({"deny": {"write": ["real/key"]}}) as box:
        with pytest.raises(seamkit.Denied, match="real/key"):
            await box.fs.upload(tmp_path / "out", "link")
    assert os.listdir(workspace / "real") == ["other"]


async def test_one_approval_covers_a_whole_tree(open_sandbox, workspace, tmp_path):
    write_files(workspace, {"private/a": "1", "private/d/b": "2"})
    questions = []
    policy = {"ask": {"read": ["private/"]}}
    async with open_sandbox(
        policy, approver=lambda question: not questions.append(question)
    ) as box:
        await box.fs.download("private", tmp_path / "back")
        await box.fs.upload(tmp_path / "back", "private/again")
    assert (
        read_files(tmp_path / "back")
        == read_files(workspace / "private/again")
        == {"a": "1", "d/b": "2"}
    )
    assert len(questions) == 2


@pytest.mark.parametrize("mount", [True, False])
async def test_a_member_under_an_ask_rule_is_uploaded_after_approval(
    open_sandbox, workspace, tmp_path, mount
):
    write_files(tmp_path, {"out/a.lock": "new", "workspace/a.lock": "old"})
    questions = []
    policy = {"ask": {"write": ["*.lock"]}}
    async with open_sandbox(
        policy, mount=mount, approver=lambda question: not questions.append(question)
    ) as box:
        await box.fs.upload(tmp_path / "out", ".")
        write_files(tmp_path, {"out/z/.env": "1"})
        if mount:
            with pytest.raises(seamkit.Denied, match="env-files"):
                await box.fs.upload(tmp_path / "out", ".")
        else:
            await box.fs.upload(tmp_path / "out", ".")
            assert await box.fs.read_text("z/.env") == "1"
    assert (read_files(workspace), len(questions)) == ({"a.lock": "new"}, 1 if mount else 2)


@pytest.mark.parametrize("direction", ["upload", "download"])
async def test_a_cancelled_transfer_is_atomic(open_sandbox, workspace, tmp_path, direction):
    source, parent = (tmp_path / "out", workspace)[:: 1 if direction == "upload" else -1]
    for directory in (source, parent):
        directory.mkdir(exist_ok=True)
    for name in "abc":
        (source / name).write_bytes(LARGE_CONTENT)
    async with open_sandbox() as box:
        for index, delay in enumerate([0, 0.001, 0.002, 0.004, 0.008, 0.016, 60]):
            with anyio.move_on_after(delay):
                await getattr(box.fs, direction)(source, parent / str(index))
    assert "6" in os.listdir(parent)
    assert all(name.isdigit() for name in os.listdir(parent))
    assert all(snapshot_tree(copy) == snapshot_tree(source) for copy in parent.iterdir())


def test_a_long_transfer_shows_a_bar_only_on_a_terminal(monkeypatch, capsys):
    monkeypatch.setattr(progress, "DISPLAY_DELAY", -1)
    for is_terminal in (False, True):
        monkeypatch.setattr(sys.stderr, "isatty", lambda result=is_terminal: result)
        with progress.ProgressBar("Copying", 100) as bar:
            bar.advance(50)
            bar.advance(500)
        assert ("Copying:  50%" in capsys.readouterr().err) is is_terminal


async def test_a_file_is_not_copied_to_a_name_that_ends_in_a_slash(
    open_sandbox, workspace, tmp_path
):
    write_files(workspace, {"a": "1"})
    async with open_sandbox() as box:
        with pytest.raises(seamkit.InvalidArgument, match="ends in a slash"):
            await box.fs.upload(workspace / "a", "out/")
        with pytest.raises(seamkit.InvalidArgument, match="ends in a slash"):
            await box.fs.download("a", f"{workspace}/out/")
        await box.fs.download(".", f"{tmp_path}/tree/")
    assert read_files(workspace) == read_files(tmp_path / "tree") == {"a": "1"}


async def test_a_download_into_its_source_excludes_its_staging_directory(open_sandbox, workspace):
    (workspace / "a").write_bytes(bytes(20 << 20))  # Exceeds the flow-control window.
    (workspace / "z").mkdir()
    async with open_sandbox() as box:
        await box.fs.download(".", workspace / "z/backup")
    assert os.listdir(workspace / "z/backup/z") == []
