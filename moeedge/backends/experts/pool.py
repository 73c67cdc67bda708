"""Filling the slots that the policy hands out, on other threads, while the model computes."""

from __future__ import annotations

import bisect
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from moeedge.backends.experts.heat import ABSENT, Heat

Fill = Callable[[int, int, int], None]  # Puts a layer's expert at an offset in the pool.
Choices = NDArray[np.integer]

READERS = 4
# While decoding, a wrong guess takes the disk's time from right ones, so only the surest are followed.
_GUESSED_RANKS, _MOST_GUESSES = 0.75, 2


class Traffic(NamedTuple):
    """An expert that was read early, on a guess, counts as a miss."""

    uses: int = 0
    misses: int = 0
    bytes_read: int = 0

    def since(self, before: Traffic) -> Traffic:
        return Traffic(*(now - then for now, then in zip(self, before, strict=True)))

    @property
    def hit_rate(self) -> float:
        return 1 - self.misses / (self.uses or 1)


class _Slot(NamedTuple):
    expert: int
    filling: Future[None]


class ExpertPool:
    def __init__(self, heat: Heat, fill: Fill, *, in_background: bool = True) -> None:
        """In the background, it starts with the hottest experts. Otherwise each is read on its first use."""
        self._heat, self._fill, self._readers = heat, fill, None
        self._slots: dict[int, _Slot] = {}
        self._unused: set[int] = set()
        self._uses = self._misses = self._bytes_read = 0
        if in_background:
            self._readers = ThreadPoolExecutor(READERS, "moeedge-reader")
            weakref.finalize(self, self._readers.shutdown, wait=False, cancel_futures=True)
            for filling in [self._start(each) for each in np.flatnonzero(heat.places != ABSENT).tolist()]:
                filling.result()
            self._unused.clear()

    @property
    def traffic(self) -> Traffic:
        return Traffic(self._uses, self._misses, self._bytes_read)

    def places(self, layer: int) -> NDArray[np.int64]:
        """Each expert's offset in the pool. It holds for those just fetched."""
        return self._heat.places[self._heat.starts[layer] : self._heat.starts[layer + 1]]

    def fetch(self, layer: int, choices: Choices, guess: tuple[int, Choices] | None = None) -> None:
        """Returns once the chosen experts are in their slots. The guess is at a later layer's choices."""
        needed = self._heat.use(layer, choices)
        fillings = [self._start(expert) for expert in needed]
        if guess:
            for expert in self._heat.expect(guess[0], *_surest(guess[1])):
                self._start(expert)
        self._uses += len(needed)
        self._misses += len(self._unused.intersection(needed))
        self._unused.difference_update(needed)
        for filling in fillings:
            filling.result()

    def _start(self, expert: int) -> Future[None]:
        place = int(self._heat.places[expert])
        if slot := self._slots.get(place):
            if slot.expert == expert and not (slot.filling.done() and slot.filling.exception()):
                return slot.filling
            wait([slot.filling])
            del self._slots[place]  # Or an interruption would leave it claiming what it no longer holds.
        layer = bisect.bisect_right(self._heat.starts, expert) - 1
        work = layer, expert - self._heat.starts[layer], place
        if self._readers:
            filling = self._readers.submit(self._fill, *work)
        else:
            self._fill(*work)
            filling = Future()
            filling.set_result(None)
        self._slots[place] = _Slot(expert, filling)
        self._unused.add(expert)
        self._bytes_read += self._heat.sizes[expert]
        return filling


def _surest(guesses: Choices) -> tuple[Sequence[int], int]:
    """Experts by their best rank, and how many of them are worth reading."""
    ranked = guesses[:, : max(1, round(_GUESSED_RANKS * guesses.shape[1]))]
    return list(dict.fromkeys(ranked.T.ravel().tolist())), _MOST_GUESSES * len(guesses)
