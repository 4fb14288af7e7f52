"""Rules, approval and audit through a real sandbox, on each provider."""

import subprocess

import pytest

import seamkit
from seamkit.policies.audit import reader


def write_files(workspace, files):
    for name, text in files.items():
        (workspace / name).parent.mkdir(parents=True, exist_ok=True)
        (workspace / name).write_text(text)


async def get_denying_rule(call):
    with pytest.raises(seamkit.Denied) as error_info:
        await call
    return error_info.value.rule


async def test_a_denied_command_runs_no_part_of_its_line(config):
    async with seamkit.open({**config, "policy": {"deny": {"commands": ["touch"]}}}) as box:
        for line in ("true && touch m", "echo m | xargs touch", 'echo "$(touch m)"'):
            result = await box.tools.call("bash", {"command": f"echo > ran; {line}"})
            assert result.rule == "deny.commands touch"
            assert result.text.startswith("Denied: run echo")
        assert (
            await get_denying_rule(box.subprocess.run(["env", "touch", "m"]))
            == "deny.commands touch"
        )
        assert await get_denying_rule(box.shell.start("touch m")) == "deny.commands touch"
        assert await box.fs.list() == []
        assert (await box.shell.run("echo touch")).stdout == b"touch\n"


async def test_a_search_returns_nothing_of_an_env_file(config, workspace):
    write_files(workspace, {".env": "KEY=canary\n", "a.js": "process.env.KEY\n"})
    async with seamkit.open(config) as box:
        assert await get_denying_rule(box.fs.read_text(".env")) == "env-files"
        assert [match.path for match in await box.fs.grep("KEY")] == ["a.js"]
        assert b"canary" not in (await box.shell.run("grep -r KEY .")).stdout
        assert "a.js" in (await box.tools.call("grep", {"pattern": "process.env"})).text


async def test_the_kernel_denies_a_path_to_commands_sessions_and_jobs(config, workspace):
    write_files(workspace, {"a/key.txt": "canary", "a/other.txt": ""})
    async with seamkit.open({**config, "policy": {"deny": {"read": ["**/key.txt"]}}}) as box:
        async with box.shell.session() as session:
            results = [
                await box.subprocess.run(["cat", "a/key.txt"]),
                await session.run("cat a/key.txt"),
                await (await box.shell.start("cat a/key.txt")).wait(),
            ]
        assert all(result.exit_code and b"canary" not in result.stdout for result in results)


async def test_a_deny_on_a_host_path_covers_every_path_to_the_file(config, workspace):
    write_files(workspace, {"vault/a": "canary", "vault2/a": "open", "src/b": ""})
    policy = {"deny": {"read": [str(workspace / "vault")]}}
    async with seamkit.open({**config, "policy": policy}) as box:
        await box.shell.run("ln -s vault link")
        for path in ("vault/a", "./src/../vault/a", "/workspace/vault/a", "link/a"):
            assert await get_denying_rule(box.fs.read_text(path)) == f"deny.read {workspace}/vault"
        assert (await box.shell.run("cat vault/a vault2/a")).stdout == b"open"


async def test_git_hooks_and_config_of_a_copy_do_not_reach_the_host(config, workspace):
    subprocess.run(["git", "init", "-q"], cwd=workspace, check=True)
    original_config = (workspace / ".git/config").read_text()
    async with seamkit.open(config) as box:
        await box.fs.write_text(".git/hooks/pre-push", "x")
        await box.fs.write_text(".git/config", original_config + "[core]\npager = canary\n")
        await box.fs.write_text("tree/.git", "x")
    assert (workspace / ".git/config").read_text() == original_config
    assert not (workspace / ".git/hooks/pre-push").exists()
    assert not (workspace / "tree/.git").exists()


@pytest.mark.parametrize("provider", ["local", "docker", "busybox"], indirect=True)
async def test_mounted_git_hooks_and_config_cannot_be_written(config, provider, workspace):
    subprocess.run(["git", "init", "-q"], cwd=workspace, check=True)
    async with seamkit.open(config | {"provider": provider | {"mount": True}}) as box:
        for path in (".git/hooks/pre-push", ".git/config", "tree/.git"):
            assert await get_denying_rule(box.fs.write_text(path, "x")) == "git-hooks"
        assert await get_denying_rule(box.fs.move(".git", "other")) == "git-hooks"
        await box.fs.write_text("config/app.yml", "x")


async def test_only_a_failure_caused_by_a_rule_gets_a_notice(config, workspace):
    write_files(workspace, {"uv.lock": "", "read-only": ""})
    (workspace / "read-only").chmod(0o444)
    async with seamkit.open({**config, "policy": {"deny": {"write": ["*.lock"]}}}) as box:
        assert "deny.write *.lock" in str((await box.shell.run("echo x > uv.lock")).notes)
        for line in ("echo x > read-only", "cat missing"):
            result = await box.shell.run(line)
            assert result.exit_code
            assert not result.notes


