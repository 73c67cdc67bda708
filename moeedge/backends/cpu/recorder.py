"""The decoder's operations, recorded once as a list of kernel calls that serves any number of tokens."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from msgspec.structs import asdict
from numpy.typing import NDArray

from moeedge.backends.cpu.batch import CHUNK, HEAD_CHUNK, BatchInputs
from moeedge.backends.cpu.isa import Isa
from moeedge.backends.cpu.kernels.attention import TILES_PER_THREAD, Attend, Attending, JoinSplits
from moeedge.backends.cpu.kernels.base import Dispatch, Kernel, Matrix, Rows
from moeedge.backends.cpu.kernels.channels import ACTIVATIONS, Convolve, Gate, RmsNorm
from moeedge.backends.cpu.kernels.inputs import InputGroup, Prepare
from moeedge.backends.cpu.kernels.kv_cache import KvLayout, RopeAndCache
from moeedge.backends.cpu.kernels.multiply import MAX_ROWS
from moeedge.backends.cpu.kernels.page_attention import HEADER
from moeedge.backends.cpu.kernels.project import Accumulate, GateUp, Product, Project
from moeedge.backends.cpu.kernels.recurrence import DeltaRule
from moeedge.backends.cpu.kernels.route import Choices, Gather, Route
from moeedge.backends.cpu.kernels.tables import Embed, Rescore, Shortlist, Table
from moeedge.backends.cpu.packed_state import PackedState
from moeedge.backends.cpu.records import Arena, Content, Packed, aligned_zeros
from moeedge.backends.cpu.threads import Call
from moeedge.backends.cpu.weights import Weights
from moeedge.backends.recorded import Cut
from moeedge.model.decoder import Activation
from moeedge.model.spec import (
    EMBEDDING,
    FINAL_NORM,
    Attention,
    Convolution,
    DeltaNet,
    LayerNames,
    Mlp,
    Spec,
    bias_of,
    layer_of,
)
from moeedge.model.state import PAGE
from moeedge.store.head import CLASSES, COARSE_HEAD, rescored_rows
from moeedge.store.weights import GROUP, code_range, round_up

# Tasks for each thread in an `Accumulate`: fewer read longer runs of memory, and more share out better.
_TASKS = 4

Floats = NDArray[np.float32]


class Dispatched(NamedTuple):
    dispatch: Packed
    tiles: int  # The most tiles that it can have.


class RoutedLayer(NamedTuple):
    """Where a layer's router leaves its results, and where its kernels look for the experts."""

    batch: Packed
    top_k: int
    chosen: NDArray[np.int64]
    gates: Floats
    matrices: list[Packed]  # The records of the gate and up matrices, and of the down ones.


