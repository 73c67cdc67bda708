"""The time that a decoded token should take on a device. It is a projection, and no device has checked it."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from msgspec.structs import asdict, replace

from moeedge.backends.cuda.build import launches_per_token
from moeedge.backends.experts.files import LayerFiles
from moeedge.device.target import Target
from moeedge.store.layout import is_matrix
from moeedge.store.manifest import Manifest

# For each weight of a width, over a whole token. benchmarks/sass.py finds no more in any shape.
INSTRUCTIONS = {2: 1.5, 3: 1.65, 4: 1.3, 5: 1.8, 6: 1.8, 8: 1.6}
_LANES = 128  # The threads' instructions that a multiprocessor can start in a cycle.
# Assumed: the shares of the bandwidth and of those instructions that kernels reach.
_BANDWIDTH_SHARE, _ISSUE_SHARE = 0.85, 0.6
# Assumed: the seconds that a launch in a graph adds, and that the host takes to step in after a router.
_JETSON_LAUNCH, _DISCRETE_LAUNCH, _HOST_STOP = 6e-6, 3e-6, 60e-6
# Assumed: a round trip between the GPU and the CPU, and one between two machines, with all their overheads.
_MAILBOX_TRIP, _NETWORK_TRIP = 25e-6, 400e-6


class Host(NamedTuple):
    """The machine around a discrete GPU. The defaults are a common laptop, with two channels of DDR5."""

    memory: int = 32 << 30
    bandwidth_gb_per_s: float = 60.0

    def seconds(self, read: float) -> float:
        return read / (_BANDWIDTH_SHARE * self.bandwidth_gb_per_s * 1e9)


class TokenWork(NamedTuple):
    """What a token costs a GPU besides its bytes."""

    instructions: float
    launches: int
    paged_launches: int
    routers: int
    chosen: int  # The experts that it uses in all the routed layers, and their bytes.
    expert_bytes: float

    @classmethod
    def of(cls, manifest: Manifest) -> TokenWork:
        matrices = (region for region in manifest.all_regions().values() if is_matrix(region.weight))
        instructions = sum(
            math.prod(x.weight.shape) * x.weight.share * INSTRUCTIONS[x.bits] for x in matrices
        )
        active = [layer.mlp.active for layer in manifest.spec.layers if layer.mlp.router]
        layers = zip(LayerFiles(manifest).sizes, manifest.expert_shares(), strict=True)
        expert_bytes = sum(float(np.dot(sizes, shares)) for sizes, shares in layers)
        return cls(instructions, *launches_per_token(manifest), len(active), sum(active), expert_bytes)


def power_modes(target: Target) -> dict[str, Target]:
    """Returns the target as it is in each of its slower modes."""
    return {
        mode.name: replace(target, **{key: value for key, value in asdict(mode).items() if value})
        for mode in target.power_modes
    }


def token_seconds(target: Target, work: TokenWork, read: float, *, paged: bool = False) -> float:
    """`read` is the bytes of weights and of state."""
    assert target.bandwidth_gb_per_s
    seconds = read / (_BANDWIDTH_SHARE * target.bandwidth_gb_per_s * 1e9)
    if target.multiprocessors and target.clock_mhz:
        rate = _ISSUE_SHARE * _LANES * target.multiprocessors * target.clock_mhz * 1e6
        seconds = max(seconds, work.instructions / rate)
    if target.sm:
        launch = _DISCRETE_LAUNCH if target.engines == "tensorrt-rtx" else _JETSON_LAUNCH
        seconds += (
            work.paged_launches * launch + work.routers * _HOST_STOP if paged else work.launches * launch
        )
    return seconds


def split_seconds(target: Target, host: Host, work: TokenWork, read: float, hit_rate: float) -> float:
    """For a GPU whose missing experts the CPU computes. Each layer adds two launches, and waits for both."""
    assert target.bandwidth_gb_per_s
    on_gpu = work.expert_bytes / (_BANDWIDTH_SHARE * target.bandwidth_gb_per_s * 1e9)
    beside = 3 * work.routers * _DISCRETE_LAUNCH  # These launches overlap with the CPU.
    trips = work.routers * _MAILBOX_TRIP
    experts = _side_by_side(work, hit_rate, (on_gpu, beside), (host.seconds(work.expert_bytes), trips))
    trunk = work._replace(instructions=0, launches=work.paged_launches - work.routers)
    return token_seconds(target, trunk, read - work.expert_bytes) + experts


def two_rank_seconds(host: Host, work: TokenWork, read: float, hit_rate: float) -> float:
    """`hit_rate` is the share of the chosen experts that rank 0 holds."""
    whole, trips = host.seconds(work.expert_bytes), work.routers * _NETWORK_TRIP
    return host.seconds(read - work.expert_bytes) + _side_by_side(work, hit_rate, (whole, 0), (whole, trips))


def _side_by_side(
    work: TokenWork, hit_rate: float, near: tuple[float, float], far: tuple[float, float]
) -> float:
    """Returns the slower side's mean time, if each choice is a hit by chance.

    A side has the seconds that it would take for all of a token's experts, and seconds that it always takes.
    """
    each, seconds = round(work.chosen / work.routers), 0.0
    for hits in range(each + 1):
        chance = math.comb(each, hits) * hit_rate**hits * (1 - hit_rate) ** (each - hits)
        seconds += chance * max(near[0] * hits / each + near[1], far[0] * (1 - hits / each) + far[1])
    return seconds
