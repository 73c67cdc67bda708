"""Recording quantised products: how each is divided between warps, and which launch prepares its inputs."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate

from moeedge.backends.cuda.plan import Per, Place
from moeedge.backends.cuda.state import BLOCK_ROWS, CHUNK, RECORD_WORDS, TILE
from moeedge.backends.cuda.tape import Arguments, Given, Rows, Tape, span
from moeedge.store.weights import GROUP, round_up

_MOST_TOKENS = 4 * TILE  # In a program of a prompt.
_WARPS_TO_FILL = 16  # With this many warps, a multiprocessor has enough loads on their way.
_LARGE_GPU = 64  # In multiprocessors.


def is_large(tape: Tape) -> bool:
    """A large GPU waits more for each program than for its memory, so it gets more and shorter ones."""
    return tape.multiprocessors >= _LARGE_GPU


class Bank:
    """Matrices with the same columns, and the buffer for their INT8 inputs.

    A token uses `routed` of them, or else all. The purpose keeps one product's inputs apart from the next's.
    """

    def __init__(self, tape: Tape, purpose: str, matrices: Sequence[str], routed: int = 0) -> None:
        space = tape.space
        self._tape = tape
        self._regions = regions = [space.regions[name] for name in matrices]
        self._routed, self.rotated = routed, regions[0].rotated
        self.width, self.groups = regions[0].weight.shape[1], regions[0].columns // GROUP
        self.blocks = [region.rows // BLOCK_ROWS for region in regions]
        self.each = routed or len(matrices)
        # An expert's last tile may be nearly empty.
        self.slots = round_up(CHUNK * self.each + (TILE - 1) * len(matrices) * bool(routed), TILE)
        self.places: Arguments = {
            "weights": space.file_of(matrices[0]),
            "bank": space.bank(matrices),
            "inputs": space.buffer(
                f"{purpose} inputs", (self.slots // TILE, self.groups, RECORD_WORDS), "int32"
            ),
        }

    def as_next(self) -> Arguments:
        """The arguments with which the kernel before prepares the inputs."""
        return {f"next_{name}": place for name, place in self.places.items()} | {
            "NEXT_GROUPS": self.groups,
            "ROTATE": self.rotated,
        }

    def warps(self, blocks_at_once: int = 1, least: int = 1) -> int:
        """The warps that share a block add their sums in order. So every program must choose the same."""
        blocks = self._routed * self.blocks[0] or sum(self.blocks)
        split = min(span(-(-_WARPS_TO_FILL * self._tape.multiprocessors // blocks)), span(self.groups))
        return min(max(split * blocks_at_once, least), 8 if is_large(self._tape) else 4)

    def operands(self, warps: int) -> Arguments:
        return self.places | {
            "GROUPS": self.groups,
            "WIDTHS": tuple(sorted({region.bits for region in self._regions})),
            "SCALE_BITS": self._regions[0].scale_bits,
            "BIAS": self._regions[0].weight.biased,
            "WARPS": warps,
            "TOKENS": tokens_at_once(self._tape),
        }

    def prepare(self, x: Rows, *, norm: bool, rows: Per | None = None, **more: Given) -> None:
        grid = rows or Per(), -(-self.each * self.groups // 32)
        shape: Arguments = {"WIDTH": self.width, "EACH": self.each, "NORM": norm, "ROTATE": self.rotated}
        self._tape.launch(
            "prepare", grid, step=self._tape.space.step, source=x, **self.places, **shape, **more
        )

    def prepare_residual(self, x: Rows) -> None:
        """The launch that has just finished the residual has its values at hand, so it prepares them."""
        last = self._tape.last_to_write(x, "add_product", "combine", "down")
        if last:
            last |= self.as_next() | {"NEXT_MATRICES": self.each}
        else:
            self.prepare(x, norm=True)

    def prepare_mixed(self, x: Rows) -> None:
        """A gate becomes part of the preparation. Attention can do both, if it has only whole groups."""
        tape = self._tape
        gating: Arguments = {}
        if gate := tape.last("gate"):
            gating = {name: gate[name] for name in ("by", "ACTIVATION")}
            tape.calls.pop()
        attend = tape.last("attend")
        if attend and x.width % (GROUP * _kv_heads(tape)) == 0:
            attend |= self.as_next() | gating
        else:
            self.prepare(x, norm=False, rows=None, **gating)


def _kv_heads(tape: Tape) -> int:
    heads = tape.calls[-1].grid[1]
    assert isinstance(heads, int)
    return heads


def tokens_at_once(tape: Tape) -> int:
    """A large GPU has twice the warps in a program, so the same shared memory holds half the tokens."""
    return {"decode": 1, "batch": TILE, "prefill": _MOST_TOKENS // (1 + is_large(tape))}[tape.program]


def project(
    tape: Tape, bank: Bank, target: Place, stride: int, *, scored: bool = False, norm: bool = True
) -> None:
    """A token has a row of `stride` values in the target for each matrix."""
    *starts, blocks = 0, *accumulate(bank.blocks)
    tape.launch(
        "project",
        [Per(tokens_at_once(tape), counted="scored" if scored else "tokens"), blocks],
        step=tape.space.step,
        target=target,
        TARGET_STRIDE=stride,
        STARTS=tuple(starts),
        WIDTH=bank.width,
        EPS=tape.eps if norm else None,
        SCORED=scored,
        **bank.operands(bank.warps()),
    )


def add_product(tape: Tape, bank: Bank, target: Rows, add: bool) -> None:
    operands = bank.operands(bank.warps(least=4))  # The router needs four warps.
    grid = Per(tokens_at_once(tape)), bank.blocks[0]
    tape.launch("add_product", grid, step=tape.space.step, target=target, ADD=add, **operands)
