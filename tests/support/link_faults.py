"""Breaks the link of an open sandbox."""

import pytest

from seamkit import ConnectionLost


async def break_link(box, inject_fault):
    """Call `inject_fault` during a command, and return once the client has detected the loss."""
    process = await box.subprocess.spawn(["sh", "-c", "echo up; exec sleep 600"])
    await anext(aiter(process.output()))
    inject_fault()
    with pytest.raises(ConnectionLost):
        await process.wait()
