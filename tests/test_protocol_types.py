"""mypy checks both ends of the protocol against one definition of each message."""

import shutil
import subprocess
import sys

from tests.support.import_graph import REPOSITORY

HOST_MODULE = "seamkit/providers/seams/launcher.py"
WORKER_MODULE = "seamkit/providers/worker/operations/commands/run.py"


def find_modules_with_type_errors(directory):
    argv = [sys.executable, "-m", "mypy", "--strict", HOST_MODULE, WORKER_MODULE]
    result = subprocess.run(argv, cwd=directory, capture_output=True, text=True)
    assert result.stdout, result.stderr
    return {line.partition(":")[0] for line in result.stdout.splitlines() if ": error:" in line}


def test_renaming_a_field_of_a_request_or_a_reply_fails_at_both_ends(tmp_path):
    for layer in ("capabilities", "providers"):
        shutil.copytree(REPOSITORY / layer, tmp_path / "seamkit" / layer)
    (tmp_path / "seamkit/__init__.py").touch()
    assert find_modules_with_type_errors(tmp_path) == set()

    messages = tmp_path / "seamkit/providers/portable/protocol/messages/commands.py"
    source = messages.read_text()
    for field in ("output_limit", "timed_out"):
        messages.write_text(source.replace(f"    {field}:", f"    renamed_{field}:"))
        assert {HOST_MODULE, WORKER_MODULE} <= find_modules_with_type_errors(tmp_path)
