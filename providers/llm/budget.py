"""A plugin's token budget. Each request reserves its maximum, so concurrency cannot exceed it."""

import anyio

from seamkit.capabilities.errors import Denied


class TokenBudget:
    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._spent_tokens = 0
        self._reserved_tokens = 0
        self._released = anyio.Event()

    async def reserve_tokens(self, input_tokens: int, output_tokens: int) -> int:
        """Reserve tokens for a request, and return the token limit for its reply."""
        while self._reserved_tokens and input_tokens + output_tokens > self._available_tokens:
            await self._released.wait()
        max_output_tokens = min(output_tokens, self._available_tokens - input_tokens)
        if max_output_tokens < 1:
            raise Denied(
                f"a model request of about {input_tokens:,} tokens (rule limits.tokens: "
                f"{self._spent_tokens:,} of {self._limit:,} are spent). "
                "To allow it, raise policy.limits.tokens.",
                rule="limits.tokens",
            )
        self._reserved_tokens += input_tokens + max_output_tokens
        return max_output_tokens

    def release_reservation(self, reserved_tokens: int, spent_tokens: int) -> None:
        self._reserved_tokens -= reserved_tokens
        self._spent_tokens += spent_tokens
        self._released.set()
        self._released = anyio.Event()

    @property
    def _available_tokens(self) -> int:
        return self._limit - self._spent_tokens - self._reserved_tokens
