import os

import pytest

import seamkit
from seamkit.providers.portable.protocol.messages.masks import MaskMessage
from seamkit.providers.worker.isolation import seatbelt
from tests.targets import create_provider_fixture

requires_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root has cgroups here")


provider = create_provider_fixture(pytest.param("local", marks=requires_root), "docker")


def open_with_limits(config, **limits):
    return seamkit.open({**config, "policy": {"limits": limits}})


async def test_a_command_over_the_memory_limit_is_killed_and_the_sandbox_survives(config):
    async with open_with_limits(config, memory="128MiB") as box:
        program = "import sys; b'x' * (int(sys.argv[1]) << 20)"
        completed = await box.subprocess.run(["python3", "-c", program, "400"])
        assert completed.signal == 9 and "128 MiB (policy.limits.memory)" in completed.notes[-1]
        assert (await box.subprocess.run(["python3", "-c", program, "20"])).exit_code == 0
    # Unlike a glob, `os.walk` skips the cgroups that other tests remove concurrently.
    assert not any(f"seamkit-{box.id}" in names for _, names, _ in os.walk("/sys/fs/cgroup"))


async def test_the_process_limit_is_enforced(config):
    program = (
        "import os, time\n"
        "for count in range(100):\n"
        "    try: os.fork() or (time.sleep(2), os._exit(0))\n"
        "    except OSError: break\n"
        "print(count)"
    )
    async with open_with_limits(config, processes=30) as box:
        assert 10 < int((await box.subprocess.run(["python3", "-c", program])).stdout) < 30


async def test_the_cpu_limit_is_enforced(config):
    async with open_with_limits(config, cpus=0.5) as box:
        completed = await box.shell.run(
            'group=$(sed -n "s/^[0-9]*:\\(cpu[,a-z]*\\)\\?://p" /proc/self/cgroup |'
            "grep -m1 seamkit);"
            "cd /sys/fs/cgroup; cat cpu$group/cpu.cfs_quota_us .$group/cpu.max"
        )
        assert b"50000" in completed.stdout


async def test_the_timeout_limit_caps_a_longer_timeout(config):
    async with open_with_limits(config, timeout=0.3) as box:
        completed = await box.shell.run("sleep 20", timeout=60)
        assert completed.timed_out and "0.3 s (policy.limits.timeout)" in completed.notes[-1]
        assert not (await box.shell.run("sleep 20", timeout=0.1)).notes


@requires_root
async def test_a_limit_without_a_cgroup_is_refused(tmp_path):
    run_as_nobody = [
        "setpriv",
        "--reuid=65534",
        "--regid=65534",
        "--clear-groups",
        "env",
        "HOME=/none",
    ]
    provider = {"type": "command", "argv": run_as_nobody, "python": "/usr/bin/python3"}
    with pytest.raises(seamkit.CannotEnforce, match=r"policy\.unenforced") as raised:
        async with open_with_limits({"provider": provider}, memory="1GiB"):
            pass
    assert raised.value.rule == "memory"


def test_a_seatbelt_profile_denies_after_it_allows_and_quotes_paths():
    grant = {"read": ["/usr"], "write": ['/w "x"\\'], "private": [], "proxy_port": None}
    rules = seatbelt.build_profile(
        grant, [MaskMessage(path="/w/.env", kind="hidden", is_directory=False)]
    ).splitlines()
    assert rules[1] == "(deny default)"
    assert rules[-2:] == [
        '(allow file-read* file-write* (subpath "/w \\"x\\"\\\\"))',
        '(deny file-read* file-write* (subpath "/w/.env"))',
    ]
    assert not any("network" in rule for rule in rules)
