"""Files stored by 0.1.0 open without data loss. `generate_fixtures.py` wrote v1.json with it."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import seamkit
from seamkit.agent import Agent, read_log, requests
from seamkit.llm import Scripted
from tests.compatibility.generate_fixtures import PROVIDERS

FIXTURE_TEXT = Path(__file__).with_name("v1.json").read_text()


def write_tree(directory, tree):
    directory.mkdir(exist_ok=True)
    for name, text in tree.items():
        if text is None:
            (directory / name).mkdir()
        else:
            (directory / name).write_text(text)


def parse_lines(text):
    return [json.loads(line) for line in text.splitlines()]


def run_cli(*arguments):
    return subprocess.check_output([sys.executable, "-m", "seamkit", *arguments], text=True)


@pytest.fixture
def stored(workspace, monkeypatch):
    """The fixture, unpacked under `workspace`, with new ids so that tests can run in parallel."""
    text = FIXTURE_TEXT.replace("$ROOT", str(workspace))
    for sandbox in json.loads(FIXTURE_TEXT)["sandboxes"].values():
        text = text.replace(sandbox["ref"]["id"], os.urandom(8).hex())
    fixture = json.loads(text)
    write_tree(workspace, fixture["host_files"])
    monkeypatch.setenv("SEAMKIT_STATE_DIR", str(workspace / "state"))
    sandboxes = fixture["sandboxes"].values()
    for sandbox in sandboxes:
        sandbox["directory"] = Path(f"/var/tmp/seamkit-{sandbox['ref']['id']}")
        write_tree(sandbox["directory"], sandbox["target_files"])
    yield fixture
    for sandbox in sandboxes:
        shutil.rmtree(sandbox["directory"], ignore_errors=True)


def attach(stored, provider_name):
    ref = stored["sandboxes"][provider_name]["ref"]
    config = {"workspace": ref["workspace"], "provider": PROVIDERS[provider_name]}
    return seamkit.open(config, attach=json.dumps(ref))


def test_an_audit_log_yields_every_finished_call(stored, workspace):
    records = list(seamkit.read_audit(workspace / "audit.jsonl"))
    lines = parse_lines(stored["host_files"]["audit.jsonl"])
    assert records == [line for line in lines if line["outcome"] != "unfinished"]
    assert [record["rule"] for record in records if record["decision"] == "denied"] == ["env-files"]


def test_the_cli_filters_an_audit_log(stored, workspace):
    (config := workspace / "seamkit.yaml").write_text("audit: audit.jsonl\n")
    (record,) = parse_lines(run_cli("log", "-c", config, "--denied", "--json"))
    assert record["target"] == f"{workspace}/agent/.env"


async def test_a_new_audit_record_has_the_same_fields_and_policy_hash(stored, workspace):
    path = workspace / "audit.jsonl"
    (old,) = [record for record in seamkit.read_audit(path) if record["decision"] == "denied"]
    async with seamkit.open({"workspace": workspace / "agent", "audit": path}) as box:
        await box.tools.call("read", {"path": ".env"})
    first, new = [record for record in seamkit.read_audit(path) if record["decision"] == "denied"]
    assert first == old
    assert new == old | {key: new[key] for key in ("time", "ms", "sandbox", "home")}


def test_a_session_log_rebuilds_the_prompts_that_were_sent(stored, workspace):
    entries = list(read_log(workspace / "session.jsonl"))
    assert entries == parse_lines(stored["host_files"]["session.jsonl"])
    prompts = [[message.content for message in prompt.messages] for prompt in requests(entries)]
    assert len(prompts) == 4
    assert prompts == stored["prompts"]


async def test_a_session_resumes_with_its_history_and_verify_command(stored, workspace):
    model = Scripted(["Checked."])
    async with seamkit.open({"workspace": workspace / "agent", "llm": {"default": model}}) as box:
        with Agent(box, workspace / "session.jsonl") as agent:
            result = await agent.run("Check it.")
    assert result.status == "verified"
    texts = [message.content for message in model.prompts[0].messages]
    assert texts == [*stored["prompts"][-1], "Done now.", "Check it."]


def test_a_session_log_renders_as_a_report(stored, workspace):
    run_cli("log", "--html", workspace / "session.jsonl", "-o", workspace / "report.html")
    assert "Write grüße.txt." in (workspace / "report.html").read_text()


@pytest.mark.parametrize("provider_name", PROVIDERS)
async def test_a_ref_attaches_to_the_same_files(stored, provider_name):
    async with attach(stored, provider_name) as box:
        result = await box.shell.run("cat edited.txt ~/home.txt")
        assert result.stdout == b"changed\nprivate\n"
        await box.destroy()
    assert not stored["sandboxes"][provider_name]["directory"].exists()


@pytest.mark.parametrize("provider_name", PROVIDERS)
async def test_a_checkpoint_diffs_and_restores(stored, provider_name, workspace):
    async with attach(stored, provider_name) as box:
        assert "-original\n+changed\n" in await box.diff()
        await box.restore(stored["sandboxes"][provider_name]["checkpoint"])
    assert (workspace / provider_name / "edited.txt").read_text() == "original\n"


async def test_sync_state_is_the_base_of_the_next_merge(stored, workspace):
    """Without the stored base, the edit would be a conflict and the deleted file would return."""
    host_workspace = workspace / "command"
    copy = stored["sandboxes"]["command"]["directory"] / "workspace"
    (host_workspace / "deleted.txt").unlink()
    (copy / "edited.txt").write_text("changed again\n")
    async with attach(stored, "command") as box:
        assert not await box.fs.exists("deleted.txt")
    files = {path.name: path.read_text() for path in host_workspace.iterdir()}
    assert files == {"edited.txt": "changed again\n", "unchanged.txt": "original\n"}
    assert not list(workspace.glob("state/workspaces/*/conflicts/**/*.txt"))
