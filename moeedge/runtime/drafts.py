"""Guessing an answer's next tokens, and learning how often each kind of guess is right."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

# By the length of the match, up to the last: the chance that the token after it comes next again.
_MATCH_PRIORS = [each / 100 for each in (0, 15, 30, 45, 55, 65, 70, 75, 80, 82, 84, 86, 88, 90, 91, 92, 94)]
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
        # These are plain lists, as a few calls to NumPy would take 1% of a small model's step.
        self._tokens = list(tokens[:-_LONGEST_MATCH])
        self._after: defaultdict[int, list[int]] = defaultdict(list)  # The places that follow each token.
        for place, token in enumerate(self._tokens, 1):
            self._after[token].append(place)
        self._matches: dict[int, int] = {}  # The places that follow a match, and how long each match is.
        self._copying = 0  # The place after the last long match.
        self.source = self.match = 0
        for token in tokens[-_LONGEST_MATCH:]:
            self.add(token)

    @property
    def resumes(self) -> bool:
        """Whether the best match picks up a copy that was broken off."""
        return self._is_nearby(self.source)

    def add(self, token: int) -> None:
        if self.match >= _LONGEST_MATCH // 2:
            self._copying = self.source
        earlier = self._matches
        self._matches = {place: earlier.get(place - 1, 0) + 1 for place in self._after[token]}
        self._tokens.append(token)
        self._after[token].append(len(self._tokens))
        self.match = max(self._matches.values(), default=0)
        # Of equal matches, the best is the next after the last copy, or else the latest.
        longest = [place for place, length in self._matches.items() if length == self.match] or [0]
        self.source = next(filter(self._is_nearby, longest), longest[-1])

    def following(self, count: int) -> list[int]:
        """A copy that reaches the present end starts again, as a loop in the text would."""
        return (self._tokens[self.source : self.source + count] * count)[:count] if self.match else []

    def _is_nearby(self, place: int) -> bool:
        return 0 < self._copying < place <= self._copying + _NEARBY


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
