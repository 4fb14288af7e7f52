"""Whatever the worker sends, a call ends in a result or a SeamkitError, in bounded memory."""

import itertools
import json
from contextlib import suppress

import anyio
import pytest

from seamkit import ProviderError, SeamkitError
from seamkit.capabilities.provider import Place
from seamkit.providers.client import call as call_module
from seamkit.providers.client import multiplexer
from seamkit.providers.client.conversions import MAX_PATH_COUNT, build_layout
from seamkit.providers.client.decoding import ProtocolError, decode
from seamkit.providers.client.errors import decode_error
from seamkit.providers.portable.protocol import frames
from seamkit.providers.portable.protocol.frames import DATA, ERROR, HEADER, NOTICE, RESULT, encode
from seamkit.providers.portable.protocol.messages.supervisor import OpenReply
from tests.support.intercepting_provider import (
    InterceptingProvider,
    forward_unchanged,
    generate_corruptions,
)


@pytest.fixture
def interceptor(monkeypatch):
    monkeypatch.setattr(call_module, "CANCEL_TIMEOUT", 0.05)
    return InterceptingProvider()


@pytest.fixture
async def box(interceptor, workspace):
    (workspace / "f").write_text("one\n")
    async with interceptor.open(workspace) as box:
        yield box
        interceptor.rewrite, interceptor.blocks_sends = forward_unchanged, False


def replace_frames(kind, rewrite):
    return lambda frame: rewrite(frame) if frame.kind == kind else forward_unchanged(frame)


async def spawn_and_wait(box):
    async with await box.subprocess.spawn(["false"]) as process:
        await process.wait()


async def run_job(box):
    await (await box.shell.start("false")).wait()


async def create_move_and_remove(box):
    await box.fs.mkdir("d")
    await box.fs.move("d", "e")
    await box.fs.remove("e", recursive=True)


CALLS = {
    "read": lambda box: box.fs.read_bytes("f"),
    "read_lines": lambda box: box.fs.read_lines("f"),
    "write": lambda box: box.fs.write_text("f", "one\n"),
    "write_stream": lambda box: box.fs.write_stream("f", [b"one\n"]),
    "edit": lambda box: box.fs.edit("f", "one", "one"),
    "stat": lambda box: box.fs.stat("f"),
    "list": lambda box: box.fs.list(),
    "names": create_move_and_remove,
    "glob": lambda box: box.fs.glob("f"),
    "grep": lambda box: box.fs.grep("one"),
    "run": lambda box: box.subprocess.run(["false"]),
    "session": lambda box: box.shell.session().run("false"),
    "spawn": spawn_and_wait,
    "job": run_job,
    "locate": lambda box: box.locate("f"),
    "checkpoint": lambda box: box.checkpoint(),
}


@pytest.mark.parametrize("name", CALLS)
async def test_every_field_of_a_reply_is_validated(box, interceptor, name, caplog):
    await CALLS[name](box)
    replies = []
    interceptor.rewrite = replace_frames(
        RESULT, lambda frame: replies.append(frame.value) or forward_unchanged(frame)
    )
    await CALLS[name](box)
    assert replies
    for reply_index, reply in enumerate(replies):
        for corrupted in generate_corruptions(reply):
            counter = itertools.count()

            def rewrite(frame, corrupted=corrupted, reply_index=reply_index, counter=counter):
                replacement = corrupted if next(counter) == reply_index else frame.value
                return encode(RESULT, frame.call_id, replacement, frame.data)

            interceptor.rewrite = replace_frames(RESULT, rewrite)
            with anyio.fail_after(20), suppress(SeamkitError):
                await CALLS[name](box)
    assert "failed" not in caplog.text


