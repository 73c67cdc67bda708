"""Choosing the next token. The filters apply in transformers' order."""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Integral
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from moeedge.backends import Draw
from moeedge.runtime.settings import Settings, check_range

_BLOCK = 256


class Logprobs(NamedTuple):
    """The model's own log-probabilities, before any penalty, bias or temperature."""

    chosen: float
    likeliest: dict[int, float]


class Constraint(Protocol):
    @property
    def finished(self) -> bool:
        """Nothing more can follow."""

    def allowed(self) -> NDArray[np.intp]: ...

    def accept(self, token: int) -> None: ...

    def forced(self) -> Sequence[int]:
        """Returns the tokens for the text that must come next, if there is any."""


class Sampler:
    def __init__(self, settings: Settings, prompt: Sequence[int], vocab: int) -> None:
        self.settings = settings
        self.logprobs: list[Logprobs] = []
        self.constraint: Constraint | None = None
        self._random = np.random.default_rng(settings.seed) if settings.temperature else None
        self._answered = set[int]()
        self._seen = np.zeros(vocab, bool)
        self._seen[prompt] = True
        self._offsets = dict(settings.logit_bias or {})
        for token in self._offsets:
            check_range("A token in logit_bias", token, Integral, 0, vocab - 1)
        self._penalises = bool(settings.presence_penalty or settings.frequency_penalty)
        on_host = self._offsets or self._penalises or settings.logprobs is not None
        self._first_draw = None if on_host else self._describe_draw()

    def choose(self, logits: NDArray[np.float32]) -> int:
        """Returns the next token. It overwrites the logits."""
        if (count := self.settings.logprobs) is None:
            return self._choose(logits)
        unchanged = logits.copy()
        token = self._choose(logits)
        self.logprobs.append(log_probabilities(unchanged, token, count))
        return token

    def _choose(self, logits: NDArray[np.float32]) -> int:
        if (penalty := self.settings.repetition_penalty) != 1:
            seen = np.flatnonzero(self._seen)
            logits[seen] = np.where(logits[seen] > 0, logits[seen] / penalty, logits[seen] * penalty)
        if self._offsets:
            logits[list(self._offsets)] += np.fromiter(self._offsets.values(), np.float32)
        if self.constraint:
            allowed = self.constraint.allowed()
            return int(allowed[self._draw(logits[allowed])])
        return self._draw(logits)

    def _draw(self, logits: NDArray[np.float32]) -> int:
        return int(logits.argmax()) if self._random is None else _sample(logits, self.settings, self._random)

    def as_draw(self, position: int) -> Draw | None:
        """Describes the same choice for a back end that samples, unless the settings need the host."""
        draw = None if self.constraint else self._first_draw
        return draw and draw._replace(seed=(draw.seed + position) % (1 << 31))

    def _describe_draw(self) -> Draw:
        settings = self.settings
        if not settings.temperature:
            return Draw(penalty=settings.repetition_penalty, seen=self._seen)
        seed = int(np.random.default_rng(settings.seed).integers(1 << 31))
        top_k = settings.top_k if settings.top_k < len(self._seen) else 0
        filters = top_k, settings.top_p, settings.min_p
        return Draw(seed, *filters, settings.temperature, settings.repetition_penalty, self._seen)

    def note(self, token: int) -> None:
        self._seen[token] = True
        if self._penalises:
            presence = 0 if token in self._answered else self.settings.presence_penalty
            cost = self.settings.frequency_penalty + presence
            self._offsets[token] = self._offsets.get(token, 0) - cost
            self._answered.add(token)
        if self.constraint:
            self.constraint.accept(token)


def log_probabilities(logits: NDArray[np.float32], token: int, count: int) -> Logprobs:
    """Returns the token's, and those of the `count` likeliest."""
    logs = logits - logits.max()
    logs -= np.log(np.exp(logs.clip(-80)).sum())
    if count == 1:
        best = [int(logs.argmax())]
    else:
        best = np.argpartition(-logs, count)[:count].tolist() if count else []
    best.sort(key=lambda each: -logs[each])
    return Logprobs(float(logs[token]), {each: float(logs[each]) for each in best})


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
    # Top-p needs no sort. A draw is kept if the likelier tokens do not fill the nucleus. Otherwise it is
    # made again among those tokens, which gives each token in the nucleus its fair chance.
    index = _pick(weights, random)
    while nucleus is not None and weights[index] < 1:
        weights *= weights > weights[index]
        if weights.sum() < nucleus:
            break
        index = _pick(weights, random)
    return index if tokens is None else int(tokens[index])


def _pick(weights: NDArray[np.float32], random: np.random.Generator) -> int:
    """Picks a block and then a token in it, as a running sum over the whole vocabulary is slow."""

    def pick(odds: NDArray[np.float32]) -> int:
        running = odds.cumsum(dtype=float)
        return int(running.searchsorted(random.random() * running[-1], "right"))

    start = _BLOCK * pick(np.add.reduceat(weights, np.arange(0, len(weights), _BLOCK)))
    return start + pick(weights[start : start + _BLOCK])
