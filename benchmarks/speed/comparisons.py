"""The rows that have peers. Each operation creates one contender's trial in a workspace."""

import filecmp
import itertools
import json
import os
import re
import shutil
from contextlib import AsyncExitStack
from functools import partial

from benchmarks.speed.contenders import (
    AsyncSSH,
    Bwrap,
    DockerPy,
    Floor,
    Paramiko,
    PydanticAI,
    Ripgrep,
    SandboxRuntime,
    Seamkit,
    SweRex,
    run_program,
    write_sandbox_runtime_settings,
)
from benchmarks.speed.environment import KIB, MIB, SEAMKIT_EXECUTABLE, TOOLS, generate_text
from benchmarks.speed.measure import (
    SEAMKIT_NAME,
    Budget,
    Comparison,
    Trial,
    measure_added_memory,
    measure_interleaved,
)

TARGET_TITLES = {"docker": "Docker", "local": "Local", "ssh": "SSH", "ssh-50ms": "SSH at 50 ms"}
WITH_FLOOR = ("docker/write", "ssh/read", "ssh/write", "ssh-50ms/run", "ssh-50ms/write")
OUTPUT_SIZE = 100_000_000
PATTERN = r"def (aclose|cleanup)_?\w*\(self, "
_unique_ids = itertools.count()


def create_run_trial(environment, workspace, contender):
    return Trial(partial(contender.run, ["true"]), lambda result: result == (0, b""))


def create_concurrent_sleep_trial(environment, workspace, contender):
    call = partial(contender.run_concurrently, ["sleep", "0.1"], 64)
    return Trial(call, lambda results: results == [(0, b"")] * 64)


def create_session_trial(environment, workspace, contender):
    count = itertools.count(1)
    call = partial(contender.run_in_session, "echo $((++calls))")
    return Trial(call, lambda output: int(output) == next(count))


def create_read_trial(size, environment, workspace, contender):
    (workspace / "read.txt").write_bytes(data := generate_text(size).encode())
    return Trial(partial(contender.read, "read.txt"), lambda content: content == data)


def create_write_trial(size, environment, workspace, contender):
    """Overwrite an existing file with different content."""
    name, contents = (
        f"{next(_unique_ids)}.txt",
        [generate_text(size, seed).encode() for seed in (1, 2)],
    )

    async def call():
        contents.reverse()
        await contender.write(name, contents[0])

    return Trial(call, lambda _: (workspace / name).read_bytes() == contents[0])


def create_edit_trial(environment, workspace, contender):
    name, words, rest = (
        f"{next(_unique_ids)}.txt",
        [b"left\n", b"right\n"],
        generate_text(4 * KIB).encode(),
    )
    (workspace / name).write_bytes(words[1] + rest)

    async def call():
        words.reverse()
        await contender.edit(name, *words)

    return Trial(call, lambda _: (workspace / name).read_bytes() == words[1] + rest)


def create_upload_trial(environment, workspace, contender):
    source = environment.small_files
    names = [path.relative_to(source) for path in source.rglob("*.txt")]

    # Copies stay until the end: ext4 is slow to make files where many were just deleted.
    async def call():
        await contender.upload(source, name := f"copy-{next(_unique_ids)}")
        return workspace / name

    return Trial(call, lambda copy: filecmp.cmpfiles(source, copy, names, False)[0] == names)


def create_output_trial(environment, workspace, contender):
    """seamkit's result keeps the head and the tail, and counts the rest."""
    argv = ["head", "-c", str(OUTPUT_SIZE), "/dev/zero"]
    if contender.name != SEAMKIT_NAME:
        return Trial(partial(contender.run, argv), lambda result: len(result[1]) == OUTPUT_SIZE)
    call = partial(contender.box.subprocess.run, argv)
    return Trial(call, lambda result: len(result.stdout) + result.stdout_omitted == OUTPUT_SIZE)


def create_streamed_output_trial(environment, workspace, contender):
    if contender.name != SEAMKIT_NAME:
        return create_output_trial(environment, workspace, contender)
    return Trial(
        partial(stream_output, contender.box, OUTPUT_SIZE), lambda size: size == OUTPUT_SIZE
    )


