"""Behavior that the contract suite cannot observe: round trips, invalid replies and host locks."""

import fcntl
import os

import pytest

from seamkit.capabilities.errors import InvalidArgument
from seamkit.providers.client.call import Call, Reply
from seamkit.providers.client.compartment import Compartment
from seamkit.providers.client.decoding import ProtocolError, decode
from seamkit.providers.portable.json_lines import encode_line
from seamkit.providers.portable.protocol.messages.files import EntryBatch, GlobBatch, GrepBatch


@pytest.fixture
def provider():
    """In place: sync would add its own calls, and the host's locks and sparse files stay there."""
    return {"type": "local", "mount": True}


async def test_each_small_call_is_one_round_trip(box, monkeypatch):
    async def record_operation(compartment, operation, *arguments):
        operations.append(operation.name)
        return await original_start(compartment, operation, *arguments)

    operations, original_start = [], Compartment.start_call
    await box.fs.list()
    monkeypatch.setattr(Compartment, "start_call", record_operation)
    for tool, arguments in [
        ("write", {"path": "d/f", "content": "a"}),
        ("read", {"path": "d/f"}),
        ("edit", {"path": "d/f", "old": "a", "new": "b"}),
        ("write", {"path": "d/new", "content": "a"}),
        ("list", {"path": "d"}),
        ("grep", {"pattern": "a"}),
    ]:
        assert not (await box.tools.call(tool, arguments)).is_error
    await box.fs.remove("d/f")
    assert operations == ["write", "read_lines", "edit", "write", "list", "grep", "remove"]


ENTRY_BATCH = EntryBatch(names=["f"], modes=[0], sizes=[0], modified_times=[0.0], skipped_names=[])
INVALID_REPLIES = [
    *(None, "x", {}, [], [[]], [1, 2], 1.5, True),
    ENTRY_BATCH | {"names": ["../f"]},
    ENTRY_BATCH | {"sizes": []},
    ENTRY_BATCH | {"modes": [-1]},
    {"status": "needs_member_authorization"},
]
INVALID_LINES = [b"{\n", b"[1]\n", b"[[null]]\n", b"[" * 9999 + b"\n", b"[]"]


def replace_replies(monkeypatch, value, output=b""):
    """Make every call stream `output` and return `value`, without reaching the worker."""

    class FakeCall(Call):
        def __init__(self, operation):
            self._pull_changes = None
            self.is_done, self._operation, self._chunks = (
                True,
                operation,
                [(0, output)] if output else [],
            )

        async def __anext__(self):
            if not self._chunks:
                raise StopAsyncIteration
            return self._chunks.pop()

        async def wait_for_result(self):
            return Reply(decode(self._operation.reply_type, value), b"")

    async def start_fake_call(compartment, operation, *_):
        return FakeCall(operation)

    monkeypatch.setattr(Compartment, "start_call", start_fake_call)


@pytest.mark.parametrize("value", INVALID_REPLIES, ids=str)
async def test_an_invalid_reply_is_a_protocol_error(box, value):
    fs = box.fs
    calls = [fs.read_bytes, fs.read_lines, fs.stat, fs.remove, fs.list]
    calls += [lambda path: fs.edit(path, "a", "b"), lambda path: fs.write_bytes(path, b"")]
    with pytest.MonkeyPatch.context() as patch:
        replace_replies(patch, value)
        for call in calls:
            with pytest.raises(ProtocolError):
                await call("f")


async def test_an_invalid_batch_is_a_protocol_error(box):
    path = f"{box.layout.workspace}/f"
    glob_batch = GlobBatch(paths=[path], skipped_paths=[])
    grep_batch = GrepBatch(
        paths=[path], line_numbers=[1], lines=["x"], skipped_paths=[], root_is_directory=True
    )
    for search, batch in [(box.fs.glob, glob_batch), (box.fs.grep, grep_batch)]:
        invalid_fields = [
            {"paths": ["/elsewhere"]},
            {"paths": [f"{path}/../../f"]},
            {"skipped_paths": ["/elsewhere"]},
            {"lines": []},
        ]
        for output in [*INVALID_LINES, *(encode_line(batch | fields) for fields in invalid_fields)]:
            with pytest.MonkeyPatch.context() as patch:
                replace_replies(patch, {}, output)
                with pytest.raises(ProtocolError):
                    await search("f")
        with pytest.MonkeyPatch.context() as patch:
            replace_replies(patch, {}, encode_line(batch))
            assert len(await search("f")) == 1


async def test_another_programs_lock_does_not_block_an_edit(box, workspace):
    await box.fs.write_text("f", "old")
    with open(workspace / "f", "r+") as file:
        fcntl.lockf(file, fcntl.LOCK_EX)
        await box.fs.edit("f", "old", "new")
    assert await box.fs.read_text("f") == "new"


async def test_a_file_over_the_size_limit_is_rejected_without_reading_it(box, workspace):
    await box.fs.write_text("huge", "a")
    os.truncate(workspace / "huge", 1 << 40)
    with pytest.raises(InvalidArgument, match="read_stream"):
        await box.fs.read_bytes("huge")
    with pytest.raises(InvalidArgument, match="256 MiB"):
        await box.fs.edit("huge", "a", "b")
    await box.fs.write_text("small", "a" * 100_000)
    with pytest.raises(InvalidArgument, match="256 MiB"):
        await box.fs.edit("small", "a", "b" * 100_000, replace_all=True)


async def test_an_encoding_error_names_the_remedy(box):
    await box.fs.write_text("f", "ü", encoding="latin-1")
    with pytest.raises(InvalidArgument, match="read_bytes"):
        await box.fs.read_text("f")
    with pytest.raises(InvalidArgument, match="encode"):
        await box.fs.write_text("f", "\ud800")
