"""Quantised products over a dispatch. They differ in how they divide the work and where results go."""

from __future__ import annotations

from collections.abc import Iterator

from moeedge.backends.cpu import emit
from moeedge.backends.cpu.emit import I8, Index, Pointer, Value, Variable, fma, loop, when
from moeedge.backends.cpu.isa import Isa
from moeedge.backends.cpu.kernels.base import Dispatch, Kernel, Matrix, Rows
from moeedge.backends.cpu.kernels.inputs import InputGroup, store_group
from moeedge.backends.cpu.kernels.maths import capped, exp
from moeedge.backends.cpu.kernels.multiply import MAX_ROWS, multiply, multiply_unpacked
from moeedge.backends.cpu.kernels.unpack import UNPACKED_BYTES, UNPACKED_WIDTHS, unpack_rows
from moeedge.backends.cpu.records import Record, integer, pointer, real, record
from moeedge.store.weights import GROUP

_STRIP = 2 * GROUP  # The rows in a task of `Project`.
_TILES_WORTH_UNPACKING = 5


class Product(Record):
    """A set of matrices, and their prepared inputs."""

    dispatch = record(Dispatch)
    matrices = record(Matrix)
    inputs = pointer(I8)

    def matrix(self, span: Value) -> Matrix:
        return self.matrices.at(self.dispatch.matrix_of(span))

    def strip(
        self, isa: Isa, span: Value, row: Value, rows: Value, scratch: Pointer
    ) -> Iterator[tuple[Value, Value, Pointer]]:
        """Multiplies these rows by a span's inputs, and yields each (tile, slot, products)."""
        matrix = self.matrix(span)
        first, stop = self.dispatch.span_starts[span], self.dispatch.span_starts[span + 1]
        unpacked = (scratch + isa.tile * MAX_ROWS).view(I8)
        unpacked_stop = Variable(first)  # The last tile is seldom whole, so it always reads the stored codes.
        if isa.unpacks_once:
            fits = (rows * matrix.groups <= UNPACKED_BYTES // GROUP) & (matrix.bits <= UNPACKED_WIDTHS[-1])
            with when(fits & (stop - first >= _TILES_WORTH_UNPACKING)):
                unpack_rows(isa, matrix.words, row, rows, unpacked)
                unpacked_stop.value = stop - 1
        for tile in loop(stop, start=first):
            inputs = InputGroup(isa, self.inputs, tile * matrix.groups).codes(0)
            count = self.dispatch.tile_counts[tile]
            if isa.unpacks_once:
                with when(tile < unpacked_stop.value):
                    multiply_unpacked(isa, matrix.words, row, rows, inputs, scratch, unpacked)
            with when(tile >= unpacked_stop.value):
                multiply(isa, matrix.words, row, rows, inputs, count, scratch)
            for slot in loop(count):
                yield tile, slot, scratch + slot * MAX_ROWS


class Project(Kernel):
    """Stores the products of a few matrices side by side."""

    product = record(Product)
    target = record(Rows)

    def tasks(self, isa: Isa) -> Index:
        strips = Variable(0)
        for span in loop(self.product.dispatch.spans):
            strips.value += emit.ceil_div(self.product.matrix(span).rows, _STRIP)
        return strips.value

    def run(self, isa: Isa, task: Value, scratch: Pointer) -> None:
        product = self.product
        strip = Variable(task)
        for span in loop(product.dispatch.spans):
            matrix = product.matrix(span)
            row = strip.value * _STRIP
            with when((row >= 0) & (row < matrix.rows)):
                rows = emit.minimum(matrix.rows - row, _STRIP)
                for tile, slot, products in product.strip(isa, span, row, rows, scratch):
                    token = product.dispatch.slot_tokens[tile * isa.tile + slot]
                    target = self.target.row(token) + (matrix.column + row)
                    for at in loop(rows, step=GROUP):
                        target[at] = products.load(at, GROUP)
            strip.value -= emit.ceil_div(matrix.rows, _STRIP)


class GateUp(Kernel):
    """Runs each chosen expert's gate, up and activation, and writes the INT8 inputs of its down matrix."""

    product = record(Product)
    downs = record(Matrix)
    hidden = pointer(I8)
    parts = integer()  # A task has a group of gate rows and a group of up rows, or only the up rows.
    alpha = real()
    limit = real()
    shift = real()
    cubic = real()

    def tasks(self, isa: Isa) -> Index:
        return self.product.dispatch.spans * self.downs.groups

    def run(self, isa: Isa, task: Value, scratch: Pointer) -> None:
        product = self.product
        groups = self.downs.groups
        lanes = 2 * isa.lanes
        span, group = task // groups, task % groups
        down = self.downs.at(product.dispatch.matrix_of(span))
        factors = down.factors + group * GROUP
        factors.prefetch(GROUP)
        rows = self.parts * GROUP
        for tile, slot, products in product.strip(isa, span, group * rows, rows, scratch):
            with when(self.parts > 1):
                for at in loop(GROUP, step=lanes):
                    gate, up = products.load(at, lanes), products.load(at + GROUP, lanes)
                    gate = capped(gate, self.limit)
                    up = self.shift - capped(0.0 - capped(up, self.limit), self.limit)
                    exponent = fma(gate * self.cubic, gate * gate, gate) * self.alpha
                    products[at] = gate * up * factors.load(at, lanes) / (1.0 + exp(0.0 - exponent))
            with when(self.parts.equals(1)):
                negated = capped(0.0 - products.load(0, GROUP), 0.0)
                products[0] = negated * negated * factors.load(0, GROUP)
            hidden = InputGroup(isa, self.hidden, tile * groups + group)
            store_group(products.load(0, GROUP), down, hidden, slot)


class Accumulate(Kernel):
    """Adds each product, times its gate, to its token's row.

    A task owns some columns of every row, so the order of the additions is fixed and none needs a lock.
    """

    product = record(Product)
    target = record(Rows)
    columns = integer()  # A task has this many. It is a multiple of GROUP, and at most MAX_ROWS.

    def tasks(self, isa: Isa) -> Index:
        return emit.ceil_div(self.product.matrices.rows, self.columns)

    def run(self, isa: Isa, task: Value, scratch: Pointer) -> None:
        product, dispatch = self.product, self.product.dispatch
        row = task * self.columns
        rows = emit.minimum(product.matrices.rows - row, self.columns)
        for span in loop(dispatch.spans):
            for tile, slot, products in product.strip(isa, span, row, rows, scratch):
                index = tile * isa.tile + slot
                target = self.target.row(dispatch.slot_tokens[index]) + row
                gate = dispatch.slot_gates[index]
                for at in loop(rows, step=GROUP):
                    target[at] = fma(products.load(at, GROUP), gate, target.load(at, GROUP))


class StoreParts(Kernel):
    """Stores each product in the row of its choice, so that `Combine` can add it to those made elsewhere."""

    product = record(Product)
    parts = record(Rows)

    def tasks(self, isa: Isa) -> Index:
        return self.product.dispatch.spans * emit.ceil_div(self.product.matrices.rows, MAX_ROWS)

    def run(self, isa: Isa, task: Value, scratch: Pointer) -> None:
        product = self.product
        strips = emit.ceil_div(product.matrices.rows, MAX_ROWS)
        row = task % strips * MAX_ROWS
        rows = emit.minimum(product.matrices.rows - row, MAX_ROWS)
        for tile, slot, products in product.strip(isa, task // strips, row, rows, scratch):
            part = self.parts.row(product.dispatch.slot_choices[tile * isa.tile + slot]) + row
            for at in loop(rows, step=GROUP):
                part[at] = products.load(at, GROUP)


class Combine(Kernel):
    """Adds each part, times its gate, to its token's row. It gives the same bits as `Accumulate`."""

    dispatch = record(Dispatch)
    parts = record(Rows)
    target = record(Rows)

    def tasks(self, isa: Isa) -> Index:
        return emit.ceil_div(self.target.width, MAX_ROWS)

    def run(self, isa: Isa, task: Value, scratch: Pointer) -> None:
        dispatch, first = self.dispatch, task * MAX_ROWS
        stop = emit.minimum(self.target.width, first + MAX_ROWS)
        for tile in loop(dispatch.tiles):
            for slot in loop(tile * isa.tile + dispatch.tile_counts[tile], start=tile * isa.tile):
                target, gate = self.target.row(dispatch.slot_tokens[slot]), dispatch.slot_gates[slot]
                part = self.parts.row(dispatch.slot_choices[slot])
                for at in loop(stop, start=first, step=GROUP):
                    target[at] = fma(part.load(at, GROUP), gate, target.load(at, GROUP))
