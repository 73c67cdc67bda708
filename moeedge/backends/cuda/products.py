"""Recording a quantised product: one launch while decoding, and a few for a prompt."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from moeedge.backends.cuda.layout import ROW_MULTIPLE
from moeedge.backends.cuda.plan import PerTokens, Place
from moeedge.backends.cuda.tape import Arguments, Rows, Tape, span
from moeedge.backends.cuda.workspace import CHUNK
from moeedge.model.spec import SwiGlu

_TOKEN_TILE = 64
# A program of `matvec` reads this many chunks of 32 inputs at a time, over all its rows.
_CHUNKS_AT_ONCE = 1024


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
    up_at: int = 0  # If not 0, `x` has a row for each choice: gates, and from here on what they gate.
    activation: SwiGlu = SwiGlu()
    add: bool = False  # To the token's row, times the gates. Otherwise each choice has a row.

    def record(self, tape: Tape) -> None:
        space, region = tape.space, tape.space.regions[self.matrices[0]]
        bank: Arguments = {
            "weights": space.file_of(self.matrices[0]),
            "bank": space.bank(self.matrices),
            "INPUTS": region.columns,
        }
        reading: Arguments = {
            "choices": self.routing.choices,
            "source": self.x.place,
            "SOURCE_STRIDE": self.x.stride,
            "EACH": self.routing.each,
            "WIDTH": region.weight.shape[1],
            "SPAN": span(region.columns),
            "EPS": tape.eps if self.normalise else 0.0,
            "UP_AT": self.up_at,
            "ALPHA": float(self.activation.alpha),
            "LIMIT": float(self.activation.limit or 0),
            "SHIFT": float(self.activation.shift),
        }
        parts = tape.rows("parts", self.target.width, self.routing.each) if self.add else self.target
        (self._for_token if tape.decoding else self._for_prompt)(
            tape, region.columns, bank, reading, parts.place
        )

    def _biased(self, tape: Tape) -> bool:
        return tape.space.regions[self.matrices[0]].weight.biased

    def _for_token(self, tape: Tape, inputs: int, bank: Arguments, reading: Arguments, parts: Place) -> None:
        space, each = tape.space, self.routing.each
        # As many side by side as divide a row, up to a warp's worth.
        chunks = min(32, (inputs & -inputs) // 32)
        tape.launch(
            "matvec",
            [self.target.stride * chunks // _CHUNKS_AT_ONCE, each],
            state=space.state,
            gates=self.routing.gates,
            target=self.target.place,
            parts=parts,
            counters=space.counters,
            staging=space.buffer("staging", (each, span(inputs) * 9 // 8)),
            STRIDE=self.target.stride,
            ADD=self.add,
            BIAS=self._biased(tape),
            CHUNKS=chunks,
            JUST_ROUTED=self.routing.choices.buffer in space.routes and not self.up_at,
            **bank,
            **reading,
        )

    def _for_prompt(self, tape: Tape, inputs: int, bank: Arguments, reading: Arguments, parts: Place) -> None:
        space, (choices, gates, each), count = tape.space, self.routing, len(self.matrices)
        prepared: Arguments = {
            "inputs": space.buffer("inputs", (CHUNK * each, inputs), "float16"),
            "peaks": space.buffer("peaks", (CHUNK * each,)),
        }
        groups: Arguments = {
            "members": space.buffer("members", (count, CHUNK), "int32"),
            "counts": space.buffer("counts", (count,), "int32"),
            "MOST": CHUNK,
        }
        shape: Arguments = {"STRIDE": self.target.stride, "ROWS": ROW_MULTIPLE}
        blocks = self.target.stride // ROW_MULTIPLE
        tape.launch("prepare", [PerTokens(), each], **bank, **reading, **prepared)
        if not self.up_at:  # An expert's second matrix has the groups of its first.
            tape.launch("group", [count], state=space.state, choices=choices, EACH=each, **groups)
        axes = PerTokens(_TOKEN_TILE), blocks, count
        tape.launch(
            "matmul",
            axes,
            target=parts,
            BIAS=self._biased(tape),
            TILE=_TOKEN_TILE,
            **bank,
            **prepared,
            **groups,
            **shape,
        )
        if self.add:
            axes_of_rows = PerTokens(), blocks
            tape.launch(
                "combine",
                axes_of_rows,
                parts=parts,
                gates=gates,
                target=self.target.place,
                EACH=each,
                **shape,
            )
