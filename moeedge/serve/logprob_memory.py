"""Bounds the memory that open requests hold in log-probabilities."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from moeedge.runtime.generation import Generation
from moeedge.serve.errors import ApiError

BUDGETED_BYTES, UNBUDGETED_BYTES = 16 << 20, 256 << 20  # With --memory, and without it.
# One log-probability as objects, as part of a reply, and as JSON.
_ENTRY_BYTES = 400

Generations = Sequence[Generation[Any]]


class LogprobMemory:
    """They are counted as they come. To reserve the most would refuse every request without `max_tokens`."""

    def __init__(self, total: int) -> None:
        self._most = total // _ENTRY_BYTES
        self._requests: dict[int, Generations] = {}

    @contextmanager
    def counting(self, generations: Generations) -> Iterator[None]:
        """A request counts until its reply has been sent."""
        if generations[0].sampler.settings.logprobs is not None:
            self._requests[id(generations)] = generations
        try:
            yield
        finally:
            self._requests.pop(id(generations), None)

    def enforce(self) -> None:
        """If they are too many, this ends the running request that holds the most."""
        requests = [each for each in list(self._requests.values()) if not any(x.error for x in each)]
        if sum(map(_entries, requests)) <= self._most:
            return
        running = [each for each in requests if not all(x.done for x in each)]
        if largest := max(running, key=_entries, default=None):
            largest[0].fail(self._refusal(alone=_entries(largest) > self._most))

    def _refusal(self, alone: bool) -> ApiError:
        limit = f"The server can hold {self._most:,} log-probabilities at once"
        if alone:
            remedy = "Ask for fewer tokens, choices or top log-probabilities."
            return ApiError(
                f"{limit}, and this request has more. {remedy}", param="logprobs", code="too_many_logprobs"
            )
        return ApiError(f"{limit}, and other requests hold the rest. Try again.", 429, code="out_of_memory")


def _entries(generations: Generations) -> int:
    tokens = sum(len(each.logprobs) + len(each.prompt_logprobs) for each in generations)
    return tokens * (1 + (generations[0].sampler.settings.logprobs or 0))