@pytest.mark.parametrize("name", ["glob", "grep"])
async def test_every_field_of_a_streamed_row_is_validated(box, interceptor, name):
    rows = []
    interceptor.rewrite = replace_frames(
        DATA, lambda frame: rows.append(frame.data) or forward_unchanged(frame)
    )
    await CALLS[name](box)
    for corrupted in generate_corruptions(json.loads(rows[-1].splitlines()[-1])):
        line = json.dumps(corrupted).encode() + b"\n"
        interceptor.rewrite = replace_frames(
            DATA, lambda frame, line=line: encode(DATA, frame.call_id, None, line)
        )
        with suppress(SeamkitError):
            await CALLS[name](box)


ERROR_PAYLOADS = [
    {"code": "os_error", "message": "m", "errno": 2, "path": "/p"},
    {
        "code": "redirect",
        "message": "m",
        "requested_path": "/a",
        "authorized_path": "/a",
        "real_path": "/b",
    },
    {"code": "cannot_enforce", "message": "m", "rule": "r"},
    {"code": "not_found", "message": "m"},
]


@pytest.mark.parametrize("payload", ERROR_PAYLOADS, ids=lambda payload: payload["code"])
def test_every_field_of_an_error_is_validated(payload):
    assert not isinstance(decode_error(payload), ProtocolError)
    for corrupted in generate_corruptions(payload):
        with suppress(ProtocolError):
            error = decode_error(corrupted)
            assert isinstance(error, SeamkitError)
            assert isinstance(str(error), str)


@pytest.mark.parametrize("code", ["Denied", "file_error"])
def test_an_unknown_error_code_is_rejected(code):
    with pytest.raises(ProtocolError):
        decode_error({"code": code, "message": "m"})


async def test_every_field_of_the_layout_is_validated(interceptor, workspace):
    replies = []
    interceptor.rewrite = replace_frames(
        RESULT, lambda frame: replies.append(frame.value) or forward_unchanged(frame)
    )
    async with interceptor.open(workspace) as box:
        accepted_count = 0
        for corrupted in generate_corruptions(replies[0]):
            with suppress(ProviderError):
                layout = build_layout(decode(OpenReply, corrupted), Place())
                box.policy.create_grant(layout)
                assert layout.workspace == str(workspace)
                assert all(type(value) is str for value in layout.env.values())
                accepted_count += 1
        assert accepted_count
    for invalid_field in (
        {"system_paths": ["/"] * (MAX_PATH_COUNT + 1)},
        {"shell": "/bin/sh\0"},
        {"env": {"NAME\0": "value"}},
        {"env": {"NAME": "value\0"}},
    ):
        with pytest.raises(ProtocolError):
            build_layout(decode(OpenReply, replies[0] | invalid_field), Place())


def test_every_field_of_a_required_mask_is_validated():
    masks = [{"path": "/w/.env", "kind": "hidden", "is_directory": False}]
    payload = {"code": "masks_missing", "message": "m", "masks": masks}
    assert decode_error(payload).path == "/w/.env"
    for corrupted in generate_corruptions(masks):
        with suppress(ProtocolError):
            error = decode_error({**payload, "masks": corrupted})
            assert error.path in ("/w/.env", "a denied path")


async def test_an_invalid_open_reply_fails_the_open_and_closes_the_link(interceptor, workspace):
    interceptor.rewrite = replace_frames(
        RESULT, lambda frame: encode(RESULT, frame.call_id, {"workspace": 1})
    )
    with pytest.raises(ProtocolError):
        async with interceptor.open(workspace):
            pass
    assert await interceptor.links[0].receive() == b""


def encode_raw_frame(kind, call, text):
    return HEADER.pack(kind, 0, 0, call, len(text), 0) + text


