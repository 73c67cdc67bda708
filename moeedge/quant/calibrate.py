"""Watching one layer of the original model run on the calibration text."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from moeedge.backends.reference.operations import Reader, Reference
from moeedge.model.decoder import run_layer
from moeedge.model.spec import FINAL_NORM, LayerNames, Spec

# Batches of this size keep the temporaries small, and still fill every expert's product.
_BATCH_TOKENS = 3072
_STRIP = 256

# An expert that saw fewer tokens than this borrows the layer's.
STARVED_BELOW = 32
# Every expert's gate/up statistics are pulled toward its layer's, as if by this many tokens.
_PRIOR_TOKENS = 512


class Moments:
    """The gate-weighted second moment of a matrix's inputs: the Hessian of its output error."""

    def __init__(self) -> None:
        self.tokens = 0
        self._lower = torch.empty(0)

    def add(self, x: Tensor, gate: Tensor | None = None) -> None:
        if not self.tokens:
            self._lower = torch.zeros(x.shape[1], x.shape[1])
        self.tokens += len(x)
        x = x if gate is None else x * gate
        for start in range(0, x.shape[1], _STRIP):  # It is symmetric, so skip the upper half.
            stop = start + _STRIP
            self._lower[start:stop, :stop].addmm_(x[:, start:stop].T, x[:, :stop])

    def total(self) -> Tensor:
        return self._lower.tril() + self._lower.tril(-1).T


class LayerStatistics:
    def __init__(self, spec: Spec, index: int) -> None:
        self.names, self.bank = LayerNames(index), spec.layers[index].bank
        self.moments: dict[str, Moments] = defaultdict(Moments)
        self.expert_tokens: Counter[int] = Counter()
        self.expert_peaks: dict[int, float] = defaultdict(float)
        self.bank_inputs = torch.empty(0)  # A sample, for experts that get no tokens of their own.
        self._pooled: tuple[Tensor, int] | None = None

    def starved_experts(self) -> list[int]:
        return [expert for expert in range(self.bank.experts) if self.expert_tokens[expert] < STARVED_BELOW]

    def bank_hessian(self) -> Tensor:
        """What the layer's experts read, per routed token."""
        if self._pooled is None:
            seen = [self.moments[self.names.gate_up(expert)] for expert in self.expert_tokens]
            total = sum((moments.total() for moments in seen), torch.zeros(()))
            self._pooled = total, sum(moments.tokens for moments in seen)
        return self._pooled[0] / self._pooled[1]

    def hessian(self, matrix: str) -> Tensor:
        if matrix in (self.names.key, self.names.value):
            matrix = self.names.query
        moments = self.moments[matrix]
        if not matrix.endswith(".gate_up"):
            return moments.total()
        prior = self.bank_hessian() * _PRIOR_TOKENS
        return prior + moments.total() if moments.tokens else prior


class _Watcher(Reference):
    def __init__(
        self, spec: Spec, read: Reader, batch: Sequence[Sequence[int]], seen: LayerStatistics
    ) -> None:
        super().__init__(spec, read, batch)
        self._seen = seen

    def multiply(self, x: Tensor, matrix: str, gate: Tensor | None = None) -> Tensor:
        if matrix not in (self._seen.names.key, self._seen.names.value):  # They read what the query reads.
            self._seen.moments[matrix].add(x, gate)
        return super().multiply(x, matrix)

    def expert(self, x: Tensor, gate: Tensor, names: LayerNames, expert: int) -> Tensor:
        output, seen = super().expert(x, gate, names, expert), self._seen
        lowest, highest = output.aminmax()
        seen.expert_peaks[expert] = max(seen.expert_peaks[expert], -float(lowest), float(highest))
        seen.expert_tokens[expert] += len(x)
        if len(seen.bank_inputs) < _PRIOR_TOKENS * 4:
            seen.bank_inputs = torch.cat([seen.bank_inputs, x[:STARVED_BELOW]])
        return output

    def feed_starved(self) -> None:
        """An expert's hidden units are its own, so its down projection's statistics need it to run."""
        seen = self._seen
        for expert in seen.starved_experts():
            gate = torch.full((len(seen.bank_inputs), 1), 1 / seen.bank.active)
            super().expert(seen.bank_inputs, gate, seen.names, expert)


class Calibration:
    """The original model's residual on the calibration text, moved forward one layer at a time."""

    def __init__(self, spec: Spec, read: Reader, sequences: list[list[int]]) -> None:
        self._spec = spec
        self._batches = list(_batches(sequences))
        self._residuals = [Reference(spec, read, batch).embed() for batch in self._batches]

    def observe_layer(self, index: int, read: Reader) -> LayerStatistics:
        seen = LayerStatistics(self._spec, index)
        for batch, residual in zip(self._batches, self._residuals, strict=True):
            watcher = _Watcher(self._spec, read, batch, seen)
            residual.copy_(run_layer(watcher, self._spec, index, residual))
        watcher.feed_starved()
        return seen

    def head_hessian(self, read: Reader) -> Tensor:
        moments, ops = Moments(), Reference(self._spec, read, [])
        for residual in self._residuals:
            moments.add(ops.normalise(residual, FINAL_NORM))
        return moments.total()


def _batches(sequences: list[list[int]]) -> Iterator[list[list[int]]]:
    batch: list[list[int]] = []
    tokens = 0
    for sequence in sequences:
        if batch and tokens + len(sequence) > _BATCH_TOKENS:
            yield batch
            batch, tokens = [], 0
        batch.append(sequence)
        tokens += len(sequence)
    yield batch
