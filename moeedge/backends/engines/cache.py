"""The keys and values of past tokens, which trunks read where they lie."""

from __future__ import annotations

from typing import Any

import numpy as np

from moeedge.backends.engines.index import MIN_CAPACITY
from moeedge.device.memory import Memory, Tensor
from moeedge.model.spec import Attention
from moeedge.store.weights import round_up


class Cache:
    """A graph has fixed shapes and reads the whole capacity. So that grows in steps of at most a quarter,
    which keeps both the waste and the copying in proportion to the length."""

    def __init__(self, memory: Memory, mixer: Attention, layers: int, dtype: np.dtype[Any]) -> None:
        self._memory, self._mixer, self._dtype = memory, mixer, dtype
        self.layers: list[dict[str, Tensor]] = [{} for _ in range(layers)]
        self.capacity = 0

    @staticmethod
    def capacity_for(length: int) -> int:
        return round_up(length, max(MIN_CAPACITY, 1 << length.bit_length() >> 3))

    def resize(self, capacity: int, kept: int) -> None:
        self.capacity = 0  # Until every layer is done, in case this is interrupted.
        for layer in self.layers:
            for name in ("keys", "values"):
                old = layer.get(name)
                new = self._memory.allocate(
                    (self._mixer.kv_heads, capacity, self._mixer.head_dim), self._dtype
                )
                if old and kept:
                    self._memory.copy_positions(new, 0, old, kept)
                layer[name] = new
                if old:
                    self._memory.free(old)
        self.capacity = capacity