PROTOCOL_VIOLATIONS = {
    "a huge frame": lambda call: HEADER.pack(RESULT, 0, 0, call, 2**32 - 1, 2**32 - 1),
    "unframed text": lambda call: b"Segmentation fault\n",
    "an unknown id": lambda call: encode(RESULT, call + 1000),
    "a call to the host": lambda call: encode(frames.CALL, call, ["read", {}]),
    "broken JSON": lambda call: encode_raw_frame(RESULT, call, b"{"),
    "deep JSON": lambda call: encode_raw_frame(RESULT, call, b"[" * 1_000_000),
    "a long number": lambda call: encode_raw_frame(RESULT, call, b"9" * 1_000_000),
    "a notice that is a number": lambda call: encode(NOTICE, 0, 1),
    "a notice of the wrong shape": lambda call: encode(
        NOTICE, 0, {"kind": "exempt_paths", "paths": 1}
    ),
    "a heartbeat that is text": lambda call: encode(frames.PING, 0, "x"),
    "infinite credit": lambda call: encode(frames.CREDIT, call, float("inf")),
    "unbounded data": lambda call: itertools.repeat(encode(DATA, call, None, bytes(1 << 20))),
    "unbounded empty chunks": lambda call: itertools.repeat(encode(DATA, call) * 1000),
    "masks of the wrong type": lambda call: encode(
        ERROR, call, {"code": "masks_missing", "message": "", "masks": 1}
    ),
}


@pytest.mark.parametrize("name", PROTOCOL_VIOLATIONS)
async def test_a_protocol_violation_fails_the_call_and_the_next_call_succeeds(
    box, interceptor, name
):
    interceptor.rewrite = replace_frames(
        RESULT, lambda frame: PROTOCOL_VIOLATIONS[name](frame.call_id)
    )
    with pytest.raises(ProtocolError):
        await box.fs.stat("f")
    interceptor.rewrite = forward_unchanged
    assert await box.fs.read_text("f") == "one\n"


async def test_unbounded_output_fails_the_call(box, interceptor):
    chunk = bytes(frames.CHUNK_SIZE)
    interceptor.rewrite = replace_frames(
        RESULT, lambda f: itertools.repeat(encode(DATA, f.call_id, None, chunk, 1))
    )
    with pytest.raises(ProviderError):
        await box.subprocess.run(["true"])
    interceptor.links[-1].pending_output = iter(())


async def test_the_notice_queue_is_bounded(box, interceptor):
    def build_notice(path):
        return {"kind": "grant_creation_failed", "path": path, "error": "e" * 2000}

    def send_notices(frame):
        yield b"".join(encode(NOTICE, 0, build_notice(f"/{n}" * 1000)) for n in range(1000))
        yield forward_unchanged(frame)

    interceptor.rewrite = replace_frames(RESULT, send_notices)
    assert len("".join((await box.subprocess.run(["true"])).notes)) <= 100_000


async def test_credit_for_unread_data_does_not_fill_memory(box, interceptor):
    def grant_credit(frame):
        interceptor.blocks_sends = True
        yield forward_unchanged(frame)
        while interceptor.blocks_sends:
            yield encode(frames.CREDIT, frame.call_id, frames.WINDOW)

    chunk_counter = itertools.count()
    interceptor.rewrite = replace_frames(DATA, grant_credit)
    with anyio.move_on_after(0.5):
        await box.fs.write_stream("f", (bytes(1 << 20) for _ in chunk_counter))
    assert next(chunk_counter) << 20 < 2 * multiplexer.MAX_BACKLOG


async def test_a_call_that_is_never_answered_can_be_cancelled(box, interceptor):
    interceptor.rewrite = replace_frames(RESULT, lambda frame: b"")
    with anyio.move_on_after(0.05) as scope:
        await box.fs.stat("f")
    assert scope.cancelled_caught


async def test_retries_of_a_call_that_never_starts_are_bounded(box, interceptor):
    def reject_call(frame):
        payload = {"code": "not_started", "message": "no"}
        return encode(ERROR, frame.call_id, payload) if frame.value else forward_unchanged(frame)

    interceptor.rewrite = replace_frames(RESULT, reject_call)
    with pytest.raises(ProviderError, match="no"):
        await box.fs.stat("f")
