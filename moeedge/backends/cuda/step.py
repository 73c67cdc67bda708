"""Describing some segments to the kernels."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from moeedge.backends import Draw, Segment
from moeedge.backends.cuda.plan import Counts
from moeedge.backends.cuda.state import CHUNK, LONGEST_DRAFT, MOST_DECODED, MOST_SEGMENTS, STEP, TOKEN
from moeedge.backends.cuda.tape import span
from moeedge.store.weights import round_up

_GREEDY = Draw()


def is_decoded(segment: Segment) -> bool:
    """Whether it is a decoded token with any draft. Otherwise it is part of a prompt."""
    return len(segment.tokens) <= (LONGEST_DRAFT if segment.is_answer else 1)


def _draw_for(segment: Segment, later: int) -> Draw | None:
    """Returns the draw that comes `later` tokens after the segment's first."""
    draw = segment.draw
    if not draw or not later:
        return draw
    seen = draw.seen
    if draw.penalty != 1:
        seen = seen.copy()
        seen[segment.tokens[len(segment.tokens) - segment.wanted + 1 :][:later]] = True
    return draw._replace(seed=(draw.seed + later) % (1 << 31), seen=seen)


def sampling_programs(draws: Sequence[Draw]) -> list[str]:
    needed = {"top-k": any(x.top_k for x in draws), "top-p": any(x.top_p < 1 for x in draws), "draw": draws}
    return [name for name, wanted in needed.items() if wanted]


def divide(segments: Sequence[Segment]) -> Iterator[list[int]]:
    """Yields the numbers of as many segments as one step takes. Decoded tokens come first."""
    step: list[int] = []
    tokens = 0
    for number in sorted(range(len(segments)), key=lambda number: not is_decoded(segments[number])):
        length, most = len(segments[number].tokens), MOST_DECODED if is_decoded(segments[number]) else CHUNK
        if len(step) == MOST_SEGMENTS or tokens + length > most:
            yield step
            step, tokens = [], 0
        step.append(number)
        tokens += length
    yield step


def rounded(counts: Counts) -> Counts:
    """Spare programs do no harm. So steps of about the same size share one graph."""
    return Counts(*(count and min(span(count), round_up(count, 32)) for count in counts))


class StepInputs:
    def __init__(self, segments: Sequence[Segment]) -> None:
        self._record = record = np.zeros((), STEP)
        self.stops: list[int] = []  # The row after each segment.
        # The rows that the head scores. Each has its segment's number, and its draw if it is sampled.
        self.scored: list[tuple[int, int, Draw | None]] = []
        row = decoded = first_prompt = 0
        for number, segment in enumerate(segments):
            state, position, tokens, wanted, *_ = segment
            record["segment_table"][number] = row, len(tokens), position, state.capacity
            own = record["token_table"][row : row + len(tokens)]
            own["id"], own["segment"] = tokens, number
            row += len(tokens)
            self.stops.append(row)
            self.scored += [(row - wanted + at, number, _draw_for(segment, at)) for at in range(wanted)]
            if is_decoded(segment):
                decoded, first_prompt = row, number + 1
        record["tokens"], record["decoded"] = row, decoded
        record["first_prompt"], record["segments"] = first_prompt, len(segments)
        self.counts = Counts(row, decoded, row - decoded, len(segments), len(segments) - first_prompt)

    def words(self, scored: Sequence[tuple[int, int, Draw | None]]) -> NDArray[np.int32]:
        """Returns the part of the record that is in use, with the head set to score these rows."""
        self._record["scored"] = len(scored)
        for place, (row, _, given) in enumerate(scored):
            draw = given or _GREEDY
            filters = draw.top_k, draw.top_p, draw.min_p, draw.temperature, draw.penalty
            self._record["draws"][place] = row, draw.seed, *filters, 0
        unused = (CHUNK - self.counts.tokens) * TOKEN.itemsize
        return self._record.reshape(1).view(np.int32)[: (STEP.itemsize - unused) // 4]
