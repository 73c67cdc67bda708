"""Which experts hold the pool's slots. It moves no data, so routing traces can be replayed through it."""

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
    """Of each size. A prompt may need all of a layer's experts at once."""
    slots = Counter[int]()
    for layer in sizes:
        slots |= Counter(layer)
    return slots


def smallest_pool(sizes: Sizes) -> int:
    return sum(size * count for size, count in fewest_slots(sizes).items())


class LfuPolicy:
    """An expert's heat is the share of recent tokens that chose it, and the coldest gives up its slot.

    Experts are numbered through all the layers. Each size has slots of its own, so nothing is ever moved.
    """

    def __init__(
        self, sizes: Sizes, shares: Sequence[float], pool: int, half_life: float = HALF_LIFE
    ) -> None:
        self.starts = list(accumulate(map(len, sizes), initial=0))
        self.sizes = [size for layer in sizes for size in layer]
        self._heat, self._kept = np.array(shares, float), 0.5 ** (1 / half_life)
        self.places = np.full(len(self.sizes), ABSENT)  # Offsets in the pool.
        self._held = np.zeros(len(self.sizes))  # Infinite for those that must stay.

        reserved, spare, self.pool = fewest_slots(sizes), pool - smallest_pool(sizes), 0
        assert spare >= 0
        holders: dict[int, list[int]] = {size: [] for size in reserved}
        for expert in np.argsort(-self._heat, kind="stable").tolist():
            size = self.sizes[expert]
            cost = size if len(holders[size]) >= reserved[size] else 0
            if cost <= spare:
                holders[size].append(expert)
                self.places[expert], self.pool, spare = self.pool, self.pool + size, spare - cost
        self._holders = {size: np.array(experts) for size, experts in holders.items()}

    def use(self, layer: int, choices: NDArray[np.integer]) -> list[int]:
        """Gives a slot to each expert among these [tokens, each], and lists them."""
        start, stop = self.starts[layer : layer + 2]
        counts = np.bincount(choices.ravel(), minlength=stop - start)
        kept, heat = self._kept ** len(choices), self._heat[start:stop]
        heat *= kept
        heat += counts * ((1 - kept) / (len(choices) or 1))
        needed = counts.nonzero()[0] + start
        self._held.fill(0)
        self._held[needed] = np.inf
        for expert in needed[self.places[needed] == ABSENT].tolist():
            self._admit(expert)
        return list(needed.tolist())

    def expect(self, layer: int, guesses: Sequence[int], most: int) -> list[int]:
        """Gives slots to the first few that have none, if the experts in use leave any, and lists those."""
        experts = [self.starts[layer] + guess for guess in guesses]
        self._held[experts] = np.inf
        absent = [expert for expert in experts if self.places[expert] == ABSENT]
        return [expert for expert in absent[:most] if self._admit(expert)]

    def _admit(self, expert: int) -> bool:
        holders = self._holders[self.sizes[expert]]
        slot = (self._heat[holders] + self._held[holders]).argmin()
        if self._held[coldest := holders[slot]]:
            return False
        # In one statement, which Ctrl-C cannot part.
        self.places[coldest], self.places[expert], holders[slot] = ABSENT, self.places[coldest], expert
        return True
