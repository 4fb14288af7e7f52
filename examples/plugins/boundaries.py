"""Two plugins with different grants, each limited to its manifest for three access methods.

python examples/plugins/boundaries.py [CONFIG ...]    # a config may select another provider
"""

import sys
import tempfile
from pathlib import Path

import seamkit

PLUGINS_DIRECTORY = Path(__file__).parent
CALLS = [
    ("count_words", {"path": "notes/monday.txt"}),
    ("count_words", {"path": "reports/old.txt"}),
    ("save_report", {"path": "reports/new.txt", "text": "Fine."}),
    ("save_report", {"path": "notes/monday.txt", "text": "Gone."}),
]


def main(configs: list[str]) -> None:
    with tempfile.TemporaryDirectory() as workspace:
        for name in ("notes/monday.txt", "reports/old.txt"):
            Path(workspace, name).parent.mkdir()
            Path(workspace, name).write_text("three short words")
        config = {
            "workspace": workspace,
            "plugins": [f"{PLUGINS_DIRECTORY}/counter", f"{PLUGINS_DIRECTORY}/reporter"],
        }
        with seamkit.open_sync([*configs, config]) as box:
            for tool, arguments in CALLS:
                for method in ("ctx", "subprocess", "python"):
                    result = box.tools.call(tool, {**arguments, "method": method})
                    status = "blocked" if result.is_error else "allowed"
                    print(f"{status}  {tool} {arguments['path']:17} {method:11}{result.text[:60]}")


if __name__ == "__main__":
    main(sys.argv[1:])
