"""Reading the arrays that state.py describes."""

from typing import Any

import numpy as np
import triton
import triton.language as tl

from moeedge.backends.cuda import state
from moeedge.backends.cuda.state import DRAW, SEGMENT, STEP, TOKEN, Bound


def _words(record: np.dtype[Any]) -> list[tl.constexpr]:
    """Returns the first word of each field."""
    assert record.fields
    return [tl.constexpr(field[1] // 4) for name, field in record.fields.items() if name != "unused"]


TOKENS, DECODED, FIRST_PROMPT, SEGMENTS, SCORED, _SEGMENTS, _DRAWS, _TOKENS = _words(STEP)
ID, OWN_SEGMENT = _words(TOKEN)
_FIRST_ROW, _LENGTH, _POSITION, _CAPACITY = _words(SEGMENT)
ROW, SEED, TOP_K, TOP_P, MIN_P, TEMPERATURE, PENALTY = _words(DRAW)
_SEGMENT_WORDS, _DRAW_WORDS = tl.constexpr(SEGMENT.itemsize // 4), tl.constexpr(DRAW.itemsize // 4)
SHORTLIST, TOP_K_BOUND, TOP_P_BOUND, PEAK, NUCLEUS = (tl.constexpr(bound.value) for bound in Bound)
_TOKEN_WORDS = tl.constexpr(TOKEN.itemsize // 4)
STATE_UNIT = tl.constexpr(state.STATE_UNIT)
BOUNDS = tl.constexpr(len(Bound))
LOWEST = tl.constexpr(-(1 << 31))  # The lowest sort key.


@triton.jit
def find_token(step: tl.tensor, row: tl.tensor) -> tl.tensor:
    return step + _TOKENS + row * _TOKEN_WORDS


@triton.jit
def load_segment(step: tl.tensor, segment: tl.tensor) -> tuple[tl.tensor, ...]:
    """Gives its first row, its length, its first position, and the positions in its KV cache."""
    at = step + _SEGMENTS + segment * _SEGMENT_WORDS
    return tl.load(at + _FIRST_ROW), tl.load(at + _LENGTH), tl.load(at + _POSITION), tl.load(at + _CAPACITY)


@triton.jit
def find_state(addresses: tl.tensor, segment: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Gives one of a sequence's tensors. A graph holds no such address, so it serves any sequences."""
    return tl.multiple_of(tl.load(addresses + segment).to(tl.pointer_type(DTYPE)), 16)


@triton.jit
def find_draw(step: tl.tensor, scored: tl.tensor) -> tl.tensor:
    return step + _DRAWS + scored * _DRAW_WORDS


@triton.jit
def load_float(words: tl.tensor, field: tl.constexpr) -> tl.tensor:
    return tl.load(words + field).to(tl.float32, bitcast=True)


@triton.jit
def sort_key(values: tl.tensor) -> tl.tensor:
    """Turns floats into integers that have the same order. A bound on the logits is such a key."""
    bits = values.to(tl.int32, bitcast=True)
    return bits ^ (bits >> 31 & 0x7FFFFFFF)
