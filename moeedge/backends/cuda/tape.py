"""A list of launches, as it is being recorded."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from moeedge.backends.cuda.layout import ROW_MULTIPLE
from moeedge.backends.cuda.plan import Constant, Kernel, Launch, PerTokens, Place
from moeedge.backends.cuda.workspace import CHUNK, Workspace
from moeedge.store.weights import round_up

Arguments = dict[str, Place | Constant]


class Rows(NamedTuple):
    place: Place
    stride: int
    width: int


def span(count: int) -> int:
    """Triton's blocks are powers of two."""
    return 1 << (count - 1).bit_length()


class Tape:
    def __init__(self, space: Workspace, *, decoding: bool) -> None:
        self.space, self.decoding = space, decoding
        self.eps = max(float(space.spec.norm_eps), 1e-37)
        self._launches: list[Launch] = []

    def take_launches(self) -> list[Launch]:
        launches, self._launches = self._launches, []
        return launches

    def rows(self, purpose: str, width: int, each: int = 1) -> Rows:
        stride = round_up(width, ROW_MULTIPLE)
        return Rows(self.space.buffer(purpose, (CHUNK * each, stride)), stride, width)

    def launch(self, function: str, axes: Sequence[int | PerTokens], **given: Place | Constant) -> None:
        """As in the kernels, constants have upper-case names."""
        constants = {
            name: value for name, value in given.items() if name.isupper() and not isinstance(value, Place)
        }
        arguments = {
            name: value for name, value in given.items() if name.islower() and isinstance(value, Place | int)
        }
        types = tuple(
            (name, each.dtype if isinstance(each, Place) else "scalar") for name, each in arguments.items()
        )
        kernel = Kernel(function, types, tuple(sorted(constants.items())))
        self.space.kernels[kernel.key] = kernel
        self._launches.append(Launch(kernel.key, tuple(axes), arguments))
