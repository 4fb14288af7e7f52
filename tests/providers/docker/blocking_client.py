"""A client for tests to kill: opens a sandbox, starts a job, prints the id and blocks."""

import json
import sys

import seamkit

with seamkit.open_sync(json.loads(sys.argv[1])) as box:
    box.shell.start("sleep 600")
    print(box.id, flush=True)
    sys.stdin.read()