async def stream_output(box, size):
    async with await box.subprocess.spawn(["head", "-c", str(size), "/dev/zero"]) as process:
        return sum([len(output.data) async for output in process.output()])


def create_grep_trial(directory, pattern, program, environment, workspace, contender):
    """Every match outside the ignored directory must be returned."""
    _, lines = run_program(["grep", "-rnE", "--exclude-dir=.venv", pattern, directory], workspace)
    expected = _parse_match_locations(lines.decode())
    assert expected
    if contender.name == SEAMKIT_NAME:
        call = partial(contender.box.tools.call, "grep", {"pattern": pattern, "path": directory})
        return Trial(call, lambda result: _parse_match_locations(result.text) == expected)
    call = partial(contender.run, [*program, pattern, directory])
    return Trial(call, lambda result: _parse_match_locations(result[1].decode()) >= expected)


def _parse_match_locations(output):
    return set(re.findall(r"^[^:\n]+:\d+:", output, re.MULTILINE))


def _list_rows():
    """Yield (name, title, operation, peers, goals)."""
    rex, sdk, ssh = [SweRex], [DockerPy], [Paramiko, AsyncSSH]
    by_exec = (DockerPy.name, PydanticAI.name)
    in_docker, local = [SweRex, DockerPy, PydanticAI], [Bwrap, SandboxRuntime]
    small = {
        "read": partial(create_read_trial, 4 * KIB),
        "write": partial(create_write_trial, 4 * KIB),
        "edit": create_edit_trial,
    }
    large = {
        "write": partial(create_write_trial, 64 * MIB),
        "read": partial(create_read_trial, 64 * MIB),
    }

    yield "docker/run", "run `true`", create_run_trial, in_docker, [(2, ()), (25, by_exec)]
    for verb, operation in small.items():
        goals = [(4, ()), *[(15, (DockerPy.name,))] * (verb == "read")]
        yield f"docker/{verb}", f"{verb} 4 KiB", operation, in_docker, goals
    yield (
        "docker/sleeps",
        "64 `sleep 0.1` at once",
        create_concurrent_sleep_trial,
        in_docker,
        [(8, ())],
    )
    yield "docker/upload", "upload 2,000 small files", create_upload_trial, rex + sdk, [(2, ())]
    for verb, operation in large.items():
        yield f"docker/{verb}-large", f"{verb} 64 MiB", operation, rex + sdk, [(1.3, ())]
    for target in ("docker", "local"):
        yield (
            f"{target}/session",
            "command in a shell session",
            create_session_trial,
            rex,
            [(40, ())],
        )
    goals = [(4, (Bwrap.name,)), (15, (SandboxRuntime.name,))]
    yield "local/run", "confined `true`", create_run_trial, local, goals
    yield "ssh/run", "run `true`", create_run_trial, ssh, [(1.5, ())]
    yield "ssh/read", "read 4 KiB", small["read"], ssh, [(2, ())]
    for verb in ("write", "edit"):
        yield f"ssh/{verb}", f"{verb} 4 KiB", small[verb], ssh, [(None, ())]
    yield "ssh-50ms/run", "run `true`", create_run_trial, ssh, [(2, ())]
    for verb, operation in small.items():
        yield f"ssh-50ms/{verb}", f"{verb} 4 KiB", operation, ssh, [(2, ())]

    yield "ssh-50ms/output", "100 MB of output", create_output_trial, ssh, [(1, ())]

    gnu_grep = ["grep", "-rnE"]
    for target, peers in {"docker": rex + sdk, "local": [Bwrap], "ssh": ssh}.items():
        for name, title, directory, pattern, goal in (
            ("grep", "`grep` for a word", "source", "getsockname", 1),
            ("grep-regex", "`grep` for a pattern", "source", PATTERN, 1),
            ("grep-ignored", "`grep`, most files ignored", "project", "getsockname", 5),
        ):
            operation = partial(create_grep_trial, directory, pattern, gnu_grep)
            yield f"{target}/{name}", title, operation, peers, [(goal, ())]
        output_peers = sdk if target == "docker" else peers  # SWE-ReX takes many seconds.
        yield f"{target}/output", "100 MB of output", create_output_trial, output_peers, [(1, ())]
        yield (
            f"{target}/output-all",
            "100 MB, all streamed",
            create_streamed_output_trial,
            output_peers,
            [(None, ())],
        )
    operation = partial(create_grep_trial, "source", "getsockname", ["rg", "-n", "--no-ignore"])
    yield "local/grep-ripgrep", "`grep` against ripgrep", operation, [Ripgrep], [(None, ())]


