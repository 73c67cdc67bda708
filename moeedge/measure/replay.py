"""What an expert cache of each size would give on some text, from that text's real routing."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from moeedge.backends.experts.budget import MemoryNeeds, starting_policy
from moeedge.backends.experts.policy import ABSENT, SWAP_EVERY, LfuPolicy, smallest_pool
from moeedge.device.target import Target
from moeedge.measure.expected_speed import Host, TokenWork, split_seconds, token_seconds
from moeedge.measure.placements import DISK_GB_PER_S, is_discrete
from moeedge.store.manifest import Manifest
from moeedge.store.sizes import bytes_per_token

CONTEXT = 4096
_SHARES = 0.25, 0.5, 0.75

Routes = Mapping[int, NDArray[np.integer]]  # For each routed layer, [tokens, chosen].


class CacheSize(Struct):
    memory_bytes: int
    resident_share: float
    hit_rate: float
    projected_tokens_per_second: float


def cache_sizes(manifest: Manifest, routes: Routes, target: Target, needs: MemoryNeeds) -> list[CacheSize]:
    work, read, host = TokenWork.of(manifest), bytes_per_token(manifest), Host()
    fixed, whole = needs.fixed + needs.cache(min(CONTEXT, manifest.spec.max_positions)), needs.all_experts

    def computing(*, paged: bool) -> float:
        return (
            token_seconds(target, work, read, paged=paged)
            if target.bandwidth_gb_per_s
            else host.seconds(read)
        )

    sizes = []
    for pool in sorted(
        {max(int(share * whole), smallest_pool(needs.experts)) for share in _SHARES} - {whole}
    ):
        policy = starting_policy(manifest, needs.experts, pool)
        if is_discrete(target):
            hit_rate, _ = replay_moves(policy, routes)
            seconds = split_seconds(target, host, work, read, hit_rate)
        else:
            hit_rate = replay_paging(policy, routes)
            seconds = computing(paged=True) + (1 - hit_rate) * work.expert_bytes / (DISK_GB_PER_S * 1e9)
        sizes.append(CacheSize(fixed + needs.paging + pool, pool / whole, hit_rate, 1 / seconds))
    return [*sizes, CacheSize(fixed + whole, 1.0, 1.0, 1 / computing(paged=False))]


def replay_paging(policy: LfuPolicy, routes: Routes) -> float:
    """Returns the hit rate, if each missing expert is read when it is chosen."""
    hits = 0
    for token in zip(*routes.values(), strict=True):
        for layer, chosen in zip(routes, token, strict=True):
            hits += int(np.count_nonzero(policy.offsets[policy.starts[layer] + chosen] != ABSENT))
            policy.use(layer, chosen[None])
    return hits / sum(each.size for each in routes.values())


def replay_moves(policy: LfuPolicy, routes: Routes) -> tuple[float, float]:
    """Returns the hit rate and the moves for each token, if experts move in the background."""
    uses = np.hstack([policy.starts[layer] + chosen for layer, chosen in routes.items()])
    held, hits, moves = policy.offsets != ABSENT, 0, 0
    for first in range(0, len(uses), SWAP_EVERY):
        tokens = uses[first : first + SWAP_EVERY]
        hits += int(held[tokens].sum())
        arrived = policy.offsets != ABSENT
        policy.note(np.bincount(tokens.ravel(), minlength=len(held)), len(tokens))
        policy.swap()
        held = arrived & (policy.offsets != ABSENT)
        moves += int((arrived & ~held).sum())
    return hits / uses.size, moves / len(uses)
