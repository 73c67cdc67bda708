"""The decoder's operations, recorded once as a list of kernel calls that serves any number of tokens."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from msgspec.structs import asdict
from numpy.typing import NDArray

from moeedge.backends.cpu.batch import CHUNK, HEAD_CHUNK, BatchInputs
from moeedge.backends.cpu.isa import Isa
from moeedge.backends.cpu.kernels.attention import TILES_PER_THREAD, Attend, Attending, JoinSplits
from moeedge.backends.cpu.kernels.channels import ACTIVATIONS, Convolve, Gate, RmsNorm
from moeedge.backends.cpu.kernels.kv_cache import KvLayout, RopeAndCache
from moeedge.backends.cpu.kernels.multiply import MAX_ROWS
from moeedge.backends.cpu.kernels.page_attention import HEADER
from moeedge.backends.cpu.kernels.project import Accumulate, Combine, Project
from moeedge.backends.cpu.kernels.recurrence import DeltaRule
from moeedge.backends.cpu.kernels.route import Route
from moeedge.backends.cpu.kernels.tables import Embed, Rescore, Shortlist, Table
from moeedge.backends.cpu.packed_state import PackedState
from moeedge.backends.cpu.paging import HostPool
from moeedge.backends.cpu.products import Dispatched, Floats, ProductRecorder
from moeedge.backends.cpu.records import Content, Packed, aligned_zeros
from moeedge.backends.cpu.threads import Call
from moeedge.backends.cpu.weights import Weights
from moeedge.backends.experts.mailbox import parts_shape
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
from moeedge.store.weights import GROUP, round_up

# Tasks for each thread in an `Accumulate`: fewer read longer runs of memory, and more share out better.
_TASKS = 4


class RoutedLayer(NamedTuple):
    """Where a layer's router leaves its results."""

    batch: Packed
    top_k: int
    chosen: NDArray[np.int64]
    gates: Floats
    own_calls: list[Call]  # With other ranks: the calls for this one's experts, which are in no other list.


