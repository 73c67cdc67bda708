"""Recording a layer's router and its experts."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from moeedge.backends.cuda.plan import MAILBOX, Counts, Per, Place, RouterShape
from moeedge.backends.cuda.products import Bank, add_product, is_large, tokens_at_once
from moeedge.backends.cuda.state import CHUNK, TILE
from moeedge.backends.cuda.tape import Arguments, Rows, Tape
from moeedge.backends.experts.mailbox import row_stride
from moeedge.model.names import LayerNames, bias_of
from moeedge.model.spec import Groups, Mlp
from moeedge.store.planes import PANEL
from moeedge.store.weights import GROUP


class Routing(NamedTuple):
    choices: Place
    gates: Place
    slots: Place  # For each choice, the slot of its inputs and its result.
    work: Place  # kernels/route.py describes it.
    items: int | Per  # The length of the work.
    most_work: int = 0


def route(tape: Tape, x: Rows, mlp: Mlp, names: LayerNames) -> Routing:
    router, space = mlp.router, tape.space
    assert router
    region, groups = space.regions[names.router], router.groups or Groups(1, 1, 1)
    shape = RouterShape(
        width=x.width,
        groups=region.columns // GROUP,
        panels=region.rows // PANEL,
        stride=region.rows + 4,
        routed=mlp.routed,
        top_k=router.top_k,
        shared=router.shared,
        shared_gate=router.shared_gate,
        score=router.score,
        bias=router.bias or "",
        renormalise=router.renormalise,
        norm_eps=tape.eps,
        sum_eps=float(router.eps),
        scale=float(router.scale),
        expert_groups=groups.count,
        kept_groups=groups.kept,
        summed=groups.summed,
    )
    choices, gates = space.choices(names, mlp), space.buffer("gates", (CHUNK, mlp.active))
    common: Arguments = {
        "scores": space.buffer("scores", (CHUNK, shape.groups, shape.stride)),
        "ROUTER": shape,
    }
    scoring: Arguments = {"router": space.weight(names.router, "float16")}
    choosing: Arguments = {
        "router_biases": space.weight(bias_of(names.router), "float32") if router.bias else None,
        "choices": choices,
        "gates": gates,
    }
    if tape.program == "decode" and (product := tape.last_to_write(x, "add_product")):
        # Each of the token's experts has a tile of its own, so only the experts' numbers ever change.
        firsts = TILE * np.arange(mlp.active, dtype=np.int32)
        slots = space.constant(f"slots of {mlp.active}", firsts)
        work = space.constant(f"work of {mlp.active}", np.array([(0, at, 1, 0) for at in firsts], np.int32))
        product |= common | scoring | choosing | {"counters": space.counters, "work": work}
        return Routing(choices, gates, slots, work, mlp.active)

    tape.launch("score", [Per(16), shape.groups], step=space.step, source=x, **scoring, **common)
    tape.launch("choose", [Per()], WARPS=1, **choosing, **common)
    items = Per(tokens_at_once(tape), mlp.active, unfilled=mlp.experts)
    most_work = items.programs(Counts(CHUNK if tape.program == "prefill" else TILE))
    slots, work = (
        space.buffer("slots", (CHUNK, mlp.active), "int32"),
        space.buffer("work", (most_work, 4), "int32"),
    )
    tape.launch(
        "assign_slots",
        [mlp.experts],
        step=space.step,
        choices=choices,
        slots=slots,
        work=work,
        EXPERTS=mlp.experts,
        EACH=mlp.active,
        SIZE=tokens_at_once(tape),
        MOST_WORK=most_work,
        BLOCK=1024 if tape.program == "prefill" else 128,
    )
    return Routing(choices, gates, slots, work, items, most_work)


def add_experts(
    tape: Tape, target: Rows, x: Rows, routing: Routing | None, mlp: Mlp, names: LayerNames
) -> None:
    """Their sum is added to `x` if that is the target, and otherwise overwrites the target."""
    space, glu, routed = tape.space, mlp.activation, mlp.active if routing else 0
    gate_up = Bank(tape, "expert", list(map(names.gate_up, range(mlp.experts))), routed)
    down = Bank(tape, "hidden", list(map(names.down, range(mlp.experts))), routed)
    if routing and tape.split:
        _hand_over(tape, x, routing, gate_up, names)
    if not routing:
        gate_up.prepare_residual(x)
    elif (router := tape.last("add_product")) and not is_large(tape):
        router |= gate_up.as_next()  # One program does it all, which only a small GPU can afford.
    else:
        gate_up.prepare(x, norm=True, choices=routing.choices, slots=routing.slots)
    tape.launch(
        "gate_up",
        [down.groups, routing.items] if routing else [Per(tokens_at_once(tape)), down.groups],
        step=space.step,
        work=routing.work if routing else None,
        next_bank=down.places["bank"],
        next_inputs=down.places["inputs"],
        NEXT_GROUPS=down.groups,
        ROTATE=down.rotated,
        WIDTH=x.width,
        EPS=tape.eps,
        GLU=tuple(map(float, (glu.alpha, glu.limit or 0, glu.shift, glu.cubic))) if glu else None,
        **gate_up.operands(gate_up.warps(blocks_at_once=mlp.parts)),
    )
    if not routing:
        add_product(tape, down, target, target == x)
        return
    parts = Rows(space.buffer("parts", (down.slots, x.stride)), x.stride, x.width)
    operands = down.operands(down.warps())
    operands |= {"work": routing.work, "parts": parts}
    summing: Arguments = {
        "gates": routing.gates,
        "target": target,
        "ADD": target == x,
        "EACH": mlp.active,
        "NEXT_GROUPS": gate_up.groups,
    }
    grid = down.blocks[0], routing.items
    if isinstance(routing.items, int):
        tape.launch("down", grid, counters=space.counters, **operands, **summing)
    else:
        tape.launch("down", grid, **operands)
        if tape.split:
            sent = Rows(Place(f"{MAILBOX} parts", "float32"), row_stride(space.spec), x.width)
            shared = _for_mailbox(tape, routing, gate_up, names)
            tape.launch(
                "take_back", [Per(), mlp.active], slots=routing.slots, parts=parts, sent_parts=sent, **shared
            )
        tape.launch(
            "combine",
            [Per(), -(-gate_up.groups // 8)],
            step=space.step,
            parts=parts,
            slots=routing.slots,
            **summing,
        )


def _hand_over(tape: Tape, x: Rows, routing: Routing, gate_up: Bank, names: LayerNames) -> None:
    tape.launch(
        "hand_over",
        [Per()],
        source=x,
        work=routing.work,
        counters=tape.space.counters,
        sent_rows=Rows(Place(f"{MAILBOX} rows", "float32"), row_stride(tape.space.spec), x.width),
        sent_choices=Place(f"{MAILBOX} choices", "int32"),
        WIDTH=x.width,
        MOST_WORK=routing.most_work,
        **_for_mailbox(tape, routing, gate_up, names),
    )


def _for_mailbox(tape: Tape, routing: Routing, gate_up: Bank, names: LayerNames) -> Arguments:
    return {
        "step": tape.space.step,
        "choices": routing.choices,
        "bank": gate_up.places["bank"],
        "signals": Place(f"{MAILBOX} signals", "int32"),
        "number": sum(layer.mlp.router is not None for layer in tape.space.spec.layers[: names.index + 1]),
        "EACH": gate_up.each,
    }
