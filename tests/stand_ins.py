"""Running every instruction set's kernels, whatever the processor."""

import pytest

from moeedge.backends.cpu.isa import Avx2, Avx512Vnni, AvxVnni, Isa, NeonDot, runs_here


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
