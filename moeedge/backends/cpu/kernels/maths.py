"""Vector arithmetic that several kernels share."""

from __future__ import annotations

import math

from moeedge.backends.cpu.emit import (
    F32,
    I32,
    Pointer,
    Value,
    Variable,
    constant,
    fma,
    loop,
    maximum,
    select,
    spans,
)
from moeedge.backends.cpu.isa import Isa

# Adding this rounds a float to a whole number, and leaves that number in the low bits.
ROUNDER = 1.5 * 2**23

# Below e^-60 a term counts for nothing, and its products could be slow subnormal numbers.
_EXP_LIMIT = 60.0


def zeros(lanes: int) -> Value:
    return constant(0, F32, lanes)


def exp(x: Value) -> Value:
    """Good to 3e-6 of the result. NaN stays NaN."""
    capped = select(x > _EXP_LIMIT, _EXP_LIMIT, x)
    rounded = fma(capped, 1 / math.log(2), ROUNDER)
    rest = fma(rounded - ROUNDER, -math.log(2), capped)
    series = constant(1 / math.factorial(5), F32)
    for power in reversed(range(5)):
        series = fma(series, rest, 1 / math.factorial(power))
    return select(x < -_EXP_LIMIT, 0.0, series * ((rounded.view(I32) + 127) << 23).view(F32))


def sum_of_squares(isa: Isa, row: Pointer, width: Value) -> Value:
    totals = {lanes: Variable(zeros(lanes)) for lanes in (4 * isa.lanes, 1)}
    for index, lanes in spans(width, 4 * isa.lanes):
        x = row.load(index, lanes)
        totals[lanes].value = fma(x, x, totals[lanes].value)
    return totals[4 * isa.lanes].value.fold() + totals[1].value


def exponentiate(isa: Isa, scores: Pointer, count: Value, padded: Value) -> Value:
    """A softmax in place, short of the division: returns the sum. Scores past `count` become zeros."""
    for index in loop(padded, start=count):
        scores[index] = -math.inf
    lanes = 2 * isa.lanes
    peaks, totals = Variable(constant(-math.inf, F32, lanes)), Variable(zeros(lanes))
    for index in loop(padded, step=lanes):
        peaks.value = maximum(peaks.value, scores.load(index, lanes))
    peak = peaks.value.fold(maximum).splat(lanes)
    for index in loop(padded, step=lanes):
        scores[index] = weights = exp(scores.load(index, lanes) - peak)
        totals.value += weights
    return totals.value.fold()
