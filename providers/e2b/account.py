"""Creates, lists, pauses and deletes E2B sandboxes.

Every coroutine except `Account.run_on_sdk_loop` must run on the SDK's loop.
"""

import asyncio
import contextlib
import hashlib
import math
import uuid
from collections.abc import Coroutine, Iterator
from dataclasses import replace
from typing import Any

import e2b

from seamkit.capabilities.errors import ProviderError, SandboxLost, SeamkitError
from seamkit.capabilities.provider import Launch, Place, Remains
from seamkit.providers.e2b import renewal
from seamkit.providers.e2b.loop import SdkTask
from seamkit.providers.e2b.settings import E2BSettings

SHELL = ("/bin/sh", "-c")
"""The SDK's default is a login shell, whose profile may print."""

MIN_RETENTION = 3600
MAX_RETENTION = 3_153_600_000
OUTPUT_TAIL_LENGTH = 2000
DISCARD_TIMEOUT = 10
_OWNER_METADATA = {"made-by": "seamkit"}
_ID_METADATA_KEY = "seamkit-id"


class Account:
    def __init__(self, settings: E2BSettings, api_key: str) -> None:
        self.settings = settings
        self._api_params: e2b.ApiParams = {
            "api_key": api_key,
            "domain": settings.domain,
            "api_url": settings.api_url,
            "sandbox_url": settings.sandbox_url,
            "debug": False,  # E2B_DEBUG would send commands to this machine.
            "retries": 6,
        }

    async def run_on_sdk_loop[T](self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Await `coroutine` from the caller's loop, and translate the SDK's errors."""
        with self._translate_errors():
            return await SdkTask(coroutine).wait_for_result()

    async def create_sandbox(self, launch: Launch) -> tuple[e2b.AsyncSandbox, Place]:
        settings = self.settings
        sandbox = await e2b.AsyncSandbox.create(
            settings.template,
            timeout=settings.lifetime,
            metadata={**_OWNER_METADATA, _ID_METADATA_KEY: launch.id},
            allow_internet_access=bool(settings.setup),
            network={"allow_public_traffic": False},
            lifecycle=_build_lifecycle(launch.ttl),
            idempotency_key=str(uuid.uuid4()),  # The SDK retries a create that may have succeeded.
            **self._api_params,
        )
        try:
            renewal.start_renewal(sandbox, settings.lifetime, is_new_client=True)
            await self._run_setup_commands(sandbox)
            place = await self._build_place(launch, sandbox)
            return sandbox, replace(place, identity=self._compute_identity(sandbox))
        except BaseException:
            await discard_sandbox(sandbox)
            raise

    async def resume_sandbox(self, launch: Launch) -> tuple[e2b.AsyncSandbox, Place]:
        sandbox_id, lifetime = await self._get_verified_sandbox_id(launch), self.settings.lifetime
        sandbox = await e2b.AsyncSandbox.connect(sandbox_id, timeout=lifetime, **self._api_params)
        place = await self._build_place(launch, sandbox)
        renewal.start_renewal(sandbox, lifetime, is_new_client=launch.attaching)
        return sandbox, place

    async def release_sandbox(self, launch: Launch) -> None:
        sandbox_id = (launch.state or {}).get("sandbox", "")
        if launch.attaching:
            await renewal.remove_client(sandbox_id)
            return
        await renewal.stop_renewal(sandbox_id)
        if launch.ttl is None:
            with contextlib.suppress(SandboxLost, e2b.SandboxNotFoundException):
                await e2b.AsyncSandbox.kill(
                    await self._get_verified_sandbox_id(launch), **self._api_params
                )
        else:
            sandbox_id = await self._get_verified_sandbox_id(launch)
            await e2b.AsyncSandbox.set_paused_retention(
                sandbox_id, _compute_retention(launch.ttl), **self._api_params
            )
            await e2b.AsyncSandbox.pause(sandbox_id, **self._api_params)

    async def list_sandboxes(self) -> list[Remains]:
        pages = e2b.AsyncSandbox.list(
            e2b.SandboxQuery(metadata=_OWNER_METADATA), **self._api_params
        )
        infos: list[e2b.SandboxInfo] = []
        while pages.has_next:
            infos += await pages.next_items()
        return [_build_remains(info) for info in infos if _ID_METADATA_KEY in info.metadata]

    async def _get_verified_sandbox_id(self, launch: Launch) -> str:
        """Return the E2B id in `launch.state`, if that sandbox was created for `launch.id`."""
        if sandbox_id := (launch.state or {}).get("sandbox"):
            info = await e2b.AsyncSandbox.get_info(sandbox_id, **self._api_params)
            if info.metadata.get(_ID_METADATA_KEY) == launch.id:
                return sandbox_id
        raise SandboxLost(
            f"The ref for sandbox {launch.id} does not name an E2B sandbox that seamkit created "
            "for it. Attach with the ref and the provider that it was detached from."
        )

    async def _run_setup_commands(self, sandbox: e2b.AsyncSandbox) -> None:
        for command in self.settings.setup:
            await _run_as_root(sandbox, command)
        if self.settings.setup:
            await sandbox.update_network({"allow_internet_access": False})

    async def _build_place(self, launch: Launch, sandbox: e2b.AsyncSandbox) -> Place:
        """Query the user name on each connection, so that a ref cannot select the user."""
        user = await sandbox.commands.run("id -un", shell=SHELL)
        return Place(
            directory=self.settings.directory or None,
            user=user.stdout.strip(),
            container=launch.disposable,
            state={"sandbox": sandbox.sandbox_id},
        )

    def _compute_identity(self, sandbox: e2b.AsyncSandbox) -> str | None:
        """Return the `Place.identity` of a new sandbox, in which only its template's code has run.

        A sandbox with `setup` has none: those commands run downloaded code as root, which could
        alter the bytecode that later sandboxes receive. A resumed sandbox has none either, because
        a ref may name a sandbox of another template.
        """
        if self.settings.setup:
            return None
        config = sandbox.connection_config  # It includes the SDK's environment variables.
        key_digest = hashlib.sha256(str(config.api_key).encode()).hexdigest()
        endpoints = (config.domain, config.api_url, self.settings.sandbox_url)
        return repr(("e2b", endpoints, key_digest, self.settings.template, self.settings.python))

    @contextlib.contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except SeamkitError:
            raise
        except (e2b.SandboxNotFoundException, e2b.SandboxNotRunningException) as error:
            raise SandboxLost(
                f"The E2B sandbox has expired or was deleted, and its files are gone ({error}). "
                "Open a new one. A longer ttl keeps an unused sandbox for longer."
            ) from error
        except Exception as error:  # The SDK also propagates its HTTP libraries' errors.
            raise ProviderError(self._format_error(error)) from error

    def _format_error(self, error: Exception) -> str:
        cause = str(error).rstrip(".") or type(error).__name__
        if isinstance(error, e2b.AuthenticationException):
            return f"E2B refused the key in {self.settings.api_key_env}: {cause}. Check the key."
        if isinstance(error, e2b.RateLimitException | e2b.ServiceBusyException):
            return f"E2B is limiting requests: {cause}. Run fewer sandboxes at once, or try later."
        if isinstance(error, e2b.SandboxException):
            return f"E2B failed with template {self.settings.template}: {cause}."
        return f"Cannot reach E2B: {cause}. Check the network, and provider.domain if it is set."


async def discard_sandbox(sandbox: e2b.AsyncSandbox) -> None:
    """Delete a sandbox whose worker never started. If the deletion fails, the sandbox expires."""
    await renewal.stop_renewal(sandbox.sandbox_id)
    with contextlib.suppress(Exception):
        await asyncio.wait_for(sandbox.kill(), DISCARD_TIMEOUT)


async def _run_as_root(sandbox: e2b.AsyncSandbox, command: str) -> None:
    output_tail = ""

    def append_output(text: str) -> None:
        nonlocal output_tail
        output_tail = (output_tail + text)[-OUTPUT_TAIL_LENGTH:]

    try:
        await sandbox.commands.run(
            command,
            user="root",
            timeout=0,
            retain_output=False,
            shell=SHELL,
            on_stdout=append_output,
            on_stderr=append_output,
        )
    except e2b.CommandExitException as error:
        raise ProviderError(
            f"provider.setup: {command!r} failed with exit code {error.exit_code}.\n"
            f"{output_tail}".strip()
        ) from None


def _build_lifecycle(ttl: float | None) -> e2b.SandboxLifecycle:
    """Always pause on timeout: the action is fixed at creation, and a later ref needs the files."""
    return {
        "on_timeout": "pause",
        "auto_resume": False,
        "paused_retention": _compute_retention(ttl or 0),
    }


def _compute_retention(ttl: float) -> int:
    return math.ceil(max(MIN_RETENTION, min(ttl, MAX_RETENTION)))


def _build_remains(info: e2b.SandboxInfo) -> Remains:
    return Remains(
        id=info.metadata[_ID_METADATA_KEY],
        state={"sandbox": info.sandbox_id},
        attached=info.state == e2b.SandboxState.RUNNING,
        expires=info.paused_expires_at.timestamp() if info.paused_expires_at else None,
    )
