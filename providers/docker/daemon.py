"""The connection to the Docker daemon, and its basic requests. Every call blocks."""

import json
import os
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any
from urllib.parse import quote

import docker
from docker.context import ContextAPI
from docker.errors import APIError, ContextNotFound, DockerException, NotFound
from docker.utils import kwargs_from_env
from urllib3.exceptions import HTTPError

from seamkit.capabilities.errors import ProviderError, SeamkitError
from seamkit.providers.docker.settings import DockerSettings
from seamkit.providers.docker.tunnel import open_tunnel

Json = dict[str, Any]

MIN_API_VERSION = "1.41"
PING_TIMEOUT = 10
REQUEST_TIMEOUT = 600
HTTP_CONFLICT = 409
PLATFORM_PARTS = ("os", "architecture", "variant")


class Daemon:
    def __init__(self, address: str, api: docker.APIClient, cleanup: ExitStack) -> None:
        self.address = address
        self.api = api
        self.is_local = api.base_url == "http+docker://localhost"
        self._cleanup = cleanup

    def create_container(self, name: str, config: Json, platform: str | None = None) -> str:
        create_from_config: Any = self.api.create_container_from_config
        return str(create_from_config(config, name, platform)["Id"])

    def inspect_image(self, name: str, platform: str | None = None) -> Json:
        """In the containerd store, one id covers all platforms. API 1.49 can select one."""
        platform_fields = dict(zip(PLATFORM_PARTS, (platform or "").split("/"), strict=False))
        params = (
            {"platform": json.dumps(platform_fields)} if "architecture" in platform_fields else {}
        )
        url = self._build_url(f"images/{quote(name, safe='/:')}/json")
        response = self.api.get(url, params=params, timeout=REQUEST_TIMEOUT)
        return dict(self.api._result(response, json=True))  # type: ignore[attr-defined]

    def stop_container(self, container_id: str) -> None:
        try:
            self.api.kill(container_id)
        except APIError as error:
            if error.status_code != HTTP_CONFLICT:
                raise
        self.api.wait(container_id, timeout=REQUEST_TIMEOUT)

    def attach_container(
        self, container_id: str, *, transfer_ownership: bool = False
    ) -> socket.socket:
        """Return a socket for the container's stdin and multiplexed output.

        With `transfer_ownership`, a tunnel takes over the API client and outlives this object.
        """
        streams = {"stdin": 1, "stdout": 1, "stderr": 1, "stream": 1}
        stream: Any = self.api.attach_socket(container_id, streams)
        if isinstance(stream, socket.SocketIO):
            with stream._response:  # type: ignore[attr-defined]
                raw_socket: socket.socket = stream._sock.dup()  # type: ignore[attr-defined]
            raw_socket.settimeout(None)
            return raw_socket
        cleanup = self._cleanup.pop_all() if transfer_ownership else ExitStack()
        cleanup.enter_context(stream._response)
        return open_tunnel(stream, cleanup)

    def remove_container(self, container_id: str) -> None:
        """Remove the container, or wait for the removal that is already in progress."""
        with suppress(NotFound):
            try:
                self.api.remove_container(container_id, v=True, force=True)
            except APIError as error:
                if error.status_code != HTTP_CONFLICT:
                    raise
                self.api.wait(container_id, timeout=REQUEST_TIMEOUT, condition="removed")

    def stat_path(self, container_id: str, path: str) -> Json | None:
        """Return the metadata of `path`, or None if missing. A final symlink is not followed."""
        url = self._build_url(f"containers/{container_id}/archive")
        response = self.api.head(url, params={"path": path}, timeout=REQUEST_TIMEOUT)
        header = response.headers.get("X-Docker-Container-Path-Stat")
        return docker.utils.decode_json_header(header) if header else None

    def _build_url(self, path: str) -> str:
        return f"{self.api.base_url}/v{self.api.api_version}/{path}"


@contextmanager
def connect_daemon(settings: DockerSettings) -> Iterator[Daemon]:
    """Connect to the daemon, and translate the SDK's errors to `ProviderError`."""
    with ExitStack() as cleanup:
        address = settings.host or settings.context or "its default address"
        try:
            endpoint = _resolve_endpoint(settings)
            address = endpoint.get("base_url", address)
            _check_unix_socket(address)
            api = cleanup.enter_context(docker.APIClient(version=MIN_API_VERSION, **endpoint))
            _negotiate_api_version(api)
        except Exception as error:  # Each transport has errors of its own, with no common base.
            raise _create_connection_error(address, error) from error
        try:
            yield Daemon(address, api, cleanup)
        except SeamkitError:
            raise
        except APIError as error:
            raise ProviderError(
                f"Docker rejected the request: {error.explanation or error}"
            ) from error
        except (DockerException, HTTPError, OSError) as error:
            raise ProviderError(f"Docker at {address} failed: {_unwrap_error(error)}") from error


def _resolve_endpoint(settings: DockerSettings) -> Json:
    """Select the endpoint as the docker CLI does. The SDK would ignore an unknown context."""
    if settings.host or (os.environ.get("DOCKER_HOST") and not settings.context):
        host = settings.host or os.environ["DOCKER_HOST"]
        if not host.startswith(("tcp:", "https:")):
            return {"base_url": host}
        return dict(kwargs_from_env({**os.environ, "DOCKER_HOST": host}))
    name = settings.context or os.environ.get("DOCKER_CONTEXT") or None
    if ContextAPI.get_context(name) is None:
        raise ContextNotFound(name or "(current)")
    return dict(ContextAPI.kwargs_from_context(name))


def _check_unix_socket(address: str) -> None:
    """Test the connection first, because the SDK leaks its socket if connecting fails."""
    if address.startswith("unix://"):
        with socket.socket(socket.AF_UNIX) as probe:
            probe.connect("/" + address.removeprefix("unix://").lstrip("/"))


def _negotiate_api_version(api: docker.APIClient) -> None:
    # Proxy and CA variables are for the web. REQUESTS_CA_BUNDLE would replace the daemon's CA.
    api.trust_env = False
    api.timeout = REQUEST_TIMEOUT
    # The SDK's negotiation requests /version, for which the daemon runs three programs.
    response = api.get(f"{api.base_url}/_ping", timeout=PING_TIMEOUT)
    response.raise_for_status()
    if "Api-Version" not in response.headers:
        raise DockerException(
            "the response to /_ping has no Api-Version header, so it is not Docker"
        )
    api._version = response.headers["Api-Version"]  # type: ignore[attr-defined]


def _create_connection_error(address: str, error: BaseException) -> ProviderError:
    cause = _unwrap_error(error)
    remedy = "Start Docker, or name another daemon with provider.host or provider.context."
    if address.startswith("/"):
        remedy = f"Write a socket's path as unix://{address}."
    elif address.startswith("ssh://"):
        remedy = f"Check that `ssh {address} docker version` works without a prompt."
    elif isinstance(cause, PermissionError):
        remedy = "Join the group that owns its socket, or use rootless Docker."
    elif isinstance(cause, ContextNotFound):
        remedy = "`docker context ls` lists the names that provider.context takes."
    return ProviderError(f"Cannot reach Docker at {address}: {str(cause).rstrip('.')}. {remedy}")


def _unwrap_error(error: BaseException) -> BaseException:
    """Return the original exception that requests and urllib3 wrapped."""
    while type(error).__module__.startswith(("requests", "urllib3")) and error.__context__:
        error = error.__context__
    return error
