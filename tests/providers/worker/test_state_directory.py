import os

from seamkit.providers.worker import state_directory


def test_the_lease_is_removed_last(tmp_path, monkeypatch):
    """Otherwise another worker could acquire a directory that is still being removed."""
    for name in ("a", "lease", "queue", "z"):
        (tmp_path / name).touch()
    removed_names = []
    monkeypatch.setattr(
        state_directory,
        "remove_tree",
        lambda path, force: removed_names.append(os.path.basename(path)),
    )
    state_directory._remove_state_directory(str(tmp_path))
    assert removed_names[-2:] == ["queue", "lease"]
