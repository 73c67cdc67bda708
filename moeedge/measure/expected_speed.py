"""The time that a decoded token should take on a device. It is a projection, and no device has checked it."""

from __future__ import annotations

import math
from typing import NamedTuple

from msgspec.structs import asdict, replace

from moeedge.backends.cuda.build import launches_per_token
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


class TokenWork(NamedTuple):
    """What a token costs a GPU besides its bytes."""

    instructions: float
    launches: int
    paged_launches: int
    routers: int

    @classmethod
    def of(cls, manifest: Manifest) -> TokenWork:
        matrices = (region for region in manifest.all_regions().values() if is_matrix(region.weight))
        instructions = sum(
            math.prod(x.weight.shape) * x.weight.share * INSTRUCTIONS[x.bits] for x in matrices
        )
        routers = sum(layer.mlp.router is not None for layer in manifest.spec.layers)
        return cls(instructions, *launches_per_token(manifest), routers)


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
