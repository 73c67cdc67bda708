"""The reference operations behind the runtime's interface."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np
import torch
from numpy.typing import NDArray

from moeedge.backends import Observer, describe_threads
from moeedge.backends.experts.pool import ExpertPool
from moeedge.backends.reference.operations import Cache, Reader, Reference
from moeedge.model.decoder import run_body
from moeedge.model.spec import Spec
from moeedge.store.weights import Stored, dequantise


def dequantising(read: Callable[[str], Stored]) -> Reader:
    return lambda name: torch.tensor(dequantise(read(name)), device="cpu")


class ReferenceBackend:
    """Keeps every weight that it has used in float32."""

    chunk, platform = 512, f"torch {torch.__version__}"
    observer: Observer | None = None
    pool: ExpertPool | None = None

    def __init__(
        self, spec: Spec, read: Reader, *, quantised: bool, context: int, threads: int | None
    ) -> None:
        if threads:
            torch.set_num_threads(threads)
        self.spec, self.context = spec, context
        self.description = f"reference (float32 torch, {describe_threads(torch.get_num_threads())})"
        self._read, self._quantised, self._cache = cache(read), quantised, Cache()

    def read(self, tokens: Sequence[int], position: int, wanted: int) -> None:
        self._cache.length, self._first = position, len(tokens) - wanted
        self._ops = Reference(
            self.spec, self._read, [tokens], cache=self._cache, two_step_head=self._quantised
        )
        self._ops.observer = self.observer
        self._residual = run_body(self._ops, self.spec)

    def logits(self) -> NDArray[np.float32]:
        return self._ops.logits(self._residual[self._first :]).numpy()

    def routes(self) -> list[NDArray[np.int32]]:
        return [experts[self._first :].int().numpy() for experts in self._ops.routes]

    def save_state(self) -> dict[str, torch.Tensor]:
        return dict(self._cache.states)

    def restore_state(self, state: dict[str, torch.Tensor]) -> None:
        self._cache.states = dict(state)

    def bytes_per_token(self, position: int) -> int:
        values = self.spec.vocab * self.spec.hidden
        for index in range(len(self.spec.layers)):
            for weight in self.spec.layer_weights(index).values():
                values += int(math.prod(weight.shape) * weight.share)
        return 4 * values + self.spec.past_bytes(position, 4)
