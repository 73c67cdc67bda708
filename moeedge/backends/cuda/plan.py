"""What a GPU bundle tells the device: buffers, cubins, and lists of launches.

It is stored, and not recorded again on the device, so a bundle outlives any change to the kernels.
"""

from __future__ import annotations

from collections.abc import Sequence

import msgspec
import numpy as np
import xxhash

from moeedge.backends.recorded import Cut
from moeedge.model.spec import Attention, Frozen, Spec, StateSpec
from moeedge.model.state import States, model_states

PLAN, CUBINS = "cuda/plan.json", "cuda/cubins.json"
RECURRENT = "recurrent"  # The buffer with every layer's recurrent state, if any has one.

Constant = int | float | bool | str


class Buffer(Frozen, frozen=True, omit_defaults=True):
    """A buffer starts as zeros, unless one of the last three fields gives its contents."""

    dtype: str
    count: int
    per_position: bool = False  # It has `count` values for each position of the context.
    file: str | None = None
    data: bytes | None = None
    angles: Attention | None = None  # It holds this layer's cosines and sines for RoPE.

    @property
    def nbytes(self) -> int:
        return self.count * np.dtype(self.dtype).itemsize


class Place(Frozen, frozen=True, array_like=True):
    buffer: str
    dtype: str
    offset: int = 0  # In bytes.


class Kernel(Frozen, frozen=True):
    """A Triton function with its constants filled in."""

    function: str
    types: tuple[tuple[str, str], ...]  # Each argument's name, and the dtype that it points to or "scalar".
    constants: tuple[tuple[str, Constant], ...]

    @property
    def key(self) -> str:
        return f"{self.function}-{xxhash.xxh3_64_hexdigest(msgspec.json.encode(self))[:10]}"


class PerTokens(Frozen, frozen=True, array_like=True):
    """A grid axis that grows with the tokens. A token has `each` rows, and a program takes `size` rows."""

    size: int = 1
    each: int = 1


class Launch(Frozen, frozen=True):
    kernel: str
    axes: tuple[int | PerTokens, ...]
    arguments: dict[str, Place | int]

    def grid(self, tokens: int) -> tuple[int, ...]:
        sizes = [axis if isinstance(axis, int) else -(-tokens * axis.each // axis.size) for axis in self.axes]
        return (*sizes, 1, 1)[:3]


class Plan(Frozen, frozen=True):
    chunk: int
    weight_bytes: int  # What one decoded token reads.
    buffers: dict[str, Buffer]
    kernels: dict[str, Kernel]
    # "prefill" and "decode" run the layers; then "head"; then "top-k" and "top-p" if wanted, and "draw".
    programs: dict[str, list[Launch]]
    routes: list[tuple[str, int]]  # For each routed layer: its buffer of choices, and how many a token has.

    def states(self, spec: Spec) -> States:
        """Returns the buffers that each sequence has its own copy of."""
        states = {name: state for name, state in model_states(spec).items() if name in self.buffers}
        if RECURRENT in self.buffers:
            states[RECURRENT] = StateSpec((self.buffers[RECURRENT].count,))
        return states

    def cuts(self, spec: Spec, launches: Sequence[Launch]) -> list[Cut]:
        """A router is the first launch to name its buffer of choices. The embedding names the residual."""
        routed = [number for number, layer in enumerate(spec.layers) if layer.mlp.router]
        routers = {Place(name, "int32"): layer for (name, _), layer in zip(self.routes, routed, strict=False)}
        residual = [launch.arguments.get("target") for launch in self.programs["decode"][:1]]
        cuts = []
        for end, launch in enumerate(launches, 1):
            if isinstance(choices := launch.arguments.get("choices"), Place) and choices in routers:
                cuts.append(Cut(end, routers.pop(choices)))
            elif launch.arguments.get("target") in residual:
                cuts.append(Cut(end))
        return cuts


class Cubin(Frozen, frozen=True, omit_defaults=True):
    symbol: str
    threads: int
    shared_bytes: int
    # As read from the cubin: each one's size, with its argument's name, or None if Triton added it.
    parameters: tuple[tuple[str | None, int], ...]
    overlaps: bool = False  # It waits for the previous kernel itself, so it may be started early.


class Architecture(Frozen, frozen=True):
    cuda_major: int  # The assembler's. A driver runs cubins of its own major version and of older ones.
    cubins: dict[str, Cubin]


def cubin_file(sm: int, kernel: str) -> str:
    return f"cuda/sm{sm}/{kernel}.cubin"
