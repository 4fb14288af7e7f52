import os
import random
import sys
from contextlib import aclosing

import pytest

from seamkit.capabilities.errors import ProviderError
from seamkit.capabilities.provider import Place
from seamkit.providers.transport import pipes, printable
from seamkit.providers.transport.pipes import start_piped
from tests.support.links import receive_bytes, send_and_receive


@pytest.fixture(params=["asyncio", "trio"])
def anyio_backend(request):
    return request.param


async def start_shell(script):
    return aclosing(await start_piped(["sh", "-c", script], Place()))


async def test_bytes_pass_unchanged():
    data = random.Random(0).randbytes(4 << 20)
    async with await start_shell("cat") as link:
        assert await send_and_receive(link, data) == data


async def test_large_stderr_output_does_not_block_and_its_tail_is_kept():
    async with await start_shell("seq 200000 >&2; echo out; exit 3") as link:
        assert await receive_bytes(link, 99) == b"out\n"
        assert (await link.diagnose()).endswith("199999\n200000 (exit code 3)")


async def test_the_child_leads_a_new_session():
    async with await start_shell("echo $$; cat") as link:
        pid = int(await link.receive())
        assert os.getsid(pid) == pid


async def test_closing_lets_the_child_finish(tmp_path):
    async with await start_shell(f"cat; sleep 0.1; touch {tmp_path}/done"):
        pass
    assert (tmp_path / "done").exists()


async def test_closing_kills_and_reaps_a_child_that_does_not_exit(monkeypatch):
    monkeypatch.setattr(pipes, "EXIT_TIMEOUT", 0.3)
    async with await start_shell("echo $$; exec sleep 60") as link:
        pid = int(await link.receive())
    await link.aclose()
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)


async def test_the_error_names_a_missing_program():
    with pytest.raises(ProviderError, match="Cannot start no-such-program"):
        await start_piped(["no-such-program"], Place())


async def test_printable_sends_the_first_stage_unencoded_and_the_rest_as_lines(tmp_path):
    async with await start_shell(f"cat > {tmp_path}/wire") as inner:
        link = printable.PrintableLink(inner)
        await link.send(b"first stage")
        await link.send(b"\x10\x11\xff")
    assert (tmp_path / "wire").read_bytes() == b"first stageEBH/\n"


async def test_printable_round_trips_any_bytes():
    data = random.Random(0).randbytes(1 << 20)
    async with await start_shell("cat") as inner:
        link = printable.PrintableLink(inner)
        await link.send(b"\n")
        assert await send_and_receive(link, data) == data


async def test_printable_keeps_undecodable_output_for_the_diagnosis():
    async with await start_shell(r"printf 'Welcome home!\nEBH/\r\nno newline'") as inner:
        link = printable.PrintableLink(inner)
        assert await receive_bytes(link, 99) == b"\x10\x11\xff"
        assert await link.diagnose() == "Welcome home!\nno newline"


async def test_printable_ends_the_stream_on_an_unbounded_line():
    argv = [sys.executable, "-c", "import os\nwhile True: os.write(1, b'A' * 65536)"]
    async with aclosing(printable.PrintableLink(await start_piped(argv, Place()))) as link:
        assert await link.receive() == b""
