"""Verifies host keys against known_hosts files, with OpenSSH's semantics.

paramiko's parser does not support wildcards, and fails on a file that has a marker.
"""

import hmac
import os
import time
from base64 import b64decode, b64encode
from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

import paramiko
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization

from seamkit.capabilities.errors import ProviderError
from seamkit.providers.ssh.route import Hop

CERTIFICATE_SUFFIX = "-cert-v01@openssh.com"
KRL_MAGIC = "SSHKRL"


@dataclass(frozen=True, slots=True)
class HostKeyEntry:
    marker: str
    patterns: str
    key_type: str
    key: str
    """In base64."""
    location: str


class KnownHosts:
    """The entries of the user's known_hosts and revoked key files that apply to one hop."""

    def __init__(self, hop: Hop) -> None:
        self._hop = hop
        self._host = (hop.host_key_alias or hop.hostname).lower()
        omits_port = hop.host_key_alias or hop.port == 22
        self._name = self._host if omits_port else f"[{self._host}]:{hop.port}"
        entries = [entry for file in hop.known_hosts_files for entry in _read_known_hosts(file)]
        entries += [entry for file in hop.revoked_key_files for entry in _read_revoked_keys(file)]
        exact_entries = [
            entry for entry in entries if _matches_host_patterns(entry.patterns, self._name)
        ]
        portless_entries = [
            entry for entry in entries if _matches_host_patterns(entry.patterns, self._host)
        ]
        self._exact_key_entries = [entry for entry in exact_entries if not entry.marker]
        # An entry without a port applies only if no key is recorded for the port.
        self._entries = exact_entries + [
            entry for entry in portless_entries if entry.marker or not self._exact_key_entries
        ]

    def sort_algorithms(self, algorithms: tuple[str, ...]) -> tuple[str, ...]:
        """Sort the algorithms with a known key first, because a server presents only one key."""
        known_algorithms = {entry.key_type for entry in self._filter_by_marker("")}
        if "ssh-rsa" in known_algorithms:
            known_algorithms |= {"rsa-sha2-512", "rsa-sha2-256"}
        if self._filter_by_marker("@cert-authority"):
            known_algorithms |= {name for name in algorithms if name.endswith(CERTIFICATE_SUFFIX)}
        return tuple(sorted(algorithms, key=lambda name: name not in known_algorithms))

    def verify_host_key(self, key: paramiko.PKey) -> None:
        """Raise `ProviderError` if `key` is revoked, or neither listed nor validly certified."""
        signing_key = self._get_signing_key(key)
        for entry in self._filter_by_marker("@revoked"):
            if entry.key in (key.get_base64(), signing_key):
                raise ProviderError(
                    f"The host key of {self._name} ({key.fingerprint}) is revoked at "
                    f"{entry.location}. Ask the host's administrator for a new one."
                )
        if any(entry.key == key.get_base64() for entry in self._filter_by_marker("")):
            return
        if not any(entry.key == signing_key for entry in self._filter_by_marker("@cert-authority")):
            raise ProviderError(self._format_rejection(key))

    def _filter_by_marker(self, marker: str) -> list[HostKeyEntry]:
        return [entry for entry in self._entries if entry.marker == marker]

    def _get_signing_key(self, key: paramiko.PKey) -> str | None:
        """Return the key that signed the host's certificate, or None if it has no valid one."""
        if not (blob := key.public_blob):
            return None
        try:
            line = blob.key_type.encode() + b" " + b64encode(blob.key_blob)
            certificate = serialization.load_ssh_public_identity(line)
            assert isinstance(certificate, serialization.SSHCertificate)
            certificate.verify_cert_signature()
        except ValueError, InvalidSignature, UnsupportedAlgorithm:
            return None
        principals = [name.decode(errors="replace") for name in certificate.valid_principals]
        if (
            certificate.type is not serialization.SSHCertificateType.HOST
            or certificate.critical_options
            or not certificate.valid_after <= time.time() < certificate.valid_before
            or not any(_matches_wildcard(name, self._host) for name in principals)
        ):
            return None
        signer = certificate.signature_key().public_bytes(
            serialization.Encoding.OpenSSH, serialization.PublicFormat.OpenSSH
        )
        return signer.split()[1].decode()

    def _format_rejection(self, key: paramiko.PKey) -> str:
        key_description = f"{key.get_name()} {key.fingerprint}"
        if self._exact_key_entries:
            return (
                f"The host key of {self._name} has changed: it is now {key_description}, which is "
                f"not the key at {self._exact_key_entries[0].location}. Someone may be "
                "intercepting the connection. If the host's administrator confirms the new key, "
                "replace that line."
            )
        file = next(map(str, self._hop.known_hosts_files), os.devnull)
        if file == os.devnull:  # Tools such as Vagrant generate such configs.
            file = "a file, and name that in provider.known_hosts"
        certificate_hint = ""
        if self._filter_by_marker("@cert-authority"):
            certificate_hint = " No valid certificate for this name was presented."
        return (
            f"The host key of {self._name} is unknown: {key_description}.{certificate_hint} "
            f"Check that fingerprint with the host's administrator, then add this line to "
            f"{file}:\n"
            f"{self._name} {key.get_name()} {key.get_base64()}"
        )


def _read_known_hosts(file: Path) -> Iterator[HostKeyEntry]:
    for location, fields in _read_fields(file, optional=True):
        marker = fields.pop(0) if fields[0].startswith("@") else ""
        if len(fields) >= 3:
            yield HostKeyEntry(marker, fields[0], fields[1], fields[2], location)


def _read_revoked_keys(file: Path) -> Iterator[HostKeyEntry]:
    """Parse a RevokedHostKeys file, which has one public key per line."""
    for location, fields in _read_fields(file, optional=False):
        if fields[0] == KRL_MAGIC:
            raise ProviderError(
                f"Cannot read the revoked host keys in {file}, which is a binary list. Run OpenSSH "
                "itself, with the command provider."
            )
        if len(fields) >= 2:
            yield HostKeyEntry("@revoked", "*", fields[0], fields[1], location)


def _read_fields(file: Path, *, optional: bool) -> Iterator[tuple[str, list[str]]]:
    """Yield the location and the fields of each line that is not blank or a comment."""
    try:
        text = file.read_text("utf-8-sig", errors="replace")
    except OSError as error:  # An unreadable file might revoke a key, so it is not skipped.
        if optional and isinstance(error, FileNotFoundError | NotADirectoryError):
            return
        raise ProviderError(f"Cannot read the host keys in {file}: {error.strerror}.") from error
    for line_number, line in enumerate(text.splitlines(), 1):
        if (fields := line.split()) and not fields[0].startswith("#"):
            yield f"{file}:{line_number}", fields


def _matches_host_patterns(patterns: str, name: str) -> bool:
    if patterns.startswith("|1|"):
        try:
            salt, digest = map(b64decode, patterns[3:].split("|"))
        except ValueError:
            return False
        return hmac.digest(salt, name.encode(), "sha1") == digest
    matched_patterns = [
        pattern
        for pattern in patterns.split(",")
        if _matches_wildcard(pattern.removeprefix("!"), name)
    ]
    return bool(matched_patterns) and not any(
        pattern.startswith("!") for pattern in matched_patterns
    )


def _matches_wildcard(pattern: str, name: str) -> bool:
    """Only * and ? are special: brackets are literal, as in [host]:port."""
    return fnmatchcase(name, pattern.lower().replace("[", "[[]"))
