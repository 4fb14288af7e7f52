"""Write one sample of each stored format. Run it with the Python of the release to record:

    RELEASE/.venv/bin/python tests/compatibility/generate_fixtures.py tests/compatibility/v1.json

The output maps each path to a file's text, or to null for a directory. Existing fixtures never
change: they stand for what users have stored.
"""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import anyio

import seamkit
from seamkit.agent import Agent, Settings
from seamkit.llm import Scripted

PROVIDERS = {"local": {"type": "local"}, "command": {"type": "command", "argv": ["env"]}}


async def record_session(root):
    """Run an agent, and return the text of each message in each prompt that it sent."""
    write = {"tool": "write", "arguments": {"path": "grüße.txt", "content": "hello\n"}}
    denied_read = {"tool": "read", "arguments": {"path": ".env"}}
    model = Scripted(["Done.", denied_read, write, "Done now."])
    (workspace := root / "agent").mkdir()
    config = {"workspace": workspace, "llm": {"default": model}, "audit": root / "audit.jsonl"}
    async with seamkit.open(config) as box:
        with Agent(box, root / "session.jsonl", Settings(verify="test -s grüße.txt")) as agent:
            result = await agent.run("Write grüße.txt.")
    assert result.status == "verified"
    return [[message.content for message in prompt.messages] for prompt in model.prompts]


async def record_detached_sandbox(root, name):
    """Return the ref and the checkpoint id of a sandbox that is detached with changes."""
    (workspace := root / name).mkdir()
    for file_name in ("edited.txt", "deleted.txt", "unchanged.txt"):
        (workspace / file_name).write_text("original\n")
    box = await seamkit.start({"workspace": workspace, "provider": PROVIDERS[name]})
    checkpoint = await box.checkpoint()
    await box.shell.run("echo changed > edited.txt; echo private > ~/home.txt")
    return await box.detach(), checkpoint


def read_tree(directory):
    tree = {}
    for path in sorted(directory.rglob("*")):
        if path.is_dir() or path.is_file():
            tree[str(path.relative_to(directory))] = path.read_text() if path.is_file() else None
    return tree


async def main(output_path):
    with tempfile.TemporaryDirectory(prefix="fixture-", dir="/var/tmp") as directory:
        root = Path(directory).resolve()
        os.environ["SEAMKIT_STATE_DIR"] = str(root / "state")
        os.environ["SEAMKIT_USER_CONFIG"] = str(root / "absent.yaml")
        os.environ["GIT_CONFIG_GLOBAL"] = os.environ["GIT_CONFIG_SYSTEM"] = os.devnull
        os.environ["HOME"] = str(root / "home")
        os.chdir(root)
        prompts = await record_session(root)
        sandboxes = {}
        for name in PROVIDERS:
            ref, checkpoint = await record_detached_sandbox(root, name)
            target_directory = Path(f"/var/tmp/seamkit-{ref['id']}")
            files = read_tree(target_directory)
            shutil.rmtree(target_directory)
            sandboxes[name] = {"ref": ref, "checkpoint": checkpoint, "target_files": files}
        fixture = {"host_files": read_tree(root), "prompts": prompts, "sandboxes": sandboxes}
        text = json.dumps(fixture, indent=1)
    output_path.write_text(text.replace(str(root), "$ROOT") + "\n")


if __name__ == "__main__":
    anyio.run(main, Path(sys.argv[1]).absolute())
