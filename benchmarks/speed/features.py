"""Features that have no tool, through the async API and the blocking one."""

import asyncio
import itertools
import os
import shutil
import socket
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path

from benchmarks.speed.environment import KIB, MIB, generate_text
from benchmarks.speed.measure import Feature, Trial, measure_interleaved
from benchmarks.speed.tools import OPENERS, SECONDS_PER_TRIAL, maybe_await, open_async_and_sync
from tests.targets.sshd import find_free_port

SECRET = "made-up-secret-0123456789"
_unique_ids = itertools.count()


async def create_stat_trial(environment, box, workspace):
    return Trial(lambda: maybe_await(box.fs.stat("small")), lambda info: info.size == 4 * KIB)


async def create_read_trial(name, environment, box, workspace):
    return Trial(
        lambda: maybe_await(box.fs.read_bytes(name)), (workspace / name).read_bytes().__eq__
    )


async def create_entries_trial(environment, box, workspace):
    async def call():
        await maybe_await(box.fs.mkdir("made"))
        await maybe_await(box.fs.move("made", "moved"))
        await maybe_await(box.fs.remove("moved"))

    return Trial(
        call, lambda _: not (workspace / "made").exists() and not (workspace / "moved").exists()
    )


async def create_download_trial(environment, box, workspace):
    await maybe_await(box.fs.upload(environment.small_files, "tree"))

    async def call():
        await maybe_await(
            box.fs.download(
                "tree", copy := environment.make_directory("downloads") / str(next(_unique_ids))
            )
        )
        return copy

    return Trial(call, lambda copy: len(list(copy.rglob("*.txt"))) == 2000)


async def create_stdin_trial(size, environment, box, workspace):
    data = generate_text(size).encode()
    return Trial(
        lambda: maybe_await(box.subprocess.run(["cat"], input=data)),
        lambda result: result.stdout == data,
    )


async def create_job_trial(environment, box, workspace):
    async def call():
        job = await maybe_await(box.shell.start("sleep 100"))
        await maybe_await(job.kill())
        return job

    return Trial(call, lambda job: not job.running)


async def create_keystroke_trial(environment, box, workspace):
    terminal = await maybe_await(box.shell.start("stty raw -echo; echo -n .; cat", pty=True))
    await maybe_await(terminal.read(wait=10))

    async def call():
        await maybe_await(terminal.write(b"k"))
        return await maybe_await(terminal.read(wait=10))

    return Trial(call, lambda output: output.data == b"k")


