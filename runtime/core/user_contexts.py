"""Direct calls as another user: the main compartment's grant, in one compartment per account."""

from dataclasses import replace
from typing import NamedTuple

from seamkit.capabilities.context import Context
from seamkit.capabilities.errors import InvalidArgument
from seamkit.capabilities.grant import Account
from seamkit.core.plugin_context import PluginContext
from seamkit.providers.client.compartment import Compartment

MAX_USER_LENGTH = 256


class _CacheKey(NamedTuple):
    main_compartment: Compartment
    """Changes when the sandbox migrates to another provider."""
    account: Account
    home: str


class UserContexts:
    def __init__(self) -> None:
        self._cache: dict[_CacheKey, Context] = {}

    async def get_context(self, direct_context: PluginContext, user: str) -> Context:
        if not (isinstance(user, str) and 0 < len(user) <= MAX_USER_LENGTH):
            raise InvalidArgument(f"user must be a name or a uid, as a string, not {user!r:.80}")
        deployment, main_compartment = direct_context.deployment, direct_context.compartment
        reply = await deployment.worker_client.find_account(user)
        if reply is None:
            return direct_context.context
        account, home = Account(reply["name"], tuple(reply["ids"])), reply["home"]
        if (key := _CacheKey(main_compartment, account, home)) not in self._cache:
            grant = replace(main_compartment.grant, home=home, account=account)
            compartment = Compartment(deployment.worker_client, grant)
            self._cache[key] = deployment.create_context(
                compartment, grant, direct_context.enforcer, direct_context.context.llm
            )
        return self._cache[key]