class Recorder:
    """Rows are views of buffers that every layer reuses. Norms' gains are already in the weights."""

    def __init__(
        self, spec: Spec, weights: Weights, isa: Isa, state: PackedState, context: int, threads: int
    ) -> None:
        self._spec = spec
        self._weights = weights
        self._isa = isa
        self._threads = threads
        self._arena = Arena()
        self._calls: list[Call] = []
        self._buffer = cache(lambda purpose, shape, dtype: aligned_zeros(shape, dtype))
        self._unrouted: dict[tuple[int, int], Dispatched] = {}
        self._state = state
        self.inputs = BatchInputs(context)
        self.cuts: list[Cut] = []
        self.routed: dict[int, RoutedLayer] = {}
        self._batch = self.inputs.all_rows

    def take_calls(self) -> list[Call]:
        calls, self._calls = self._calls, []
        return calls

    def embed(self) -> Floats:
        x = self.embed_apart("residual", float(self._spec.embedding_scale))
        self.cuts.append(Cut(len(self._calls)))
        return x

    def embed_apart(self, purpose: str, scale: float) -> Floats:
        x, table = self.rows(purpose, self._spec.hidden), self._table(EMBEDDING)
        self._call(Embed, tokens=self.inputs.tokens, table=table, scale=scale, target=self._pack(x))
        return x

    def linear(self, x: Floats, norm: str, matrices: Sequence[str]) -> Sequence[Floats]:
        regions = [self._weights.regions[name] for name in matrices]
        target = self.rows("projected", sum(region.rows for region in regions))
        product = self._prepare(x, self._matrices(matrices), self._to_all(len(matrices)), normalise=True)
        self._call(Project, product=product, target=self._pack(target))
        parts = np.split(target, np.cumsum([region.rows for region in regions[:-1]]), axis=1)
        return [part[:, : region.weight.shape[0]] for part, region in zip(parts, regions, strict=True)]

    def attend(
        self, query: Floats, key: Floats, value: Floats, mixer: Attention, names: LayerNames
    ) -> Floats:
        layout = self._state.kv_layouts[names.index]
        heads = self._arena.pack(KvLayout, **layout)
        self._call(
            RopeAndCache,
            heads=heads,
            queries=self._pack(query),
            keys=self._pack(key),
            values=self._pack(value),
            angles=self.inputs.cos_sin(mixer),
            rotary_dim=mixer.rotary_dim,
            query_gains=self._weights[names.query_norm] if mixer.qk_norm else 0,
            key_gains=self._weights[names.key_norm] if mixer.qk_norm else 0,
            eps=self._eps(mixer.qk_norm),
        )
        self._narrow_if_last(names.index)
        mixed = self.rows("mixed", query.shape[1])
        most_pages = -(-self.inputs.context // PAGE)
        parts = TILES_PER_THREAD * self._threads, most_pages, self._isa.tile, HEADER + layout["value_dim"]
        layer = self._arena.pack(
            Attending,
            batch=self._batch,
            heads=heads,
            queries=self._pack(query),
            target=self._pack(mixed),
            scale=float(mixer.scale),
            window=mixer.window or self.inputs.context,
            sinks=self._weights[names.sinks] if mixer.sinks else np.full(mixer.heads, -np.inf, np.float32),
            threads=self._threads,
            shared_parts=self._buffer("parts", parts, np.float32),
            most_pages=most_pages,
        )
        self._call(Attend, layer=layer)
        self._call(JoinSplits, layer=layer)
        return mixed

    def convolve(
        self, x: Floats, mixer: Convolution | DeltaNet, names: LayerNames, activation: Activation
    ) -> Floats:
        self._call(
            Convolve,
            rows=self._pack(x),
            taps=self._weights[names.taps],
            length=mixer.taps - 1,
            history=self._state.offsets[names.conv_state],
            activation=ACTIVATIONS.index(activation),
        )
        return x

    def delta_rule(self, qkv: Floats, beta_decay: Floats, mixer: DeltaNet, names: LayerNames) -> Floats:
        mixed = self.rows("mixed", mixer.heads * mixer.value_dim)
        self._call(
            DeltaRule,
            qkv=self._pack(qkv),
            beta_decay=self._pack(beta_decay),
            target=self._pack(mixed),
            decay=self._weights[names.decay],
            memory=self._state.offsets[names.recurrent_state],
            **asdict(mixer),
        )
        return mixed

    def normalise(self, x: Floats, gain: str) -> Floats:
        (width,) = self._weights.regions[gain].weight.shape
        self._call(
            RmsNorm, rows=self._pack(x), gains=self._weights[gain], norm_width=width, eps=self._eps(True)
        )
        return x

    def gate(self, x: Floats, by: Floats, activation: Activation) -> Floats:
        self._call(Gate, rows=self._pack(x), by=self._pack(by), activation=ACTIVATIONS.index(activation))
        return x

    def add_linear(self, residual: Floats, x: Floats, matrix: str) -> Floats:
        self._narrow_if_last(layer_of(matrix))
        product = self._prepare(x, self._matrices([matrix]), self._to_all(1), normalise=False)
        return self._accumulate(residual, product)

    def route(self, x: Floats, mlp: Mlp, names: LayerNames) -> Dispatched:
        router = mlp.router
        assert router
        chosen = np.zeros((CHUNK, mlp.active), np.int64)
        gates = self._buffer("gates", chosen.shape, np.float32)
        self.routed[names.index] = RoutedLayer(self._batch, router.top_k, chosen, gates, [])
        choices = self._choices(chosen, gates, mlp.experts)
        biases = {
            f"{kind}_biases": self._weights[bias_of(names.router)]
            if router.bias == kind
            else self._buffer("no biases", mlp.routed, np.float32)
            for kind in ("logit", "selection")
        }
        self._call(
            Route,
            source=self._pack(x),
            eps=self._eps(True),
            router=self._weights[names.router],
            depth=self._weights.regions[names.router].columns,
            routed=mlp.routed,
            top_k=router.top_k,
            use_sigmoid=router.score == "sigmoid",
            renormalise=router.renormalise,
            sum_eps=float(router.eps),
            scale=float(router.scale),
            shared_gate=router.shared_gate,
            choices=choices,
            **biases,
        )
        self.cuts.append(Cut(len(self._calls), router=names.index))
        return self._gather("experts", choices, mlp.active, mlp.experts)

    def add_experts(self, x: Floats, routing: Dispatched | None, mlp: Mlp, names: LayerNames) -> Floats:
        routing = routing or self._to_all(1)
        experts = range(mlp.experts)
        gate_ups, downs = (self._matrices(list(map(name, experts))) for name in (names.gate_up, names.down))
        if mlp.router:
            self.routed[names.index].matrices.extend([gate_ups, downs])
        product = self._prepare(x, gate_ups, routing, normalise=True)
        hidden = self._inputs("hidden", routing, mlp.width)
        activation = {name: float(math.inf if x is None else x) for name, x in asdict(mlp.activation).items()}
        self._call(GateUp, product=product, downs=downs, hidden=hidden, **activation)
        product = self._arena.pack(Product, dispatch=routing.dispatch, matrices=downs, inputs=hidden)
        return self._accumulate(x, product)

    def logits(self, x: Floats) -> Floats:
        self._batch = self.inputs.head_rows
        vocab = self._spec.vocab
        logits = aligned_zeros((HEAD_CHUNK, round_up(vocab, CLASSES) + 16), np.float32)[:, :vocab]
        product = self._prepare(x, self._matrices([COARSE_HEAD]), self._to_all(1), normalise=True)
        self._call(Project, product=product, target=self._pack(logits))
        shared: dict[str, Content] = {
            "logits": self._pack(logits),
            "thresholds": np.zeros(HEAD_CHUNK, np.int32),
        }
        self._call(Shortlist, count=rescored_rows(self._weights.regions[COARSE_HEAD].bits), **shared)
        table = self._table(self._spec.head)
        gains = self._weights[FINAL_NORM]
        self._call(Rescore, source=self._pack(x), eps=self._eps(True), gains=gains, table=table, **shared)
        return logits

    def rows(self, purpose: str, width: int) -> Floats:
        # The odd cache line at the end keeps a column of rows from crowding into a few cache sets.
        shape = CHUNK + self._isa.tile, round_up(width, GROUP) + 16
        return self._buffer(f"{purpose} {width}", shape, np.float32)[:, :width]

    def _narrow_if_last(self, layer: int | None) -> None:
        if layer == len(self._spec.layers) - 1 and not self._state.has_mtp:
            self._batch = self.inputs.wanted_rows  # Nothing reads the other tokens again.

    def _prepare(self, x: Floats, matrices: Packed, routing: Dispatched, *, normalise: bool) -> Packed:
        inputs = self._inputs("inputs", routing, x.shape[1])
        product: dict[str, Content] = {"dispatch": routing.dispatch, "matrices": matrices, "inputs": inputs}
        self._call(Prepare, source=self._pack(x), eps=self._eps(normalise), **product)
        return self._arena.pack(Product, **product)

    def _accumulate(self, residual: Floats, product: Packed) -> Floats:
        columns = min(MAX_ROWS, round_up(-(-residual.shape[1] // (_TASKS * self._threads)), GROUP))
        self._call(Accumulate, product=product, target=self._pack(residual), columns=columns)
        self.cuts.append(Cut(len(self._calls)))
        return residual

    def _to_all(self, matrices: int) -> Dispatched:
        """Returns the dispatch that sends every token to every matrix. It is made once in a pass."""
        key = id(self._batch), matrices
        if key not in self._unrouted:
            chosen = np.tile(np.arange(matrices, dtype=np.int64), (CHUNK, 1))
            choices = self._choices(chosen, np.ones(chosen.shape, np.float32), matrices)
            self._unrouted[key] = self._gather(str(key), choices, matrices, matrices)
        return self._unrouted[key]

    def _choices(self, chosen: NDArray[np.int64], gates: Floats, matrix_count: int) -> Packed:
        return self._arena.pack(
            Choices, matrices=chosen, gates=gates, each=chosen.shape[1], matrix_count=matrix_count
        )

    def _gather(self, purpose: str, choices: Packed, each: int, matrix_count: int) -> Dispatched:
        tiles = CHUNK * each // self._isa.tile + matrix_count
        # Every list in a dispatch fits in as many words as it has slots.
        lists = self._buffer(purpose, (len(Dispatch.fields), tiles * self._isa.tile), np.int64)
        dispatch = self._arena.pack(Dispatch, **dict(zip(Dispatch.fields, lists, strict=True)))
        self._call(Gather, choices=choices, dispatch=dispatch)
        return Dispatched(dispatch, tiles)

    def _inputs(self, purpose: str, routing: Dispatched, width: int) -> NDArray[np.int8]:
        return self._buffer(purpose, routing.tiles * -(-width // GROUP) * InputGroup.size(self._isa), np.int8)

    def _matrices(self, names: Sequence[str]) -> Packed:
        records: list[dict[str, Content]] = []
        column = 0
        for name in names:
            region = self._weights.regions[name]
            records.append(
                {
                    "factors": self._weights[name],
                    "bits": region.bits,
                    "lowest_code": code_range(region.bits).start,
                    "scale_bytes": region.scale_bits // 8,
                    "rows": region.rows,
                    "groups": region.columns // GROUP,
                    "biased": region.weight.biased,
                    "column": column,
                }
            )
            column += region.rows
        return self._arena.pack_array(Matrix, records)

    def _table(self, name: str) -> Packed:
        region = self._weights.regions[name]
        return self._arena.pack(Table, codes=self._weights[name], rows=region.rows, columns=region.columns)

    def _pack(self, x: Floats) -> Packed:
        return self._arena.pack(Rows, data=x, stride=x.strides[0] // x.itemsize, width=x.shape[1])

    def _eps(self, normalise: bool) -> float:
        return max(float(self._spec.norm_eps), 1e-37) if normalise else 0.0

    def _call(self, kernel: type[Kernel], **arguments: Content) -> None:
        """A kernel that works on rows gets the current batch of them too."""
        self._calls.append((kernel, self._arena.pack(kernel, batch=self._batch, **arguments)))
