"""Mamba-2's tensors, which its families share."""

from __future__ import annotations

import math
from collections.abc import Callable
from operator import itemgetter
from typing import TYPE_CHECKING, Any

from moeedge.model.config import Config
from moeedge.model.families._tensors import Source, Sources, TensorPart, converted, whole
from moeedge.model.mixers import Mamba2
from moeedge.model.names import LayerNames

if TYPE_CHECKING:
    from torch import Tensor


def expect_no_time_step_limit(config: Config, key: str = "time_step_limit") -> None:
    infinities: list[Any] = [math.inf, {"__float__": "Infinity"}]  # transformers 5 saves the second.
    config.expect(key, *([0, infinity] for infinity in infinities))


def mamba2_sources(names: LayerNames, mixer: Mamba2, module: str, hidden: int) -> Sources:
    """The stored rows are the gate, x, B, C and the time steps. moeedge's order is C, B, x."""
    values, keys, channels = mixer.heads * mixer.value_dim, mixer.key_heads * mixer.key_dim, mixer.channels
    order = [*range(values + keys, channels), *range(values, values + keys), *range(values)]

    def projection(rows: Callable[[Tensor], Tensor]) -> Source:
        return converted(f"{module}.in_proj.weight", rows, values + channels + mixer.heads, hidden)

    def taps(filters: Tensor) -> Tensor:
        return filters[order, 0].T.flatten()

    decay = TensorPart(f"{module}.A_log", convert=lambda log: log.exp())
    return {
        names.gate: projection(lambda rows: rows[:values]),
        names.qkv: projection(lambda rows: rows[values:][order]),
        names.rates: projection(lambda rows: rows[values + channels :]),
        names.taps: converted(f"{module}.conv1d.weight", taps, channels, 1, mixer.taps),
        names.conv_bias: converted(f"{module}.conv1d.bias", itemgetter(order)),
        names.decay: Source((decay, TensorPart(f"{module}.dt_bias"), TensorPart(f"{module}.D"))),
        names.output_norm: whole(f"{module}.norm.weight"),
        names.output: whole(f"{module}.out_proj.weight"),
    }
