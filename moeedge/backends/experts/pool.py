"""Filling the slots that the policy hands out, for a back end that returns to Python after each router."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from moeedge.backends.experts.policy import ABSENT, LfuPolicy
from moeedge.errors import MoeEdgeError

Wait = Callable[[], object]
# It starts loading a layer's expert at an offset in the pool, and returns a function that waits for the end.
Fill = Callable[[int, int, int], Wait | None]
Choices = NDArray[np.integer]

READERS = 4
# While decoding, a wrong guess takes disk time from needed reads, so only the likeliest are prefetched.
_GUESSED_RANKS, _MOST_GUESSES = 0.75, 2


class Traffic(NamedTuple):
    """An expert that was prefetched counts as a miss."""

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
    def __init__(self, policy: LfuPolicy, fill: Fill) -> None:
        self._policy, self._fill = policy, fill
        # The keys are offsets. A slot holds an expert only once all of it has been read and checked.
        self._holding: dict[int, int] = {}
        self._filling: dict[int, tuple[int, Wait | None]] = {}
        self._uses = self._misses = self._bytes_read = 0

    def preload(self) -> None:
        """Reads every expert that has a slot. Otherwise each is read on its first use."""
        resident = np.flatnonzero(self._policy.offsets != ABSENT).tolist()
        for place in list(map(self._start, resident)):
            self._finish(place)

    @property
    def traffic(self) -> Traffic:
        return Traffic(self._uses, self._misses, self._bytes_read)

    def offsets(self, layer: int) -> NDArray[np.int64]:
        """Returns each expert's offset in the pool. It is valid only for the experts just fetched."""
        return self._policy.offsets[self._policy.of_layer(layer)]

    def fetch(self, layer: int, choices: Choices, guess: tuple[int, Choices] | None = None) -> None:
        """Returns once the chosen experts are in their slots. `guess` predicts a later layer's choices."""
        needed = self._policy.use(layer, choices)
        offsets = zip(needed, self._policy.offsets[needed].tolist(), strict=True)
        missing = {self._start(each): each for each, place in offsets if self._holding.get(place) != each}
        if guess:
            for expert in self._policy.expect(guess[0], *_likeliest(guess[1])):
                self._start(expert)
        self._uses += len(needed)
        self._misses += len(missing)
        for place, expert in missing.items():
            try:
                self._finish(place)
            except MoeEdgeError:  # It may have been prefetched long ago, from a file that is now repaired.
                self._finish(self._start(expert))

    def _start(self, expert: int) -> int:
        place = int(self._policy.offsets[expert])
        if place in self._filling:
            if self._filling[place][0] == expert:
                return place
            with contextlib.suppress(MoeEdgeError):  # Nothing needs that one now.
                self._finish(place)
        self._holding.pop(place, None)
        self._filling[place] = expert, self._fill(*self._policy.locate(expert), place)
        self._bytes_read += self._policy.sizes[expert]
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


def _likeliest(guesses: Choices) -> tuple[Sequence[int], int]:
    """Returns the experts in the order of their best rank, and how many of them are worth reading."""
    ranked = guesses[:, : max(1, round(_GUESSED_RANKS * guesses.shape[1]))]
    return list(dict.fromkeys(ranked.T.ravel().tolist())), _MOST_GUESSES * len(guesses)
