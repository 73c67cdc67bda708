"""A back end, and the tokens that its cache holds."""

from __future__ import annotations

import threading
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from moeedge.backends import Backend, Drawing
from moeedge.errors import MoeEdgeError
from moeedge.runtime.sampling import Sampler


class Context:
    """Every call names its whole sequence, so callers may take turns without spoiling each other's."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self._drawing = backend if isinstance(backend, Drawing) else None
        self._cached: list[int] = []
        self._lock = threading.Lock()

    def next_logits(self, tokens: list[int]) -> NDArray[np.float32]:
        """Those after the last token."""
        with self._lock:
            self._read(tokens, self._read_to_last_chunk(tokens)[1], wanted=1)
            return self._finite_logits()[0, :]

    def next_token(self, tokens: list[int], sampler: Sampler) -> tuple[int, int]:
        """The token after these, and how many of them came from the cache."""
        with self._lock:
            kept, start = self._read_to_last_chunk(tokens)
            if self._drawing:
                del self._cached[start:]
                token = self._drawing.read_and_draw(tokens[start:], start, sampler.next_draw())
                if token is None:
                    raise self._overflow()
                self._cached += tokens[start:]
            else:
                self._read(tokens, start, wanted=1)
                token = sampler.choose(self._finite_logits()[0])
        sampler.note(token)
        return token, kept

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

    def _read_to_last_chunk(self, tokens: list[int]) -> tuple[int, int]:
        """Gives how many tokens were already in the cache, and where the last chunk starts."""
        kept = _shared_length(self._cached, tokens[:-1])
        *earlier, last = range(kept, len(tokens), self.backend.chunk)
        for start in earlier:
            self._read(tokens, start, wanted=0)
        return kept, last

    def _finite_logits(self) -> NDArray[np.float32]:
        logits = self.backend.logits()
        if not np.isfinite(logits).all():
            raise self._overflow()
        return logits

    def _overflow(self) -> MoeEdgeError:
        self._cached.clear()
        return MoeEdgeError(
            f"The model's logits are not finite on {self.backend.description}: a value overflowed. "
            "Check the original checkpoint with --backend reference."
        )


def _shared_length(cached: list[int], tokens: list[int]) -> int:
    if cached == tokens:  # Every step of decoding.
        return len(cached)
    differences = (at for at, (old, new) in enumerate(zip(cached, tokens, strict=False)) if old != new)
    return next(differences, min(len(cached), len(tokens)))
