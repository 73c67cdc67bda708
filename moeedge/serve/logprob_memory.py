"""Bounds the memory that open requests hold in log-probabilities."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from moeedge.runtime.generation import Generation
from moeedge.serve.errors import ApiError

BUDGETED_BYTES, UNBUDGETED_BYTES = 12 << 20, 256 << 20  # With --memory, and without it.
# What a scored token and each of its log-probabilities take: as objects, in a reply, and as JSON.
_TOKEN_BYTES, _ENTRY_BYTES = 600, 300

Generations = Sequence[Generation[Any]]


class LogprobMemory:
    """They are counted as they come. To reserve the most would refuse every request without `max_tokens`."""

    def __init__(self, total: int) -> None:
        self._total = total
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
        """If they take too much, this ends the running request that holds the most."""
        requests = [each for each in list(self._requests.values()) if not any(x.error for x in each)]
        if sum(map(_held_bytes, requests)) <= self._total:
            return
        running = [each for each in requests if not all(x.done for x in each)]
        if largest := max(running, key=_held_bytes, default=None):
            largest[0].fail(self._refusal(alone=_held_bytes(largest) > self._total))

    def _refusal(self, alone: bool) -> ApiError:
        limit = f"The server keeps {self._total >> 20} MiB for log-probabilities"
        if alone:
            remedy = "Ask for fewer tokens, choices or top log-probabilities."
            return ApiError(
                f"{limit}, and this request needs more. {remedy}", param="logprobs", code="too_many_logprobs"
            )
        return ApiError(f"{limit}, and other requests hold the rest. Try again.", 429, code="out_of_memory")


def _held_bytes(generations: Generations) -> int:
    tokens = sum(len(each.logprobs) + len(each.prompt_logprobs) for each in generations)
    return tokens * (_TOKEN_BYTES + _ENTRY_BYTES * (1 + (generations[0].sampler.settings.logprobs or 0)))
