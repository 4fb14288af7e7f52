import json
import multiprocessing
import os
import signal
import subprocess
import sys

import pytest
from click.testing import CliRunner

from seamkit.capabilities.errors import ConfigError, EditMismatch
from seamkit.capabilities.guards import HostRequest, ToolRequest
from seamkit.cli import main
from seamkit.policies.audit import reader as audit_reader
from seamkit.policies.audit.records import MAX_FIELD_LENGTH, encode_record, encode_shared_fields
from seamkit.policies.audit.writer import AuditLog
from seamkit.policies.suggest import suggest_manifest
from tests.support.policies import (
    build_command_request,
    build_enforcer,
    build_file_request,
    get_denied_error,
)


@pytest.fixture
def log_path(state_directory):
    return state_directory / "audit.jsonl"


def encode_request(request, decision="allowed"):
    shared_fields = encode_shared_fields(
        sandbox="box", policy="hash", workspace="/w", home="/compartment/home"
    )
    return encode_record(shared_fields, request, decision, "", "ok", 0, str)


def write_records(log_path, requests, **options):
    log = AuditLog(log_path, **options)
    for request in requests:
        log.write(encode_request(request))
    log.close()


def get_targets(records):
    return [record["target"] for record in records]


async def test_a_record_has_the_plugin_the_request_and_the_policy_hash(log_path):
    enforcer = build_enforcer(audit=AuditLog(log_path), sandbox_id="abc")
    await get_denied_error(enforcer, build_file_request("read", 'a"\n\udcff/.env'))
    [record] = audit_reader.read_records(log_path)
    assert record.pop("time") > 0 <= record.pop("ms")
    assert record == {
        "v": 1,
        "sandbox": "abc",
        "policy": enforcer.enforcement.policy.hash,
        "workspace": "/w",
        "home": enforcer.evaluator.grant.home,
        "plugin": "",
        "kind": "read",
        "call": "read",
        "target": '/w/a"\n\udcff/.env',
        "decision": "denied",
        "rule": "env-files",
        "outcome": "not run",
    }
    assert log_path.stat().st_mode & 0o777 == 0o600


def test_the_bytes_of_a_record_follow_the_stored_format(monkeypatch):
    monkeypatch.setattr("time.time", lambda: 1.5)
    assert encode_request(HostRequest("p", "::1", 80)) == (
        b'{"v":1,"time":1.500,"sandbox":"box","policy":"hash","workspace":"/w",'
        b'"home":"/compartment/home","plugin":"p","kind":"host","call":"connect",'
        b'"target":"[::1]:80","decision":"allowed","rule":"","outcome":"ok","ms":0.000}\n'
    )


async def test_no_content_and_no_secret_is_logged(log_path):
    enforcer = build_enforcer(audit=AuditLog(log_path), secrets={"KEY": "hunter2"})
    await get_denied_error(enforcer, build_command_request("cat > a <<END\nCONTENT\nEND"))
    await get_denied_error(
        enforcer, build_command_request("x" * (MAX_FIELD_LENGTH - 4) + "hunter2")
    )
    with pytest.raises(EditMismatch):
        async with enforcer.authorize_request(
            ToolRequest("files", "edit", {"path": "a", "old": "CONTENT"})
        ):
            raise EditMismatch("the nearest line is CONTENT")
    assert [record["outcome"] for record in audit_reader.read_records(log_path)] == [
        "ok",
        "ok",
        "EditMismatch",
    ]
    assert "CONTENT" not in log_path.read_text()
    assert "hunt" not in log_path.read_text()


def test_a_log_that_cannot_be_opened_is_a_config_error(tmp_path):
    with pytest.raises(ConfigError, match="audit: cannot open"):
        AuditLog(tmp_path)


def test_a_truncated_line_does_not_affect_other_records(log_path):
    write_records(log_path, [build_command_request("1")])
    with log_path.open("ab") as log:
        log.write(b"junk\n" + encode_request(build_command_request("torn"))[:50])
    assert get_targets(audit_reader.read_records(log_path)) == ["1"]
    write_records(log_path, [build_command_request("2")])
    assert get_targets(audit_reader.read_records(log_path)) == ["1", "2"]


