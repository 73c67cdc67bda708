"""Recording quantised products: a layer's matrices for all its tokens, and its experts for theirs."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from msgspec.structs import asdict
from numpy.typing import NDArray

from moeedge.backends.cpu.batch import CHUNK
from moeedge.backends.cpu.isa import Isa
from moeedge.backends.cpu.kernels.base import Dispatch, Kernel, Matrix, Rows
from moeedge.backends.cpu.kernels.inputs import InputGroup, Prepare
from moeedge.backends.cpu.kernels.paging import (
    CheckArrivals,
    GateUpAndSubmit,
    ReadAhead,
    ReadFailedAgain,
    RequestExperts,
)
from moeedge.backends.cpu.kernels.project import GateUp, Product, StoreParts
from moeedge.backends.cpu.kernels.route import Choices, Gather
from moeedge.backends.cpu.paging import HostPool
from moeedge.backends.cpu.records import Arena, Content, Packed, aligned_zeros
from moeedge.backends.cpu.threads import Call
from moeedge.model.names import LayerNames
from moeedge.model.spec import SILU, Mlp, Spec
from moeedge.store.layout import Region
from moeedge.store.weights import GROUP, code_range

Floats = NDArray[np.float32]


class Dispatched(NamedTuple):
    dispatch: Packed
    tiles: int  # The most tiles that it can have.
    choices: Packed


class ExpertMatrices(NamedTuple):
    gate_ups: Packed
    downs: Packed


class ProductRecorder:
    def __init__(self, spec: Spec, regions: dict[str, Region], isa: Isa, batch: Packed) -> None:
        self._spec = spec
        self._regions = regions
        self._isa = isa
        self._batch = batch
        self._arena = Arena()
        self._calls: list[Call] = []
        self._buffer = cache(lambda purpose, shape, dtype: aligned_zeros(shape, dtype))

    def take_calls(self) -> list[Call]:
        calls, self._calls = self._calls, []
        return calls

    def call(self, kernel: type[Kernel], **arguments: Content) -> None:
        """A kernel that works on rows gets the current batch of them too."""
        self._calls.append((kernel, self._arena.pack(kernel, batch=self._batch, **arguments)))

    def choices(self, chosen: NDArray[np.int64], gates: Floats, matrix_count: int) -> Packed:
        return self._arena.pack(
            Choices, matrices=chosen, gates=gates, each=chosen.shape[1], matrix_count=matrix_count
        )

    def compute_parts(
        self,
        x: Floats,
        choices: Packed,
        parts: Floats,
        pool: HostPool,
        layer: int,
        guess: tuple[int, Packed] | None = None,
    ) -> None:
        """Fills the rows of `parts` for the experts that the pool holds. `guess` is for a later layer."""
        mlp, names, held = self._spec.layers[layer].mlp, LayerNames(layer), pool.held[layer]
        matrices = self._expert_matrices(mlp, names, pool.addresses(layer).__getitem__)

        def compute(routing: Dispatched, gate_up: type[GateUp] = GateUp, **more: Content) -> None:
            product = self._gate_up(x, routing, mlp, matrices, gate_up, **more)
            self.call(StoreParts, product=product, parts=self._pack(parts))

        def gather(included: NDArray[np.bool_]) -> Dispatched:
            return self._gather("own experts", choices, mlp.active, included)

        if not pool.pages:
            return compute(gather(held))
        ready, late = np.zeros((2, mlp.experts), bool)
        self.call(
            RequestExperts,
            choices=choices,
            held=held,
            pool=pool.state,
            first=pool.policy.starts[layer],
            ready=ready,
            late=late,
            **matrices._asdict(),
        )

        def read_ahead() -> None:
            if guess:
                self.call(
                    ReadAhead,
                    guesses=guess[1],
                    ranks=self._spec.layers[guess[0]].mlp.top_k,
                    held=pool.held[guess[0]],
                    pool=pool.state,
                    first=pool.policy.starts[guess[0]],
                )

        read_ahead()
        compute(gather(ready), GateUpAndSubmit, pool=pool.state)
        routing = gather(late)
        self.call(CheckArrivals, pool=pool.state)
        self.call(ReadFailedAgain, pool=pool.state, dispatch=routing.dispatch)
        read_ahead()  # The disk is idle again.
        return compute(routing, GateUpAndSubmit, pool=pool.state)

    def _expert_matrices(self, mlp: Mlp, names: LayerNames, find: Callable[[str], Content]) -> ExpertMatrices:
        kinds = names.gate_up, names.down
        return ExpertMatrices(*(self._matrices(list(map(name, range(mlp.experts))), find) for name in kinds))

    def _gate_up(
        self,
        x: Floats,
        routing: Dispatched,
        mlp: Mlp,
        matrices: ExpertMatrices,
        kernel: type[GateUp] = GateUp,
        **more: Content,
    ) -> Packed:
        """Returns the product that follows it."""
        product = self._prepare(x, matrices.gate_ups, routing, normalise=True)
        hidden = self._inputs("hidden", routing, mlp.width)
        more |= {
            name: float(math.inf if x is None else x) for name, x in asdict(mlp.activation or SILU).items()
        }
        self.call(kernel, product=product, downs=matrices.downs, hidden=hidden, parts=mlp.parts, **more)
        return self._arena.pack(Product, dispatch=routing.dispatch, matrices=matrices.downs, inputs=hidden)

    def _prepare(
        self, x: Floats, matrices: Packed, routing: Dispatched, *, normalise: bool, head_dim: int = 0
    ) -> Packed:
        inputs = self._inputs("inputs", routing, head_dim or x.shape[1])
        product: dict[str, Content] = {"dispatch": routing.dispatch, "matrices": matrices, "inputs": inputs}
        self.call(Prepare, source=self._pack(x), head_dim=head_dim, eps=self._eps(normalise), **product)
        return self._arena.pack(Product, **product)

    def _gather(self, purpose: str, choices: Packed, each: int, included: NDArray[np.bool_]) -> Dispatched:
        tiles = CHUNK * each // self._isa.tile + len(included)
        # Every list in a dispatch fits in as many words as it has slots.
        lists = self._buffer(purpose, (len(Dispatch.fields), tiles * self._isa.tile), np.int64)
        dispatch = self._arena.pack(Dispatch, **dict(zip(Dispatch.fields, lists, strict=True)))
        self.call(Gather, choices=choices, included=included, dispatch=dispatch)
        return Dispatched(dispatch, tiles, choices)

    def _inputs(self, purpose: str, routing: Dispatched, width: int) -> NDArray[np.int8]:
        return self._buffer(purpose, routing.tiles * -(-width // GROUP) * InputGroup.size(self._isa), np.int8)

    def _matrices(self, names: Sequence[str], find: Callable[[str], Content]) -> Packed:
        records: list[dict[str, Content]] = []
        column = 0
        for name in names:
            region = self._regions[name]
            records.append(
                {
                    "factors": find(name),
                    "bits": region.bits,
                    "lowest_code": code_range(region.bits).start,
                    "scale_bytes": region.scale_bits // 8,
                    "rows": region.rows,
                    "groups": region.columns // GROUP,
                    "biased": region.weight.biased,
                    "rotated": region.rotated,
                    "column": column,
                }
            )
            column += region.rows
        return self._arena.pack_array(Matrix, records)

    def _pack(self, x: Floats) -> Packed:
        return self._pack_each([x])

    def _pack_each(self, several: Sequence[Floats]) -> Packed:
        return self._arena.pack_array(
            Rows, [{"data": x, "stride": x.strides[0] // x.itemsize, "width": x.shape[1]} for x in several]
        )

    def _eps(self, normalise: bool) -> float:
        return max(float(self._spec.norm_eps), 1e-37) if normalise else 0.0
