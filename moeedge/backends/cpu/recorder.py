"""The decoder's operations, recorded once as a list of kernel calls that serves any number of tokens."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import NamedTuple

import numpy as np
from msgspec.structs import asdict
from numpy.typing import NDArray

from moeedge.backends.cpu.batch import CHUNK, HEAD_CHUNK, BatchInputs
from moeedge.backends.cpu.isa import Isa
from moeedge.backends.cpu.kernels.attention import TILES_PER_THREAD, Attend, Attending, JoinSplits
from moeedge.backends.cpu.kernels.channels import (
    ACTIVATIONS,
    AddNormalised,
    Convolve,
    Gate,
    JoinHeads,
    RmsNorm,
)
from moeedge.backends.cpu.kernels.kv_cache import KvLayout, RopeAndCache
from moeedge.backends.cpu.kernels.multiply import MAX_ROWS
from moeedge.backends.cpu.kernels.page_attention import HEADER
from moeedge.backends.cpu.kernels.project import Accumulate, Combine, Project
from moeedge.backends.cpu.kernels.recurrence import Scan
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
from moeedge.model.mixers import Attention, Convolution, DeltaNet, Mamba2, Recurrence
from moeedge.model.names import EMBEDDING, FINAL_NORM, LayerNames, bias_of, layer_of
from moeedge.model.operations import Activation
from moeedge.model.spec import Groups, Mlp, Spec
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
        target = self.rows(norm.rpartition(".")[2], sum(region.rows for region in regions))
        product = self._prepare_for_all(x, matrices, normalise=True)
        self.call(Project, product=product, target=self._pack(target))
        parts = np.split(target, np.cumsum([region.rows for region in regions[:-1]]), axis=1)
        return [part[:, : region.weight.shape[0]] for part, region in zip(parts, regions, strict=True)]

    def per_head(self, x: Floats, matrices: Sequence[str]) -> Floats:
        outputs, head_dim = self._regions[matrices[0]].weight.shape
        target = self.rows(f"heads of {head_dim}", outputs * len(matrices))
        product = self._prepare_for_all(x, matrices, normalise=False, head_dim=head_dim)
        self.call(Project, product=product, target=self._pack(target))
        return target

    def attend(
        self,
        query: Floats,
        key: Floats,
        value: Floats,
        mixer: Attention,
        names: LayerNames,
        latent: Floats | None,
    ) -> Floats:
        if latent is not None:
            query, key = self._join("queries", query, latent, mixer.heads), self._join("keys", key, value, 1)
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
        mixed = self.rows("mixed", mixer.heads * mixer.value_dim)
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
        self, x: Floats, mixer: Convolution | Recurrence, names: LayerNames, activation: Activation
    ) -> Floats:
        self.call(
            Convolve,
            rows=self._pack(x),
            taps=self._weights[names.taps],
            biases=self._weights[names.conv_bias] if isinstance(mixer, Mamba2) else self._zeros(x.shape[1]),
            length=mixer.taps - 1,
            history=self._state.offsets[names.conv_state],
            activation=ACTIVATIONS.index(activation),
        )
        return x

    def scan(self, qkv: Floats, rates: Floats, mixer: Recurrence, names: LayerNames) -> Floats:
        mixed = self.rows("mixed", mixer.heads * mixer.value_dim)
        self.call(
            Scan,
            is_delta_rule=isinstance(mixer, DeltaNet),
            qkv=self._pack(qkv),
            rates=self._pack(rates),
            target=self._pack(mixed),
            decay=self._weights[names.decay],
            memory=self._state.offsets[names.recurrent_state],
            **asdict(mixer),
        )
        return mixed

    def normalise(self, x: Floats, gain: str, groups: int = 1) -> Floats:
        (count,) = self._regions[gain].weight.shape
        sizes = {"gain_count": count, "norm_width": count // groups}
        self.call(RmsNorm, rows=self._pack(x), gains=self._weights[gain], eps=self._eps(True), **sizes)
        return x

    def gate(self, x: Floats, by: Floats, activation: Activation) -> Floats:
        self.call(Gate, rows=self._pack(x), by=self._pack(by), activation=ACTIVATIONS.index(activation))
        return x

    def add_linear(self, residual: Floats | None, x: Floats, matrix: str) -> Floats:
        self._narrow_if_last(layer_of(matrix))
        product = self._prepare_for_all(x, [matrix], normalise=False)
        with self._adding_to(residual, "dense branch") as target:
            self._accumulate(target, product)
        return target

    def add_normalised(
        self, residual: Floats, branches: Sequence[Floats], gain: str, scale: str | None
    ) -> Floats:
        self.call(
            AddNormalised,
            branches=self._pack_each(branches),
            branch_count=len(branches),
            gains=self._weights[gain],
            eps=self._eps(True),
            scale=self._weights[scale] if scale else np.ones(1, np.float32),
            target=self._pack(residual),
        )
        self.cuts.append(Cut(len(self._calls)))
        return residual

    def route(self, x: Floats, mlp: Mlp, names: LayerNames) -> Dispatched:
        chosen, gates, choices = self._run_router(x, mlp, names, "gates")
        self.routed[names.index] = RoutedLayer(self._batch, mlp.top_k, chosen, gates, [])
        self.cuts.append(Cut(len(self._calls), router=names.index))
        return self._gather("experts", choices, mlp.active, np.ones(mlp.experts, bool))

    def add_experts(
        self, residual: Floats | None, x: Floats, routing: Dispatched | None, mlp: Mlp, names: LayerNames
    ) -> Floats:
        with self._adding_to(residual, "sparse branch" if routing else "dense branch") as target:
            if routing and self._pool:
                self._compute_held_parts(x, routing, self._pool, names.index)
                self.call(
                    Combine,
                    dispatch=routing.dispatch,
                    parts=self._pack(self.parts),
                    target=self._pack(target),
                )
            else:
                matrices = self._expert_matrices(mlp, names, self._weights.__getitem__)
                self._accumulate(target, self._gate_up(x, routing or self._to_all(1), mlp, matrices))
        return target

    def _compute_held_parts(self, x: Floats, routing: Dispatched, pool: HostPool, layer: int) -> None:
        first_call, guess = len(self._calls), None
        later = [number for number, held in enumerate(pool.held) if number > layer and held.any()]
        if pool.pages and later:  # The residual changes slowly, so the next router already guesses well.
            router = self._spec.layers[later[0]].mlp, LayerNames(later[0])
            guess = later[0], self._run_router(x, *router, "guessed gates")[-1]
        self.compute_parts(x, routing.choices, self.parts, pool, layer, guess)
        if not pool.held[layer].all():
            self.routed[layer].own_calls.extend(self._calls[first_call:])
            del self._calls[first_call:]

    def _run_router(
        self, x: Floats, mlp: Mlp, names: LayerNames, purpose: str
    ) -> tuple[NDArray[np.int64], Floats, Packed]:
        """Returns the chosen experts, their gates, and the record of the two."""
        router = mlp.router
        assert router
        groups = router.groups or Groups(1, 1, 1)
        chosen = np.zeros((CHUNK, mlp.active), np.int64)
        gates = self._buffer(purpose, chosen.shape, np.float32)
        choices = self.choices(chosen, gates, mlp.experts)
        biases = {
            f"{kind}_biases": self._weights[bias_of(names.router)]
            if router.bias == kind
            else self._zeros(mlp.routed)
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
            groups=groups.count,
            kept_groups=groups.kept,
            summed=groups.summed,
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
        gains, cap = self._weights[FINAL_NORM], float(self._spec.logit_cap or 0)
        self.call(
            Rescore, source=self._pack(x), eps=self._eps(True), cap=cap, gains=gains, table=table, **shared
        )
        return logits

    def rows(self, purpose: str, width: int) -> Floats:
        # The odd cache line at the end keeps a column of rows from crowding into a few cache sets.
        shape = CHUNK + self._isa.tile, round_up(width, GROUP) + 16
        return self._buffer(f"{purpose} {width}", shape, np.float32)[:, :width]

    def _narrow_if_last(self, layer: int | None) -> None:
        if layer == len(self._spec.layers) - 1 and not self._state.has_mtp:
            self._batch = self.inputs.wanted_rows  # Nothing reads the other tokens again.

    def _prepare_for_all(
        self, x: Floats, matrices: Sequence[str], *, normalise: bool, head_dim: int = 0
    ) -> Packed:
        records = self._matrices(matrices, self._weights.__getitem__)
        return self._prepare(x, records, self._to_all(len(matrices)), normalise=normalise, head_dim=head_dim)

    @contextmanager
    def _adding_to(self, residual: Floats | None, purpose: str) -> Iterator[Floats]:
        """Gives the residual, which is complete after the block. With none, it gives rows of zeros."""
        yield self.embed_apart(purpose, 0.0) if residual is None else residual
        if residual is not None:
            self.cuts.append(Cut(len(self._calls)))

    def _accumulate(self, target: Floats, product: Packed) -> None:
        columns = min(MAX_ROWS, round_up(-(-target.shape[1] // (_TASKS * self._threads)), GROUP))
        self.call(Accumulate, product=product, target=self._pack(target), columns=columns)

    def _join(self, purpose: str, first: Floats, second: Floats, heads: int) -> Floats:
        target = self.rows(purpose, first.shape[1] + second.shape[1])
        self.call(JoinHeads, parts=self._pack_each([first, second]), heads=heads, target=self._pack(target))
        return target

    def _zeros(self, count: int) -> Floats:
        return self._buffer("zeros", count, np.float32)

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