def test_rotation_bounds_the_log_and_keeps_the_newest(log_path):
    write_records(
        log_path, [build_command_request(str(index)) for index in range(200)], max_bytes=2000
    )
    assert sum(log_file.stat().st_size for log_file in log_path.parent.iterdir()) < 5 * 2300
    retained_targets = get_targets(audit_reader.read_records(log_path))
    assert len(retained_targets) > 40
    assert retained_targets == [str(index) for index in range(200 - len(retained_targets), 200)]


def test_several_processes_write_and_rotate_without_loss(log_path):
    batches = [
        [build_command_request(f"{writer_index} {index}") for index in range(500)]
        for writer_index in range(4)
    ]
    process_class = multiprocessing.get_context("spawn").Process
    writers = [
        process_class(target=write_records, args=(log_path, batch), kwargs={"max_bytes": 100_000})
        for batch in batches
    ]
    for writer in writers:
        writer.start()
    for writer in writers:
        writer.join()
    expected_targets = sorted(request.command for batch in batches for request in batch)
    assert sorted(get_targets(audit_reader.read_records(log_path))) == expected_targets


def test_a_reader_yields_each_record_once_across_rotations(log_path):
    reader, seen_targets = audit_reader.AuditReader(log_path), []
    for index in range(60):
        write_records(log_path, [build_command_request(str(index))], max_bytes=500)
        seen_targets += get_targets(reader.read_new_records())
    assert seen_targets == [str(index) for index in range(60)]


def run_log_command(*arguments):
    result = CliRunner().invoke(main, ["log", *arguments])
    assert result.exit_code == 0, result.output
    return result.stdout.splitlines()


async def test_the_log_command_filters_records(log_path):
    enforcer = build_enforcer(audit=AuditLog(log_path), sandbox_id="abc")
    for request in (
        build_file_request("read", ".env"),
        build_command_request("echo \x1b[2J"),
        ToolRequest("files", "read", {}),
    ):
        await get_denied_error(enforcer, request)
    assert len(run_log_command("--since", "1h", "--sandbox", "ab")) == 3
    assert run_log_command("--since", "2999-01-01") == []
    assert "/w/.env  [env-files]" in run_log_command("--denied")[0]
    assert r"echo \x1b[2J" in run_log_command("--match", "[2J")[0]
    assert (
        run_log_command("--plugin", "files")
        == run_log_command("--kind", "tool")
        == run_log_command("-n", "1")
    )
    assert [json.loads(output_line) for output_line in run_log_command("--json")] == list(
        audit_reader.read_records(log_path)
    )


def test_the_log_command_prints_new_records_with_follow(log_path):
    write_records(log_path, [build_command_request("old")])
    argv = [sys.executable, "-m", "seamkit", "log", "--follow", "--json"]
    with subprocess.Popen(argv, stdout=subprocess.PIPE) as follower:
        try:
            assert b"old" in follower.stdout.readline()
            write_records(log_path, [build_command_request("new")])
            assert b"new" in follower.stdout.readline()
        finally:
            os.kill(follower.pid, signal.SIGKILL)


def test_a_suggested_manifest_covers_exactly_the_allowed_calls():
    requests = [
        build_file_request("read", "assets/", "list"),
        build_file_request("read", "assets/a.png"),
        build_file_request("write", "out/a"),
        build_file_request("write", "/tmp/a"),
        HostRequest("", "a.test", 443),
        build_command_request(("true",)),
    ]
    lines = [
        *map(encode_request, requests),
        encode_request(build_file_request("read", ".env"), "denied"),
    ]
    suggestion = suggest_manifest("", map(json.loads, lines), "/w", implicit_roots=["/tmp"])
    manifest = suggestion.manifest
    assert manifest.permissions == ("fs.write", "image.read", "subprocess.spawn")
    assert (manifest.filesystem.read, manifest.filesystem.write) == (("assets",), ("out/a",))
    assert manifest.network.allow == ("a.test:443",)
    assert "commands touched" in suggestion.caveats[0]


def test_a_partial_write_raises_os_error(log_path, monkeypatch):
    log, real_write = AuditLog(log_path), os.write
    with monkeypatch.context() as patch, pytest.raises(OSError, match="only 20"):
        patch.setattr(os, "write", lambda fd, data: real_write(fd, data[:20]))
        log.write(encode_request(build_command_request("torn")))
    log.write(encode_request(build_command_request("next")))
    log.close()
    assert get_targets(audit_reader.read_records(str(log_path))) == ["next"]
