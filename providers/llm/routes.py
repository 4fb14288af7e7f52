"""The configured routes, and the model that serves each one."""

import os
from collections.abc import Callable, Mapping
from contextlib import AsyncExitStack

import anyio
import anyio.to_thread

from seamkit.capabilities.errors import ConfigError, require_extra
from seamkit.capabilities.guards import Enforcer
from seamkit.capabilities.llm_seam import LLM
from seamkit.providers.llm.budget import TokenBudget
lazy from seamkit.capabilities.llm import MIN_SECRET_KEY_LENGTH, Model, Route
lazy from seamkit.providers.llm.anthropic import AnthropicModel
lazy from seamkit.providers.llm.openai import OpenAIModel
lazy from seamkit.providers.llm.scripted import Replay, Scripted
lazy from seamkit.providers.llm.seam import RoutedLLM


class Routes:
    def __init__(self, routes: Mapping[str, Route | Model]) -> None:
        self._routes: dict[str, Route] = {}
        self._models: dict[str, Model] = {}
        for name, route in routes.items():
            if isinstance(route, Route):
                self._routes[name] = route
            else:
                self.register_model(name, route)
        self._budgets: dict[str, TokenBudget] = {}
        self._load_lock = anyio.Lock()
        self._exit_stack = AsyncExitStack()
        for name in self._routes:
            self.get_fallback_chain(name)

    @property
    def api_keys(self) -> dict[str, str]:
        """The routes' API keys, by environment variable name."""
        names = filter(None, (route.key_variable for route in self._routes.values()))
        values = {name: os.environ.get(name, "").strip() for name in names}
        return {
            name: value for name, value in values.items() if len(value) >= MIN_SECRET_KEY_LENGTH
        }

    def create_llm(
        self, enforcer: Enforcer, token_budget: int | None = None, account: str | None = None
    ) -> LLM:
        """Return a plugin's `LLM`. Its budget is stored by `account` or plugin, and outlives it."""
        if token_budget is None:
            return RoutedLLM(self, enforcer, None)
        name = enforcer.plugin if account is None else account
        return RoutedLLM(self, enforcer, self._budgets.setdefault(name, TokenBudget(token_budget)))

    def register_model(self, name: str, model: Model) -> Callable[[], object]:
        """Add a route for `model`, and return a function that removes the route."""
        self._routes[name], self._models[name] = Route("scripted", model=model.name), model
        return lambda: (self._routes.pop(name), self._models.pop(name))

    def get_fallback_chain(self, name: str) -> dict[str, Route]:
        """Return the route and its direct fallbacks, in order."""
        fallback = self._get_route(name).fallback
        fallback_names = (fallback,) if isinstance(fallback, str) else fallback
        return {route_name: self._get_route(route_name) for route_name in (name, *fallback_names)}

    async def get_model(self, name: str) -> Model:
        if name not in self._models:
            async with self._load_lock:
                if name not in self._models:
                    # Use a thread, because importing an SDK takes one or two seconds.
                    model = await anyio.to_thread.run_sync(_load_model, name, self._routes[name])
                    if close := getattr(model, "aclose", None):
                        self._exit_stack.push_async_callback(close)
                    self._models[name] = model
        return self._models[name]

    async def aclose(self) -> None:
        await self._exit_stack.aclose()

    def _get_route(self, name: str) -> Route:
        if name not in self._routes:
            configured_names = ", ".join(self._routes) or "none"
            raise ConfigError(
                f"no such route (configured: {configured_names}). Add it to the config, as in "
                f"llm: {{{name}: {{type: openai, model: NAME, base_url: URL, api_key_env: VAR}}}}",
                key=f"llm.{name}",
            )
        return self._routes[name]


def _load_model(name: str, route: Route) -> Model:
    if route.type == "openai":
        with require_extra("openai"):
            return OpenAIModel(name, route)
    if route.type == "anthropic":
        with require_extra("anthropic"):
            return AnthropicModel(name, route)
    return Replay(route.log) if route.log else Scripted(route.replies)
