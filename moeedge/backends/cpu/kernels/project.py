"""Quantised products over a dispatch. They differ in how they share out the work and where results go."""

from __future__ import annotations

from collections.abc import Iterator

from moeedge.backends.cpu.emit import (
    I8,
    Index,
    Pointer,
    Value,
    Variable,
    ceil_div,
    constant,
    fma,
    loop,
    minimum,
    when,
)
from moeedge.backends.cpu.isa import Isa
from moeedge.backends.cpu.kernels.base import Dispatch, Kernel, Matrix, Rows
from moeedge.backends.cpu.kernels.inputs import InputGroup, store_group
from moeedge.backends.cpu.kernels.maths import capped, exp
from moeedge.backends.cpu.kernels.multiply import MAX_ROWS, multiply
from moeedge.backends.cpu.records import Record, integer, pointer, real, record
from moeedge.store.weights import GROUP

# The rows in a task: for GateUp, a group of gates and a group of ups.
_STRIP = 2 * GROUP


class Product(Record):
    """A bank of matrices, and their prepared inputs."""

    dispatch = record(Dispatch)
    matrices = record(Matrix)
    inputs = pointer(I8)

    def matrix(self, segment: Value) -> Matrix:
        return self.matrices.at(self.dispatch.matrix_of(segment))

    def strip(
        self, isa: Isa, segment: Value, row: Value, rows: Value, scratch: Pointer
    ) -> Iterator[tuple[Value, Value, Pointer]]:
        """Multiplies these rows by a segment's inputs, and yields each (tile, slot, products)."""
        matrix, starts = self.matrix(segment), self.dispatch.span_starts
        for tile in loop(starts[segment + 1], start=starts[segment]):
            inputs, count = (
                InputGroup(isa, self.inputs, tile * matrix.groups),
                self.dispatch.tile_counts[tile],
            )
            multiply(isa, matrix.words, row, rows, inputs.codes(0), count, scratch)
            for slot in loop(count):
                yield tile, slot, scratch + slot * MAX_ROWS


class Project(Kernel):
    """Stores the products of a few matrices side by side."""

    product = record(Product)
    target = record(Rows)

    def tasks(self, isa: Isa) -> Index:
        strips = Variable(0)
        for segment in loop(self.product.dispatch.segments):
            strips.value += ceil_div(self.product.matrix(segment).rows, _STRIP)
        return strips.value

    def run(self, isa: Isa, task: Value, scratch: Pointer) -> None:
        product, strip = self.product, Variable(task)
        for segment in loop(product.dispatch.segments):
            matrix, row = product.matrix(segment), strip.value * _STRIP
            with when((row >= 0) & (row < matrix.rows)):
                rows = minimum(matrix.rows - row, _STRIP)
                for tile, slot, products in product.strip(isa, segment, row, rows, scratch):
                    token = product.dispatch.slot_tokens[tile * isa.tile + slot]
                    target = self.target.row(token) + (matrix.column + row)
                    for at in loop(rows, step=GROUP):
                        target[at] = products.load(at, GROUP)
            strip.value -= ceil_div(matrix.rows, _STRIP)


class GateUp(Kernel):
    """The first half of every chosen expert, down to the INT8 inputs of its second half."""

    product = record(Product)
    downs = record(Matrix)
    hidden = pointer(I8)
    alpha = real()
    limit = real()
    shift = real()

    def tasks(self, isa: Isa) -> Index:
        return self.product.dispatch.segments * self.downs.groups

    def run(self, isa: Isa, task: Value, scratch: Pointer) -> None:
        product, groups, lanes = self.product, self.downs.groups, 2 * isa.lanes
        segment, group = task // groups, task % groups
        factors = self.downs.at(product.dispatch.matrix_of(segment)).factors + group * GROUP
        factors.prefetch(GROUP)
        for tile, slot, products in product.strip(isa, segment, group * _STRIP, constant(_STRIP), scratch):
            for at in loop(GROUP, step=lanes):
                gate, up = products.load(at, lanes), products.load(at + GROUP, lanes)
                gate = capped(gate, self.limit)
                up = self.shift - capped(0.0 - capped(up, self.limit), self.limit)
                products[at] = gate * up * factors.load(at, lanes) / (1.0 + exp(0.0 - gate * self.alpha))
            hidden = InputGroup(isa, self.hidden, tile * groups + group)
            store_group(isa, products.load(0, GROUP), hidden, slot)


class Accumulate(Kernel):
    """Adds each product, times its gate, to its token's row.

    A task owns some columns of every row, so the order of the additions is fixed and none needs a lock.
    """

    product = record(Product)
    target = record(Rows)
    columns = integer()  # In a task: a multiple of GROUP, up to MAX_ROWS.

    def tasks(self, isa: Isa) -> Index:
        return ceil_div(self.product.matrices.rows, self.columns)

    def run(self, isa: Isa, task: Value, scratch: Pointer) -> None:
        product, dispatch, row = self.product, self.product.dispatch, task * self.columns
        rows = minimum(product.matrices.rows - row, self.columns)
        for segment in loop(dispatch.segments):
            for tile, slot, products in product.strip(isa, segment, row, rows, scratch):
                index = tile * isa.tile + slot
                target, gate = self.target.row(dispatch.slot_tokens[index]) + row, dispatch.slot_gates[index]
                for at in loop(rows, step=GROUP):
                    target[at] = fma(products.load(at, GROUP), gate, target.load(at, GROUP))