async def test_an_ask_path_is_writable_by_an_approved_call_and_never_by_a_process(
    config, workspace
):
    write_files(workspace, {"plan.md": "old"})
    questions = []

    async def approve(question):
        questions.append(question.text)
        return True

    arguments = {"path": "plan.md", "old": "old", "new": "new"}
    async with seamkit.open({**config, "policy": {"ask": {"write": ["plan.md"]}}}) as box:
        await box.tools.call("read", {"path": "plan.md"})
        assert (await box.tools.call("edit", arguments)).rule == "ask.write plan.md"
        assert not (await box.tools.call("edit", arguments, approver=approve)).is_error
        assert questions == ["files: write plan.md"]
        assert (await box.shell.run("echo x > plan.md")).exit_code
        assert await box.fs.read_text("plan.md") == "new"
    assert (workspace / "plan.md").read_text() == "new"


async def test_a_custom_guard_receives_the_real_path(config):
    def deny_notes(request):
        if isinstance(request, seamkit.FileRequest) and request.path.endswith("/notes"):
            return "Notes are private."
        return None

    async with seamkit.open(config, guards=[deny_notes]) as box:
        await box.shell.run("echo canary > notes; ln -s notes link")
        assert await get_denying_rule(box.fs.read_text("link")) == "deny_notes"


async def test_a_secret_reaches_its_plugin_and_no_result_or_log(config, tmp_path, monkeypatch):
    monkeypatch.setenv("CANARY_KEY", "hunter2-hunter3")
    log_path = tmp_path / "audit.jsonl"
    plugins = ["files", {"use": "shell", "secrets": ["CANARY_KEY"]}]
    async with seamkit.open({**config, "plugins": plugins, "audit": str(log_path)}) as box:
        assert b"CANARY_KEY" not in (await box.shell.run("env")).stdout
        line = "echo $CANARY_KEY; : hunter2-hunter3"
        assert "[redacted CANARY_KEY]" in (await box.tools.call("bash", {"command": line})).text
        await box.tools.call("write", {"path": "a", "content": "CONTENT"})
        await box.tools.call("read", {"path": ".env"})
    assert "hunter" not in log_path.read_text()
    assert "CONTENT" not in log_path.read_text()
    logged_calls = {
        (record["plugin"], record["kind"], record["decision"], record["rule"])
        for record in reader.read_records(log_path)
    }
    assert logged_calls >= {
        ("shell", "command", "allowed", ""),
        ("files", "write", "allowed", ""),
        ("files", "read", "denied", "env-files"),
    }


async def test_a_copy_cannot_change_the_hosts_config_or_log(workspace):
    write_files(workspace, {"s.yaml": "workspace: .\naudit: logs/audit.jsonl\n"})
    async with seamkit.open(workspace / "s.yaml") as box:
        assert await get_denying_rule(box.fs.write_text("s.yaml", "")) == "own-config"
        assert await get_denying_rule(box.fs.read_text("logs/audit.jsonl")) == "own-config"
        for line in ("echo >> s.yaml", "cat logs/audit.jsonl"):
            assert (await box.shell.run(line)).exit_code, line
        await box.shell.run("mv logs x; mkdir logs; echo x > logs/audit.jsonl")
        await box.shell.run("rm -r logs")
    records = reader.read_records(workspace / "logs/audit.jsonl")
    assert len([record for record in records if record["kind"] != "sync"]) == 6


async def test_a_config_and_a_log_in_a_mounted_workspace_are_protected(workspace):
    config_text = "workspace: .\naudit: logs/audit.jsonl\nprovider: {type: local, mount: true}\n"
    write_files(workspace, {"s.yaml": config_text})
    async with seamkit.open(workspace / "s.yaml") as box:
        assert await get_denying_rule(box.fs.write_text("s.yaml", "")) == "own-config"
        assert await get_denying_rule(box.fs.read_text("logs/audit.jsonl")) == "own-config"
        for line in ("echo >> s.yaml", "cat logs/audit.jsonl", "mv logs x", "rm logs/*"):
            assert (await box.shell.run(line)).exit_code, line
    assert len(list(reader.read_records(workspace / "logs/audit.jsonl"))) == 6


@pytest.mark.parametrize(
    ("mount", "destination", "expected_rule"),
    [(True, ".env", "env-files"), (False, "a.lock", "deny.write *.lock")],
)
async def test_the_approver_is_not_called_for_a_move_to_a_denied_path(
    workspace, mount, destination, expected_rule
):
    write_files(workspace, {"plan.md": ""})
    questions = []
    config = {
        "workspace": str(workspace),
        "provider": {"type": "local", "mount": mount},
        "policy": {"ask": {"write": ["plan.md"]}, "deny": {"write": ["*.lock"]}},
    }
    async with seamkit.open(config, approver=questions.append) as box:
        assert await get_denying_rule(box.fs.move("plan.md", destination)) == expected_rule
    assert not questions


