"""Which matrices get INT8."""

from __future__ import annotations

from statistics import median

from moeedge.model.spec import Role

# A few experts write the huge activations that attention sinks rest on, and INT4 ruins them.
SUPER_PEAK_RATIO = 20

# The attention matrices whose extra bytes buy the most accuracy.
INT8_ROLES: tuple[Role, ...] = ("value",)


def super_experts(peaks: dict[int, float]) -> list[int]:
    """Those whose largest output is far above that of the layer's typical expert."""
    typical = median(peaks.values())
    return sorted(expert for expert, peak in peaks.items() if peak > SUPER_PEAK_RATIO * typical)
