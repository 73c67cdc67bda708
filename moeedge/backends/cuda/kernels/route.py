"""Choosing each token's experts, and grouping the tokens by expert.

A step of one token runs the same functions inside `add_product`. Triton may order a sum differently there, so
each sum here either has its order written out or is exact.
"""

import triton
import triton.language as tl

from moeedge.backends.cuda.kernels import fields, ptx
from moeedge.backends.cuda.kernels.fields import LOWEST, sort_key
from moeedge.backends.cuda.kernels.hardware import wait_for_previous_kernel
from moeedge.backends.cuda.kernels.inputs import TILE, load_group, store_input, zero_padding
from moeedge.backends.cuda.kernels.shared import load_part, load_row, span
from moeedge.backends.cuda.kernels.weights import GROUP, PANEL, find_factors


@triton.jit
def _exact_sum(x: tl.tensor) -> tl.tensor:
    """Adds rows of numbers from 0 to 1 as integers, so their order does not matter."""
    return tl.sum((x * 2.0**52).to(tl.int64), 1, keep_dims=True).to(tl.float32) * 2.0**-52


@triton.jit
def prefetch_router(router: tl.tensor, group: tl.tensor, WARPS: tl.constexpr, ROUTER: tl.constexpr) -> None:
    """A router is stored in panels, and a panel has all its rows' values for one input side by side."""
    for first in range(0, ROUTER.panels, WARPS):
        thread = tl.arange(0, 32 * WARPS)
        panel = tl.minimum(first + thread // 32, ROUTER.panels - 1)
        ptx.prefetch_line(router + (panel * ROUTER.groups + group) * (GROUP * PANEL) + thread % 32 * GROUP)


@triton.jit
def score_group(
    source: tl.tensor,
    router: tl.tensor,
    scores: tl.tensor,
    group: tl.tensor,
    count: tl.tensor,
    SOURCE_STRIDE: tl.constexpr,
    ROUTER: tl.constexpr,
) -> None:
    """Stores one group's share of the router's scores and of the sum of squares, for up to 16 tokens."""
    token, column = tl.arange(0, 16)[:, None], group * GROUP + tl.arange(0, GROUP)
    x = tl.load(source + token * SOURCE_STRIDE + column, (token < count) & (column < ROUTER.width), 0.0)
    peak = tl.max(tl.abs(x), 1, keep_dims=True) + 1e-30  # The residual may be too large for FP16.
    x *= 1 / peak
    scores += (token * ROUTER.groups + group) * ROUTER.stride
    tl.store(scores + ROUTER.panels * PANEL, _exact_sum(x * x) * peak * peak, token < count)
    halves = x.to(tl.float16)
    AT_ONCE: tl.constexpr = min(span(ROUTER.panels), 4) * PANEL
    for first in range(0, ROUTER.panels * PANEL, AT_ONCE):
        row = first + tl.arange(0, AT_ONCE)[None, :]
        at = (row // PANEL * (ROUTER.groups * GROUP) + column[:, None]) * PANEL + row % PANEL
        stored = row < ROUTER.panels * PANEL
        tl.store(
            scores + row, tl.dot(halves, tl.load(router + at, stored, 0.0)) * peak, (token < count) & stored
        )


@triton.jit
def choose_experts(
    scores: tl.tensor,
    biases: tl.tensor,
    choices: tl.tensor,
    gates: tl.tensor,
    work: tl.tensor,
    WARPS: tl.constexpr,
    ROUTER: tl.constexpr,
) -> None:
    """Chooses one token's experts. With `work`, it is the step's only token, and each expert gets a tile."""
    ROUTED: tl.constexpr = ROUTER.routed
    TOP_K: tl.constexpr = ROUTER.top_k
    # Each warp repeats the whole choice in a row of its own. That is faster than waiting for other warps.
    expert = tl.broadcast_to(tl.arange(0, span(ROUTED))[None, :], [WARPS, span(ROUTED)])
    logits, squares, shared_logit = tl.zeros(expert.shape, tl.float32), 0.0, 0.0
    for group in tl.range(ROUTER.groups, loop_unroll_factor=8):
        part = scores + group * ROUTER.stride
        logits += load_part(part + expert, expert < ROUTED, 0.0)
        squares += load_part(part + ROUTER.panels * PANEL)
        if ROUTER.shared_gate:
            shared_logit += load_part(part + ROUTED)
    scale = tl.rsqrt(squares / ROUTER.width + ROUTER.norm_eps) + squares * 0  # An overflow gives NaN.
    logits = tl.where(expert < ROUTED, logits * scale, float("-inf"))
    if ROUTER.bias == "logit":
        logits += load_row(biases, ROUTED)
    if ROUTER.score == "sigmoid":
        odds = tl.sigmoid(logits)
    else:
        odds = tl.exp(logits - tl.max(logits, 1, keep_dims=True))
        odds /= _exact_sum(odds)
    biased = odds + load_row(biases, ROUTED) if ROUTER.bias == "selection" else odds
    keys = sort_key(biased if ROUTER.bias == "selection" else logits)
    if ROUTER.kept_groups < ROUTER.expert_groups:
        keys = tl.where(_in_best_groups(biased, expert, ROUTER), keys, LOWEST)
    keys = tl.where(expert < ROUTED, tl.maximum(keys, LOWEST + 1), LOWEST)
    rank = tl.full(expert.shape, TOP_K, tl.int32)
    for place in range(TOP_K):
        tied = tl.where(keys == tl.max(keys, 1, keep_dims=True), expert, ROUTED)
        is_best = expert == tl.min(tied, 1, keep_dims=True)  # The first expert wins a tie.
        rank = tl.where(is_best, place, rank)
        keys = tl.where(is_best, LOWEST, keys)
    if ROUTER.renormalise:
        odds /= _exact_sum(tl.where(rank < TOP_K, odds, 0.0)) + ROUTER.sum_eps
    _store_choice(choices, gates, work, rank, expert, odds * ROUTER.scale, rank < TOP_K)
    for shared in range(ROUTER.shared):
        gate = tl.sigmoid(shared_logit * scale) if ROUTER.shared_gate else 1.0
        _store_choice(choices, gates, work, TOP_K + shared, ROUTED + shared, gate, None)


@triton.jit
def _in_best_groups(odds: tl.tensor, expert: tl.tensor, ROUTER: tl.constexpr) -> tl.tensor:
    """The first group wins a tie."""
    own_group, own_score = expert // (ROUTER.routed // ROUTER.expert_groups), tl.zeros(odds.shape, tl.float32)
    for group in range(ROUTER.expert_groups):
        members = tl.where(own_group == group, odds, float("-inf"))
        best = tl.max(members, 1, keep_dims=True)
        if ROUTER.summed == 2:
            winner = tl.min(tl.where(members == best, expert, ROUTER.routed), 1, keep_dims=True)
            best += tl.max(tl.where(expert == winner, float("-inf"), members), 1, keep_dims=True)
        own_score = tl.where(own_group == group, best, own_score)
    ahead = tl.zeros(expert.shape, tl.int32)
    for group in range(ROUTER.expert_groups):
        other = tl.max(tl.where(own_group == group, own_score, float("-inf")), 1, keep_dims=True)
        ahead += tl.where(group < own_group, other >= own_score, other > own_score).to(tl.int32)
    return ahead < ROUTER.kept_groups


@triton.jit
def _store_choice(
    choices: tl.tensor,
    gates: tl.tensor,
    work: tl.tensor,
    use: tl.tensor,
    expert: tl.tensor,
    gate: tl.tensor,
    mask: tl.tensor,
) -> None:
    tl.store(choices + use, expert, mask)
    tl.store(gates + use, gate, mask)
    if work is not None:
        tl.store(work + 4 * use, expert, mask)


@triton.jit
def prepare_choices(
    row: tl.tensor,
    choices: tl.tensor,
    weights: tl.tensor,
    bank: tl.tensor,
    inputs: tl.tensor,
    WARPS: tl.constexpr,
    ROUTER: tl.constexpr,
    ROTATE: tl.constexpr,
) -> None:
    """One program prepares a token for all its experts. The GPU waits for it, so it loads a turn ahead."""
    GROUPS: tl.constexpr = ROUTER.groups
    ITEMS: tl.constexpr = (ROUTER.top_k + ROUTER.shared) * GROUPS
    thread = tl.arange(0, 32 * WARPS)
    for first in tl.static_range(0, 2 * ITEMS, 32 * WARPS):  # A group's factors are two cache lines.
        line = tl.minimum(first + thread, 2 * ITEMS - 1)
        expert = tl.load(choices + line // (2 * GROUPS))
        ptx.prefetch_line(find_factors(weights, bank, expert) + line % (2 * GROUPS) * (GROUP // 2))
    loaded = _load_item(row, choices, weights, bank, thread // 4, GROUPS, ITEMS)
    for first in range(0, ITEMS, 8 * WARPS):
        x, factors = loaded
        item = first + thread // 4
        loaded = _load_item(row, choices, weights, bank, item + 8 * WARPS, GROUPS, ITEMS)
        x = zero_padding(x, item % GROUPS, ROUTER.width)
        store_input(
            x, factors, inputs, item // GROUPS * TILE, item % GROUPS, item < ITEMS, GROUPS, True, ROTATE
        )


@triton.jit
def _load_item(
    row: tl.tensor,
    choices: tl.tensor,
    weights: tl.tensor,
    bank: tl.tensor,
    item: tl.tensor,
    GROUPS: tl.constexpr,
    ITEMS: tl.constexpr,
) -> tl.tuple:
    item = tl.minimum(item, ITEMS - 1)
    factors = find_factors(weights, bank, tl.load(choices + item // GROUPS))
    return load_group(row, item % GROUPS, 16, True), load_group(factors, item % GROUPS, 16, False)


@triton.jit
def score(
    step: tl.tensor,
    source: tl.tensor,
    router: tl.tensor,
    scores: tl.tensor,
    SOURCE_STRIDE: tl.constexpr,
    ROUTER: tl.constexpr,
) -> None:
    first, group = tl.program_id(0) * 16, tl.program_id(1)
    count = tl.load(step + fields.TOKENS) - first
    prefetch_router(router, group, 4, ROUTER)
    wait_for_previous_kernel()
    scores += first * (ROUTER.groups * ROUTER.stride)
    score_group(source + first * SOURCE_STRIDE, router, scores, group, count, SOURCE_STRIDE, ROUTER)


@triton.jit
def choose(
    scores: tl.tensor,
    choices: tl.tensor,
    gates: tl.tensor,
    WARPS: tl.constexpr,
    ROUTER: tl.constexpr,
    router_biases: tl.tensor = None,
) -> None:
    wait_for_previous_kernel()
    token = tl.program_id(0)
    first = token * (ROUTER.top_k + ROUTER.shared)
    scores += token * (ROUTER.groups * ROUTER.stride)
    choose_experts(scores, router_biases, choices + first, gates + first, None, WARPS, ROUTER)


@triton.jit
def assign_slots(
    step: tl.tensor,
    choices: tl.tensor,
    slots: tl.tensor,
    work: tl.tensor,
    EXPERTS: tl.constexpr,
    EACH: tl.constexpr,
    SIZE: tl.constexpr,
    MOST_WORK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program gives one expert's tokens neighbouring slots, and lists them as work for the products.

    An item of work is an expert, a first slot and a count. The last program also clears the rest of the list.
    """
    expert, total = tl.program_id(0), tl.load(step + fields.TOKENS) * EACH
    wait_for_previous_kernel()
    others = tl.arange(0, max(32, span(EXPERTS)))
    counts = tl.zeros(others.shape, tl.int32)
    for start in range(0, total, BLOCK):
        choice = start + tl.arange(0, BLOCK)
        counts += tl.histogram(tl.load(choices + choice, choice < total, 0), others.shape[0], choice < total)
    count = tl.sum(tl.where(others == expert, counts, 0))
    if (count == 0) & (expert < EXPERTS - 1):
        return
    earlier = tl.where(others < expert, counts, 0)
    first_slot, first_item = tl.sum(tl.cdiv(earlier, TILE)) * TILE, tl.sum(tl.cdiv(earlier, SIZE))

    next_slot = first_slot
    for start in range(0, total, BLOCK):
        choice = start + tl.arange(0, BLOCK)
        mine = (tl.load(choices + choice, choice < total, -1) == expert).to(tl.int32)
        tl.store(slots + choice, next_slot + tl.cumsum(mine, 0) - 1, mine == 1)
        next_slot += tl.sum(mine)
    items = MOST_WORK - first_item if expert == EXPERTS - 1 else tl.cdiv(count, SIZE)
    for start in range(0, items, 128):
        item = start + tl.arange(0, 128)
        at = work + 4 * (first_item + item)
        tl.store(at, expert, item < items)
        tl.store(at + 1, first_slot + item * SIZE, item < items)
        tl.store(at + 2, tl.minimum(count - item * SIZE, SIZE), item < items)
