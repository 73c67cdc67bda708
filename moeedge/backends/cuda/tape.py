"""A list of launches, as it is being recorded."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, NamedTuple

from moeedge.backends.cuda.plan import Constant, Kernel, Launch, Per, Place
from moeedge.backends.cuda.state import BLOCK_ROWS, CHUNK
from moeedge.backends.cuda.workspace import Workspace
from moeedge.store.weights import round_up

# "decode" takes one token, in the fewest launches. "batch" takes a tile of decoded tokens. "prefill" takes
# any step. They all give a token the same bits.
Program = Literal["decode", "batch", "prefill"]


class Rows(NamedTuple):
    place: Place
    stride: int
    width: int


Given = Rows | Place | Constant | None
Arguments = dict[str, Given]


class Call(NamedTuple):
    function: str
    grid: Sequence[int | Per]
    given: Arguments


def span(count: int) -> int:
    """Rounds up to a power of two, which the length of a Triton tensor must be."""
    return 1 << (count - 1).bit_length()


class Tape:
    def __init__(self, space: Workspace, program: Program, multiprocessors: int, split: bool = False) -> None:
        """With `split`, the CPU computes the experts that the GPU lacks."""
        self.split = split
        self.space, self.program, self.multiprocessors = space, program, multiprocessors
        self.eps = max(float(space.spec.norm_eps), 1e-37)
        self.calls: list[Call] = []

    def rows(self, purpose: str, width: int, each: int = 1) -> Rows:
        stride = round_up(width, BLOCK_ROWS)
        return Rows(self.space.buffer(purpose, (CHUNK * each, stride)), stride, width)

    def launch(self, function: str, grid: Sequence[int | Per], **given: Given) -> None:
        """Constants have upper-case names. Rows passed as `x` also give the kernel the constant X_STRIDE."""
        self.calls.append(Call(function, grid, given))

    def last(self, *functions: str) -> Arguments | None:
        """Gives the last launch's arguments if it is one of these, so that it can be given more to do."""
        return self.calls[-1].given if self.calls and self.calls[-1].function in functions else None

    def last_to_write(self, x: Rows, *functions: str) -> Arguments | None:
        last = self.last(*functions)
        return last if last and last.get("target") == x else None

    def take_launches(self) -> list[Launch]:
        calls, self.calls = self.calls, []
        return list(map(self._finish, calls))

    def _finish(self, call: Call) -> Launch:
        constants: dict[str, Constant] = {}
        arguments: dict[str, Place | int] = {}
        for name, value in call.given.items():
            if isinstance(value, Rows):
                arguments[name] = value.place
                constants[f"{name.upper()}_STRIDE"] = value.stride
            elif isinstance(value, Place) or (isinstance(value, int) and name.islower()):
                arguments[name] = value
            elif value is not None:
                constants[name] = value
        types = tuple(
            (name, each.dtype if isinstance(each, Place) else "scalar") for name, each in arguments.items()
        )
        kernel = Kernel(call.function, types, tuple(sorted(constants.items())))
        self.space.kernels[kernel.key] = kernel
        return Launch(kernel.key, tuple(call.grid), arguments)
