"""Guessing an answer's next tokens, and learning how often each kind of guess is right."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

# By the length of the match, up to the last: the chance that the token after it comes next again.
_MATCH_PRIORS = (
    0.0,
    0.15,
    0.3,
    0.45,
    0.55,
    0.65,
    0.7,
    0.75,
    0.8,
    0.82,
    0.84,
    0.86,
    0.88,
    0.9,
    0.91,
    0.92,
    0.94,
)
_LONGEST_MATCH = len(_MATCH_PRIORS) - 1
_FORCED_PRIOR = 0.95  # A grammar forces text, and the model may still spell that with other tokens.
_MTP_PRIOR = 0.7
_PRIOR_WEIGHT, _FORGETTING = 4.0, 0.97
# An answer's drafts may lose this many tokens' worth of time at its start, and a little more for each token.
_FIRST_ALLOWANCE, _ALLOWANCE_PER_TOKEN, _MOST_ALLOWANCE = 1.5, 0.008, 30.0
_NEARBY = 24  # A copy that an edit has broken off usually goes on within this many tokens.


class Draft(NamedTuple):
    tokens: Sequence[int] = ()
    chances: Sequence[float] = ()  # That each token is right, if those before it are.


class Repeats:
    """Finds the earlier place where the text was most like its present end."""

    def __init__(self, tokens: Sequence[int]) -> None:
        self._length = max(0, len(tokens) - _LONGEST_MATCH)
        self._tokens = np.resize(np.array(tokens, np.int32), 2 * len(tokens))
        self._ends = np.zeros(0, np.intp)  # The places that follow a match, and how long each match is.
        self._matches = np.zeros(0, np.intp)
        self._copying = 0  # The place after the last long match.
        self.source = self.match = 0
        for token in tokens[self._length :]:
            self.add(token)

    @property
    def resumes(self) -> bool:
        """Whether the best match picks up a copy that was broken off."""
        return bool(self._copying) and 0 < self.source - self._copying <= _NEARBY

    def add(self, token: int) -> None:
        if self._length == len(self._tokens):
            self._tokens = np.resize(self._tokens, 2 * self._length)
        places = np.flatnonzero(self._tokens[: self._length] == token)
        self._tokens[self._length] = token
        self._length += 1
        matches = np.ones(len(places), np.intp)
        if len(places) and len(self._ends):
            earlier = self._ends.searchsorted(places).clip(max=len(self._ends) - 1)
            matches += np.where(self._ends[earlier] == places, self._matches[earlier], 0)
        self._ends, self._matches = places + 1, matches
        if self.match >= _LONGEST_MATCH // 2:
            self._copying = self.source
        self.source = self.match = 0
        if len(places):
            # Of equal matches, the best is the next after the last copy, or else the latest.
            ahead = self._ends - self._copying
            nearness = np.where((ahead > 0) & (ahead <= _NEARBY), 2 * _NEARBY - ahead, 0) * bool(
                self._copying
            )
            best = len(places) - 1 - (matches * 2 * _NEARBY + nearness)[::-1].argmax()
            self.source, self.match = int(self._ends[best]), int(matches[best])

    def following(self, count: int) -> list[int]:
        """A copy that reaches the present end starts again, as a loop in the text would."""
        if not self.match:
            return []
        found: list[int] = self._tokens[self.source : min(self.source + count, self._length)].tolist()
        return (found * count)[:count]


class Drafter:
    """It learns from every token, as it sees whether its guess was right even if that was never run."""

    def __init__(self, tokens: Sequence[int]) -> None:
        self._repeats = Repeats(tokens)
        self._counts: dict[Hashable, tuple[float, float]] = {}  # For each kind of guess: right ones, and all.
        self._forced: list[int] = []
        self.predicted: int | None = None  # What an MTP head expects next.
        self.allowance = _FIRST_ALLOWANCE  # It falls by each draft's price, and rises with what was right.

    @property
    def mtp_chance(self) -> float:
        return self._chance("mtp", _MTP_PRIOR)

    def propose(self, count: int, forced: Sequence[int] = ()) -> Draft:
        self._forced = list(forced[:count])
        if self._forced:
            return Draft(forced[:count], [self._chance("forced", _FORCED_PRIOR)] * len(self._forced))
        tokens = self._repeats.following(count)
        chances = [self._chance(*self._kind(ahead)) for ahead in range(len(tokens))]
        if self.predicted is not None and tokens[:1] == [self.predicted]:
            chances[0] = max(chances[0], self.mtp_chance)
        elif self.predicted is not None and self.mtp_chance > sum(chances[:1]):
            return Draft([self.predicted], [self.mtp_chance])
        return Draft(tokens, chances)

    def add(self, token: int) -> None:
        for guess in self._repeats.following(1):
            self._note(self._kind(0)[0], guess == token)
        if self._forced:
            right = self._forced.pop(0) == token
            self._note("forced", right)
            self._forced *= right
        if self.predicted is not None:
            self._note("mtp", self.predicted == token)
            self.predicted = None
        self._repeats.add(token)
        self.allowance = min(self.allowance + _ALLOWANCE_PER_TOKEN, _MOST_ALLOWANCE)

    def _kind(self, ahead: int) -> tuple[Hashable, float]:
        """Returns the kind of the guess that is this many tokens ahead, and its prior."""
        match = min(self._repeats.match + ahead, _LONGEST_MATCH)
        resumes = self._repeats.resumes and match < _LONGEST_MATCH // 2
        # Lengths that are alike share their counts, which then grow faster.
        return (match.bit_length(), resumes), _MATCH_PRIORS[match + _LONGEST_MATCH // 2 * resumes]

    def _chance(self, kind: Hashable, prior: float) -> float:
        right, total = self._counts.get(kind, (0.0, 0.0))
        return (right + _PRIOR_WEIGHT * prior) / (total + _PRIOR_WEIGHT)

    def _note(self, kind: Hashable, right: bool) -> None:
        rights, total = self._counts.get(kind, (0.0, 0.0))
        self._counts[kind] = rights * _FORGETTING + right, total * _FORGETTING + 1
