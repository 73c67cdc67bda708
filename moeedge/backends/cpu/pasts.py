"""Where sequences keep what they have read, and how a run is told of it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from moeedge.backends.cpu.kernels import base
from moeedge.backends.cpu.kernels.attention import PAGE
from moeedge.backends.cpu.layout import HALF_PANEL
from moeedge.backends.cpu.records import aligned_zeros
from moeedge.model.rope import rope_table
from moeedge.model.spec import Attention, Spec
from moeedge.store.weights import round_up

# The most tokens in one run of the layers, and in one run of the head.
CHUNK, HEAD_CHUNK = 512, 48


class Past(NamedTuple):
    pages: NDArray[np.float16]
    state: NDArray[np.float32]


class Pasts:
    """Layers reserve their places while they are recorded. After that, it makes sequences and batches."""

    def __init__(self, spec: Spec, context: int) -> None:
        self.context, self.page_stride = context, sum(map(_page_values, spec.attentions))
        self._page_used = self._state_used = self._angles_ready = 0
        self._angles: dict[Attention, NDArray[np.float32]] = {}
        self._records = np.zeros((CHUNK, len(base.SegmentRows.fields)), np.int64)
        self.all_rows, self.wanted_rows, self.head_rows = (
            np.array([0, 0, 0, 1, self._records.ctypes.data], np.int64) for _ in range(3)
        )

    def reserve_cache(self, mixer: Attention) -> int:
        self._page_used += _page_values(mixer)
        return self._page_used - _page_values(mixer)

    def reserve_state(self, values: int) -> int:
        start, self._state_used = self._state_used, round_up(self._state_used + values, 16)
        return start

    def angles(self, mixer: Attention) -> NDArray[np.float32]:
        return self._angles.setdefault(mixer, np.zeros((self.context, mixer.rotary_dim), np.float32))

    def new(self) -> Past:
        pages = aligned_zeros((-(-self.context // PAGE), self.page_stride), np.float16)
        return Past(pages, aligned_zeros(self._state_used, np.float32))

    def set_batch(self, pasts: Sequence[Past], positions: Sequence[int], count: int, wanted: int) -> None:
        each = count // len(pasts)
        for at, (past, position) in enumerate(zip(pasts, positions, strict=True)):
            self._records[at] = (
                at * each,
                (at + 1) * each,
                position,
                past.pages.ctypes.data,
                past.state.ctypes.data,
            )
            if not position:
                past.state[:] = 0
        self.all_rows[:4] = 0, count, each, len(pasts)
        self.wanted_rows[:4] = count - wanted, wanted, min(each, wanted), len(pasts)
        if (needed := max(positions) + count) > self._angles_ready:
            start, stop = self._angles_ready, min(needed + CHUNK, self.context)
            for mixer, angles in self._angles.items():
                angles[start:stop] = rope_table(mixer, start, stop)
            self._angles_ready = stop


def _page_values(mixer: Attention) -> int:
    return mixer.kv_heads * PAGE * (mixer.head_dim + round_up(mixer.head_dim, HALF_PANEL))
