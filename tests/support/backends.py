"""Constants shared by the tests of the framework backends."""

SECRET = "hunter2-hunter2"
KILL_EXECUTOR_COMMAND = "kill -9 $PPID; sleep 99"
"""Kills the sandbox process that serves the call, which then fails with `ConnectionLost`."""
