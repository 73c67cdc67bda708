"""Choosing which experts stay in the pool. This moves no data, so routing traces can be replayed on it."""

from __future__ import annotations

import bisect
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

Sizes = Sequence[Sequence[int]]  # Each layer's experts, in bytes. A dense layer has none.

HALF_LIFE = 32.0  # In tokens.
ABSENT = -1
# Where experts move in the background: the tokens in a round, the most moves in one, and the least that a
# move must add to the frequency. A smaller gain is mostly noise, and the expert would soon move back.
SWAP_EVERY, _MOST_SWAPS, _LEAST_GAIN = 8, 32, 0.03


def fewest_slots(sizes: Sizes) -> Counter[int]:
    """Counts the slots that each size needs. A prompt may need all of a layer's experts at once."""
    slots = Counter[int]()
    for layer in sizes:
        slots |= Counter(layer)
    return slots


def smallest_pool(sizes: Sizes) -> int:
    return sum(size * count for size, count in fewest_slots(sizes).items())


class LfuPolicy:
    """Evicts the least frequently used expert. Frequency is a share of the tokens, with exponential decay.

    Experts are numbered through all the layers. Each size has slots of its own, so nothing is ever moved.
    """

    def __init__(
        self, sizes: Sizes, shares: Sequence[float], pool: int, half_life: float = HALF_LIFE
    ) -> None:
        self.starts = list(accumulate(map(len, sizes), initial=0))
        self.sizes = [size for layer in sizes for size in layer]
        self.frequency = np.array(shares, float)
        self._decay = 0.5 ** (1 / half_life)
        self.offsets = np.full(len(self.sizes), ABSENT)  # Offsets in the pool.
        self._pinned = np.zeros(len(self.sizes))  # It is infinite for an expert that must stay.

        self.pool = 0
        reserved = fewest_slots(sizes)
        spare = pool - smallest_pool(sizes)
        assert spare >= 0
        holders: dict[int, list[int]] = {size: [] for size in reserved}
        for expert in np.argsort(-self.frequency, kind="stable").tolist():
            size = self.sizes[expert]
            cost = size if len(holders[size]) >= reserved[size] else 0
            if cost <= spare:
                holders[size].append(expert)
                self.offsets[expert] = self.pool
                self.pool += size
                spare -= cost
        # The expert in each slot. Slots of one size are neighbours.
        self.holders = np.array([expert for experts in holders.values() for expert in experts], np.int64)
        stops = accumulate(map(len, holders.values()))
        self.slots = {
            size: slice(stop - len(holders[size]), stop) for size, stop in zip(holders, stops, strict=True)
        }

    def of_layer(self, layer: int) -> slice:
        return slice(*self.starts[layer : layer + 2])

    def locate(self, expert: int) -> tuple[int, int]:
        """Returns the expert's layer, and its number in that layer."""
        layer = bisect.bisect_right(self.starts, expert) - 1
        return layer, expert - self.starts[layer]

    def note(self, counts: NDArray[np.integer], tokens: int, experts: slice = slice(None)) -> None:
        """Updates these experts' frequency, from how many of the latest tokens chose each."""
        decay = self._decay**tokens
        self.frequency[experts] *= decay
        self.frequency[experts] += counts * ((1 - decay) / (tokens or 1))

    def use(self, layer: int, choices: NDArray[np.integer]) -> list[int]:
        """Gives a slot to each expert in `choices`, which is [tokens, top_k], and returns those experts."""
        start, stop = self.starts[layer : layer + 2]
        counts = np.bincount(choices.ravel(), minlength=stop - start)
        self.note(counts, len(choices), self.of_layer(layer))
        needed = counts.nonzero()[0] + start
        self._pinned.fill(0)
        self._pinned[needed] = np.inf
        for expert in needed[self.offsets[needed] == ABSENT].tolist():
            self._admit(expert)
        return list(needed.tolist())

    def expect(self, layer: int, guesses: Sequence[int], most: int) -> list[int]:
        """Gives slots that are not in use to the first `most` absent guesses, and returns those experts."""
        experts = [self.starts[layer] + guess for guess in guesses]
        self._pinned[experts] = np.inf
        absent = [expert for expert in experts if self.offsets[expert] == ABSENT]
        return [expert for expert in absent[:most] if self._admit(expert)]

    def swap(self, most: int = _MOST_SWAPS, margin: float = _LEAST_GAIN) -> None:
        """Gives the slots of the least used experts to absent ones that are used more."""
        frequency, candidates = self.frequency, []
        absent = np.flatnonzero(self.offsets == ABSENT)
        absent = absent[np.argsort(-frequency[absent], kind="stable")[: 4 * most]].tolist()
        for size, slots in self.slots.items():
            if entering := [expert for expert in absent if self.sizes[expert] == size]:
                coldest = slots.start + np.argsort(frequency[self.holders[slots]], kind="stable")
                for slot, expert in zip(coldest[:most].tolist(), entering, strict=False):
                    candidates.append((frequency[expert] - frequency[self.holders[slot]], slot, expert))
        for gain, slot, expert in sorted(candidates, reverse=True)[:most]:
            if gain > margin:
                self._replace(slot, expert)

    def _admit(self, expert: int) -> bool:
        slots = self.slots[self.sizes[expert]]
        holders = self.holders[slots]
        slot = slots.start + (self.frequency[holders] + self._pinned[holders]).argmin()
        if self._pinned[self.holders[slot]]:
            return False
        self._replace(slot, expert)
        return True

    def _replace(self, slot: int, expert: int) -> None:
        evicted = self.holders[slot]
        # This is one statement, so that Ctrl-C cannot leave it half done.
        self.offsets[evicted], self.offsets[expert], self.holders[slot] = (
            ABSENT,
            self.offsets[evicted],
            expert,
        )
