"""Recording a quantised product: one launch while decoding, and a few for a prompt."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from moeedge.backends.cuda.plan import PerTokens, Place
from moeedge.backends.cuda.tape import Arguments, Rows, Tape, span
from moeedge.backends.cuda.workspace import CHUNK, ROW_MULTIPLE
from moeedge.model.spec import SwiGlu
from moeedge.store.layout import Region
from moeedge.store.planes import PANEL, STREAMS
from moeedge.store.weights import GROUP

_TOKEN_TILE = 64


class Routing(NamedTuple):
    choices: Place
    gates: Place
    each: int


def to_all(tape: Tape, matrices: int) -> Routing:
    choices = tape.space.constant(f"all of {matrices}", np.tile(np.arange(matrices, dtype=np.int32), CHUNK))
    return Routing(choices, tape.space.constant("ones", np.ones(CHUNK, np.float32)), matrices)


class Product(NamedTuple):
    """Each token's row of `x`, times the matrices that its routing names."""

    x: Rows
    matrices: Sequence[str]
    routing: Routing
    target: Rows
    normalise: bool = False
    activation: SwiGlu | None = None  # With this, `x` has a row of gate and up values for each choice.
    add: bool = False  # The gated results are added to the token's row. Otherwise each choice has a row.

    def record(self, tape: Tape) -> None:
        region = tape.space.regions[self.matrices[0]]
        bank: Arguments = {
            "weights": tape.space.file_of(self.matrices[0]),
            "bank": tape.space.bank(self.matrices),
            "INPUTS": region.columns,
            "SCALE_BITS": region.scale_bits,
        }
        activation = self.activation or SwiGlu()
        reading: Arguments = bank | {
            "choices": self.routing.choices,
            "source": self.x,
            "EACH": self.routing.each,
            "WIDTH": region.weight.shape[1],
            "EPS": tape.eps if self.normalise else 0.0,
            "SWIGLU": self.activation is not None,
            "ALPHA": float(activation.alpha),
            "LIMIT": float(activation.limit or 0),
            "SHIFT": float(activation.shift),
        }
        parts = tape.rows("parts", self.target.width, self.routing.each) if self.add else self.target
        if tape.decoding:
            self._decode(tape, region, reading, parts)
        else:
            self._prefill(tape, region, bank, reading, parts)

    def _decode(self, tape: Tape, region: Region, reading: Arguments, parts: Rows) -> None:
        space = tape.space
        each = self.routing.each
        groups = region.columns // GROUP
        routed = self.routing.choices.buffer in space.routes
        rows = region.rows if routed else sum(space.regions[name].rows for name in self.matrices)
        slots = each if routed else 1
        # Where few programs would leave most of the GPU idle, each takes less and has more threads.
        panels = 1 if tape.spread and slots * rows < 1 << 15 else 2
        # The groups in a pass. If they divide the matrix's groups, no thread is idle in the last pass.
        across = math.gcd(groups, 16) if groups % 4 == 0 else min(max(span(groups), 2), 16)
        depth = STREAMS if panels == 2 and groups >= 8 else 1
        tape.launch(
            "matvec",
            [rows // (panels * PANEL), slots],
            state=space.state,
            gates=self.routing.gates,
            target=self.target,
            parts=parts.place,
            counters=space.counters,
            staging=space.buffer("staging", (each, span(groups), GROUP + STREAMS)),
            ADD=self.add,
            BIAS=region.weight.biased,
            ROUTED=routed,
            WARPS=panels * across * STREAMS // depth // 8,
            PANELS=panels,
            DEPTH=depth,
            **reading,
        )

    def _prefill(self, tape: Tape, region: Region, bank: Arguments, reading: Arguments, parts: Rows) -> None:
        choices, gates, each = self.routing
        space, count = tape.space, len(self.matrices)
        prepared: Arguments = {
            "inputs": space.buffer("inputs", (CHUNK * each, region.columns), "float16"),
            "peaks": space.buffer("peaks", (CHUNK * each,)),
        }
        groups: Arguments = {
            "members": space.buffer("members", (count, CHUNK), "int32"),
            "counts": space.buffer("counts", (count,), "int32"),
        }
        tape.launch("prepare", [PerTokens(), each], **reading, **prepared)
        if self.activation is None:  # An expert's down matrix reuses the groups of its gate and up matrix.
            tape.launch("group", [count], state=space.state, choices=choices, EACH=each, **groups)
        blocks = self.target.stride // ROW_MULTIPLE
        operands: Arguments = bank | prepared | groups | {"target": parts, "BIAS": region.weight.biased}
        tape.launch("matmul", [PerTokens(_TOKEN_TILE), blocks, count], TILE=_TOKEN_TILE, **operands)
        if self.add:
            grid = PerTokens(), blocks
            tape.launch("combine", grid, parts=parts.place, gates=gates, target=self.target, EACH=each)
