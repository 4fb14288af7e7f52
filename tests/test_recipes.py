"""The demo, and the example programs that docs/recipes.md links to."""

import json
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from fastapi.testclient import TestClient

import seamkit

EXAMPLES_DIRECTORY = Path(__file__).parent.parent / "examples"


@pytest.fixture
def image(docker_provider, monkeypatch, tmp_path):
    """Select the test daemon and image through the environment, and disable pulling."""
    (tmp_path / "user.yaml").write_text("provider: {type: docker, pull: never}\n")
    monkeypatch.setenv("SEAMKIT_USER_CONFIG", str(tmp_path / "user.yaml"))
    monkeypatch.setenv("DOCKER_HOST", docker_provider["host"])
    monkeypatch.setenv("IMAGE", docker_provider["image"])
    return docker_provider["image"]


async def test_the_evaluation_saves_a_patch_per_task_and_continues_after_an_error(
    image, tmp_path, workspace, capsys
):
    task = {"image": image, "directory": "/opt", "test": "touch artifact; grep 42 answer.txt"}
    overrides = {"a": {}, "b/1": {"test": "false"}, "c": {"directory": "/absent"}}
    tasks_path = tmp_path / "tasks.jsonl"
    tasks_path.write_text(
        "\n\n".join(json.dumps({"id": id, **task, **overrides[id]}) for id in overrides)
    )

    await runpy.run_path(str(EXAMPLES_DIRECTORY / "evaluate.py"))["main"](
        tasks_path, tmp_path / "patches"
    )

    passed_line, failed_line, error_line = sorted(capsys.readouterr().out.splitlines())
    assert (passed_line, failed_line) == ("a passed", "b/1 failed")
    assert (tmp_path / "patches/b%2F1.patch").exists()
    assert error_line.startswith("c error: /absent")
    subprocess.run(["git", "apply", tmp_path / "patches/a.patch"], cwd=workspace, check=True)
    assert {path.name: path.read_text() for path in workspace.iterdir()} == {"answer.txt": "42\n"}


def test_the_service_isolates_conversations_and_destroys_deleted_ones(image):
    service = runpy.run_path(str(EXAMPLES_DIRECTORY / "service.py"))
    with TestClient(service["app"]) as client:
        first_id, second_id = (client.post("/conversations").json() for _ in range(2))
        ref = service["conversations"][first_id].ref

        def run_bash(conversation_id, command):
            return client.post(
                f"/conversations/{conversation_id}/tools/bash", json={"command": command}
            )

        try:
            run_bash(first_id, "echo kept > note")
            assert run_bash(first_id, "cat note").json() == {"text": "kept", "is_error": False}
            assert run_bash(second_id, "cat note").json()["is_error"]
        finally:
            for conversation_id in first_id, second_id:
                client.delete(f"/conversations/{conversation_id}").raise_for_status()
        assert run_bash(first_id, "true").status_code == 404
    with pytest.raises(seamkit.SandboxLost), seamkit.open_sync(service["CONFIG"], attach=ref):
        pass


def run_demo(provider, config_path):
    config_path.write_text(json.dumps({"provider": provider}))
    argv = [sys.executable, EXAMPLES_DIRECTORY / "fix_a_test.py", config_path]
    completed = subprocess.run(argv, capture_output=True, text=True, timeout=100)
    assert completed.returncode == 0, completed.stderr
    return completed.stdout


def test_the_demo_prints_the_same_output_on_local_docker_and_ssh(
    local_provider, docker_provider, ssh_provider, tmp_path
):
    local_output = run_demo(local_provider, tmp_path / "local.yaml")
    lines = local_output.splitlines()
    assert "after:  OK" in lines
    assert sum(line.endswith(": refused") for line in lines) == 5
    assert lines[-1] == "on the host: return sum(prices) - discount"
    assert run_demo(docker_provider, tmp_path / "docker.yaml") == local_output
    assert run_demo(ssh_provider, tmp_path / "ssh.yaml") == local_output
