import os

import pytest

from seamkit.providers.portable.protocol.errors import WorkerError
from seamkit.providers.worker import users


def test_a_mounted_workspace_with_an_unmapped_owner_is_rejected(workspace, monkeypatch):
    monkeypatch.setattr(users, "IDENTITY_UID_MAP", [])
    users.require_mapped_owner(workspace)
    monkeypatch.setattr(users, "OVERFLOW_UID", os.getuid())
    with pytest.raises(WorkerError, match=r"provider\.mount"):
        users.require_mapped_owner(workspace)
