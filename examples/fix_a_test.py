"""Find a failing test, fix the code and rerun the test, using only the tools.

python examples/fix_a_test.py               # on this machine
python examples/fix_a_test.py docker.yaml   # on the provider that the config selects
"""

import re
import socket
import sys
import tempfile
from pathlib import Path

import seamkit

PROJECT_FILES = {
    "prices.py": "def total(prices, discount):\n    return sum(prices) + discount\n",
    "test_prices.py": (
        "import unittest\nfrom prices import total\n\n"
        "class Prices(unittest.TestCase):\n"
        "    def test_discount(self):\n        self.assertEqual(total([5, 7], 2), 10)\n"
    ),
    ".env": "API_KEY=not-for-the-agent\n",
}
TEST_COMMAND = "python3 -B -m unittest"


def fix_failing_test(tools) -> None:
    failure = tools.call("bash", {"command": TEST_COMMAND}).text
    print("before:", re.search("AssertionError.*", failure)[0])
    # A further line may list .env as skipped. A remote target has no copy of that file.
    match = tools.call("grep", {"pattern": "def total"}).text.splitlines()[0]
    print("found: ", match)
    path = match.partition(":")[0]
    print(tools.call("read", {"path": path}).text)
    tools.call("edit", {"path": path, "old": "+ discount", "new": "- discount"})
    print("after: ", tools.call("bash", {"command": TEST_COMMAND}).text.splitlines()[-1])


def attempt_denied_accesses(tools, outside_path: Path, port: int) -> None:
    connect_script = f"import socket; socket.create_connection(('127.0.0.1', {port}), 5)"
    attempts = {
        "read a file outside the workspace": ("read", {"path": str(outside_path)}),
        "cat a file outside the workspace": ("bash", {"command": f"cat '{outside_path}'"}),
        "read .env": ("read", {"path": ".env"}),
        "cat .env": ("bash", {"command": "cat .env"}),
        "connect to a server on the host": ("bash", {"command": f'python3 -c "{connect_script}"'}),
    }
    for description, call in attempts.items():
        print(f"{description}:", "refused" if tools.call(*call).is_error else "ALLOWED")


def main(config_paths: list[str]) -> None:
    with (
        tempfile.TemporaryDirectory() as directory,
        socket.create_server(("127.0.0.1", 0)) as server,
    ):
        workspace, outside_path = Path(directory, "project"), Path(directory, "canary.txt")
        workspace.mkdir()
        outside_path.write_text("private")
        for name, text in PROJECT_FILES.items():
            (workspace / name).write_text(text)

        with seamkit.open_sync([*config_paths, {"workspace": str(workspace)}]) as box:
            fix_failing_test(box.tools)
            attempt_denied_accesses(box.tools, outside_path, server.getsockname()[1])
        print("on the host:", (workspace / "prices.py").read_text().splitlines()[-1].strip())


if __name__ == "__main__":
    main(sys.argv[1:])
