"""Vector arithmetic that several kernels share."""

from __future__ import annotations

import math

from moeedge.backends.cpu import emit
from moeedge.backends.cpu.emit import F32, I32, Operand, Pointer, Value, Variable, fma, loop
from moeedge.backends.cpu.isa import Isa

# Adding this rounds a float to a whole number, and leaves that number in the low bits.
ROUNDER = 1.5 * 2**23

# A term below e^-60 is negligible, and its products could be slow subnormal numbers.
_EXP_LIMIT = 60.0


def zeros(lanes: int) -> Value:
    return emit.constant(0, F32, lanes)


def copy(isa: Isa, target: Pointer, source: Pointer, count: Value) -> None:
    for at, lanes in emit.vector_loop(count, isa.lanes):
        target[at] = source.load(at, lanes)


def capped(x: Value, limit: Operand) -> Value:
    """NaN stays NaN."""
    return emit.select(x > limit, limit, x)


def exp(x: Value) -> Value:
    """The relative error is at most 3e-6. NaN stays NaN."""
    x = capped(x, _EXP_LIMIT)
    rounded = fma(x, 1 / math.log(2), ROUNDER)
    rest = fma(rounded - ROUNDER, -math.log(2), x)
    series = emit.constant(1 / math.factorial(5), F32)
    for power in reversed(range(5)):
        series = fma(series, rest, 1 / math.factorial(power))
    return emit.select(x < -_EXP_LIMIT, 0.0, series * ((rounded.view(I32) + 127) << 23).view(F32))


def exp2(x: Value) -> Value:
    """A quicker one for x <= 0, with a relative error of at most 6e-5. NaN stays NaN."""
    x = emit.select(x < -_EXP_LIMIT, -_EXP_LIMIT, x)
    rounded = x + (ROUNDER + 127)
    rest = x - (rounded - (ROUNDER + 127))
    series = emit.constant(math.log(2) ** 4 / 24, F32)
    for power in reversed(range(4)):
        series = fma(series, rest, math.log(2) ** power / math.factorial(power))
    return series * (rounded.view(I32) << 23).view(F32)


def magnitudes(x: Value) -> Value:
    """Returns integers in the order of the floats' sizes. NaN is the largest, so a maximum keeps it."""
    return x.view(I32) & 0x7FFFFFFF


def sigmoid(x: Value) -> Value:
    return 1.0 / (1.0 + exp(0.0 - x))


def softplus(x: Value) -> Value:
    """Uses log(1 + e) = 2 atanh(e / (2 + e)), whose series is short for e up to 1."""
    small = exp(emit.select(x > 0, 0.0 - x, x))
    ratio = small / (2.0 + small)
    series = zeros(1)
    for power in range(13, 0, -2):
        series = fma(series, ratio * ratio, 2 / power)
    return fma(series, ratio, emit.maximum(x, 0.0))


def sum_of_squares(isa: Isa, row: Pointer, width: Value) -> Value:
    totals = {lanes: Variable(zeros(lanes)) for lanes in (4 * isa.lanes, 1)}
    for index, lanes in emit.vector_loop(width, 4 * isa.lanes):
        x = row.load(index, lanes)
        totals[lanes].value = fma(x, x, totals[lanes].value)
    return totals[4 * isa.lanes].value.fold() + totals[1].value


def exponentiate(isa: Isa, scores: Pointer, count: Value, padded: Value) -> Value:
    """Computes a softmax in place, except for the division, and returns the sum to divide by.

    Scores past `count` become zeros.
    """
    for index in loop(padded, start=count):
        scores[index] = -math.inf
    lanes = 2 * isa.lanes
    peaks = Variable(emit.constant(-math.inf, F32, lanes))
    totals = Variable(zeros(lanes))
    for index in loop(padded, step=lanes):
        peaks.value = emit.maximum(peaks.value, scores.load(index, lanes))
    peak = peaks.value.fold(emit.maximum)
    for index in loop(padded, step=lanes):
        scores[index] = weights = exp(scores.load(index, lanes) - peak)
        totals.value += weights
    return totals.value.fold()
