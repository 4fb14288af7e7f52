"""Lists the sandboxes that workers have left in a target."""

import re
from collections.abc import Sequence

from seamkit.capabilities.provider import Launch, Provider, Remains
from seamkit.providers.client.bootstrap import start_worker
from seamkit.providers.client.call import call_supervisor
from seamkit.providers.client.decoding import ProtocolError
from seamkit.providers.client.multiplexer import Multiplexer
from seamkit.providers.client.tasks import BackgroundTasks, run_shielded
from seamkit.providers.portable.protocol.messages.supervisor import (
    LIST_SANDBOXES,
    ListSandboxesRequest,
    SandboxEntry,
)


async def list_sandboxes(
    provider: Provider,
    launch: Launch,
    ids_to_remove: Sequence[str] = (),
    cache_keys_to_remove: list[str] | None = None,
) -> list[Remains]:
    """Remove the unused sandboxes in `ids_to_remove`, and list the rest. None is opened."""
    link, tasks = await provider.connect(launch), BackgroundTasks()
    try:
        await start_worker(link)
        multiplexer = Multiplexer(link, tasks, on_notice=lambda notice: None)
        multiplexer.max_missed_heartbeats *= 50  # Removing a large tree blocks the supervisor.
        request = ListSandboxesRequest(
            ids_to_remove=list(ids_to_remove), cache_keys_to_remove=cache_keys_to_remove
        )
        reply = await call_supervisor(multiplexer, LIST_SANDBOXES, request)
    finally:
        try:
            await run_shielded(tasks.aclose)
        finally:
            await run_shielded(link.aclose)
    return list(map(_convert_entry, reply["sandboxes"]))


def _convert_entry(entry: SandboxEntry) -> Remains:
    sandbox_id, expires_at = entry["sandbox_id"], entry["expires_at"]
    if not re.fullmatch("[0-9a-f]+", sandbox_id):
        raise ProtocolError(sandbox_id, "a hexadecimal sandbox id")
    if isinstance(expires_at, int):  # Unlike a float, it can overflow in later arithmetic.
        raise ProtocolError(expires_at, "a float")
    return Remains(sandbox_id, {}, attached=expires_at is None, expires=expires_at)
