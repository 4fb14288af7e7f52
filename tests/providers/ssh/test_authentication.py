import os
import shutil
import socket
import subprocess
import sys
from contextlib import aclosing
from pathlib import Path

import pytest

from seamkit.capabilities.errors import ConfigError, ProviderError
from seamkit.providers.ssh import SSH
from tests.support.links import build_launch, send_and_receive
from tests.support.waiting import wait_until_sync
from tests.targets.command import build_openssh_command
from tests.targets.relay import Relay
from tests.targets.sshd import USER, find_free_port, generate_key, read_public_key


async def assert_connects(**settings):
    async with aclosing(await SSH(**settings).connect(build_launch())) as link:
        assert await send_and_receive(link, b"hello") == b"hello"


def sign_key(authority, key, *options):
    subprocess.run(["ssh-keygen", "-q", "-s", authority, "-I", "t", *options, key], check=True)


@pytest.fixture
def add_agent_key(tmp_path_factory, sshd, monkeypatch):
    """A function that adds a key to a private ssh-agent."""
    path = tmp_path_factory.mktemp("agent") / "s"
    with subprocess.Popen(["ssh-agent", "-D", "-a", path], stdout=subprocess.DEVNULL) as process:
        wait_until_sync(path.exists)
        monkeypatch.setenv("SSH_AUTH_SOCK", str(path))
        yield lambda key: subprocess.run(["ssh-add", "-q", key], check=True)
        process.terminate()


@pytest.fixture
def write_ssh_config(sshd, tmp_path, monkeypatch):
    """A function that writes an ssh config with the alias `box`, and returns provider settings."""
    monkeypatch.delenv("SHELL", raising=False)

    def write_config(*lines, key=sshd.client_key):
        default_lines = [
            f"Port {sshd.port}",
            f"IdentityFile {key}",
            f"UserKnownHostsFile {sshd.known_hosts}",
        ]
        text = "\n".join([*lines, "Host *", "HostName 127.0.0.1", *default_lines])
        (tmp_path / "config").write_text(text + "\n")
        return {"host": "box", "config_file": tmp_path / "config"}

    return write_config


@pytest.mark.parametrize(
    ("lines", "expected_error"),
    [
        ("[127.0.0.1]:{port} {key}", None),
        ("other,127.0.0.? {key} a comment", None),
        ("[127.*]:{port} {key}", None),
        ("@cert-authority * {other}\n@revoked * {other}\nmalformed\n|1|x a b\n* {key}", None),
        ("127.0.0.1 {other}\n127.0.0.1 {key}", None),
        ("", r"is unknown: ssh-ed25519 SHA256:.*add this line"),
        ("# 127.0.0.1 {key}", "is unknown"),
        ("*,!127.0.0.1,![127.0.0.1]:* {key}", "is unknown"),
        ("[127.0.0.1]:1 {key}", "is unknown"),
        ("@cert-authority * {key}", "is unknown"),
        ("\n[127.0.0.1]:{port} {other}", "has changed.*known_hosts:2"),
        ("127.0.0.1 {key}\n[127.0.0.1]:{port} {other}", "has changed"),
        ("* {key}\n@revoked * {key}", "is revoked at .*known_hosts:2"),
    ],
)
async def test_known_hosts_is_read_as_openssh_reads_it(sshd, lines, expected_error):
    keys = {"key": read_public_key(sshd.host_key), "other": read_public_key(sshd.client_key)}
    sshd.known_hosts.write_text(lines.format(port=sshd.port, **keys) + "\n")
    if expected_error:
        with pytest.raises(ProviderError, match=expected_error):
            await assert_connects(**sshd.build_settings())
        assert "publickey" not in (sshd.directory / "log").read_text()
    else:
        await assert_connects(**sshd.build_settings())
    openssh_result = subprocess.run(
        [*build_openssh_command(sshd.build_settings()), "true"], capture_output=True
    )
    assert bool(openssh_result.returncode) == bool(expected_error)


async def test_the_suggested_known_hosts_line_is_accepted_when_hashed(sshd):
    sshd.known_hosts.unlink()
    with pytest.raises(ProviderError) as caught:
        await assert_connects(**sshd.build_settings())
    sshd.known_hosts.write_text(str(caught.value).splitlines()[-1] + "\n")
    subprocess.run(["ssh-keygen", "-Hf", sshd.known_hosts], check=True, capture_output=True)
    assert sshd.known_hosts.read_text().startswith("|1|")
    await assert_connects(**sshd.build_settings())


