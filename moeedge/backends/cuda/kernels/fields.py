"""Reading the arrays that state.py describes."""

import triton
import triton.language as tl

from moeedge.backends.cuda.state import STATE_WORDS, Bound

_WORDS = map(tl.constexpr, range(STATE_WORDS + 1))
COUNT, POSITION, CONTEXT, ROW, SEED, TOP_K, TOP_P, MIN_P, TEMPERATURE, PENALTY, TOKENS = _WORDS
SHORTLIST, TOP_K_BOUND, TOP_P_BOUND, PEAK, NUCLEUS = (tl.constexpr(bound.value) for bound in Bound)
LOWEST = tl.constexpr(-(1 << 31))  # The lowest sort key.


@triton.jit
def load_float(words: tl.tensor, field: tl.constexpr) -> tl.tensor:
    return tl.load(words + field).to(tl.float32, bitcast=True)


@triton.jit
def sort_key(values: tl.tensor) -> tl.tensor:
    """Turns floats into integers that have the same order. A bound on the logits is such a key."""
    bits = values.to(tl.int32, bitcast=True)
    return bits ^ (bits >> 31 & 0x7FFFFFFF)
