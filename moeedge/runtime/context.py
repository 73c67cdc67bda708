"""A back end, and the tokens that its cache holds."""

from __future__ import annotations

import threading
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from moeedge.backends import Backend
from moeedge.errors import MoeEdgeError


class Context:
    """Every call names its whole sequence, so callers may take turns without spoiling each other's."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self._cached: list[int] = []
        self._lock = threading.Lock()

    def next_logits(self, tokens: list[int]) -> tuple[NDArray[np.float32], int]:
        """The logits after the last token, and how many tokens came from the cache."""
        with self._lock:
            kept = _shared_length(self._cached, tokens[:-1])
            for start in range(kept, len(tokens), self.backend.chunk):
                self._read(tokens, start, wanted=int(start + self.backend.chunk >= len(tokens)))
            return self._finite_logits()[0], kept

    def score(
        self, tokens: Sequence[int], first: int = 0
    ) -> tuple[NDArray[np.float32], list[NDArray[np.int32]]]:
        """From an empty cache: the logits and each layer's experts, for the tokens from `first` on."""
        logits, routes = np.empty((len(tokens) - first, self.backend.spec.vocab), np.float32), []
        with self._lock:
            for start in range(0, len(tokens), self.backend.chunk):
                stop = min(start + self.backend.chunk, len(tokens))
                wanted = max(0, stop - max(start, first))
                self._read(tokens, start, wanted)
                if wanted:
                    logits[stop - wanted - first : stop - first] = self._finite_logits()
                    routes.append(self.backend.routes())
        return logits, [np.concatenate(layer) for layer in zip(*routes, strict=True)]

    def clear(self) -> None:
        with self._lock:
            self._cached.clear()

    def _read(self, tokens: Sequence[int], start: int, wanted: int) -> None:
        chunk = tokens[start : start + self.backend.chunk]
        del self._cached[start:]  # First, in case the read is interrupted.
        self.backend.read(chunk, start, wanted)
        self._cached += chunk

    def _finite_logits(self) -> NDArray[np.float32]:
        logits = self.backend.logits()
        if not np.isfinite(logits).all():
            self._cached.clear()
            raise MoeEdgeError(
                f"The model's logits are not finite on {self.backend.description}: a value overflowed. "
                "Check the original checkpoint with --backend reference."
            )
        return logits


def _shared_length(cached: list[int], tokens: list[int]) -> int:
    if cached == tokens:  # Every step of decoding.
        return len(cached)
    differences = (at for at, (old, new) in enumerate(zip(cached, tokens, strict=False)) if old != new)
    return next(differences, min(len(cached), len(tokens)))
