"""A list of launches, as it is being recorded."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from moeedge.backends.cuda.plan import Constant, Kernel, Launch, PerTokens, Place
from moeedge.backends.cuda.workspace import CHUNK, ROW_MULTIPLE, Workspace
from moeedge.store.weights import round_up


class Rows(NamedTuple):
    place: Place
    stride: int
    width: int


Given = Rows | Place | Constant
Arguments = dict[str, Given]


def span(count: int) -> int:
    """Rounds up to a power of two, which the length of a Triton tensor must be."""
    return 1 << (count - 1).bit_length()


class Tape:
    def __init__(self, space: Workspace, *, decoding: bool, sms: Sequence[int] = ()) -> None:
        self.space, self.decoding = space, decoding
        # An H100 has over a hundred multiprocessors, so it decodes faster with more and smaller programs.
        self.spread = decoding and set(sms) == {90}
        self.eps = max(float(space.spec.norm_eps), 1e-37)
        self._launches: list[Launch] = []

    def take_launches(self) -> list[Launch]:
        launches, self._launches = self._launches, []
        return launches

    def rows(self, purpose: str, width: int, each: int = 1) -> Rows:
        stride = round_up(width, ROW_MULTIPLE)
        return Rows(self.space.buffer(purpose, (CHUNK * each, stride)), stride, width)

    def launch(self, function: str, grid: Sequence[int | PerTokens], **given: Given) -> None:
        """Constants have upper-case names. Rows passed as `x` also give the kernel the constant X_STRIDE."""
        constants: dict[str, Constant] = {}
        arguments: dict[str, Place | int] = {}
        for name, value in given.items():
            if isinstance(value, Rows):
                arguments[name] = value.place
                constants[f"{name.upper()}_STRIDE"] = value.stride
            elif isinstance(value, Place) or (isinstance(value, int) and name.islower()):
                arguments[name] = value
            else:
                constants[name] = value
        types = tuple(
            (name, each.dtype if isinstance(each, Place) else "scalar") for name, each in arguments.items()
        )
        kernel = Kernel(function, types, tuple(sorted(constants.items())))
        self.space.kernels[kernel.key] = kernel
        self._launches.append(Launch(kernel.key, tuple(grid), arguments))
