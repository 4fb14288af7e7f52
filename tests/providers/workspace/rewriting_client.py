"""A client for `test_races.py` that rewrites the workspace's files until it is killed."""

import json
import sys

import seamkit

if __name__ == "__main__":
    with seamkit.open_sync(json.loads(sys.argv[1])) as box:
        print(box.id, flush=True)
        while True:
            box.shell.run(sys.argv[2])
