"""The `e2b` provider. The SDK is imported on first use."""

import os
from dataclasses import dataclass

from seamkit.capabilities.errors import ProviderError, require_extra
from seamkit.capabilities.provider import Launch, Link, Remains
from seamkit.providers.e2b.settings import E2BSettings
lazy from seamkit.providers.e2b.account import Account
lazy from seamkit.providers.e2b.link import open_link


@dataclass(frozen=True)
class E2B(E2BSettings):
    async def connect(self, launch: Launch) -> Link:
        account = self._create_account()  # First, because it reports a missing SDK.
        return await open_link(account, launch)

    async def release(self, launch: Launch) -> None:
        account = self._create_account()
        await account.run_on_sdk_loop(account.release_sandbox(launch))

    async def sandboxes(self) -> list[Remains]:
        account = self._create_account()
        return await account.run_on_sdk_loop(account.list_sandboxes())

    def _create_account(self) -> Account:
        if not (api_key := os.environ.get(self.api_key_env, "").strip()):
            raise ProviderError(
                f"E2B needs an API key, and {self.api_key_env} is not set. Export the key under "
                "that name, or name another variable in provider.api_key_env."
            )
        with require_extra("e2b"):
            return Account(self, api_key)
