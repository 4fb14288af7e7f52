"""A sample project, tool calls on it and their expected results, for adapter and MCP tests."""

import base64

PNG_BYTES = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8BQDwAEhQGAhKmMIQAAAABJRU5ErkJggg=="
)
PNG_BASE64 = base64.b64encode(PNG_BYTES).decode()

TOOL_CALLS = [
    ("read", {"path": "calc.py"}),
    ("edit", {"path": "calc.py", "old": "2 - 3", "new": "2 + 3"}),
    ("bash", {"command": "python3 calc.py"}),
    ("read", {"path": ".env"}),
    ("read", {"path": "calc.py", "limit": "many"}),
    ("read", {"path": "dot.png"}),
]


def create_project(workspace):
    (workspace / "calc.py").write_text("print(2 - 3)\n")
    (workspace / ".env").write_text("KEY=canary\n")
    (workspace / "dot.png").write_bytes(PNG_BYTES)


def assert_expected_results(texts, workspace):
    """Assert that `texts` are the expected tool results of `CALLS`."""
    read_text, edit_text, bash_text, denial_text, validation_text, _ = texts
    assert "print(2 - 3)" in read_text
    assert "1 replacement" in edit_text
    assert (workspace / "calc.py").read_text() == "print(2 + 3)\n"
    assert bash_text.strip() == "5"
    assert denial_text.startswith("Denied: read .env (built-in rule env-files)")
    assert "bad arguments for read: limit" in validation_text
    assert "canary" not in str(texts)
