"""A back end, and the tokens that its cache holds."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NoReturn, cast

import numpy as np
from numpy.typing import NDArray

from moeedge.backends import SAVED_STATES, Backend, Batching, Drawing
from moeedge.errors import MoeEdgeError, NotFinite
from moeedge.runtime.sampling import Sampler

# A recurrent state is saved this far before a prompt's end, as a chat's next turn may spell that otherwise.
_MARGIN = 8


class _Closed:
    """Takes the place of a back end that has been given back."""

    def __getattr__(self, name: str) -> NoReturn:
        raise MoeEdgeError("This model has been closed. Load it again.")


class Context:
    """Every call names its whole sequence, so callers may take turns without spoiling each other's."""

    def __init__(self, backend: Backend, lock: threading.RLock | None = None) -> None:
        self.backend, self.lock = backend, lock or threading.RLock()
        self.batching = backend if isinstance(backend, Batching) else None
        self.cached: list[int] = []
        self.reach = 0  # The most tokens that it has held, which is what its memory follows.
        self._drawing = backend if isinstance(backend, Drawing) else None
        self._recurrent = backend.spec.state_values > 0
        self._saved: dict[int, object] = {}  # By the number of tokens before each.
        self._state_at: int | None = 0  # Unknown after an interrupted read.
        self._parting = 0  # Where two texts have parted, a third is likely to.

    def next_logits(self, tokens: list[int]) -> NDArray[np.float32]:
        """Those after the last token."""
        with self.lock:
            self._read(tokens, self._read_to_last_chunk(tokens), len(tokens), wanted=1)
            return self.finite(self.backend.logits())[0, :]

    def next_token(self, tokens: list[int], sampler: Sampler) -> int:
        with self.lock:
            if not self._drawing or sampler.needs_logits:
                return sampler.choose(self.next_logits(tokens))
            start = self._read_to_last_chunk(tokens)
            with self._reading(tokens, start, len(tokens)) as chunk:
                token = self._drawing.read_and_draw(chunk, start, sampler.next_draw())
            if token is None:
                raise self._overflow()
            return token

    def next_logits_of(self, forks: Sequence[Context], texts: Sequence[list[int]]) -> NDArray[np.float32]:
        """In one step, and not yet checked. Each fork holds all of its text but the last token."""
        assert self.batching
        with self.lock, ExitStack() as reads:
            positions = [fork.rewind(text) for fork, text in zip(forks, texts, strict=True)]
            last = [
                token
                for fork, text, position in zip(forks, texts, positions, strict=True)
                for token in reads.enter_context(fork._reading(text, position, len(text)))
            ]
            assert len(last) == len(forks)
            self.batching.read_together([fork.backend for fork in forks], last, positions)
            return self.backend.logits()

    def read_ahead(self, tokens: list[int], most: int) -> int:
        """Reads some of those before the last that the cache lacks, and says how many."""
        with self.lock:
            start = self.rewind(tokens)
            stop = min(start + most, self._next_stop(tokens, start), len(tokens) - 1)
            if stop > start:
                self._read_and_save(tokens, start, stop)
            return stop - start

    def rewind(self, tokens: list[int]) -> int:
        """Goes back to the last place that these can be read from."""
        with self.lock:
            shared = self.shared_with(tokens)
            if not self._recurrent or self._state_at == shared:
                return shared
            self._state_at, self._parting = None, shared
            if place := self.reusable(tokens):
                self._saved[place] = self._saved.pop(place)  # The last to be dropped.
                self.backend.restore_state(self._saved[place])
            del self.cached[place:]
            self._state_at = place
            return place

    def shared_with(self, tokens: list[int]) -> int:
        """Short of the last token, which must always be read for its logits."""
        length = min(len(self.cached), len(tokens) - 1)
        ours, theirs = self.cached[:length], tokens[:length]
        return length if ours == theirs else int(np.not_equal(ours, theirs).argmax())

    def reusable(self, tokens: list[int]) -> int:
        """Of the shared tokens, as many as a copy could go on from."""
        shared = self.shared_with(tokens)
        return max((at for at in self._saved if at <= shared), default=0) if self._recurrent else shared

    def fork(self) -> Context:
        assert self.batching
        return Context(self.batching.fork(), self.lock)

    def copy_from(self, source: Context, length: int) -> None:
        assert self.batching
        self.cached, self.reach, self._state_at = [], max(self.reach, length), None
        self.batching.copy_cache(source.backend, length)
        self._saved = {at: state for at, state in source._saved.items() if at <= length}
        self.cached = source.cached[:length]

    def forget(self) -> None:
        """As `clear`, and gives the memory back."""
        assert self.batching
        self.cached, self.reach, self._saved = [], 0, {}
        self.batching.forget()

    def score(
        self, tokens: Sequence[int], first: int = 0
    ) -> tuple[NDArray[np.float32], list[NDArray[np.int32]]]:
        """From an empty cache: the logits and each layer's experts, for the tokens from `first` on."""
        logits, routes = np.empty((len(tokens) - first, self.backend.spec.vocab), np.float32), []
        with self.lock:
            for start in range(0, len(tokens), self.backend.chunk):
                stop = min(start + self.backend.chunk, len(tokens))
                wanted = max(0, stop - max(start, first))
                self._read(tokens, start, stop, wanted)
                if wanted:
                    logits[stop - wanted - first : stop - first] = self.finite(self.backend.logits())
                    routes.append([layer.astype(np.int32) for layer in self.backend.routes()])
        return logits, [np.concatenate(layer) for layer in zip(*routes, strict=True)]

    def close(self) -> None:
        with self.lock:
            self.backend, self.batching, self._drawing, self._saved = cast(Backend, _Closed()), None, None, {}

    def clear(self) -> None:
        with self.lock:
            self.cached.clear()

    def finite(self, logits: NDArray[np.float32]) -> NDArray[np.float32]:
        if not np.isfinite(logits).all():
            raise self._overflow()
        return logits

    def _read(self, tokens: Sequence[int], start: int, stop: int, wanted: int) -> None:
        with self._reading(tokens, start, stop) as chunk:
            self.backend.read(chunk, start, wanted)

    @contextmanager
    def _reading(self, tokens: Sequence[int], start: int, stop: int) -> Iterator[Sequence[int]]:
        """Forgets first and notes last, in case the read is interrupted."""
        del self.cached[start:]
        self._saved = {at: state for at, state in self._saved.items() if at <= start}
        self._state_at, self.reach = None, max(self.reach, stop)
        yield tokens[start:stop]
        self.cached += tokens[start:stop]
        self._state_at = stop

    def _read_to_last_chunk(self, tokens: list[int]) -> int:
        """Gives where that starts."""
        start = self.rewind(tokens)
        while (stop := self._next_stop(tokens, start)) < len(tokens):
            self._read_and_save(tokens, start, stop)
            start = stop
        return start

    def _read_and_save(self, tokens: list[int], start: int, stop: int) -> None:
        self._read(tokens, start, stop, wanted=0)
        if stop in self._marks(tokens):
            self._saved = dict(list(self._saved.items())[1 - SAVED_STATES :])
            self._saved[stop] = self.backend.save_state()

    def _next_stop(self, tokens: list[int], start: int) -> int:
        return min([start + self.backend.chunk, *(at for at in self._marks(tokens) if at > start)])

    def _marks(self, tokens: list[int]) -> tuple[int, ...]:
        return (self._parting, len(tokens) - _MARGIN) if self._recurrent else ()

    def _overflow(self) -> NotFinite:
        self.cached.clear()
        return NotFinite(
            f"The model's logits are not finite on {self.backend.description}: a value overflowed. "
            "Check the original checkpoint with --backend reference."
        )
