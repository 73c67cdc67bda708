"""Sharing a memory budget between the KV cache and the pool of experts."""

from __future__ import annotations

import logging
from typing import NamedTuple

from moeedge.backends.experts.policy import LfuPolicy, Sizes, smallest_pool
from moeedge.device.limits import return_freed_memory
from moeedge.errors import MoeEdgeError
from moeedge.model.state import PAGE, KvType, States, bytes_per_position, sequence_bytes
from moeedge.store.manifest import Manifest
from moeedge.store.weights import round_up

logger = logging.getLogger(__name__)

_USEFUL_CONTEXT = 2048
_KV_CACHE_SHARE = 1 / 4  # The KV cache gets this part of the spare memory, when experts compete for it.
FREE_SHARE = 0.85  # A model that does not fit, and has no budget, takes this part of the free memory.
_MEBIBYTE = 1 << 20


class MemoryNeeds(NamedTuple):
    fixed: int
    per_position: int
    experts: Sizes
    lazy_cache: bool = False  # The KV cache takes memory only as it fills.
    paging: int = 0  # The buffers that are needed only if the experts do not all fit.

    @classmethod
    def of(cls, fixed: int, per_position: int, states: States, experts: Sizes) -> MemoryNeeds:
        """Adds one sequence's state to what a back end needs for itself."""
        return cls(fixed + sequence_bytes(states, 0), per_position + bytes_per_position(states), experts)

    def cache(self, context: int) -> int:
        return round_up(context, PAGE) * self.per_position

    @property
    def all_experts(self) -> int:
        return sum(map(sum, self.experts))

    @property
    def least_for_experts(self) -> int:
        return min(self.all_experts, smallest_pool(self.experts) + self.paging)


class MemoryLimits(NamedTuple):
    context: int
    may_shorten: bool = False  # The context is only a default.
    memory: int | None = None
    reserved: int = 0  # Host memory that the caller will take later, such as for grammars and request bodies.
    kv_cache: KvType | None = None  # None takes the back end's own choice.


class Allocation(NamedTuple):
    context: int
    pool: int | None = None  # The bytes for experts, or None if they all fit.
    spare: int = 0  # The bytes for all sequences' states. Under a budget they share one full context.


def least_memory(needs: MemoryNeeds, limits: MemoryLimits) -> int:
    context = min(limits.context, PAGE) if limits.may_shorten else limits.context
    return needs.fixed + needs.least_for_experts + needs.cache(context)


def divide_memory(needs: MemoryNeeds, limits: MemoryLimits, memory: int) -> Allocation:
    """The memory must be at least `least_memory`."""
    spare = memory - needs.fixed
    context = limits.context
    if limits.may_shorten and needs.per_position:
        kv_cache = spare - needs.all_experts
        useful = needs.cache(min(context, _USEFUL_CONTEXT))
        if kv_cache < useful and needs.all_experts:
            contested = spare - needs.least_for_experts
            kv_cache = max(int(contested * _KV_CACHE_SHARE), min(contested // 3, useful))
        context = min(context, PAGE * max(1, kv_cache // needs.cache(1)))
    pool = spare - needs.cache(context)
    return Allocation(context, pool - needs.paging if pool < needs.all_experts else None)


def fit_budget(needs: MemoryNeeds, limits: MemoryLimits, free: int) -> Allocation:
    """Decides how to use the memory, and logs that. `free` is the most that the process could hold."""
    memory = limits.memory
    least = least_memory(needs, limits)
    if memory is None:
        spare = free - needs.fixed - needs.all_experts
        # A context that the user chose may be a limit that is never reached. The default one must fit.
        lazy = needs.lazy_cache and not limits.may_shorten
        if needs.cache(min(limits.context, _USEFUL_CONTEXT) if lazy else limits.context) <= spare:
            if needs.cache(limits.context) > spare:
                logger.warning(
                    f"A full context will not fit in the {_show(free)} that is free. Lower --context."
                )
            return Allocation(limits.context, spare=spare // 2)
        memory = min(free, max(least, int(free * FREE_SHARE)))
        logger.warning(
            f"This model does not fit in the {_show(free)} that is free, so it gets --memory {_show(memory)}."
        )
    if memory < least:
        enough = _show(round_up(least + 8 * _MEBIBYTE, _MEBIBYTE))  # No two starts take quite the same.
        remedy = "" if limits.may_shorten else ", or a shorter context"
        raise MoeEdgeError(
            f"{_show(memory)} is too little memory for this model. It needs --memory {enough}{remedy}."
        )
    return_freed_memory(from_now_on=True)
    context, pool, _ = allocation = divide_memory(needs, limits, memory)
    held = f"{100 * pool // needs.all_experts}% of the" if pool else "all the"
    with_context = f", and a context of {context:,} tokens" if context else ""
    others = " The rest are read from the disk." if pool and needs.paging else ""
    logger.info(f"Within {_show(memory)}: {held} experts{with_context}.{others}")
    return allocation


def starting_policy(manifest: Manifest, sizes: Sizes, pool: int) -> LfuPolicy:
    return LfuPolicy(sizes, [share for layer in manifest.expert_shares() for share in layer], pool)


def _show(size: int) -> str:
    return f"{size // _MEBIBYTE}MiB"
