"""Sharing a memory budget between the cache of past tokens and the pool of experts."""

from __future__ import annotations

import logging
import math
from typing import NamedTuple

from moeedge.backends.experts.policy import LfuPolicy, Sizes, smallest_pool
from moeedge.device.limits import return_freed_memory
from moeedge.errors import MoeEdgeError
from moeedge.store.manifest import Manifest
from moeedge.store.weights import round_up

logger = logging.getLogger(__name__)

CACHE_STEP = 256  # Positions. A cache grows by no more than this at once.
_USEFUL_CONTEXT = 2048
# Of what is spare, the cache's part when experts compete for it. Of free memory, the part that is taken.
_CACHE_SHARE, _FREE_SHARE = 1 / 4, 0.85
_MEBIBYTE = 1 << 20


class MemoryNeeds(NamedTuple):
    fixed: int
    per_position: int
    experts: Sizes
    lazy_cache: bool = False  # It takes memory only as it fills.

    def cache(self, context: int) -> int:
        return round_up(context, CACHE_STEP) * self.per_position

    @property
    def all_experts(self) -> int:
        return sum(map(sum, self.experts))


class MemoryLimits(NamedTuple):
    context: int
    may_shorten: bool = False  # The context is only a default.
    memory: int | None = None
    reserved: int = 0  # Host memory that the caller will take later, such as for grammars and request bodies.


class Allocation(NamedTuple):
    context: int
    pool: int | None = None  # None holds every expert.
    memory: int | None = None  # The budget, if there is one.


def least_memory(needs: MemoryNeeds, request: MemoryLimits) -> int:
    context = min(request.context, CACHE_STEP) if request.may_shorten else request.context
    return needs.fixed + smallest_pool(needs.experts) + needs.cache(context)


def divide_memory(needs: MemoryNeeds, request: MemoryLimits, memory: int) -> Allocation:
    """For a budget of at least `least_memory`."""
    spare, context = memory - needs.fixed, request.context
    if request.may_shorten and needs.per_position:
        room, useful = spare - needs.all_experts, needs.cache(min(context, _USEFUL_CONTEXT))
        if room < useful:
            pooled = spare - smallest_pool(needs.experts)
            room = max(int(pooled * _CACHE_SHARE), min(pooled // 3, useful)) if needs.all_experts else spare
        context = min(context, CACHE_STEP * max(1, room // needs.cache(1)))
    pool = spare - needs.cache(context)
    return Allocation(context, pool if pool < needs.all_experts else None, memory)


def fit_budget(needs: MemoryNeeds, request: MemoryLimits, free: int) -> Allocation:
    """Says what it decides. `free` is the most that the process could hold."""
    memory, least = request.memory, least_memory(needs, request)
    if memory is None:
        # A context that was asked for by name may be a limit that is never reached. The default must fit.
        lazy = needs.lazy_cache and not request.may_shorten
        filled = min(request.context, _USEFUL_CONTEXT) if lazy else request.context
        if needs.fixed + needs.all_experts + needs.cache(filled) <= free:
            if needs.fixed + needs.all_experts + needs.cache(request.context) > free:
                logger.warning(
                    f"A full context will not fit in the {_show(free)} that is free. Lower --context."
                )
            return Allocation(request.context)
        memory = min(free, max(least, int(free * _FREE_SHARE)))
        logger.warning(
            f"This model does not fit in the {_show(free)} that is free, so it gets --memory {_show(memory)}."
        )
    if memory < least:
        enough = _show(round_up(least + 8 * _MEBIBYTE, _MEBIBYTE))  # No two starts take quite the same.
        remedy = "" if request.may_shorten else ", or a shorter context"
        raise MoeEdgeError(
            f"{_show(memory)} is too little memory for this model. It needs --memory {enough}{remedy}."
        )
    return_freed_memory(from_now_on=True)
    shares = divide_memory(needs, request, memory)
    held = f"{math.floor(100 * shares.pool / needs.all_experts)}% of the" if shares.pool else "all the"
    logger.info(f"Within {_show(memory)}: {held} experts, and a context of {shares.context:,} tokens.")
    return shares


def starting_policy(manifest: Manifest, sizes: Sizes, pool: int) -> LfuPolicy:
    return LfuPolicy(sizes, [share for layer in manifest.expert_shares() for share in layer], pool)


def _show(size: int) -> str:
    return f"{size // _MEBIBYTE}MiB"
