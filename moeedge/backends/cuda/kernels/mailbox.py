"""The GPU's end of the mailbox that it shares with the CPU. experts/mailbox.py describes it.

The mailbox is pinned host memory. An expert that the GPU lacks has 0 bits in its bank.
"""

import triton
import triton.language as tl

from moeedge.backends.cuda.kernels import fields, ptx
from moeedge.backends.cuda.kernels.hardware import wait_for_previous_kernel
from moeedge.backends.cuda.kernels.shared import arrives_last, load_row, span, store_row
from moeedge.backends.experts import mailbox

REQUESTED, ANSWERED, TIMED_OUT, STOPPED = map(
    tl.constexpr, (mailbox.REQUESTED, mailbox.ANSWERED, mailbox.TIMED_OUT, mailbox.STOPPED)
)
_MOST_TICKS = tl.constexpr(3)


@triton.jit
def _is_absent(bank: tl.tensor, expert: tl.tensor) -> tl.tensor:
    return tl.load(bank + 3 * expert + 1) == 0


@triton.jit
def hand_over(
    step: tl.tensor,
    source: tl.tensor,
    choices: tl.tensor,
    bank: tl.tensor,
    work: tl.tensor,
    counters: tl.tensor,
    signals: tl.tensor,
    sent_rows: tl.tensor,
    sent_choices: tl.tensor,
    number: tl.tensor,
    SOURCE_STRIDE: tl.constexpr,
    SENT_ROWS_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    EACH: tl.constexpr,
    MOST_WORK: tl.constexpr,
) -> None:
    """A program sends one token. They also take the absent experts' items out of the GPU's own work."""
    token, tokens = tl.program_id(0), tl.load(step + fields.TOKENS)
    if token >= tokens:
        return
    wait_for_previous_kernel()
    store_row(sent_rows + token * SENT_ROWS_STRIDE, load_row(source + token * SOURCE_STRIDE, WIDTH), WIDTH)
    store_row(sent_choices + token * EACH, load_row(choices + token * EACH, EACH), EACH)
    if arrives_last(counters, tokens):
        ptx.release_to_host(signals + REQUESTED, number)
    for first in range(128 * token, MOST_WORK, 128 * tokens):
        item = work + 4 * tl.minimum(first + tl.arange(0, 128), MOST_WORK - 1)
        tl.store(item + 2, 0, _is_absent(bank, tl.load(item)))


@triton.jit
def take_back(
    step: tl.tensor,
    choices: tl.tensor,
    slots: tl.tensor,
    bank: tl.tensor,
    parts: tl.tensor,
    signals: tl.tensor,
    sent_parts: tl.tensor,
    number: tl.tensor,
    PARTS_STRIDE: tl.constexpr,
    SENT_PARTS_STRIDE: tl.constexpr,
    EACH: tl.constexpr,
) -> None:
    """A program waits for the CPU's result for one choice, and puts it where the GPU's would have been."""
    token = tl.program_id(0)
    choice = token * EACH + tl.program_id(1)
    if token >= tl.load(step + fields.TOKENS):
        return
    wait_for_previous_kernel()
    is_absent = _is_absent(bank, tl.load(choices + choice))
    if is_absent | (choice == 0):  # One always waits, or the next request could overwrite this one.
        answered, start = ptx.acquire_from_host(signals + ANSWERED), ptx.slow_clock()
        while answered < number:
            if ptx.slow_clock() - start > _MOST_TICKS:
                ptx.release_to_host(signals + TIMED_OUT, number)
                ptx.release_to_host(signals + ANSWERED, STOPPED)
            answered = ptx.acquire_from_host(signals + ANSWERED)
        at = tl.arange(0, span(PARTS_STRIDE))
        wanted = is_absent & (at < PARTS_STRIDE)
        part = tl.load(sent_parts + choice * SENT_PARTS_STRIDE + at, wanted & (answered != STOPPED), 0.0)
        tl.store(parts + tl.load(slots + choice) * PARTS_STRIDE + at, part, wanted)
