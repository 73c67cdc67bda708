"""Choosing the next token. The filters apply in transformers' order."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from moeedge.backends import Draw
from moeedge.runtime.settings import Settings

_BLOCK = 256


class Sampler:
    def __init__(self, settings: Settings, prompt: Sequence[int], vocab: int) -> None:
        self._settings = settings
        self._random = np.random.default_rng(settings.seed) if settings.temperature else None
        self._seen = np.zeros(vocab, bool)
        self._seen[prompt] = True

    def choose(self, logits: NDArray[np.float32]) -> int:
        """Overwrites the logits."""
        if (penalty := self._settings.repetition_penalty) != 1:
            seen = np.flatnonzero(self._seen)
            logits[seen] = np.where(logits[seen] > 0, logits[seen] / penalty, logits[seen] * penalty)
        if self._random is None:
            token = int(logits.argmax())
        else:
            tokens, weights = candidates(logits, self._settings)
            index = _draw(weights, self._random)
            token = index if tokens is None else int(tokens[index])
        return token

    def next_draw(self) -> Draw:
        """The same choice, for a back end to make."""
        settings = self._settings
        greedy = Draw(penalty=settings.repetition_penalty, seen=self._seen)
        if self._random is None:
            return greedy
        top_k = settings.top_k if settings.top_k < len(self._seen) else 0
        seed = int(self._random.integers(1 << 31))
        return greedy._replace(
            seed=seed,
            top_k=top_k,
            top_p=settings.top_p,
            min_p=settings.min_p,
            temperature=settings.temperature,
        )

    def note(self, token: int) -> None:
        self._seen[token] = True


def candidates(
    logits: NDArray[np.float32], settings: Settings
) -> tuple[NDArray[np.intp] | None, NDArray[np.float32]]:
    """The tokens that pass the filters (None for all), and their odds against the likeliest. In place."""
    tokens = None
    if 0 < settings.top_k < len(logits):
        tokens = np.flatnonzero(logits >= np.partition(logits, -settings.top_k)[-settings.top_k])
        logits = logits[tokens]
    logits -= logits.max()
    logits *= 1 / max(settings.temperature, 1e-9)
    weights = np.exp(logits.clip(-80, 0, out=logits), out=logits)  # Any lower would be subnormal, and slow.
    floor = max(settings.min_p, _nucleus_floor(weights, settings.top_p))
    if not floor:
        return tokens, weights
    kept = np.flatnonzero(weights >= floor)
    return kept if tokens is None else tokens[kept], weights[kept]


def _nucleus_floor(weights: NDArray[np.float32], top_p: float) -> float:
    if top_p == 1:
        return 0.0
    total = float(weights.sum())
    # Tokens under this weight add up to less than 1 - top_p, so they need no sorting.
    likely = np.sort(weights[weights >= min(1.0, (1 - top_p) * total / len(weights))])[::-1]
    return float(likely[min(int(likely.cumsum(dtype=float).searchsorted(top_p * total)), len(likely) - 1)])


def _draw(weights: NDArray[np.float32], random: np.random.Generator) -> int:
    """A block and then a place in it, as a running sum over the whole vocabulary is slow."""

    def pick(odds: NDArray[np.float32]) -> int:
        running = odds.cumsum(dtype=float)
        return int(running.searchsorted(random.random() * running[-1]))

    start = _BLOCK * pick(np.add.reduceat(weights, np.arange(0, len(weights), _BLOCK)))
    return start + pick(weights[start : start + _BLOCK])
