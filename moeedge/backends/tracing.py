"""Measuring each operation of a forward pass against a stored trace.

A near tie in a router sends a healthy back end to another expert, which moves its logits as far as a fault
would. So the back end's own choice is noted, and it then goes on with the trace's. The error that is left
is only rounding, and its maximum can be bounded.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from moeedge.backends import Routing
from moeedge.model.spec import Spec
from moeedge.store.trace import SKETCH_WIDTH, Trace

Floats = NDArray[np.float32]
# A router gets this error if it chooses too few or too many experts, or one twice. Rounding never does that.
_IMPOSSIBLE = 100.0


class Operation(NamedTuple):
    name: str
    layer: int | None = None
    least_error: float = 0.0  # For an error that comes in whole steps, the size of one.

    def __str__(self) -> str:
        return f"the {self.name}" + ("" if self.layer is None else f" of layer {self.layer}")


def operations(spec: Spec) -> Iterator[Operation]:
    """Yields the operations in the order that they run."""
    yield Operation("embedding")
    for index, layer in enumerate(spec.layers):
        if layer.has_mixer:
            yield Operation(type(layer.mixer).__name__.lower(), index)
        if layer.mlp.router:
            yield Operation("router's choices", index, 1 / layer.mlp.active)
            yield Operation("router's gates", index)
        if layer.mlp.experts:
            yield Operation("experts" if layer.mlp.router else "MLP", index)
    yield Operation("head")


def sketch(rows: Floats) -> Floats:
    """Returns a few sums of each row. Two sketches differ by about their rows' relative error."""
    width = rows.shape[1]
    sums = np.add.reduceat(rows, np.unique(np.arange(SKETCH_WIDTH) * width // SKETCH_WIDTH), axis=1)
    return np.asarray(sums / np.sqrt(np.einsum("th,th->t", rows, rows) + 1e-30)[:, None])


def summarise_logits(logits: Floats, top_tokens: NDArray[np.int32]) -> Floats:
    """Returns the top tokens' logits, and then a logsumexp that stands for the rest of the vocabulary."""
    peak = logits.max(1, keepdims=True)
    log_sum = peak + np.log(np.exp(logits - peak).sum(1, keepdims=True))
    return np.hstack([np.take_along_axis(logits, top_tokens, 1), log_sum])


class Comparison:
    """Observes one forward pass over some of the trace's tokens. `errors` gets a row for each operation."""

    def __init__(self, spec: Spec, trace: Trace, start: int, stop: int) -> None:
        self._trace = trace
        self._tokens = slice(start, stop)
        self._sketches = iter(trace.sketches[:, start:stop])
        widths = (layer.mlp.active for layer in spec.layers if layer.mlp.router)
        self._columns = pairwise(accumulate(widths, initial=0))
        self.errors: list[NDArray[Any]] = []

    def residual(self, rows: Floats) -> None:
        self.errors.append(np.linalg.norm(sketch(rows) - next(self._sketches), axis=1))

    def route(self, own: Routing) -> Routing:
        columns = slice(*next(self._columns))
        experts = self._trace.experts[self._tokens, columns]
        gates = self._trace.gates[self._tokens, columns].astype(np.float32)
        if own.experts.shape != experts.shape:  # Its buffers cannot hold the trace's choices.
            self.errors += [np.full(len(experts), _IMPOSSIBLE)] * 2
            return own
        matches = experts[:, :, None] == own.experts[:, None, :]
        missed = np.where(np.diff(np.sort(own.experts)).all(1), 1 - matches.any(2).mean(1), _IMPOSSIBLE)
        own_gates = (matches * own.gates[:, None, :]).sum(2)
        # Where the choices differ, renormalising changes all the gates.
        gate_errors = np.where(missed, 0, np.abs(own_gates - gates).max(1) / (gates.max(1) + 1e-30))
        self.errors += [missed, gate_errors]
        return Routing(experts, gates)

    def logits(self, logits: Floats) -> None:
        """Compares the logits of the last few tokens."""
        last = slice(self._tokens.stop - len(logits), self._tokens.stop)
        wrong = summarise_logits(logits, self._trace.top_tokens[last]) - self._trace.top_logits[last]
        self.errors.append(np.sqrt(np.square(wrong).mean(1)) / (logits.std(1) + 1e-30))