async def test_a_search_of_an_approved_directory_finds_its_files(config, workspace):
    write_files(workspace, {"private/a": "canary"})
    questions, config = [], {**config, "policy": {"ask": {"read": ["private/"]}}}
    async with seamkit.open(
        config, approver=lambda question: not questions.append(question)
    ) as box:
        assert [match.path for match in await box.fs.grep("canary", "private")] == ["private/a"]
    assert len(questions) == 1


async def test_the_file_tools_redact_each_line_and_truncated_fragment_of_a_secret(
    workspace, monkeypatch
):
    monkeypatch.setenv(
        "PEM", key := "-----BEGIN-----\ncanary-line-one\ncanary-line-two\n-----END\n"
    )
    monkeypatch.setenv("TOKEN", token := "canary-" + "0123456789" * 4)
    write_files(
        workspace,
        {"key": key, "long": "".join(f"{'x' * padding}{token}\n" for padding in (280, 1980))},
    )
    plugins = ["files", {"use": "shell", "secrets": ["PEM", "TOKEN"]}]
    async with seamkit.open({"workspace": str(workspace), "plugins": plugins}) as box:
        for path in ("key", "long"):
            for tool, extra_arguments in (("read", {}), ("grep", {"pattern": "^[xc]"})):
                text = (await box.tools.call(tool, {"path": path, **extra_arguments})).text
                assert "[redacted" in text and "canary" not in text


async def test_a_secret_is_not_overwritten_by_its_label(workspace, monkeypatch):
    monkeypatch.setenv("TOKEN", "canary-token")
    write_files(workspace, {"a": "key=canary-token\nold\n"})
    (workspace / "link").symlink_to("a")
    plugins, redacted_text = (
        ["files", {"use": "shell", "secrets": ["TOKEN"]}],
        "key=[redacted TOKEN]\n",
    )
    async with seamkit.open({"workspace": str(workspace), "plugins": plugins}) as box:
        result = await box.tools.call("write", {"path": "link", "content": redacted_text})
        assert result.is_error and "holds a secret" in result.text
        assert (workspace / "a").read_text() == "key=canary-token\nold\n"
        for path, text in (
            ("b", redacted_text),
            ("b", redacted_text),
            ("a", redacted_text + "canary-token"),
            ("a", ""),
        ):
            await box.fs.write_text(path, text)
            assert (workspace / path).read_text() == text


async def test_a_probable_typo_in_a_rule_logs_a_warning(workspace, caplog):
    write_files(workspace, {"canary-vault/a": ""})
    deny = {"tools": ["Bash", "shell", "delegate", "write"], "read": ["/canary-vault/", "/tmp/a"]}
    async with seamkit.open({"workspace": str(workspace), "policy": {"deny": deny}}):
        typo_warning, plugin_warning, path_warning = caplog.messages
    assert "Did you mean bash?" in typo_warning and "is a plugin" in plugin_warning
    assert path_warning.endswith("write ./canary-vault/")


async def test_an_ask_rule_on_a_host_that_is_not_allowed_logs_a_warning(workspace, caplog):
    ask_hosts = ["*", "x.a.test", "1.2.3.4", "b.test"]
    policy = {"allow": {"hosts": ["*.a.test"]}, "ask": {"hosts": ask_hosts}}
    async with seamkit.open({"workspace": str(workspace), "policy": policy}):
        [warning] = caplog.messages
    assert "ask.hosts b.test will never ask" in warning


async def test_a_call_whose_end_was_never_logged_shows_as_unfinished(workspace, tmp_path):
    log_path, snapshot_path = tmp_path / "audit.jsonl", tmp_path / "killed.jsonl"

    @seamkit.tool
    async def snapshot(ctx):
        snapshot_path.write_bytes(log_path.read_bytes())

    config = {"workspace": str(workspace), "audit": str(log_path)}
    async with seamkit.open(config) as box:
        await box.shell.run("true")
        await box.tools.call(snapshot)
    assert [record["outcome"] for record in reader.read_records(snapshot_path)] == [
        "exit 0",
        "unfinished",
    ]
    assert [record["outcome"] for record in reader.read_records(log_path)] == ["exit 0", "ok"]


async def test_a_tree_is_removed_only_if_every_ask_member_is_approved(config, workspace):
    write_files(workspace, {"d/a.lock": "", "d/b.lock": "", "d/c": ""})
    answers, config = [True, False, True, True], config | {"policy": {"ask": {"write": ["*.lock"]}}}
    async with seamkit.open(config, approver=lambda question: answers.pop(0)) as box:
        assert await get_denying_rule(box.fs.remove("d", recursive=True)) == "ask.write *.lock"
        assert len(await box.fs.list("d")) == 3
        await box.fs.remove("d", recursive=True)
    assert not answers and not (workspace / "d").exists()
