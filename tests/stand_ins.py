"""Stand-ins for an instruction set that the processor lacks, and for a model that says given words."""

import numpy as np
import pytest

from moeedge.backends import Backend, SegmentOutput
from moeedge.backends.cpu.isa import Avx2, Avx512Vnni, AvxVnni, Isa, NeonDot, runs_here
from moeedge.backends.state import SequenceState, whole_pages
from moeedge.device.memory import HostMemory


class EmulatedVnni(Isa):
    """AVX-512's lanes, tiles and wide sums, with `vpdpbusd` spelled out as Intel's manual defines it."""

    name = "emulated-vnni"
    lanes, tile_sizes, wide_sums = Avx512Vnni.lanes, Avx512Vnni.tile_sizes, Avx512Vnni.wide_sums
    features = ("avx2",) if runs_here(Avx2()) else ()

    def dot(self, sums, planes, inputs):
        def products(plane):
            return sum(
                (plane >> shift & 0xFF) * (inputs << 24 - shift).shift_signed(24) for shift in (0, 8, 16, 24)
            )

        return [total + products(plane) for total, plane in zip(sums, planes, strict=True)]


_WIDEST = Avx512Vnni() if runs_here(Avx512Vnni()) else EmulatedVnni()
ISAS = [NeonDot()] if runs_here(NeonDot()) else [_WIDEST, AvxVnni(), Avx2(), Isa()]


def runnable(isa):
    if not runs_here(isa):
        pytest.skip(f"this processor lacks {isa}")
    return isa


class Scripted(Backend):
    """A back end that would like to say its script after each prompt."""

    context, chunk, description = 4000, 4000, "scripted"

    def __init__(self, spec, script):
        self.spec, self._script, self.prompt = spec, script, []

    def new_state(self):
        return SequenceState(HostMemory(), {}, whole_pages)

    def _forward_one(self, segment, routes, observer):
        if len(segment.tokens) > 1 or not segment.position:
            self.prompt = self.prompt[: segment.position] + list(segment.tokens)
        said = segment.position + len(segment.tokens) - len(self.prompt)
        logits = np.zeros((segment.wanted, self.spec.vocab), np.float32)
        logits[:, self._script[min(said, len(self._script) - 1)]] = 1
        layers = [np.zeros((segment.wanted, x.mlp.top_k), int) for x in self.spec.layers if x.mlp.router]
        return SegmentOutput(logits, layers)
