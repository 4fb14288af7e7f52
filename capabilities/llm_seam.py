"""The LLM seam's Protocol. It is apart from its data types, which only a model call needs."""

from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager
from typing import Protocol, Unpack

lazy from seamkit.capabilities.llm import Event, Messages, Options, Reply


class LLM(Protocol):
    async def complete(self, messages: Messages, **options: Unpack[Options]) -> Reply:
        """Return a model's reply, using retries and fallbacks.

        Raises:
            ConfigError: there is no such route.
            Denied: the policy does not allow the model, or the token budget is spent.
            ModelError: the last attempt failed.
        """

    def stream(
        self, messages: Messages, **options: Unpack[Options]
    ) -> AbstractAsyncContextManager[AsyncIterator[Event]]:
        """Like `complete`, but stream the text. Exiting the context cancels the request."""
