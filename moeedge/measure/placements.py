"""Where the experts of a model that does not fit could be computed, and how fast each way should be."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from msgspec import Struct

from moeedge.backends.experts.budget import FREE_SHARE, MemoryNeeds, starting_policy
from moeedge.backends.experts.policy import ABSENT, smallest_pool
from moeedge.device.target import Target
from moeedge.measure.expected_speed import Host, TokenWork, split_seconds, token_seconds, two_rank_seconds
from moeedge.store.manifest import Manifest

# Assumed: a modest NVMe drive, and eight lanes of PCIe 4.
DISK_GB_PER_S, PCIE_GB_PER_S = 2.0, 10.0


class PlacementSpeed(Struct):
    name: str
    projected_tokens_per_second: float


class Misses(NamedTuple):
    resident_share: float
    hit_rate: float
    bytes_per_token: int


class Placements:
    def __init__(self, manifest: Manifest, work: TokenWork, cpu_needs: MemoryNeeds, context: int) -> None:
        self._manifest, self._work, self._needs, self._context = manifest, work, cpu_needs, context

    def misses(self, pool: int) -> Misses:
        """Assumes a pool of calibration's most used experts. The real policy usually does better."""
        experts = self._needs.experts
        policy = starting_policy(self._manifest, experts, max(pool, smallest_pool(experts)))
        uses = np.concatenate(self._manifest.expert_shares())
        missed = uses * (policy.offsets == ABSENT)
        hit_rate = float(1 - missed.sum() / uses.sum())
        return Misses(policy.pool / self._needs.all_experts, hit_rate, int(missed @ policy.sizes))

    def compare(
        self, target: Target, memory: int, pool: int, read: float, host: Host, refill: float | None
    ) -> list[PlacementSpeed]:
        """`run` takes the first. `read` is the bytes of weights and state for a token."""
        work, own = self._work, self.misses(pool)
        if not is_discrete(target):
            waiting = (own.bytes_per_token or 1) / ((refill or DISK_GB_PER_S) * 1e9)
            computing = token_seconds(target, work, read, paged=True) if target.bandwidth_gb_per_s else 0
            seconds = {"from the disk": computing + waiting}
            # A Jetson's few CPU cores cannot use all of its bandwidth.
            host = Host(memory, min(host.bandwidth_gb_per_s, target.bandwidth_gb_per_s or np.inf))
        else:
            host = host._replace(memory=int(FREE_SHARE * host.memory))
            from_disk = self._disk_seconds(pool + self._room(host))
            copying = own.bytes_per_token / ((refill or PCIE_GB_PER_S) * 1e9)
            seconds = {
                "on the GPU and the CPU": split_seconds(target, host, work, read, own.hit_rate) + from_disk,
                "copied to the GPU": token_seconds(target, work, read, paged=True) + copying + from_disk,
            }
            if self._room(host) > 0:
                seconds["on the CPU alone"] = host.seconds(read) + self._disk_seconds(self._room(host))
        if self._room(host) > 0:
            first_rank = self.misses(self._needs.all_experts // 2).hit_rate
            shared = two_rank_seconds(host, work, read, first_rank) + self._disk_seconds(2 * self._room(host))
            seconds["on the CPUs of 2 machines"] = shared
        return [PlacementSpeed(name, 1 / each) for name, each in seconds.items()]

    def _room(self, host: Host) -> int:
        return host.memory - self._needs.fixed - self._needs.cache(self._context)

    def _disk_seconds(self, pool: int) -> float:
        return self.misses(pool).bytes_per_token / (DISK_GB_PER_S * 1e9)


def is_discrete(target: Target) -> bool:
    return target.engines == "tensorrt-rtx"
