"""Public key authentication with the agent's keys and the user's key files. It never prompts."""

import contextlib
import io
import socket
from base64 import b64decode
from collections.abc import Iterable, Iterator
from pathlib import Path

import paramiko
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from paramiko.agent import AgentSSH
from paramiko.pkey import PublicBlob, UnknownKeyType

from seamkit.capabilities.errors import ProviderError
from seamkit.providers.ssh.known_hosts import CERTIFICATE_SUFFIX
from seamkit.providers.ssh.route import Hop

KEY_CLASSES = (paramiko.Ed25519Key, paramiko.ECDSAKey, paramiko.RSAKey)
PKCS8_HEADER = b"-----BEGIN PRIVATE KEY-----"
OPENSSH_KEY_MAGIC = b"openssh-key-v1\0"


def authenticate(transport: paramiko.Transport, hop: Hop) -> None:
    failures: list[str] = []
    with socket.socket(socket.AF_UNIX) as agent:
        for name, key in _iterate_keys(hop, agent, failures):
            try:
                remaining_methods = transport.auth_publickey(hop.user, key)
            except paramiko.BadAuthenticationType as error:
                failures.append(
                    f"the server does not accept public keys, only {', '.join(error.allowed_types)}"
                )
                break
            except paramiko.SSHException:
                failures.append(f"{name} was refused")
                if not transport.is_active():
                    failures.append("the server then closed the connection")
                    break
            else:
                if transport.is_authenticated():
                    return
                methods = ", ".join(remaining_methods)
                failures.append(f"{name} was accepted, but the server also requires {methods}")
    raise ProviderError(
        f"Cannot log in as {hop}: {'; '.join(failures) or 'there is no key to offer'}. Check "
        "provider.user, and name a key from that account's authorized_keys in provider.key_file "
        "or load it with ssh-add."
    )


def _iterate_keys(
    hop: Hop, agent: socket.socket, failures: list[str]
) -> Iterator[tuple[str, paramiko.PKey]]:
    """Yield each key with its description. Configured keys are first: servers limit attempts."""
    agent_keys = _list_agent_keys(hop, agent)
    for file in hop.key_files:
        public_key = _read_public_key(file)
        if matching_keys := [key for key in agent_keys if public_key and public_key in key.blob]:
            agent_keys = [key for key in agent_keys if key not in matching_keys]
            certificates = (
                Path(f"{str(file).removesuffix('.pub')}-cert.pub"),
                *hop.certificate_files,
            )
            for key in matching_keys:
                candidates = (
                    [key] if key.public_blob else _iterate_with_certificates(key, certificates)
                )
                yield from ((f"{file} (in the agent)", candidate) for candidate in candidates)
        elif file.exists() or hop.identities_only:
            yield from ((str(file), key) for key in _load_key_file(file, hop, failures))
    if not hop.identities_only:
        yield from ((f"the agent's key {key.comment}", key) for key in agent_keys)


def _load_key_file(file: Path, hop: Hop, failures: list[str]) -> Iterator[paramiko.PKey]:
    try:
        data = file.read_bytes()
        key = _parse_pkcs8(data) if PKCS8_HEADER in data else paramiko.PKey.from_path(file)
    except OSError as error:
        failures.append(f"{file} cannot be read ({error.strerror})")
        return
    except TypeError, ValueError, UnknownKeyType, UnsupportedAlgorithm, paramiko.SSHException:
        failures.append(f"{file} needs a passphrase or a device, or is not a private key")
        return
    if key.public_blob:
        yield key
    yield from _iterate_with_certificates(key, hop.certificate_files)


def _parse_pkcs8(data: bytes) -> paramiko.PKey:
    """OpenSSH reads this format, and paramiko does not."""
    key, pem = serialization.load_pem_private_key(data, None), serialization.Encoding.PEM
    text = key.private_bytes(pem, serialization.PrivateFormat.OpenSSH, serialization.NoEncryption())
    name = key.public_key().public_bytes(
        serialization.Encoding.OpenSSH, serialization.PublicFormat.OpenSSH
    )
    for key_class in KEY_CLASSES:
        if name.split()[0].decode() in key_class.identifiers():
            return key_class.from_private_key(io.StringIO(text.decode()))
    raise ValueError


def _iterate_with_certificates(
    key: paramiko.PKey, certificates: Iterable[Path]
) -> Iterator[paramiko.PKey]:
    """Yield `key` with each of `certificates` loaded, and then without a certificate."""
    for certificate in certificates:
        with contextlib.suppress(OSError, ValueError):
            key.load_certificate(str(certificate))
            yield key
    key.public_blob = None
    yield key


def _read_public_key(file: Path) -> bytes | None:
    """Return the public key blob without its type name, so that it matches certificates too."""
    public_key_file = Path(f"{str(file).removesuffix('.pub')}.pub")
    try:
        blob = (
            PublicBlob.from_file(str(public_key_file)).key_blob
            if public_key_file.exists()
            else _read_embedded_public_key(file)
        )
    except OSError, ValueError:
        return None
    return bytes(blob[4 + int.from_bytes(blob[:4]) :])


def _read_embedded_public_key(file: Path) -> bytes:
    """Return the public key in an OpenSSH private key file. A passphrase does not encrypt it."""
    body = b64decode("".join(file.read_text().strip().splitlines()[1:-1]))
    if not body.startswith(OPENSSH_KEY_MAGIC):
        return b""
    fields = paramiko.Message(body.removeprefix(OPENSSH_KEY_MAGIC))
    for _ in ("cipher", "kdf name", "kdf options"):
        fields.get_binary()
    fields.get_int()  # The key count, which is always 1.
    return fields.get_binary()


def _list_agent_keys(hop: Hop, connection: socket.socket) -> list[paramiko.AgentKey]:
    """Return no keys if the agent is unreachable, as OpenSSH does."""
    if not hop.agent_socket:
        return []
    agent = AgentSSH()
    try:
        connection.connect(hop.agent_socket)
        # The public `Agent` supports only SSH_AUTH_SOCK, not IdentityAgent.
        agent._connect(connection)  # type: ignore[attr-defined]
    except OSError, paramiko.SSHException:
        return []
    for key in agent.get_keys():
        if key.name.endswith(CERTIFICATE_SUFFIX):  # paramiko would omit the certificate.
            key.public_blob = PublicBlob(key.name, key.blob)  # type: ignore[assignment]
    return list(agent.get_keys())
