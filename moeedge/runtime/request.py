"""What the scheduler needs of a piece of work, and the simplest such work: scoring a given text."""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod

import numpy as np
from numpy.typing import NDArray

from moeedge.backends import Draw, Segment, SegmentOutput
from moeedge.runtime.drafts import Draft, Drafter

_numbers = itertools.count()


class Request(ABC):
    wants_routes = False
    drafter: Drafter | None = None  # A request that may speculate has one.
    most_wanted = 1 << 30  # The most rows of logits that one step may make for it.

    def __init__(self, tokens: list[int], first_wanted: int) -> None:
        self.number = next(_numbers)
        self.tokens = tokens
        self.first_wanted = first_wanted  # The tokens before this one need no logits, so they may be cached.
        self.error: BaseException | None = None

    @property
    @abstractmethod
    def done(self) -> bool: ...

    @abstractmethod
    def accept(self, segment: Segment, output: SegmentOutput, started: float) -> None:
        """Takes the result of a forward pass, which began at this time by `perf_counter`."""

    @property
    def is_answering(self) -> bool:
        """Whether its last token is one that the model chose."""
        return False

    def draw(self) -> Draw | None:
        return None

    def propose(self, count: int) -> Draft:
        """Guesses up to this many of the tokens that will follow."""
        return Draft()

    def fail(self, error: BaseException) -> None:
        self.error = error


class Scoring(Request):
    """Collects the logits and the routes of every token from `first` on."""

    wants_routes = True

    def __init__(self, tokens: list[int], first: int, vocab: int) -> None:
        super().__init__(tokens, first)
        self.logits = np.empty((len(tokens) - first, vocab), np.float32)
        self._first = first
        self._routes: list[list[NDArray[np.int32]]] = []

    @property
    def done(self) -> bool:
        return self.error is not None or self.first_wanted == len(self.tokens)

    @property
    def routes(self) -> list[NDArray[np.int32]]:
        return [np.concatenate(layer) for layer in zip(*self._routes, strict=True)]

    def accept(self, segment: Segment, output: SegmentOutput, started: float) -> None:
        start = self.first_wanted - self._first
        self.logits[start : start + segment.wanted] = output.logits
        self._routes.append([layer.astype(np.int32) for layer in output.routes])
        self.first_wanted += segment.wanted