async def test_the_known_host_key_type_is_negotiated(new_sshd, tmp_path):
    rsa = generate_key(tmp_path / "rsa", "-t", "rsa", "-b", "1024")
    sshd = new_sshd().start(f"HostKey {rsa}", f"AuthorizedKeysFile {rsa}.pub")
    sshd.known_hosts.write_text(f"127.0.0.1 {read_public_key(rsa)}\n")
    await assert_connects(**sshd.build_settings(key_file=rsa))


@pytest.mark.parametrize(
    ("options", "extra_lines", "expected_error"),
    [
        (["-h", "-n", "127.0.0.1"], "", None),
        (["-h", "-n", "elsewhere"], "", "No valid certificate"),
        (["-n", "127.0.0.1"], "", "unknown"),
        (["-h", "-n", "127.0.0.1", "-V", "-2d:-1d"], "", "No valid certificate"),
        (["-h", "-n", "127.0.0.1"], "@revoked * {0}", "revoked"),
    ],
)
async def test_a_host_certificate_must_be_valid(
    new_sshd, tmp_path, options, extra_lines, expected_error
):
    sshd, authority = new_sshd(), generate_key(tmp_path / "authority")
    sign_key(authority, sshd.host_key, *options)
    sshd.start(f"HostCertificate {sshd.host_key}-cert.pub")
    sshd.known_hosts.write_text(
        ("@cert-authority * {0}\n" + extra_lines).format(read_public_key(authority))
    )
    if expected_error:
        with pytest.raises(ProviderError, match=expected_error):
            await assert_connects(**sshd.build_settings())
    else:
        await assert_connects(**sshd.build_settings())


async def test_the_error_names_each_rejected_key_and_the_reason(sshd, tmp_path):
    reasons = {
        generate_key(tmp_path / "wrong"): "was refused",
        generate_key(tmp_path / "locked", "-N", "secret", "-a", "1"): "needs a passphrase",
        tmp_path / "absent": "cannot be read",
        sshd.known_hosts: "needs a passphrase or a device, or is not a private key",
    }
    for key, reason in reasons.items():
        with pytest.raises(ProviderError, match=f"{key} {reason}.*provider.key_file"):
            await assert_connects(**sshd.build_settings(key_file=key))


async def test_the_agents_keys_are_offered_unless_identities_only(
    sshd, add_agent_key, write_ssh_config
):
    add_agent_key(sshd.client_key)
    await assert_connects(**write_ssh_config(key=sshd.host_key))
    with pytest.raises(ProviderError, match="was refused"):
        await assert_connects(**write_ssh_config("IdentitiesOnly yes", key=sshd.host_key))


async def test_an_encrypted_key_is_found_among_many_agent_keys(sshd, add_agent_key, tmp_path):
    for number in range(7):
        add_agent_key(generate_key(tmp_path / f"key{number}"))
    add_agent_key(sshd.client_key)
    encrypt_command = ["ssh-keygen", "-qpf", sshd.client_key, "-P", "", "-N", "secret", "-a", "1"]
    subprocess.run(encrypt_command, check=True, capture_output=True)
    await assert_connects(**sshd.build_settings())


async def test_an_encrypted_key_is_found_in_the_agent_without_its_pub_file(
    sshd, add_agent_key, tmp_path
):
    add_agent_key(sshd.client_key)
    key = shutil.copy(sshd.client_key, tmp_path / "alone")
    encrypt_command = ["ssh-keygen", "-qpf", key, "-P", "", "-N", "secret", "-a", "1"]
    subprocess.run(encrypt_command, check=True, capture_output=True)
    await assert_connects(**sshd.build_settings(key_file=key))


@pytest.mark.parametrize("key_type", ["ed25519", "rsa"])
async def test_a_certificate_file_is_paired_with_an_agent_key(
    sshd, add_agent_key, tmp_path, key_type
):
    authority = generate_key(tmp_path / "authority")
    key = generate_key(
        tmp_path / "key", "-t", key_type, "-b", "1024" if key_type == "rsa" else "256"
    )
    add_agent_key(key)
    sign_key(authority, key, "-n", USER)
    (sshd.directory / "client_key.pub").write_text(f"cert-authority {read_public_key(authority)}\n")
    await assert_connects(**sshd.build_settings(key_file=key))


