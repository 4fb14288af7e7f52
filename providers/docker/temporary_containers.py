"""Short-lived containers that run a preparation step or serve as a lock."""

import socket
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress

from anyio.from_thread import check_cancelled
from docker.errors import APIError, NotFound

from seamkit.providers.docker import labels
from seamkit.providers.docker.daemon import HTTP_CONFLICT, Daemon, Json
from seamkit.providers.docker.inventory import is_client_dead, parse_timestamp
from seamkit.providers.docker.link import Demultiplexer
from seamkit.providers.transport.sockets import READ_SIZE

POLL_INTERVAL = 0.1
STALE_LOCK_TIMEOUT = 300


@contextmanager
def create_temporary_container(
    daemon: Daemon, config: Json, name: str | None = None, platform: str | None = None
) -> Iterator[str]:
    """Create a container without starting it, yield its id, and remove it on exit."""
    container_id = daemon.create_container(
        name or labels.generate_container_name(), config, platform
    )
    try:
        yield container_id
    finally:
        daemon.remove_container(container_id)


def run_container(daemon: Daemon, container_id: str, on_stdout: Callable[[bytes], object]) -> str:
    """Run the container until it exits, and return the end of its stderr."""
    demultiplexer = Demultiplexer()
    with closing(stream_stdout(daemon, container_id, demultiplexer)) as chunks:
        for data in chunks:
            on_stdout(data)
    return demultiplexer.stderr


def stream_stdout(
    daemon: Daemon, container_id: str, demultiplexer: Demultiplexer
) -> Generator[bytes]:
    """Start the container and yield its stdout. Closing the generator closes its stdin."""
    with daemon.attach_container(container_id) as stream:
        daemon.api.start(container_id)
        yield from map(demultiplexer.feed, _receive_chunks(stream))


def _receive_chunks(stream: socket.socket) -> Iterator[bytes]:
    stream.settimeout(POLL_INTERVAL)
    while True:
        check_cancelled()
        with suppress(TimeoutError):
            if not (data := stream.recv(READ_SIZE)):
                return
            yield data


@contextmanager
def create_lock_container(daemon: Daemon, config: Json, name: str) -> Iterator[str]:
    """Hold the container `name`. Names are unique, so it is a lock among a daemon's clients."""
    with ExitStack() as stack:
        while True:
            try:
                container_id = stack.enter_context(create_temporary_container(daemon, config, name))
                break
            except APIError as error:
                if error.status_code != HTTP_CONFLICT:
                    raise
            _remove_stale_lock(daemon, name)
            check_cancelled()
            time.sleep(POLL_INTERVAL)
        yield container_id


def _remove_stale_lock(daemon: Daemon, name: str) -> None:
    with suppress(NotFound):
        holder = daemon.api.inspect_container(name)
        age = time.time() - parse_timestamp(holder["Created"])
        if age > STALE_LOCK_TIMEOUT or is_client_dead(holder["Config"]["Labels"]):
            daemon.remove_container(holder["Id"])
