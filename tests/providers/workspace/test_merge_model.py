"""Seeded random changes on both sides: change sets must give the result of a full rescan."""

import os
import random
import shutil
from pathlib import Path

import pytest

from seamkit.providers.portable.change_set import ChangeSet
from tests.support.merging import EVERYTHING, ReplicaPair, read_tree

PATHS = ["a", "b", "d", "e", "a/x", "d/x", "d/y", "e/x", "d/x/z", "d/x/w"]
OPERATIONS = ["write"] * 4 + ["remove", "rename", "rename", "mkdir", "symlink", "chmod", "touch"]
ROUND_COUNT = 12


def is_directory(path):
    return path.is_dir() and not path.is_symlink()


def remove_path(root, path, changes):
    if is_directory(root / path):
        shutil.rmtree(root / path)
        changes.subtrees.add(path)
    else:
        (root / path).unlink(missing_ok=True)
    changes.entries.add(path)


def create_parents(root, path, changes):
    for parent in map(str, reversed(Path(path).parents[:-1])):
        if not is_directory(root / parent):
            remove_path(root, parent, changes)
            (root / parent).mkdir()
            changes.subtrees.add(parent)


def apply_operation(root, operation, path, destination, number, changes):
    """Change the tree, and add the least that a watcher must report to `changes`."""
    create_parents(root, path, changes)
    target = root / path
    changes.entries.add(path)
    if operation == "write":
        if target.is_symlink() or target.is_dir():
            remove_path(root, path, changes)
        target.write_text(f"{number:05}")
        os.utime(target, (1, 1))  # With the fixed size, only the content differs.
    elif operation in ("remove", "mkdir", "symlink"):
        remove_path(root, path, changes)
        if operation == "mkdir":
            target.mkdir()
            changes.subtrees.add(path)
        elif operation == "symlink":
            target.symlink_to(f"missing-{number}")
    elif operation == "rename" and os.path.lexists(target):
        moved_path = target.rename(root.parent / "moving")
        create_parents(root, destination, changes)
        remove_path(root, destination, changes)
        if is_directory(moved_path.rename(root / destination)):
            changes.subtrees.update((path, destination))
    elif operation == "chmod" and target.exists():
        target.chmod((0o700, 0o750, 0o755)[number % 3])
    elif operation == "touch" and target.is_file():
        os.utime(target, (number, number))


def read_contents(root):
    return {value[1] for value in read_tree(root).values() if len(value) == 3}


async def run_script(directory, seed, mode):
    """Return the host's tree and the conflicts after each round."""
    generator, noise = random.Random(seed), random.Random(seed + 1)
    pair, results = ReplicaPair(directory), []
    for number, path in enumerate(("b", "d/y", "d/x/z")):
        apply_operation(pair.host, "write", path, "", number, ChangeSet())
    await pair.initialize()
    for round_index in range(1, ROUND_COUNT + 1):
        changes = {pair.host: ChangeSet(), pair.sandbox: ChangeSet()}
        old_contents = read_contents(pair.host)
        for index in range(generator.randint(1, 5)):
            root = generator.choice(list(changes))
            arguments = generator.choice(OPERATIONS), *generator.choices(PATHS, k=2)
            apply_operation(root, *arguments, round_index * 10 + index, changes[root])
        for root, change_set in changes.items():
            if mode == "over-approximate":
                change_set.update(ChangeSet(noise.sample(PATHS, 3), noise.sample(PATHS, 2)))
            elif mode == "rescan":
                changes[root] = EVERYTHING
        host_contents, sandbox_contents = read_contents(pair.host), read_contents(pair.sandbox)
        deleted_contents = old_contents - (host_contents & sandbox_contents)
        report = await pair.pull(changes[pair.sandbox])
        await pair.push(changes[pair.host])
        tree = read_tree(pair.host)
        assert tree == read_tree(pair.sandbox), f"{mode}, round {round_index}"
        surviving_contents = read_contents(pair.host) | read_contents(pair.state)
        assert (host_contents | sandbox_contents) - deleted_contents <= surviving_contents
        assert sorted(pair.journal.list_descendants("")) == sorted(tree)
        results.append((tree, sorted(conflict.path for conflict in report.conflicts)))
    pair.replica.calls.clear()
    await pair.pull()
    await pair.push()
    assert not {"apply_changes", "open_archive"} & set(pair.replica.calls)
    assert read_tree(pair.host) == results[-1][0]
    return results


@pytest.mark.parametrize("seed", range(32))
async def test_change_sets_give_the_result_of_a_full_rescan(tmp_path, seed):
    expected_results = await run_script(tmp_path / "rescan", seed, "rescan")
    for mode in ("exact", "over-approximate"):
        assert await run_script(tmp_path / mode, seed, mode) == expected_results