@pytest.mark.parametrize("key_type", ["ecdsa", "rsa"])
async def test_a_key_may_be_in_pkcs8(sshd, tmp_path, key_type):
    bits = "1024" if key_type == "rsa" else "256"
    key = generate_key(tmp_path / "key", "-t", key_type, "-b", bits, "-m", "PKCS8")
    assert "BEGIN PRIVATE KEY" in key.read_text()
    (sshd.directory / "client_key.pub").write_text(read_public_key(key) + "\n")
    await assert_connects(**sshd.build_settings(key_file=key))


async def test_identity_agent_is_applied(sshd, add_agent_key, write_ssh_config, monkeypatch):
    add_agent_key(sshd.client_key)
    setting = f"IdentityAgent {os.environ['SSH_AUTH_SOCK']}"
    monkeypatch.delenv("SSH_AUTH_SOCK")
    await assert_connects(**write_ssh_config(setting, key=sshd.host_key))


@pytest.mark.parametrize("key_type", ["ed25519", "ecdsa", "rsa"])
async def test_a_user_certificate_works_from_a_file_and_the_agent(
    sshd, add_agent_key, tmp_path, key_type
):
    authority = generate_key(tmp_path / "authority")
    key = generate_key(
        tmp_path / "key", "-t", key_type, "-b", "1024" if key_type == "rsa" else "256"
    )
    sign_key(authority, key, "-n", USER)
    (sshd.directory / "client_key.pub").write_text(f"cert-authority {read_public_key(authority)}\n")
    await assert_connects(**sshd.build_settings(key_file=key))
    add_agent_key(key)
    key.unlink()
    await assert_connects(**sshd.build_settings(key_file=key))


async def test_include_and_match_are_applied(sshd, write_ssh_config, tmp_path):
    with Relay(sshd.port) as relay:
        (tmp_path / "included").write_text(f"Match originalhost box\nPort {relay.port}\n")
        await assert_connects(**write_ssh_config(f"Include {tmp_path}/included"))
        assert relay.connection_count == 1


async def test_the_config_is_read_without_openssh_too(sshd, write_ssh_config, monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda name: None)
    with Relay(sshd.port) as relay:
        await assert_connects(**write_ssh_config("Host box", f"ProxyJump jump:{relay.port}"))
        assert relay.connection_count == 1


async def test_jump_hosts_are_connected_in_order(sshd, new_sshd, write_ssh_config):
    unknown_server = new_sshd().start()
    with Relay(sshd.port) as first_relay, Relay(sshd.port) as second_relay:
        await assert_connects(
            **write_ssh_config("Host box", f"ProxyJump a:{first_relay.port},b:{second_relay.port}")
        )
        assert (first_relay.connection_count, second_relay.connection_count) == (1, 1)
        with pytest.raises(
            ProviderError, match=rf"host key of \[127.0.0.1\]:{unknown_server.port}"
        ):
            await assert_connects(
                **write_ssh_config(), jump=f"a:{unknown_server.port},b:{second_relay.port}"
            )
        assert second_relay.connection_count == 1


async def test_tokens_are_expanded_in_a_jump_host_and_a_key_file(sshd, write_ssh_config, tmp_path):
    shutil.copy(sshd.client_key, tmp_path / socket.gethostname().partition(".")[0])
    with Relay(sshd.port) as relay:
        jump = f"ProxyJump %r@jump-%n:{relay.port}"
        await assert_connects(**write_ssh_config("Host box", jump, key=tmp_path / "%L"))
        assert relay.connection_count == 1


async def test_a_proxy_jump_cycle_is_rejected(write_ssh_config):
    with pytest.raises(ConfigError, match="more than 8 hops"):
        await assert_connects(**write_ssh_config("ProxyJump jump"))


async def test_a_proxy_command_runs_in_a_shell(sshd, write_ssh_config, tmp_path):
    client = " ".join(build_openssh_command(sshd.build_settings()))
    await assert_connects(**write_ssh_config(f"ProxyCommand {client} -W %h:%p 2>{tmp_path}/%n"))
    assert (tmp_path / "box").exists()


async def test_the_stderr_of_a_failed_proxy_command_is_reported(write_ssh_config):
    with pytest.raises(ProviderError, match="its ProxyCommand printed: no way"):
        await assert_connects(**write_ssh_config("ProxyCommand echo no way >&2"))


