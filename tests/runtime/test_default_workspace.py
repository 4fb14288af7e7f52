import pytest

import seamkit


async def test_the_home_directory_is_not_the_workspace_by_default(workspace, monkeypatch):
    monkeypatch.chdir(workspace)
    monkeypatch.setenv("HOME", str(workspace))
    with pytest.raises(seamkit.ConfigError, match="contains the home directory"):
        await seamkit.start()


async def test_a_deleted_current_directory_is_reported(workspace, monkeypatch):
    monkeypatch.chdir(workspace)
    workspace.rmdir()
    with pytest.raises(seamkit.ConfigError, match="current directory has been deleted"):
        await seamkit.start()
