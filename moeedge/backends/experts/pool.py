"""Filling the slots that the policy hands out, while the model computes."""

from __future__ import annotations

import bisect
import contextlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from moeedge.backends.experts.policy import ABSENT, LfuPolicy
from moeedge.errors import MoeEdgeError

Wait = Callable[[], object]
# Starts to put a layer's expert at an offset in the pool, and gives a function that waits for that.
Fill = Callable[[int, int, int], Wait | None]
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


def on_threads(fill: Callable[[int, int, int], object]) -> Fill:
    readers = ThreadPoolExecutor(READERS, "moeedge-reader")
    return lambda layer, expert, place: readers.submit(fill, layer, expert, place).result


class ExpertPool:
    def __init__(self, heat: LfuPolicy, fill: Fill) -> None:
        self._heat, self._fill = heat, fill
        # By offset. A slot is listed as holding an expert only once that is whole and checked.
        self._holding: dict[int, int] = {}
        self._filling: dict[int, tuple[int, Wait | None]] = {}
        self._uses = self._misses = self._bytes_read = 0

    def preload(self) -> None:
        """Otherwise each of the hottest experts is read on its first use."""
        hottest = np.flatnonzero(self._heat.places != ABSENT).tolist()
        for place in list(map(self._start, hottest)):
            self._finish(place)

    @property
    def traffic(self) -> Traffic:
        return Traffic(self._uses, self._misses, self._bytes_read)

    def places(self, layer: int) -> NDArray[np.int64]:
        """Each expert's offset in the pool. It holds for those just fetched."""
        return self._heat.places[self._heat.starts[layer] : self._heat.starts[layer + 1]]

    def fetch(self, layer: int, choices: Choices, guess: tuple[int, Choices] | None = None) -> None:
        """Returns once the chosen experts are in their slots. The guess is at a later layer's choices."""
        needed = self._heat.use(layer, choices)
        places = zip(needed, self._heat.places[needed].tolist(), strict=True)
        missing = {
            self._start(expert): expert for expert, place in places if self._holding.get(place) != expert
        }
        if guess:
            for expert in self._heat.expect(guess[0], *_surest(guess[1])):
                self._start(expert)
        self._uses, self._misses = self._uses + len(needed), self._misses + len(missing)
        for place, expert in missing.items():
            try:
                self._finish(place)
            except MoeEdgeError:  # It may have been read long ago on a guess, from a file that is now mended.
                self._finish(self._start(expert))

    def _start(self, expert: int) -> int:
        place = int(self._heat.places[expert])
        if place in self._filling:
            if self._filling[place][0] == expert:
                return place
            with contextlib.suppress(MoeEdgeError):  # Nothing needs that one now.
                self._finish(place)
        self._holding.pop(place, None)
        layer = bisect.bisect_right(self._heat.starts, expert) - 1
        self._filling[place] = expert, self._fill(layer, expert - self._heat.starts[layer], place)
        self._bytes_read += self._heat.sizes[expert]
        return place

    def _finish(self, place: int) -> None:
        expert, wait = self._filling[place]
        try:
            if wait:
                wait()
        except MoeEdgeError:  # The next use tries again.
            del self._filling[place]
            raise
        self._holding[place] = expert
        del self._filling[place]


def _surest(guesses: Choices) -> tuple[Sequence[int], int]:
    """Experts by their best rank, and how many of them are worth reading."""
    ranked = guesses[:, : max(1, round(_GUESSED_RANKS * guesses.shape[1]))]
    return list(dict.fromkeys(ranked.T.ravel().tolist())), _MOST_GUESSES * len(guesses)