async def test_the_error_names_an_unreachable_host(sshd):
    port = find_free_port()
    with pytest.raises(ProviderError, match=f"Cannot reach .* port {port}: .*refused"):
        await assert_connects(**sshd.build_settings(port=port))
    with pytest.raises(ProviderError, match=f"Cannot reach .* port {port}: .*failed"):
        await assert_connects(**sshd.build_settings(port=port, jump=f"127.0.0.1:{sshd.port}"))


async def test_an_unresponsive_host_times_out_without_a_traceback(write_ssh_config, capfd):
    with socket.create_server(("127.0.0.1", 0)) as silent_server:
        settings = write_ssh_config("ConnectTimeout 1", f"Port {silent_server.getsockname()[1]}")
        with pytest.raises(ProviderError, match="Cannot reach"):
            await assert_connects(**settings)
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("host", ["", "-v", "a b", "a;b", "$(a)"])
async def test_an_invalid_host_name_is_rejected(write_ssh_config, host):
    with pytest.raises(ConfigError, match="not a valid host name"):
        await assert_connects(**write_ssh_config() | {"host": host})


async def test_the_error_names_an_invalid_ssh_config(write_ssh_config):
    with pytest.raises(ConfigError, match="config: line 1: Bad configuration option"):
        await assert_connects(**write_ssh_config("InvalidOption yes"))


async def test_the_python_path_may_start_with_a_tilde(sshd):
    (sshd.home / "my python").symlink_to(sys.executable)
    await assert_connects(**sshd.build_settings(python="~/my python"))


async def test_revoked_host_keys_are_refused(sshd, write_ssh_config, tmp_path):
    revoked_keys_file = tmp_path / "revoked"
    settings = write_ssh_config(f"RevokedHostKeys {revoked_keys_file}")
    with pytest.raises(ProviderError, match=f"Cannot read the host keys in {revoked_keys_file}"):
        await assert_connects(**settings)
    revoked_keys_file.write_text(f"{read_public_key(sshd.client_key)}\n")
    await assert_connects(**settings)
    revoked_keys_file.write_text(f"# stolen\n{read_public_key(sshd.host_key)} a comment\n")
    with pytest.raises(ProviderError, match=f"is revoked at {revoked_keys_file}:2"):
        await assert_connects(**settings)
    subprocess.run(["ssh-keygen", "-qkf", revoked_keys_file, f"{sshd.host_key}.pub"], check=True)
    with pytest.raises(ProviderError, match="a binary list"):
        await assert_connects(**settings)


async def test_a_byte_order_mark_does_not_undo_a_revocation(sshd):
    sshd.known_hosts.write_text(
        "@revoked * {0}\n* {0}".format(read_public_key(sshd.host_key)), "utf-8-sig"
    )
    with pytest.raises(ProviderError, match="is revoked"):
        await assert_connects(**sshd.build_settings())


async def test_the_error_suggests_known_hosts_if_the_config_uses_dev_null(sshd, write_ssh_config):
    settings = write_ssh_config("UserKnownHostsFile /dev/null", "StrictHostKeyChecking no")
    with pytest.raises(ProviderError, match=r"name that in provider\.known_hosts"):
        await assert_connects(**settings)
    await assert_connects(**settings, known_hosts=sshd.known_hosts)


async def test_a_proxy_command_runs_in_the_users_shell(write_ssh_config, monkeypatch):
    monkeypatch.setenv("SHELL", shutil.which("bash"))
    with pytest.raises(ProviderError, match="its ProxyCommand printed: a1 a2"):
        await assert_connects(**write_ssh_config("ProxyCommand echo a{1,2} >&2"))


async def test_a_user_may_have_a_domain(sshd):
    with pytest.raises(ProviderError, match=r"Cannot log in as CORP\\me@"):
        await assert_connects(**sshd.build_settings(user="CORP\\me"))


@pytest.mark.parametrize(
    ("overrides", "error"),
    [
        ({"host": "127.0.0.1:2222"}, "Give the port in provider.port"),
        ({"jump": "127.0.0.1:99999"}, "provider.jump: '127.0.0.1:99999' is not"),
        ({"config_file": Path("/")}, "provider.config_file: / is not a file"),
    ],
)
async def test_the_error_names_an_invalid_setting(sshd, overrides, error):
    with pytest.raises(ConfigError, match=error):
        await assert_connects(**sshd.build_settings(**overrides))
