"""Choosing the next token. The filters apply in transformers' order."""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Integral
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from moeedge.backends import Draw
from moeedge.runtime.grammar import Constraint
from moeedge.runtime.settings import Settings, check_range

_BLOCK = 256


class Logprobs(NamedTuple):
    """The model's own, before any setting sways them."""

    chosen: float
    likeliest: dict[int, float]


class Sampler:
    def __init__(
        self, settings: Settings, prompt: Sequence[int], vocab: int, constraint: Constraint | None = None
    ) -> None:
        self.settings, self.logprobs, self._constraint = settings, list[Logprobs](), constraint
        self._random = np.random.default_rng(settings.seed) if settings.temperature else None
        self._seen, self._said = np.zeros(vocab, bool), set[int]()
        self._seen[prompt] = True
        self._offsets = dict(settings.logit_bias or {})
        for token in self._offsets:
            check_range("A token in logit_bias", token, Integral, 0, vocab - 1)
        self._penalises = bool(settings.presence_penalty or settings.frequency_penalty)
        self.needs_logits = (
            bool(constraint or self._offsets or self._penalises) or settings.logprobs is not None
        )

    def choose(self, logits: NDArray[np.float32]) -> int:
        """Overwrites the logits."""
        if (count := self.settings.logprobs) is None:
            return self._choose(logits)
        logs = logits - logits.max()
        logs -= np.log(np.exp(logs.clip(-80)).sum())
        best = (
            sorted(np.argpartition(-logs, count)[:count].tolist(), key=lambda each: -logs[each])
            if count
            else []
        )
        token = self._choose(logits)
        self.logprobs.append(Logprobs(float(logs[token]), {each: float(logs[each]) for each in best}))
        return token

    def _choose(self, logits: NDArray[np.float32]) -> int:
        if (penalty := self.settings.repetition_penalty) != 1:
            seen = np.flatnonzero(self._seen)
            logits[seen] = np.where(logits[seen] > 0, logits[seen] / penalty, logits[seen] * penalty)
        if self._offsets:
            logits[list(self._offsets)] += np.fromiter(self._offsets.values(), np.float32)
        if self._constraint and (allowed := self._constraint.allowed()) is not None:
            return int(allowed[self._draw(logits[allowed])])
        return self._draw(logits)

    def _draw(self, logits: NDArray[np.float32]) -> int:
        return int(logits.argmax()) if self._random is None else _sample(logits, self.settings, self._random)

    def next_draw(self) -> Draw:
        """The same choice, for a back end to make."""
        settings = self.settings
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
        if self._penalises:
            cost = self.settings.frequency_penalty + self.settings.presence_penalty * (
                token not in self._said
            )
            self._offsets[token] = self._offsets.get(token, 0) - cost
            self._said.add(token)
        if self._constraint:
            self._constraint.note(token)


def _sample(logits: NDArray[np.float32], settings: Settings, random: np.random.Generator) -> int:
    tokens = None
    if 0 < settings.top_k < len(logits):
        tokens = np.flatnonzero(logits >= np.partition(logits, -settings.top_k)[-settings.top_k])
        logits = logits[tokens]
    logits -= logits.max()
    logits *= 1 / max(settings.temperature, 1e-9)
    weights = np.exp(logits.clip(-80, 0, out=logits), out=logits)  # Any lower would be subnormal, and slow.
    nucleus = settings.top_p * weights.sum() if settings.top_p < 1 else None
    if settings.min_p:
        weights *= weights >= settings.min_p
    # Top-p needs no sort. A draw stands if likelier tokens do not fill the nucleus, or else is made again
    # among those, which leaves each token inside it with its fair chance.
    index = _pick(weights, random)
    while nucleus is not None and weights[index] < 1:
        weights *= weights > weights[index]
        if weights.sum() < nucleus:
            break
        index = _pick(weights, random)
    return index if tokens is None else int(tokens[index])


def _pick(weights: NDArray[np.float32], random: np.random.Generator) -> int:
    """A block and then a place in it, as a running sum over the whole vocabulary is slow."""

    def pick(odds: NDArray[np.float32]) -> int:
        running = odds.cumsum(dtype=float)
        return int(running.searchsorted(random.random() * running[-1], "right"))

    start = _BLOCK * pick(np.add.reduceat(weights, np.arange(0, len(weights), _BLOCK)))
    return start + pick(weights[start : start + _BLOCK])