async def create_terminal_output_trial(environment, box, workspace):
    async def call():
        return await maybe_await(
            (await maybe_await(box.subprocess.spawn(["cat", "large"], pty=True))).wait()
        )

    return Trial(call, lambda result: len(result.stdout) == 8 * MIB * 65 // 64)


async def create_redaction_trial(name, environment, box, workspace):
    arguments = {"command": f"cat {name}; echo $BENCHMARK_SECRET"}
    return Trial(
        lambda: maybe_await(box.tools.call("bash", arguments)),
        lambda result: "BENCHMARK_SECRET" in result.text and SECRET not in result.text,
    )


async def create_plugin_trial(name, environment, box, workspace):
    size = str((workspace / name).stat().st_size)
    return Trial(
        lambda: maybe_await(box.tools.call("get_file_size", {"path": name})),
        lambda result: result.text == size,
    )


async def create_proxy_trial(size, environment, box, workspace):
    fetch = ["curl", "-s", "-o", "/dev/null", "-w", "%{size_download}"]
    fetch.append(f"http://127.0.0.1:{environment.web_port}/{size}")
    return Trial(
        lambda: maybe_await(box.subprocess.run(fetch)), lambda result: result.stdout == b"%d" % size
    )


async def create_port_forwarding_trial(environment, box, workspace):
    port = find_free_port()
    echo = f"socat -d -d TCP-LISTEN:{port},bind=127.0.0.1,nodelay PIPE"
    await maybe_await((await maybe_await(box.shell.start(echo))).read(wait=10))
    address = "127.0.0.1", await maybe_await(box.ports.forward(port))
    connection = environment.enter_context(socket.create_connection(address))
    connection.setblocking(False)
    loop = asyncio.get_running_loop()

    async def call():
        connection.send(b"ping")
        return await loop.sock_recv(connection, 4)

    return Trial(call, b"ping".__eq__)


async def create_checkpoint_trial(environment, box, workspace):
    return Trial(lambda: _write_then_call(box, box.checkpoint), bool)


async def create_diff_trial(environment, box, workspace):
    await maybe_await(box.checkpoint())
    return Trial(lambda: _write_then_call(box, box.diff), lambda patch: "changing" in patch)


async def create_restore_trial(environment, box, workspace):
    await maybe_await(box.fs.write_text("changing", "saved"))
    restore_checkpoint = partial(box.restore, await maybe_await(box.checkpoint()))
    return Trial(
        lambda: _write_then_call(box, restore_checkpoint),
        lambda _: (workspace / "changing").read_text() == "saved",
    )


async def create_sync_trial(environment, box, workspace):
    async def call():
        await _write_then_call(box, box.sync)
        return await maybe_await(box.fs.read_text("changing"))

    return Trial(call, lambda content: (workspace / "changing").read_text() == content)


async def _write_then_call(box, action):
    await maybe_await(box.fs.write_text("changing", str(next(_unique_ids))))
    return await maybe_await(action())


FEATURES = [
    ("stat", "stat", create_stat_trial),
    ("read-whole/small", "read all of 4 KiB", partial(create_read_trial, "small")),
    ("read-whole/large", "read all of 8 MiB", partial(create_read_trial, "large")),
    ("names", "mkdir, move and remove", create_entries_trial),
    ("stdin/small", "4 KiB through `cat`", partial(create_stdin_trial, 4 * KIB)),
    ("stdin/large", "8 MiB through `cat`", partial(create_stdin_trial, 8 * MIB)),
    ("job", "start a job and kill it", create_job_trial),
    ("pty/small", "a key through a PTY and back", create_keystroke_trial),
    ("pty/large", "8 MiB from a PTY", create_terminal_output_trial),
    ("redaction/small", "`bash` tool, a secret in 4 KiB", partial(create_redaction_trial, "small")),
    ("redaction/large", "`bash` tool, a secret in 8 MiB", partial(create_redaction_trial, "large")),
    ("plugin/small", "a confined plugin's tool reads 4 KiB", partial(create_plugin_trial, "small")),
    ("plugin/large", "a confined plugin's tool reads 8 MiB", partial(create_plugin_trial, "large")),
    ("proxy/small", "`curl` 4 KiB through the proxy", partial(create_proxy_trial, 4 * KIB)),
    ("proxy/large", "`curl` 64 MiB through the proxy", partial(create_proxy_trial, 64 * MIB)),
    ("port", "round trip through a forwarded port", create_port_forwarding_trial),
    ("download", "download 2,000 small files", create_download_trial),
]
WORKSPACE_FEATURES = [
    ("checkpoint", "write, then checkpoint", create_checkpoint_trial),
    ("diff", "write, then diff", create_diff_trial),
    ("restore", "write, then restore", create_restore_trial),
    ("sync", "write, then sync over SSH", create_sync_trial),
]


async def measure_features(environment):
    rows = [row for row in FEATURES if environment.is_selected(f"features/{row[0]}")]
    if not rows:
        return
    workspace = environment.make_directory("others")
    (workspace / "small").write_text(generate_text(4 * KIB))
    (workspace / "large").write_text(generate_text(8 * MIB))
    os.environ["BENCHMARK_SECRET"] = SECRET
    config = environment.build_config("local", workspace)
    config["policy"] = {"allow": {"hosts": [f"127.0.0.1:{environment.web_port}"]}}
    config["plugins"] = ["files", {"use": "shell", "secrets": ["BENCHMARK_SECRET"]}]
    config["plugins"].append({"use": str(Path(__file__).with_name("plugin"))})
    async with AsyncExitStack() as stack:
        boxes = await open_async_and_sync(stack, config)
        for name, title, create_trial in rows:
            trials = {
                interface: await create_trial(environment, box, workspace)
                for interface, box in boxes.items()
            }
            yield Feature(
                f"features/{name}", title, await measure_interleaved(trials, SECONDS_PER_TRIAL)
            )


async def measure_workspace_features(environment):
    """Each interface has its own workspace, so that it does not sync the other's changes."""
    for (name, title, create_trial), count in itertools.product(WORKSPACE_FEATURES, (50, 2000)):
        if not environment.is_selected(
            name := f"features/{name}/{'small' if count == 50 else 'large'}"
        ):
            continue
        async with AsyncExitStack() as stack:
            trials = {}
            for interface, opener in OPENERS.items():
                workspace = environment.temporary_directory / f"whole-tree/{interface}-{count}"
                if not workspace.exists():
                    shutil.copytree(
                        environment.small_files / ("0" if count == 50 else ""), workspace
                    )
                config = environment.build_config("local", workspace)
                if create_trial is create_sync_trial:
                    config["provider"] = environment.sshd.build_provider_config()
                trials[interface] = await create_trial(
                    environment, await opener(stack, config), workspace
                )
            yield Feature(
                name,
                f"{title}, {count:,} files",
                await measure_interleaved(trials, SECONDS_PER_TRIAL),
            )
