"""Turning a matrix's inputs into INT8: scale, rotate, and round each group."""

from __future__ import annotations

from moeedge.backends.cpu import emit
from moeedge.backends.cpu.emit import F32, I8, I32, Index, Pointer, Value, Variable, fma, loop, when
from moeedge.backends.cpu.isa import Isa
from moeedge.backends.cpu.kernels.base import Dispatch, Kernel, Matrix, Rows
from moeedge.backends.cpu.kernels.maths import ROUNDER, magnitudes
from moeedge.backends.cpu.records import integer, pointer, real, record
from moeedge.store.weights import GROUP


class InputGroup:
    """One group of one tile. Each slot has its codes, the number that starts its sums, and its scale."""

    SLOT_BYTES = GROUP + 8

    def __init__(self, isa: Isa, inputs: Pointer, index: Index) -> None:
        self._start = inputs + index * self.size(isa)

    @classmethod
    def size(cls, isa: Isa) -> int:
        return isa.tile * cls.SLOT_BYTES

    def codes(self, slot: Index) -> Pointer:
        return self._start + slot * self.SLOT_BYTES

    def start(self, slot: Index) -> Pointer:
        return (self.codes(slot) + GROUP).view(I32)

    def scale(self, slot: Index) -> Pointer:
        return (self.start(slot) + 1).view(F32)


def store_group(x: Value, matrix: Matrix, into: InputGroup, slot: Value) -> None:
    x = emit.select(matrix.rotated > 0, hadamard(x), x)
    peak = magnitudes(x).fold(emit.maximum).view(F32)
    rounded = fma(x, 127.0 / emit.maximum(peak, 1e-30), ROUNDER).view(I32)
    into.codes(slot)[0] = rounded.to(I8)
    into.scale(slot)[0] = peak * (1 / 127)
    # A stored code is its distance from the lowest code, so each sum starts with what that leaves out.
    into.start(slot)[0] = (rounded.fold() << 16).shift_signed(16) * matrix.lowest_code.to(I32)


def hadamard(x: Value) -> Value:
    """It is not normalised, so applying it twice multiplies by GROUP."""
    for distance in (1, 2, 4, 8, 16, 32):
        signs = emit.constant([-1 if lane & distance else 1 for lane in range(GROUP)], F32)
        x = fma(x, signs, x.pick(lane ^ distance for lane in range(GROUP)))
    return x


class Prepare(Kernel):
    """Fills every slot of a dispatch. Each matrix has its own AWQ scales, and so its own inputs."""

    source = record(Rows)
    head_dim = integer()  # Each matrix reads this many channels after the one before it.
    eps = real()  # The epsilon of the RMS norm before the product, or 0 if there is no norm.
    dispatch = record(Dispatch)
    matrices = record(Matrix)
    inputs = pointer(I8)

    def tasks(self, isa: Isa) -> Index:
        return self.dispatch.tiles

    def run(self, isa: Isa, task: Value, scratch: Pointer) -> None:
        matrix = self.matrices.at(self.dispatch.tile_matrices[task])
        factors, groups = matrix.factors, matrix.groups
        inputs = self.inputs
        for slot in loop(self.dispatch.tile_counts[task]):
            token = self.dispatch.slot_tokens[task * isa.tile + slot]
            row = self.source.row(token) + self.dispatch.tile_matrices[task] * self.head_dim
            scale = Variable(emit.constant(1, F32))
            with when(self.eps > 0):
                scale.value = self.source.inverse_rms(isa, token, self.eps)
            for group in loop(groups):
                x = row.load(group * GROUP, GROUP) * scale.value * factors.load(group * GROUP, GROUP)
                store_group(x, matrix, InputGroup(isa, inputs, task * groups + group), slot)
