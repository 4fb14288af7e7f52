"""For random trees and rules, the guards and the kernel make the same decision for every path."""

import random
import shlex

import pytest

from seamkit.capabilities.errors import Denied
from tests.support.commands import run_successfully
from tests.support.masks import any_target

__all__ = ["any_target"]

DIRECTORIES = ["a", "b", "key", "my dir", ".env", "é", "x.lock"]
FILES = ["f", "key", "key.txt", "x.lock", ".env", ".env.local", ".env.example", "[a]", "l\nm", "a"]
WILDCARDS = ["*", "**", "*.lock", "key*", "?", "[a-f]", "*.txt", ".env*"]


def generate_tree(rng, directory="", depth=3):
    subdirectories = rng.sample(DIRECTORIES, rng.randint(1, 3)) if depth else []
    files = [directory + name for name in rng.sample(FILES, 3) if name not in subdirectories]
    for subdirectory in subdirectories:
        files += generate_tree(rng, f"{directory}{subdirectory}/", depth - 1)
    return files


def generate_pattern(rng, files):
    """Return part of an existing path with random wildcards, so that most patterns match."""
    names = rng.choice(files).replace("[", r"\[").replace("\n", "?").split("/")
    start = rng.choice([0, 0, rng.randrange(len(names))])
    names = names[start : rng.randint(start + 1, len(names))]
    names = [rng.choice(WILDCARDS) if rng.random() < 0.3 else name for name in names]
    if set(names) <= {"*", "**"}:
        return generate_pattern(rng, files)
    return rng.choice(["", "", "**/"]) + "/".join(names) + rng.choice(["", "", "", "/"])


def generate_policy(rng, files):
    def generate_patterns(max_count):
        return [generate_pattern(rng, files) for _ in range(rng.randint(1, max_count))]

    policy = {
        "deny": {"read": generate_patterns(2), "write": generate_patterns(3)},
        "ask": {"write": generate_patterns(1)},
    }
    if rng.random() < 0.3:
        top_directories = sorted({path.partition("/")[0] for path in files if "/" in path})
        policy["allow"] = {"write": [rng.choice(top_directories)]}
    return policy


async def is_allowed_by_guards(call):
    """Any other error means that the kernel denied what the guards allowed, and fails the test."""
    try:
        await call
    except Denied:
        return False
    return True


async def get_kernel_decisions(box, command, paths):
    script = f"for p in {shlex.join(paths)}; do ({command}) >/dev/null 2>&1; echo $?; done"
    return [status == b"0" for status in (await run_successfully(box, script)).stdout.split()]


@pytest.mark.parametrize("seed", range(3))
async def test_the_guards_and_the_kernel_agree(any_target, seed, request):
    rng = random.Random(request.node.name)
    files = generate_tree(rng)
    policy = generate_policy(rng, files)
    quoted_files = shlex.join(files)
    any_target.run_on_host(
        f'for p in {quoted_files}; do mkdir -p "$(dirname "$p")"; echo text > "$p"; done'
    )
    async with any_target.open_sandbox(**policy) as box:
        kernel_decisions = zip(
            await get_kernel_decisions(box, 'cat "$p"', files),
            await get_kernel_decisions(box, 'echo new > "$p"', files),
            strict=True,
        )
        guard_decisions = [
            (
                await is_allowed_by_guards(box.fs.read_text(p)),
                await is_allowed_by_guards(box.fs.write_text(p, "")),
            )
            for p in files
        ]
    expected = dict(zip(files, guard_decisions, strict=True))
    assert dict(zip(files, kernel_decisions, strict=True)) == expected, policy
