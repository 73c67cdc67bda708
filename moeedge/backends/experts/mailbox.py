"""How the rows of a layer reach experts that lie elsewhere, and how their results come back.

The sender writes its tokens' rows and choices. Whoever holds a chosen expert writes that expert's result,
with no gate, to the row of `parts` for that choice. The sender then adds up all the parts, in a fixed order.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from moeedge.model.spec import Spec
from moeedge.store.layout import PAGE_BYTES
from moeedge.store.manifest import Manifest
from moeedge.store.pieces import page_aligned
from moeedge.store.weights import GROUP, round_up

MOST_TOKENS = 512
# A GPU and a CPU signal through these words, each in a cache line of its own. The first two count the routed
# layers of a step. STOPPED is above any count, so it ends all waiting. The GPU sets the third if it gives up.
REQUESTED, ANSWERED, TIMED_OUT = 0, 32, 64
STOPPED = 1 << 30

Held = Sequence[NDArray[np.bool_]]  # For each layer, which of its experts. A dense layer has none.


class Mailbox(NamedTuple):
    memory: NDArray[np.uint8]  # It has all the rest.
    signals: NDArray[np.int32]
    choices: NDArray[np.int32]
    rows: NDArray[np.float32]
    parts: NDArray[np.float32]

    @classmethod
    def of(cls, spec: Spec) -> Mailbox:
        choices, stride = parts_shape(spec)
        sizes = [
            PAGE_BYTES,
            round_up(4 * choices, PAGE_BYTES),
            4 * MOST_TOKENS * stride,
            4 * choices * stride,
        ]
        memory = page_aligned(sum(sizes))
        signals, chosen, *floats = np.split(memory, np.cumsum(sizes)[:-1])
        rows, parts = (each.view(np.float32).reshape(-1, stride) for each in floats)
        return cls(memory, signals.view(np.int32), chosen.view(np.int32), rows, parts)


def row_stride(spec: Spec) -> int:
    return round_up(spec.hidden, GROUP)


def parts_shape(spec: Spec) -> tuple[int, int]:
    return MOST_TOKENS * max(layer.mlp.active for layer in spec.layers), row_stride(spec)


class ExpertWorker(Protocol):
    """Computes experts for a GPU."""

    description: str
    mailbox: Mailbox
    held: Held  # What it is to compute. This may change between steps, and before a layer's request.
    tally: NDArray[np.int64]  # How often each expert of the model has been chosen.

    @property
    def all_experts(self) -> NDArray[np.uint8] | None:
        """The memory that has every expert, or None if some are on the disk."""

    def read(self, layer: int, expert: int) -> NDArray[np.uint8]: ...

    def serve(self, tokens: int) -> None:
        """Answers the request of each routed layer of one step."""

    def seconds_per_choice(self) -> float:
        """Measures what one more token of a prompt costs an expert."""


OpenWorker = Callable[[Held], ExpertWorker]


class OtherRanks(Protocol):
    """The processes that hold the rest of the experts."""

    count: int  # With this one.
    on_this_host: int

    def own_experts(self, manifest: Manifest) -> Held: ...

    def meet(self, manifest: Manifest) -> None:
        """Waits until they are all ready."""

    def exchange(
        self,
        layer: int,
        rows: NDArray[np.float32],
        choices: NDArray[np.int64],
        parts: NDArray[np.float32],
        meanwhile: Callable[[], None],
    ) -> None:
        """Fills the rows of `parts` for the choices that others hold."""
