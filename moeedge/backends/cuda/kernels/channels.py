"""Kernels that treat a row channel by channel."""

import triton
import triton.language as tl

from moeedge.backends.cuda.kernels import fields
from moeedge.backends.cuda.kernels.hardware import wait_for_previous_kernel
from moeedge.backends.cuda.kernels.shared import activate, load_row, rms_scale, store_row


@triton.jit
def normalise(
    rows: tl.tensor,
    gains: tl.tensor,
    ROWS_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    GROUPS: tl.constexpr,
    EPS: tl.constexpr,
) -> None:
    """A program applies RMSNorm to WIDTH channels of one token, in place. Each group has its own gains."""
    own_gains = load_row(gains + tl.program_id(1) % GROUPS * WIDTH, WIDTH)
    wait_for_previous_kernel()
    rows += tl.program_id(0) * ROWS_STRIDE + tl.program_id(1) * WIDTH
    x = load_row(rows, WIDTH)
    store_row(rows, x * rms_scale(x, WIDTH, EPS) * own_gains, WIDTH)


@triton.jit
def add_normalised(
    target: tl.tensor,
    branch: tl.tensor,
    gains: tl.tensor,
    TARGET_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    EPS: tl.constexpr,
    other_branch: tl.tensor = None,
    scale: tl.tensor = None,
) -> None:
    own_gains, first = load_row(gains, WIDTH), tl.program_id(0) * TARGET_STRIDE
    wait_for_previous_kernel()
    y = load_row(branch + first, WIDTH)
    if other_branch is not None:
        y += load_row(other_branch + first, WIDTH)
    x = load_row(target + first, WIDTH) + y * rms_scale(y, WIDTH, EPS) * own_gains
    store_row(target + first, x if scale is None else x * tl.load(scale), WIDTH)


@triton.jit
def gate(
    rows: tl.tensor,
    by: tl.tensor,
    ROWS_STRIDE: tl.constexpr,
    BY_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> None:
    wait_for_previous_kernel()
    token = tl.program_id(0)
    at = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    factor = activate(tl.load(by + token * BY_STRIDE + at, at < WIDTH, 0.0), ACTIVATION)
    rows += token * ROWS_STRIDE + at
    tl.store(rows, tl.load(rows, at < WIDTH, 0.0) * factor, at < WIDTH)


@triton.jit
def convolve(
    step: tl.tensor,
    source: tl.tensor,
    target: tl.tensor,
    taps: tl.tensor,
    recurrent: tl.tensor,
    offset: tl.tensor,
    SOURCE_STRIDE: tl.constexpr,
    TARGET_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    TILE: tl.constexpr,
    BLOCK: tl.constexpr,
    ACTIVATION: tl.constexpr,
    biases: tl.tensor = None,
) -> None:
    """A program takes a BLOCK of channels through one segment, so it alone uses their history."""
    segment = tl.program_id(1)
    if segment >= tl.load(step + fields.SEGMENTS):
        return
    first_row, count, _, _ = fields.load_segment(step, segment)
    history = fields.find_state(recurrent, segment, tl.float32) + offset * fields.STATE_UNIT
    source += first_row * SOURCE_STRIDE
    target += first_row * TARGET_STRIDE
    wait_for_previous_kernel()
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[None, :]
    history += (TAPS - 1) * WIDTH + at  # Negative tokens, which are from earlier runs, count back from here.
    for start in range(0, count, TILE):
        token = start + tl.arange(0, TILE)[:, None]
        inside = (token < count) & (at < WIDTH)
        total = tl.zeros([TILE, BLOCK], tl.float32)
        if biases is not None:
            total += tl.load(biases + at, at < WIDTH, 0.0)
        for tap in tl.static_range(TAPS):
            past = token + tap - (TAPS - 1)
            x = tl.where(past < 0, history + past * WIDTH, source + past * SOURCE_STRIDE + at)
            total += tl.load(x, inside, 0.0) * tl.load(taps + tap * WIDTH + at, at < WIDTH, 0.0)
        tl.store(target + token * TARGET_STRIDE + at, activate(total, ACTIVATION), inside)
    back = tl.arange(0, 8)[:, None] - (TAPS - 1)
    kept = (back < 0) & (at < WIDTH)
    last = count + back
    latest = tl.load(tl.where(last < 0, history + last * WIDTH, source + last * SOURCE_STRIDE + at), kept)
    tl.debug_barrier()  # Every thread must read the old history first.
    tl.store(history + back * WIDTH, latest, kept)
