import runpy
from pathlib import Path

import pytest

EXAMPLES_DIRECTORY = Path(__file__).parents[3] / "examples" / "adapters"


@pytest.mark.parametrize(
    "example", sorted(EXAMPLES_DIRECTORY.glob("with_*.py")), ids=lambda path: path.stem
)
def test_an_example_fixes_the_bug_and_is_denied(example, monkeypatch, capfd):
    monkeypatch.syspath_prepend(EXAMPLES_DIRECTORY)
    runpy.run_path(str(example), run_name="__main__")
    read_text, _, bash_text, denial_text = filter(None, capfd.readouterr().out.splitlines())
    assert "print(2 - 3)" in read_text
    assert bash_text == "5"
    assert denial_text.startswith("Denied: read .env")
