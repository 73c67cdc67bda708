"""The INT8 tables: looking up embeddings, and scoring the coarse head's best rows again."""

import triton
import triton.language as tl

from moeedge.backends.cuda.kernels import fields
from moeedge.backends.cuda.kernels.fields import LOWEST, load_float, sort_key
from moeedge.backends.cuda.kernels.hardware import wait_for_previous_kernel
from moeedge.backends.cuda.kernels.sampling import own_row
from moeedge.backends.cuda.kernels.shared import (
    arrives_last,
    load_part,
    load_row,
    rms_scale,
    sigmoid,
    span,
    store_row,
)
from moeedge.backends.cuda.kernels.weights import GROUP
from moeedge.backends.cuda.state import CLASS_BLOCK
from moeedge.store.head import CLASSES

_CLASSES = tl.constexpr(CLASSES)
_OWN_CLASSES = tl.constexpr(CLASS_BLOCK)


@triton.jit
def _look_up(table: tl.tensor, row: tl.tensor, VOCAB: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """A table's rows are padded to whole groups. A float32 scale for each row follows them."""
    COLUMNS: tl.constexpr = (WIDTH + GROUP - 1) // GROUP * GROUP
    codes = load_row(table + row.to(tl.int64) * COLUMNS, WIDTH)
    return codes.to(tl.float32) * tl.load((table + VOCAB * COLUMNS).to(tl.pointer_type(tl.float32)) + row)


@triton.jit
def embed(
    step: tl.tensor,
    table: tl.tensor,
    target: tl.tensor,
    VOCAB: tl.constexpr,
    WIDTH: tl.constexpr,
    TARGET_STRIDE: tl.constexpr,
    SCALE: tl.constexpr,
) -> None:
    wait_for_previous_kernel()
    token = tl.program_id(0)
    x = _look_up(table, tl.load(fields.find_token(step, token) + fields.ID), VOCAB, WIDTH)
    store_row(target + token * TARGET_STRIDE, x * SCALE, WIDTH)
    if WIDTH < TARGET_STRIDE:  # Products read the padding too, and an overflow may have left NaN there.
        store_row(target + token * TARGET_STRIDE + WIDTH, 0.0, TARGET_STRIDE - WIDTH)


@triton.jit
def shortlist(
    step: tl.tensor,
    logits: tl.tensor,
    bounds: tl.tensor,
    parts: tl.tensor,
    counters: tl.tensor,
    LOGITS_STRIDE: tl.constexpr,
    PARTS_STRIDE: tl.constexpr,
    VOCAB: tl.constexpr,
    COUNT: tl.constexpr,
) -> None:
    """Finds the threshold of the rule in store/head.py. A program finds the maxima of a few classes."""
    if tl.program_id(1) >= tl.load(step + fields.SCORED):
        return
    _, logits, bounds, parts, counters = own_row(
        step, logits, bounds, parts, counters, LOGITS_STRIDE, PARTS_STRIDE
    )
    wait_for_previous_kernel()
    own_class = tl.program_id(0) * _OWN_CLASSES + tl.arange(0, _OWN_CLASSES)
    token = own_class + _CLASSES * tl.arange(0, span((VOCAB + _CLASSES - 1) // _CLASSES))[:, None]
    tl.store(parts + own_class, tl.max(tl.load(logits + token, token < VOCAB, float("-inf")), 0))
    if arrives_last(counters, tl.num_programs(0)):
        maxima = sort_key(load_part(parts + tl.arange(0, _CLASSES)))
        threshold = tl.full([], LOWEST, tl.int32)
        for bit in range(31, -1, -1):  # This is a binary search, from the top bit down.
            trial = threshold ^ (tl.cast(1, tl.int32) << bit)
            threshold = tl.where(tl.sum((maxima >= trial).to(tl.int32)) >= COUNT, trial, threshold)
        tl.store(bounds + fields.SHORTLIST, threshold)


@triton.jit
def rescore(
    step: tl.tensor,
    table: tl.tensor,
    source: tl.tensor,
    gains: tl.tensor,
    seen: tl.tensor,
    logits: tl.tensor,
    bounds: tl.tensor,
    parts: tl.tensor,
    counters: tl.tensor,
    LOGITS_STRIDE: tl.constexpr,
    PARTS_STRIDE: tl.constexpr,
    VOCAB: tl.constexpr,
    WIDTH: tl.constexpr,
    SOURCE_STRIDE: tl.constexpr,
    EPS: tl.constexpr,
    BLOCK: tl.constexpr,
    CAP: tl.constexpr = None,
) -> None:
    """Scores the shortlist again. It then applies any soft cap and penalty, and finds the largest logit."""
    PROGRAMS: tl.constexpr = (VOCAB + BLOCK - 1) // BLOCK
    if tl.program_id(1) >= tl.load(step + fields.SCORED):
        return
    own, logits, bounds, parts, counters = own_row(
        step, logits, bounds, parts, counters, LOGITS_STRIDE, PARTS_STRIDE
    )
    seen += tl.program_id(1) * VOCAB
    # The previous kernel only writes the threshold, so everything else is ready.
    x = load_row(source + tl.load(own + fields.ROW) * SOURCE_STRIDE, WIDTH)
    x *= rms_scale(x, WIDTH, EPS) * load_row(gains, WIDTH)
    # Common tokens have neighbouring ids. Programs take tokens in turn, so that they share the work evenly.
    token = tl.program_id(0) + PROGRAMS * tl.arange(0, BLOCK)
    values = tl.load(logits + token, token < VOCAB, float("-inf"))
    penalty = tl.where(tl.load(seen + token, token < VOCAB, 0) != 0, load_float(own, fields.PENALTY), 1.0)
    wait_for_previous_kernel()
    waiting = (sort_key(values) >= tl.load(bounds + fields.SHORTLIST)) & (token < VOCAB)
    for _ in range(tl.sum(waiting.to(tl.int32))):
        row = tl.min(tl.where(waiting, token, VOCAB))
        values = tl.where(token == row, tl.sum(_look_up(table, row, VOCAB, WIDTH) * x), values)
        waiting &= token != row
    if CAP is not None:
        values = tl.where(token < VOCAB, (2 * sigmoid(values * (2 / CAP)) - 1) * CAP, values)
    values = tl.where(values > 0, values / penalty, values * penalty)
    tl.store(logits + token, values, token < VOCAB)

    tl.store(parts + tl.program_id(0), tl.max(values))
    if arrives_last(counters, PROGRAMS):
        each = tl.arange(0, span(PROGRAMS))
        peak = tl.max(load_part(parts + each, each < PROGRAMS, float("-inf")))
        tl.store(bounds + fields.PEAK, peak.to(tl.int32, bitcast=True))
        tl.store(bounds + fields.TOP_K_BOUND, LOWEST)
        tl.store(bounds + fields.TOP_P_BOUND, LOWEST)