async def open_contender(contender_class, stack, environment, target, workspace):
    contender = contender_class()
    await contender.open(stack, environment, target, workspace)
    return contender


async def measure_operations(environment):
    rows = [row for row in _list_rows() if environment.is_selected(row[0])]
    for target, is_search in itertools.product(TARGET_TITLES, (False, True)):
        async with AsyncExitStack() as stack:
            opened = {}
            for name, title, operation, peers, goals in rows:
                if not name.startswith(target + "/") or ("grep" in name) != is_search:
                    continue
                workspace = (
                    environment.search_trees
                    if is_search
                    else environment.make_directory(f"races/{target}")
                )
                trials = {}
                peers = environment.select_peers(*peers, *[Floor] * (name in WITH_FLOOR))
                for contender_class in (Seamkit, *peers):
                    if contender_class not in opened:
                        opened[contender_class] = await open_contender(
                            contender_class, stack, environment, target, workspace
                        )
                    trials[contender_class.name] = operation(
                        environment, workspace, opened[contender_class]
                    )
                os.sync()
                yield Comparison(
                    name,
                    f"{TARGET_TITLES[target]}: {title}",
                    await measure_interleaved(trials),
                    goals,
                )
                if operation is create_output_trial:
                    yield await _measure_output_memory(name, TARGET_TITLES[target], trials)


async def _measure_output_memory(name, target_title, trials):
    added = {contender: await measure_added_memory(each) for contender, each in trials.items()}
    seamkit_memory = added.pop(SEAMKIT_NAME)
    detail = ", ".join(f"{contender} {size:.0f} MiB" for contender, size in added.items())
    return Budget(
        name, f"{target_title}: memory for 100 MB of output", seamkit_memory, 40, "MiB", detail
    )


async def measure_open(environment):
    if not environment.is_selected("docker/open"):
        return

    async def open_and_run(contender_class):
        stack = AsyncExitStack()
        contender = await open_contender(
            contender_class, stack, environment, "docker", environment.make_directory("opening")
        )
        return stack, await contender.run(["echo", "up"])

    trials = {
        contender_class.name: Trial(
            partial(open_and_run, contender_class),
            lambda opened: opened[1] == (0, b"up\n"),
            lambda opened: opened[0].aclose(),
        )
        for contender_class in (Seamkit, *environment.select_peers(PydanticAI, DockerPy))
    }
    goals = [(1.2, (PydanticAI.name,)), (None, (DockerPy.name,))]
    yield Comparison(
        "docker/open",
        "Docker: open, to the first result",
        await measure_interleaved(trials, 3),
        goals,
    )


async def measure_cli(environment):
    workspace, config = (
        environment.make_directory("whole-process"),
        environment.make_directory("configs") / "exec.yaml",
    )
    config.write_text(
        json.dumps({"workspace": str(workspace), "policy": {"deny": {"read": ["keys/"]}}})
    )
    srt = [shutil.which("srt", path=TOOLS / "node/node_modules/.bin")]
    srt += ["--settings", write_sandbox_runtime_settings(environment)]

    def create_process_trial(*argv):
        async def call():
            return run_program([*argv, "true"], workspace)

        return Trial(call, lambda result: result == (0, b""))

    for name, title, options, goal in (
        ("local/exec", "`seamkit exec -- true`, whole process", [], 1),
        ("local/exec-config", "`seamkit exec` with a config file", ["-c", config], None),
    ):
        if environment.is_selected(name):
            trials = {
                SEAMKIT_NAME: create_process_trial(SEAMKIT_EXECUTABLE, "exec", *options, "--"),
            }
            if environment.include_peers:
                trials[SandboxRuntime.name] = create_process_trial(*srt)
            yield Comparison(
                name, f"Local: {title}", await measure_interleaved(trials, 3), [(goal, ())]
            )
