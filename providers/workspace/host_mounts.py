"""Mounts directories of the host into a local sandbox's copy, instead of copying them.

Call these functions before the sandbox's first command starts. The mounts last through
reconnection and attachment.
"""

from collections.abc import Sequence

from seamkit.providers.client.call import call_supervisor
from seamkit.providers.client.worker_client import WorkerClient
from seamkit.providers.portable.protocol.messages import supervisor as messages


def can_mount_host_directories(worker_client: WorkerClient) -> bool:
    return bool(worker_client.place.host_directory and worker_client.layout.git_objects_directory)


async def mount_in_place(worker_client: WorkerClient, relative_paths: Sequence[str]) -> None:
    """Mount these directories of the host's workspace at the same paths in the copy, writable."""
    request = messages.PathsRequest(paths=list(relative_paths))
    await call_supervisor(await worker_client.get_multiplexer(), messages.MOUNT_IN_PLACE, request)
    workspace = worker_client.layout.workspace
    worker_client.add_mounted_paths([f"{workspace}/{path}" for path in relative_paths])


async def share_git_objects(
    worker_client: WorkerClient, object_directories: Sequence[str]
) -> dict[str, str]:
    """Mount these real paths of the host read-only, and return the mount point of each.

    One that cannot be mounted is omitted, and its objects must be copied.
    """
    if not (object_directories and can_mount_host_directories(worker_client)):
        return {}
    request = messages.PathsRequest(paths=list(object_directories))
    multiplexer = await worker_client.get_multiplexer()
    reply = await call_supervisor(multiplexer, messages.MOUNT_GIT_OBJECTS, request)
    return dict(reply["mount_points"])
