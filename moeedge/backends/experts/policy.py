"""Choosing which experts stay in the pool. This moves no data, so routing traces can be replayed on it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

Sizes = Sequence[Sequence[int]]  # Each layer's experts, in bytes. A dense layer has none.

HALF_LIFE = 32.0  # In tokens.
ABSENT = -1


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
        self._frequency = np.array(shares, float)
        self._decay = 0.5 ** (1 / half_life)
        self.offsets = np.full(len(self.sizes), ABSENT)  # Offsets in the pool.
        self._pinned = np.zeros(len(self.sizes))  # It is infinite for an expert that must stay.

        self.pool = 0
        reserved = fewest_slots(sizes)
        spare = pool - smallest_pool(sizes)
        assert spare >= 0
        holders: dict[int, list[int]] = {size: [] for size in reserved}
        for expert in np.argsort(-self._frequency, kind="stable").tolist():
            size = self.sizes[expert]
            cost = size if len(holders[size]) >= reserved[size] else 0
            if cost <= spare:
                holders[size].append(expert)
                self.offsets[expert] = self.pool
                self.pool += size
                spare -= cost
        self._holders = {size: np.array(experts) for size, experts in holders.items()}

    def use(self, layer: int, choices: NDArray[np.integer]) -> list[int]:
        """Gives a slot to each expert in `choices`, which is [tokens, top_k], and returns those experts."""
        start, stop = self.starts[layer : layer + 2]
        counts = np.bincount(choices.ravel(), minlength=stop - start)
        decay = self._decay ** len(choices)
        frequency = self._frequency[start:stop]
        frequency *= decay
        frequency += counts * ((1 - decay) / (len(choices) or 1))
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

    def _admit(self, expert: int) -> bool:
        holders = self._holders[self.sizes[expert]]
        slot = (self._frequency[holders] + self._pinned[holders]).argmin()
        if self._pinned[evicted := holders[slot]]:
            return False
        # This is one statement, so that Ctrl-C cannot leave it half done.
        self.offsets[evicted], self.offsets[expert], holders[slot] = ABSENT, self.offsets[evicted], expert
        return True
