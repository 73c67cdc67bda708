"""A back end, and the tokens that its cache holds."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
from numpy.typing import NDArray

from moeedge.backends import Backend, Drawing
from moeedge.errors import MoeEdgeError
from moeedge.runtime.sampling import Sampler

# Copies of a recurrent state that are kept to go back to.
SAVED_STATES = 3
# One is made this far before a prompt's end, as a chat's next turn may spell the end of this one otherwise.
_MARGIN = 8


class Context:
    """Every call names its whole sequence, so callers may take turns without spoiling each other's."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self._drawing = backend if isinstance(backend, Drawing) else None
        self._cached: list[int] = []
        self._recurrent = backend.spec.state_values > 0
        self._saved: dict[int, object] = {}  # By the number of tokens before each.
        self._state_at: int | None = 0  # Unknown after an interrupted read.
        self._lock = threading.Lock()

    def next_logits(self, tokens: list[int]) -> NDArray[np.float32]:
        """Those after the last token."""
        with self._lock:
            self._read(tokens, self._read_to_last_chunk(tokens)[1], len(tokens), wanted=1)
            return self._finite_logits()[0, :]

    def next_token(self, tokens: list[int], sampler: Sampler) -> tuple[int, int]:
        """The token after these, and how many of them came from the cache."""
        with self._lock:
            kept, start = self._read_to_last_chunk(tokens)
            if self._drawing:
                with self._reading(tokens, start, len(tokens)) as chunk:
                    token = self._drawing.read_and_draw(chunk, start, sampler.next_draw())
                if token is None:
                    raise self._overflow()
            else:
                self._read(tokens, start, len(tokens), wanted=1)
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
                self._read(tokens, start, stop, wanted)
                if wanted:
                    logits[stop - wanted - first : stop - first] = self._finite_logits()
                    routes.append(self.backend.routes())
        return logits, [np.concatenate(layer) for layer in zip(*routes, strict=True)]

    def clear(self) -> None:
        with self._lock:
            self._cached.clear()

    def _read(self, tokens: Sequence[int], start: int, stop: int, wanted: int) -> None:
        with self._reading(tokens, start, stop) as chunk:
            self.backend.read(chunk, start, wanted)

    @contextmanager
    def _reading(self, tokens: Sequence[int], start: int, stop: int) -> Iterator[Sequence[int]]:
        """Forgets first and notes last, in case the read is interrupted."""
        del self._cached[start:]
        self._saved = {at: state for at, state in self._saved.items() if at <= start}
        self._state_at = None
        yield tokens[start:stop]
        self._cached += tokens[start:stop]
        self._state_at = stop

    def _read_to_last_chunk(self, tokens: list[int]) -> tuple[int, int]:
        """Gives how many tokens were already in the cache, and where the last chunk starts."""
        shared = _shared_length(self._cached, tokens[:-1])
        start = kept = self._rewind(shared) if self._recurrent else shared
        # Where two texts have parted, a third is likely to.
        marks = {at for at in (shared, len(tokens) - _MARGIN) if self._recurrent and at > kept}
        while (stop := min([start + self.backend.chunk, *marks])) < len(tokens):
            self._read(tokens, start, stop, wanted=0)
            if stop in marks:
                marks.remove(stop)
                self._saved = dict(list(self._saved.items())[1 - SAVED_STATES :])
                self._saved[stop] = self.backend.save_state()
            start = stop
        return kept, start

    def _rewind(self, shared: int) -> int:
        """Brings the recurrent state to the latest place that it can reach within the shared tokens."""
        if self._state_at == shared:
            return shared
        self._state_at = None
        if place := max((at for at in self._saved if at <= shared), default=0):
            self._saved[place] = self._saved.pop(place)  # The last to be dropped.
            self.backend.restore_state(self._saved[place])
        return place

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
