"""Recording a quantised product: one launch while decoding, and a few for a prompt."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from moeedge.backends.cuda.layout import ROW_MULTIPLE
from moeedge.backends.cuda.plan import PerTokens, Place
from moeedge.backends.cuda.tape import Arguments, Rows, Tape, span
from moeedge.backends.cuda.workspace import CHUNK
from moeedge.backends.packing import Region
from moeedge.model.spec import SwiGlu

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
    up_at: int = 0  # If this is not 0, `x` has a row for each choice, and its up values start here.
    activation: SwiGlu = SwiGlu()
    add: bool = False  # The gated results are added to the token's row. Otherwise each choice has a row.

    def record(self, tape: Tape) -> None:
        region = tape.space.regions[self.matrices[0]]
        bank: Arguments = {
            "weights": tape.space.file_of(self.matrices[0]),
            "bank": tape.space.bank(self.matrices),
            "INPUTS": region.columns,
        }
        reading: Arguments = bank | {
            "choices": self.routing.choices,
            "source": self.x,
            "EACH": self.routing.each,
            "WIDTH": region.weight.shape[1],
            "EPS": tape.eps if self.normalise else 0.0,
            "UP_AT": self.up_at,
            "ALPHA": float(self.activation.alpha),
            "LIMIT": float(self.activation.limit or 0),
            "SHIFT": float(self.activation.shift),
        }
        parts = tape.rows("parts", self.target.width, self.routing.each) if self.add else self.target
        if tape.decoding:
            self._decode(tape, region, reading, parts)
        else:
            self._prefill(tape, region, bank, reading, parts)

    def _decode(self, tape: Tape, region: Region, reading: Arguments, parts: Rows) -> None:
        space = tape.space
        each = self.routing.each
        inputs = region.columns
        routed = self.routing.choices.buffer in space.routes
        rows = region.rows if routed else sum(space.regions[name].rows for name in self.matrices)
        slots = each if routed else 1
        chunks = min(32, (inputs & -inputs) // 32)  # This is a power of two that divides a row.
        warps, depth = 4, 8
        programs = slots * rows * chunks // (32 * warps * depth)
        if tape.spread and programs < 256:  # These few would leave most of the GPU idle.
            chunks = chunks if inputs % 4096 else 64
            warps = max(8, chunks // 4)
            depth = 2 if programs <= 128 else 4
        tape.launch(
            "matvec",
            [rows * chunks // (32 * warps * depth), slots],
            state=space.state,
            gates=self.routing.gates,
            target=self.target,
            parts=parts.place,
            counters=space.counters,
            staging=space.buffer("staging", (each, 9, span(inputs) // 8 + 8)),
            ADD=self.add,
            BIAS=region.weight.biased,
            ROUTED=routed,
            WARPS=warps,
            CHUNKS=chunks,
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
        if not self.up_at:  # An expert's down matrix reuses the groups of its gate and up matrix.
            tape.launch("group", [count], state=space.state, choices=choices, EACH=each, **groups)
        blocks = self.target.stride // ROW_MULTIPLE
        operands: Arguments = bank | prepared | groups | {"target": parts, "BIAS": region.weight.biased}
        tape.launch("matmul", [PerTokens(_TOKEN_TILE), blocks, count], TILE=_TOKEN_TILE, **operands)
        if self.add:
            grid = PerTokens(), blocks
            tape.launch("combine", grid, parts=parts.place, gates=gates, target=self.target, EACH=each)
