"""What a GPU bundle tells the device: buffers, cubins, and lists of launches.

It is stored, and not recorded again on the device, so a bundle outlives any change to the kernels.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Final, Literal, NamedTuple

import msgspec
import numpy as np
import xxhash

from moeedge.backends.recorded import Cut
from moeedge.model.fields import Frozen
from moeedge.model.mixers import Attention
from moeedge.model.names import StateSpec
from moeedge.model.spec import Spec
from moeedge.model.state import States, model_states

PLAN, CUBINS = "cuda/plan.json", "cuda/cubins.json"
VERSION: Final = 2
ADDRESSES = "addresses"  # For each of a sequence's tensors, a row with its address in each segment.
MAILBOX = "mailbox"  # The buffers in host memory are named with this and a field of `Mailbox`.
RECURRENT = "recurrent"  # The buffer with every layer's recurrent state, if any has one.


class RouterShape(Frozen, frozen=True):
    """A router's constants. kernels/route.py reads them."""

    width: int
    groups: int
    panels: int
    stride: int  # From one group's scores to the next one's. The sum of squares follows the scores.
    routed: int
    top_k: int
    shared: int
    shared_gate: bool
    score: str
    bias: str
    renormalise: bool
    norm_eps: float
    sum_eps: float
    scale: float
    expert_groups: int = 1
    kept_groups: int = 1
    summed: int = 1


Constant = int | float | bool | str | tuple[int | float, ...] | RouterShape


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


class Counts(NamedTuple):
    """The sizes of a step, which the grids depend on."""

    tokens: int
    decoded: int = 0  # Decoded tokens and their drafts.
    prompt_tokens: int = 0
    segments: int = 0
    prompts: int = 0
    scored: int = 0


class Per(Frozen, frozen=True, array_like=True):
    """A grid axis that grows with one of the counts. An item has `each` rows, and a program takes `size`."""

    size: int = 1
    each: int = 1
    counted: Literal["tokens", "decoded", "prompt_tokens", "segments", "prompts", "scored"] = "tokens"
    unfilled: int = 0  # The most programs that take fewer rows, besides the last.

    def programs(self, counts: Counts) -> int:
        rows: int = getattr(counts, self.counted) * self.each
        return min(rows, -(-rows // self.size) + self.unfilled)


class Launch(Frozen, frozen=True):
    kernel: str
    axes: tuple[int | Per, ...]
    arguments: dict[str, Place | int]

    def grid(self, counts: Counts) -> tuple[int, ...]:
        return (*(axis if isinstance(axis, int) else axis.programs(counts) for axis in self.axes), 1, 1)[:3]


class Plan(Frozen, frozen=True):
    chunk: int
    weight_bytes: int  # What one decoded token reads.
    buffers: dict[str, Buffer]
    kernels: dict[str, Kernel]
    # One of tape.Program runs the layers; then "head"; then "top-k" and "top-p" if wanted, and "draw".
    # With an MTP head, the first two kinds have twins whose names start with "mtp ".
    # In the twins "split batch" and "split prefill", the CPU computes the experts that the GPU lacks.
    programs: dict[str, list[Launch]]
    routes: list[tuple[str, int]]  # For each routed layer: its buffer of choices, and how many a token has.
    version: Literal[1, 2] = 1  # How the host talks to the kernels.
    addressed: Sequence[str] = ()  # The tensor of each row of ADDRESSES.

    def states(self, spec: Spec) -> States:
        """Returns the buffers that each sequence has its own copy of."""
        states = {
            name: state for name, state in model_states(spec, with_mtp=True).items() if name in self.buffers
        }
        if RECURRENT in self.buffers:
            states[RECURRENT] = StateSpec((self.buffers[RECURRENT].count,))
        return states

    def cuts(self, spec: Spec, launches: Sequence[Launch]) -> list[Cut]:
        """A router ends with the first launch to name its choices. The embedding names the residual."""
        routed = [number for number, layer in enumerate(spec.layers) if layer.mlp.router]
        routers = {Place(name, "int32"): layer for (name, _), layer in zip(self.routes, routed, strict=False)}
        residual = [launch.arguments.get("target") for launch in self.programs["prefill"][:1]]
        cuts = []
        for end, launch in enumerate(launches, 1):
            if isinstance(choices := launch.arguments.get("choices"), Place) and choices in routers:
                cuts.append(Cut(end, routers.pop(choices), router_calls=1 if self.version == 1 else 2))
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
