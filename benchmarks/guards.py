"""What 100 rules and the audit log add to one call. No sandbox is opened."""

import statistics
import tempfile
import time
from pathlib import Path

import anyio

import seamkit
from seamkit.capabilities.grant import Layout
from seamkit.capabilities.guards import CommandRequest, FileRequest, HostRequest
from seamkit.policies.audit.writer import AuditLog
from seamkit.policies.enforcer import SandboxEnforcement
from seamkit.policies.policy import Policy

CALLS, ROUNDS = 1000, 9
LAYOUT = Layout("/w", "/home/u", ("/usr",), (), (), "/cells", True, {}, "sh", {}, frozenset())
PATHS = [p for n in range(25) for p in (f"dir{n}/", f"*.key{n}", f"a{n}/**/b{n}", f"/data/{n}x")]
CASES = {
    "path": (
        {"deny": {"read": PATHS}},
        lambda n: FileRequest("", "read_text", "read", f"/w/src/package/module_{n}.py"),
    ),
    "host": (
        {"deny": {"hosts": [f"h{n}.test" for n in range(99)]}, "allow": {"hosts": ["*"]}},
        lambda n: HostRequest("", "example.test", 443),
    ),
    "command": (
        {"deny": {"commands": [f"program{n} push" for n in range(100)]}},
        lambda n: CommandRequest("", f"cd src && git log -{n} | head", "/w"),
    ),
}


async def measure_overhead(policy_section, make_request, log):
    """Return the CPU microseconds of one call. No path or command is repeated."""
    policy = Policy(seamkit.load_config({"policy": policy_section}).policy)
    enforcement = SandboxEnforcement(policy, audit=AuditLog(log))
    enforcer = enforcement.create_enforcer(
        policy.create_grant(LAYOUT, secrets={"KEY": "0123456789abcdef"}), LAYOUT
    )
    times = []
    for start in range(0, CALLS * ROUNDS, CALLS):
        requests = [make_request(start + n) for n in range(CALLS)]
        start_time = time.process_time()
        for request in requests:
            async with enforcer.authorize_request(request):
                pass
        times.append((time.process_time() - start_time) / CALLS * 1e6)
    enforcement.close()
    return statistics.median(times)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        for kind, case in CASES.items():
            cost = anyio.run(measure_overhead, *case, Path(directory, "audit.jsonl"))
            print(f"100 {kind} rules: {cost:.1f} µs")
