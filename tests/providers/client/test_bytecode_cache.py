"""A target with another Python compiles the worker once, and its bytecode reaches no other."""

import marshal
from dataclasses import dataclass, field, replace

import pytest

import seamkit
from seamkit.providers.client import bootstrap, bytecode_cache
from seamkit.providers.client.bytecode_cache import BytecodeCache, CachedBytecode
from seamkit.providers.client.decoding import ProtocolError
from seamkit.providers.worker.bootstrap import BYTECODE, GREETING_MARKER, SOURCE, SOURCE_TO_CACHE


@dataclass
class IdentifiedProvider:
    python: str
    identity: str | None = "target-a"
    printable: bool = False
    links: list = field(default_factory=list)

    async def connect(self, launch):
        argv = [self.python, *launch.arguments, *["printable"] * self.printable]
        link = await seamkit.start_piped(argv, seamkit.Place(identity=self.identity))
        self.links.append(link)
        return seamkit.PrintableLink(link) if self.printable else link

    def open(self):
        return seamkit.open(replace(seamkit.load_config({}), provider=self))


@pytest.fixture
def sent_formats(monkeypatch):
    """Return the list of bundle formats that the host has sent."""
    formats, send_bundle = [], bootstrap._send_bundle

    async def record_format(link, bundle_format, bundle):
        formats.append(bundle_format)
        await send_bundle(link, bundle_format, bundle)

    monkeypatch.setattr(bootstrap, "_send_bundle", record_format)
    return formats


@pytest.fixture
def cache_directory(state_directory):
    return state_directory / bytecode_cache.DIRECTORY_NAME


@pytest.fixture
def launch(state_directory, workspace):
    return seamkit.Launch("0123abcd", (), state_directory, workspace)


async def open_and_run(provider):
    async with provider.open() as box:
        assert (await box.shell.run("echo ok")).stdout == b"ok\n"


@pytest.mark.parametrize("printable", [False, True])
async def test_the_second_open_uses_cached_bytecode(old_python, sent_formats, printable):
    for _ in range(2):
        await open_and_run(IdentifiedProvider(old_python, printable=printable))
    assert sent_formats == [SOURCE_TO_CACHE, BYTECODE]


@pytest.mark.parametrize("fixture_name", ["docker_provider", "ssh_provider"])
async def test_docker_and_ssh_targets_compile_at_most_once(request, sent_formats, fixture_name):
    for _ in range(2):
        await (await seamkit.start({"provider": request.getfixturevalue(fixture_name)})).aclose()
    assert sent_formats in ([SOURCE_TO_CACHE, BYTECODE], [BYTECODE, BYTECODE])


async def test_bytecode_is_not_shared_between_identities(old_python, sent_formats):
    for identity in ("target-a", "target-b", None):
        await open_and_run(IdentifiedProvider(old_python, identity))
    assert sent_formats == [SOURCE_TO_CACHE, SOURCE_TO_CACHE, SOURCE]


async def test_the_host_never_unmarshals_cached_bytecode(old_python, cache_directory, monkeypatch):
    unmarshalled, loads = [], marshal.loads
    monkeypatch.setattr(marshal, "loads", lambda data: unmarshalled.append(data) or loads(data))
    for _ in range(2):
        await open_and_run(IdentifiedProvider(old_python))
    (entry,) = cache_directory.iterdir()
    content = entry.read_bytes()
    assert not any(content.endswith(data) for data in unmarshalled)


async def test_a_resumed_target_does_not_populate_the_cache(
    old_python, sent_formats, cache_directory
):
    provider = IdentifiedProvider(old_python)
    async with provider.open() as box:
        next(cache_directory.iterdir()).unlink()
        job = await box.shell.start("sleep 600")
        await provider.links[0].aclose()
        with pytest.raises(seamkit.ConnectionLost):
            await job.wait()
        await box.fs.list()
    assert sent_formats == [SOURCE_TO_CACHE, SOURCE]
    assert list(cache_directory.iterdir()) == []


@pytest.mark.parametrize("length", [0, 1000, -1])
async def test_a_truncated_entry_is_replaced(old_python, sent_formats, cache_directory, length):
    provider = IdentifiedProvider(old_python)
    await open_and_run(provider)
    (entry,) = cache_directory.iterdir()
    entry.write_bytes(entry.read_bytes()[:length])
    for _ in range(2):
        await open_and_run(provider)
    assert sent_formats == [SOURCE_TO_CACHE, SOURCE_TO_CACHE, BYTECODE]


async def test_an_unwritable_cache_does_not_fail_the_open(old_python, cache_directory):
    cache_directory.parent.mkdir(exist_ok=True)
    cache_directory.write_text("not a directory")
    await open_and_run(IdentifiedProvider(old_python))


async def test_commands_cannot_write_a_cache_inside_the_workspace(workspace, monkeypatch):
    directory = workspace / "state" / bytecode_cache.DIRECTORY_NAME
    directory.mkdir(parents=True)
    monkeypatch.setenv("SEAMKIT_STATE_DIR", str(directory.parent))
    async with seamkit.open({"workspace": str(workspace)}) as box:
        assert (await box.subprocess.run(["touch", f"{directory}/entry"])).exit_code == 1
    assert list(directory.iterdir()) == []


def test_an_entry_is_specific_to_the_source_and_the_mounted_workspace(launch, tmp_path):
    place, bytecode = seamkit.Place(identity="a", shared=True), CachedBytecode(b"1234", b"code")
    BytecodeCache(launch, place, b"source").store(bytecode)
    assert BytecodeCache(launch, place, b"source").load() == bytecode
    assert BytecodeCache(launch, place, b"other source").load() is None
    assert BytecodeCache(replace(launch, workspace=tmp_path), place, b"source").load() is None


def test_the_entry_count_is_bounded(launch, cache_directory):
    for index in range(bytecode_cache.MAX_ENTRY_COUNT + 3):
        cache = BytecodeCache(launch, seamkit.Place(identity=str(index)), b"source")
        cache.store(CachedBytecode(b"1234", b"code"))
    assert len(list(cache_directory.iterdir())) == bytecode_cache.MAX_ENTRY_COUNT


async def test_oversized_bytecode_is_rejected(launch, tmp_path):
    (tmp_path / "greeting").write_bytes(GREETING_MARKER + b"1234")
    first_stage_size = len(bootstrap._read_first_stage())
    script = (
        f"cat {tmp_path}/greeting; head -c {first_stage_size + 1} >/dev/null; "
        "printf zzzz; cat >/dev/null"
    )
    link = await seamkit.start_piped(["sh", "-c", script], seamkit.Place(identity="a"))
    try:
        with pytest.raises(ProtocolError, match="bytes of bytecode"):
            await bootstrap.start_worker(link, bootstrap.open_bytecode_cache(launch, link))
    finally:
        await link.aclose()
