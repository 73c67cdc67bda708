"""What a step of several decoded tokens costs here, and so how much of a draft is worth running."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

_PRIOR_EXPONENT = 0.6  # Each further token brings new experts, so an MoE model is far above a dense one.
_LEARNING, _RELAXING = 0.1, 0.002
_MARGIN = 1.05  # The chances are only estimates, so a draft must promise a clear gain.


class DraftChoice(NamedTuple):
    length: int
    accepted: float  # The tokens that are expected to be right.
    price: float  # The tokens that plain decoding would give in the added time.


class StepCost:
    """A step of n tokens takes n ** exponent times as long as a step of one. Each step refines that."""

    def __init__(self) -> None:
        self.exponent = _PRIOR_EXPONENT
        self.mtp_share = 0.1  # What the guess of an MTP head adds to a step.
        # The logarithms of the seconds and of the tokens, in the latest steps that had no draft.
        self._plain: tuple[float, float] | None = None

    def note(self, tokens: int, seconds: float, *, drafted: bool) -> None:
        size, time = math.log(tokens), math.log(max(seconds, 1e-9))
        if not drafted:
            earlier = self._plain[0] if self._plain and self._plain[1] == size else time
            self._plain = earlier + 2 * _LEARNING * (time - earlier), size
            # Otherwise one slow spell could stop all drafts, and nothing would ever measure them again.
            self.exponent -= _RELAXING * max(0.0, self.exponent - _PRIOR_EXPONENT)
        elif self._plain and size > self._plain[1] + 0.25:  # A smaller difference would be lost in the noise.
            measured = (time - self._plain[0]) / (size - self._plain[1])
            self.exponent += _LEARNING * (min(max(measured, 0.0), 1.5) - self.exponent)

    def note_mtp(self, share: float) -> None:
        self.mtp_share += _LEARNING * (min(share, 2.0) - self.mtp_share)

    def choose(
        self,
        chances: Sequence[float],
        tokens: int,
        gained: float,
        replayed: int,
        allowance: float,
        extra: float = 0,
    ) -> DraftChoice:
        """Chooses how much of a draft to add to a step of `tokens`, which should give `gained` new ones.

        If the draft is wrong, the next step runs `replayed` tokens again, and also the right part of the
        draft. Its price may not pass the allowance. Making it would add the share `extra` to the step.
        """
        plain = tokens**self.exponent
        best, best_rate = DraftChoice(0, 0.0, 0.0), _MARGIN * gained / plain
        reached, accepted = 1.0, 0.0
        for length, chance in enumerate(chances, 1):
            reached *= chance
            accepted += reached
            cost = (tokens + length) ** self.exponent + extra * plain
            if replayed:
                cost += (1 - reached) * ((tokens + replayed + accepted / 2) ** self.exponent - plain)
            if (price := gained * (cost / plain - 1)) > allowance:
                break
            if (rate := (gained + accepted) / cost) > best_rate:
                best, best_rate = DraftChoice(length, accepted, price), rate
        return best
