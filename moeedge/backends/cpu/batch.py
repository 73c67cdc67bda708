"""How the kernels are told of the segments in a forward pass."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from moeedge.backends import Segment
from moeedge.backends.cpu.kernels.base import SegmentRows
from moeedge.backends.experts.mailbox import MOST_TOKENS
from moeedge.model.mixers import Attention
from moeedge.model.rope import rope_table

# The most tokens in one run of the layers, and in one run of the head.
CHUNK, HEAD_CHUNK = MOST_TOKENS, 48
TENSORS = "kv_cache", "windows", "recurrent"  # A sequence's, in the order of `SegmentRows`.


class BatchInputs:
    """The arrays that the recorded calls point to, and that change from one forward pass to the next."""

    def __init__(self, context: int) -> None:
        self.context = context
        self.tokens = np.zeros(CHUNK, np.int64)
        self._segments = np.zeros((CHUNK, len(SegmentRows.fields)), np.int64)
        # These three are `Batch` records.
        self.all_rows, self.wanted_rows, self.head_rows = (
            np.array([0, 0, 0, 1, self._segments.ctypes.data], np.int64) for _ in range(3)
        )
        self._cos_sin: dict[Attention, NDArray[np.float32]] = {}
        self._cos_sin_ready = 0

    def cos_sin(self, mixer: Attention) -> NDArray[np.float32]:
        """Returns RoPE's table, which is filled only as far as sequences have reached."""
        return self._cos_sin.setdefault(mixer, np.zeros((self.context, mixer.rotary_dim), np.float32))

    def set(self, segments: Sequence[Segment]) -> list[slice]:
        """Lays the segments' tokens out one after another, and returns the wanted rows of each."""
        wanted_rows = []
        stop = longest = longest_wanted = 0
        first_wanted = None
        for number, (state, position, tokens, wanted, *_) in enumerate(segments):
            first, stop = stop, stop + len(tokens)
            self.tokens[first:stop] = tokens
            addresses = [state.tensors.get(name, (0,))[0] for name in TENSORS]
            self._segments[number] = first, stop, position, *addresses
            self._extend_cos_sin(position + len(tokens))
            wanted_rows.append(slice(stop - wanted, stop))
            longest = max(longest, len(tokens))
            # The last layer computes every row from the first wanted one on.
            if first_wanted is not None:
                longest_wanted = max(longest_wanted, len(tokens))
            elif wanted:
                first_wanted, longest_wanted = stop - wanted, wanted
        first_wanted = stop if first_wanted is None else first_wanted
        self.all_rows[:4] = 0, stop, longest, len(segments)
        self.wanted_rows[:4] = first_wanted, stop - first_wanted, longest_wanted, len(segments)
        return wanted_rows

    def _extend_cos_sin(self, length: int) -> None:
        if length > self._cos_sin_ready:
            start, stop = self._cos_sin_ready, min(length + CHUNK, self.context)
            for mixer, table in self._cos_sin.items():
                table[start:stop] = rope_table(mixer, start, stop)
            self._cos_sin_ready = stop