class Recorder(ProductRecorder):
    """Rows are views of buffers that every layer reuses. Norms' gains are already in the weights."""

    def __init__(
        self,
        spec: Spec,
        weights: Weights,
        isa: Isa,
        state: PackedState,
        context: int,
        threads: int,
        pool: HostPool | None = None,
    ) -> None:
        """With a pool, `weights` has no routed experts."""
        self.inputs = BatchInputs(context)
        super().__init__(spec, weights.regions, isa, self.inputs.all_rows)
        self._weights = weights
        self._threads = threads
        self._unrouted: dict[tuple[int, int], Dispatched] = {}
        self._state = state
        self._pool = pool
        self.cuts: list[Cut] = []
        self.routed: dict[int, RoutedLayer] = {}

    @cached_property
    def parts(self) -> Floats:
        return aligned_zeros(parts_shape(self._spec), np.float32)

    def embed(self) -> Floats:
        x = self.embed_apart("residual", float(self._spec.embedding_scale))
        self.cuts.append(Cut(len(self._calls)))
        return x

    def embed_apart(self, purpose: str, scale: float) -> Floats:
        x, table = self.rows(purpose, self._spec.hidden), self._table(EMBEDDING)
        self.call(Embed, tokens=self.inputs.tokens, table=table, scale=scale, target=self._pack(x))
        return x

    def linear(self, x: Floats, norm: str, matrices: Sequence[str]) -> Sequence[Floats]:
        regions = [self._regions[name] for name in matrices]
        target = self.rows("projected", sum(region.rows for region in regions))
        product = self._prepare_for_all(x, matrices, normalise=True)
        self.call(Project, product=product, target=self._pack(target))
        parts = np.split(target, np.cumsum([region.rows for region in regions[:-1]]), axis=1)
        return [part[:, : region.weight.shape[0]] for part, region in zip(parts, regions, strict=True)]

    def attend(
        self, query: Floats, key: Floats, value: Floats, mixer: Attention, names: LayerNames
    ) -> Floats:
        layout = self._state.kv_layouts[names.index]
        heads = self._arena.pack(KvLayout, **layout)
        self.call(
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
        self.call(Attend, layer=layer)
        self.call(JoinSplits, layer=layer)
        return mixed

    def convolve(
        self, x: Floats, mixer: Convolution | DeltaNet, names: LayerNames, activation: Activation
    ) -> Floats:
        self.call(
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
        self.call(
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
        (width,) = self._regions[gain].weight.shape
        self.call(
            RmsNorm, rows=self._pack(x), gains=self._weights[gain], norm_width=width, eps=self._eps(True)
        )
        return x

    def gate(self, x: Floats, by: Floats, activation: Activation) -> Floats:
        self.call(Gate, rows=self._pack(x), by=self._pack(by), activation=ACTIVATIONS.index(activation))
        return x

    def add_linear(self, residual: Floats, x: Floats, matrix: str) -> Floats:
        self._narrow_if_last(layer_of(matrix))
        product = self._prepare_for_all(x, [matrix], normalise=False)
        return self._accumulate(residual, product)

    def route(self, x: Floats, mlp: Mlp, names: LayerNames) -> Dispatched:
        chosen, gates, choices = self._run_router(x, mlp, names, "gates")
        self.routed[names.index] = RoutedLayer(self._batch, mlp.top_k, chosen, gates, [])
        self.cuts.append(Cut(len(self._calls), router=names.index))
        return self._gather("experts", choices, mlp.active, np.ones(mlp.experts, bool))

    def add_experts(self, x: Floats, routing: Dispatched | None, mlp: Mlp, names: LayerNames) -> Floats:
        if not (routing and self._pool):
            matrices = self._expert_matrices(mlp, names, self._weights.__getitem__)
            return self._accumulate(x, self._gate_up(x, routing or self._to_all(1), mlp, matrices))
        pool, layer, first_call = self._pool, names.index, len(self._calls)
        guess = None
        later = [number for number, held in enumerate(pool.held) if number > layer and held.any()]
        if pool.pages and later:  # The residual changes slowly, so the next router already guesses well.
            router = self._spec.layers[later[0]].mlp, LayerNames(later[0])
            guess = later[0], self._run_router(x, *router, "guessed gates")[-1]
        self.compute_parts(x, routing.choices, self.parts, pool, layer, guess)
        if not pool.held[layer].all():
            self.routed[layer].own_calls.extend(self._calls[first_call:])
            del self._calls[first_call:]
        self.call(Combine, dispatch=routing.dispatch, parts=self._pack(self.parts), target=self._pack(x))
        self.cuts.append(Cut(len(self._calls)))
        return x

    def _run_router(
        self, x: Floats, mlp: Mlp, names: LayerNames, purpose: str
    ) -> tuple[NDArray[np.int64], Floats, Packed]:
        """Returns the chosen experts, their gates, and the record of the two."""
        router = mlp.router
        assert router
        chosen = np.zeros((CHUNK, mlp.active), np.int64)
        gates = self._buffer(purpose, chosen.shape, np.float32)
        choices = self.choices(chosen, gates, mlp.experts)
        biases = {
            f"{kind}_biases": self._weights[bias_of(names.router)]
            if router.bias == kind
            else self._buffer("no biases", mlp.routed, np.float32)
            for kind in ("logit", "selection")
        }
        self.call(
            Route,
            source=self._pack(x),
            eps=self._eps(True),
            router=self._weights[names.router],
            depth=self._regions[names.router].columns,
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
        return chosen, gates, choices

    def logits(self, x: Floats) -> Floats:
        self._batch = self.inputs.head_rows
        vocab = self._spec.vocab
        logits = aligned_zeros((HEAD_CHUNK, round_up(vocab, CLASSES) + 16), np.float32)[:, :vocab]
        product = self._prepare_for_all(x, [COARSE_HEAD], normalise=True)
        self.call(Project, product=product, target=self._pack(logits))
        shared: dict[str, Content] = {
            "logits": self._pack(logits),
            "thresholds": np.zeros(HEAD_CHUNK, np.int32),
        }
        self.call(Shortlist, count=rescored_rows(self._regions[COARSE_HEAD].bits), **shared)
        table = self._table(self._spec.head)
        gains = self._weights[FINAL_NORM]
        self.call(Rescore, source=self._pack(x), eps=self._eps(True), gains=gains, table=table, **shared)
        return logits

    def rows(self, purpose: str, width: int) -> Floats:
        # The odd cache line at the end keeps a column of rows from crowding into a few cache sets.
        shape = CHUNK + self._isa.tile, round_up(width, GROUP) + 16
        return self._buffer(f"{purpose} {width}", shape, np.float32)[:, :width]

    def _narrow_if_last(self, layer: int | None) -> None:
        if layer == len(self._spec.layers) - 1 and not self._state.has_mtp:
            self._batch = self.inputs.wanted_rows  # Nothing reads the other tokens again.

    def _prepare_for_all(self, x: Floats, matrices: Sequence[str], *, normalise: bool) -> Packed:
        records = self._matrices(matrices, self._weights.__getitem__)
        return self._prepare(x, records, self._to_all(len(matrices)), normalise=normalise)

    def _accumulate(self, residual: Floats, product: Packed) -> Floats:
        columns = min(MAX_ROWS, round_up(-(-residual.shape[1] // (_TASKS * self._threads)), GROUP))
        self.call(Accumulate, product=product, target=self._pack(residual), columns=columns)
        self.cuts.append(Cut(len(self._calls)))
        return residual

    def _to_all(self, matrices: int) -> Dispatched:
        """Returns the dispatch that sends every token to every matrix. It is made once in a pass."""
        key = id(self._batch), matrices
        if key not in self._unrouted:
            chosen = np.tile(np.arange(matrices, dtype=np.int64), (CHUNK, 1))
            choices = self.choices(chosen, np.ones(chosen.shape, np.float32), matrices)
            self._unrouted[key] = self._gather(str(key), choices, matrices, np.ones(matrices, bool))
        return self._unrouted[key]

    def _table(self, name: str) -> Packed:
        region = self._regions[name]
        return self._arena.pack(Table, codes=self._weights[name], rows=region.rows, columns=region.columns)
