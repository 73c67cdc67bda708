"""The decoder's operations as a list of launches over fixed buffers: one for a token, one for a prompt."""

from __future__ import annotations

from collections.abc import Sequence

from moeedge.backends.cuda import head
from moeedge.backends.cuda.layout import ROW_MULTIPLE
from moeedge.backends.cuda.plan import PerTokens, Place
from moeedge.backends.cuda.products import Product, Routing, to_all
from moeedge.backends.cuda.tape import Arguments, Rows, Tape, span
from moeedge.backends.cuda.workspace import CHUNK
from moeedge.model.decoder import Activation
from moeedge.model.spec import (
    EMBEDDING,
    UNIT_EPS,
    Attention,
    Convolution,
    DeltaNet,
    LayerNames,
    Mlp,
    bias_of,
)
from moeedge.store.weights import round_up

_SPLITS = 32  # Of the context, while decoding.
_CHANNELS = 128  # In a program of `convolve`.


class Recorder:
    """Norms' gains are already in the weights."""

    def __init__(self, tape: Tape) -> None:
        self._tape, self._space, self._spec = tape, tape.space, tape.space.spec

    def embed(self) -> Rows:
        x, space = self._tape.rows("residual", self._spec.hidden), self._space
        table, scale = space.weight(EMBEDDING, "int8"), float(self._spec.embedding_scale)
        shape = {"VOCAB": self._spec.vocab, "WIDTH": x.width, "SPAN": span(x.width), "STRIDE": x.stride}
        self._tape.launch(
            "embed", [PerTokens()], state=space.state, table=table, target=x.place, SCALE=scale, **shape
        )
        return x

    def linear(self, x: Rows, norm: str, matrices: Sequence[str]) -> Sequence[Rows]:
        widths = [self._space.regions[name].weight.shape[0] for name in matrices]
        all_of = self._tape.rows("projected", max(widths), len(matrices))
        Product(x, matrices, to_all(self._tape, len(matrices)), all_of, normalise=True).record(self._tape)
        return [
            Rows(
                Place(all_of.place.buffer, "float32", 4 * slot * all_of.stride),
                all_of.stride * len(matrices),
                width,
            )
            for slot, width in enumerate(widths)
        ]

    def attend(self, query: Rows, key: Rows, value: Rows, mixer: Attention, names: LayerNames) -> Rows:
        space, gqa_group, channels = self._space, mixer.gqa_group, max(16, span(mixer.head_dim))
        shared: Arguments = {
            "state": space.state,
            "queries": query.place,
            "key_cache": space.cache(names.key, mixer),
            "value_cache": space.cache(names.value, mixer),
            "STRIDE": query.stride,
            "GQA_GROUP": gqa_group,
            "SIZE": mixer.head_dim,
            "SPAN": channels,
        }
        angles = space.angles(mixer)
        gains = [
            space.weight(name, "float32") if mixer.qk_norm else angles
            for name in (names.query_norm, names.key_norm)
        ]
        self._tape.launch(
            "rope_and_cache",
            [PerTokens(), mixer.heads],
            keys=key.place,
            values=value.place,
            angles=angles,
            query_gains=gains[0],
            key_gains=gains[1],
            ROTARY_DIM=mixer.rotary_dim,
            EPS=self._tape.eps if mixer.qk_norm else 0.0,
            **shared,
        )
        mixed = self._tape.rows("mixed", query.width)
        block = max(16, min(64, 8192 // channels))  # To fit shared memory.
        tile, splits = (max(16, span(gqa_group)), _SPLITS) if self._tape.decoding else (block, 1)
        self._tape.launch(
            "attend",
            [PerTokens(tile, gqa_group), mixer.kv_heads, splits],
            target=mixed.place,
            parts=space.buffer("attention", (mixer.heads, _SPLITS, channels + 4)),
            counters=space.counters,
            sinks=space.weight(names.sinks, "float32") if mixer.sinks else angles,
            SINKS=mixer.sinks,
            WINDOW=mixer.window or 0,
            TARGET_STRIDE=mixed.stride,
            SCALE=float(mixer.scale),
            TILE=tile,
            BLOCK=block,
            SPLITS=splits,
            GQA_SPAN=span(gqa_group),
            **shared,
        )
        return mixed

    def convolve(
        self, x: Rows, mixer: Convolution | DeltaNet, names: LayerNames, activation: Activation
    ) -> Rows:
        space, target = self._space, self._tape.rows("convolved", x.width)
        self._tape.launch(
            "convolve",
            [-(-x.width // _CHANNELS)],
            state=space.state,
            source=x.place,
            target=target.place,
            taps=space.weight(names.taps, "float32"),
            history=space.recurrent(names.taps, (mixer.taps - 1) * x.width),
            STRIDE=x.stride,
            TARGET_STRIDE=target.stride,
            WIDTH=x.width,
            TAPS=mixer.taps,
            TILE=1 if self._tape.decoding else 16,
            BLOCK=_CHANNELS,
            ACTIVATION=activation,
        )
        return target

    def delta_rule(self, qkv: Rows, beta_decay: Rows, mixer: DeltaNet, names: LayerNames) -> Rows:
        space, mixed = self._space, self._tape.rows("mixed", mixer.heads * mixer.value_dim)
        strip = min(span(mixer.value_dim), 4096 // span(mixer.key_dim))
        self._tape.launch(
            "delta_rule",
            [mixer.heads, -(-mixer.value_dim // strip)],
            state=space.state,
            qkv=qkv.place,
            beta_decay=beta_decay.place,
            target=mixed.place,
            decay=space.weight(names.decay, "float32"),
            memories=space.recurrent(names.qkv, mixed.width * mixer.key_dim),
            STRIDE=qkv.stride,
            BETA_DECAY_STRIDE=beta_decay.stride,
            TARGET_STRIDE=mixed.stride,
            KEY_HEADS=mixer.key_heads,
            HEADS=mixer.heads,
            KEY_DIM=mixer.key_dim,
            KEY_SPAN=span(mixer.key_dim),
            VALUE_DIM=mixer.value_dim,
            STRIP=strip,
            EPS=UNIT_EPS,
        )
        return mixed

    def normalise(self, x: Rows, gain: str) -> Rows:
        gains, (run,) = self._space.weight(gain, "float32"), self._space.regions[gain].weight.shape
        shape: Arguments = {"STRIDE": x.stride, "RUN": run, "SPAN": span(run), "EPS": self._tape.eps}
        self._tape.launch("normalise", [PerTokens(), x.width // run], rows=x.place, gains=gains, **shape)
        return x

    def gate(self, x: Rows, by: Rows, activation: Activation) -> Rows:
        shape: Arguments = {"STRIDE": x.stride, "BY_STRIDE": by.stride, "WIDTH": x.width, "BLOCK": 512}
        self._tape.launch(
            "gate",
            [PerTokens(), -(-x.width // 512)],
            rows=x.place,
            by=by.place,
            ACTIVATION=activation,
            **shape,
        )
        return x

    def add_linear(self, residual: Rows, x: Rows, matrix: str) -> Rows:
        Product(x, [matrix], to_all(self._tape, 1), residual, add=True).record(self._tape)
        return residual

    def route(self, x: Rows, mlp: Mlp, names: LayerNames) -> Routing:
        router = mlp.router
        assert router
        rows = mlp.routed + router.shared_gate
        space, at_once = self._space, max(1, 8192 // span(max(x.width, 256)))
        choices, gates = space.choices(names, mlp), space.buffer("gates", (CHUNK, mlp.active))
        self._tape.launch(
            "route",
            [PerTokens(), -(-rows // at_once)],
            source=x.place,
            router=space.weight(names.router, "float16"),
            scores=space.buffer("scores", (CHUNK, rows)),
            biases=space.weight(bias_of(names.router), "float32") if router.bias else gates,
            counters=space.counters,
            choices=choices,
            gates=gates,
            WIDTH=x.width,
            SPAN=span(x.width),
            STRIDE=x.stride,
            EPS=self._tape.eps,
            ROUTED=mlp.routed,
            ROUTED_SPAN=span(mlp.routed),
            AT_ONCE=at_once,
            TOP_K=router.top_k,
            SIGMOID=router.score == "sigmoid",
            LOGIT_BIAS=router.bias == "logit",
            SELECTION_BIAS=router.bias == "selection",
            RENORMALISE=router.renormalise,
            SUM_EPS=float(router.eps),
            SCALE=float(router.scale),
            SHARED=router.shared,
            SHARED_GATE=int(router.shared_gate),
        )
        return Routing(choices, gates, mlp.active)

    def add_experts(self, x: Rows, routing: Routing | None, mlp: Mlp, names: LayerNames) -> Rows:
        routing, experts = routing or to_all(self._tape, 1), range(mlp.experts)
        up_at = round_up(mlp.width, ROW_MULTIPLE)
        hidden = self._tape.rows("hidden", 2 * up_at, routing.each)
        gate_ups, downs = ([name(expert) for expert in experts] for name in (names.gate_up, names.down))
        Product(x, gate_ups, routing, hidden, normalise=True).record(self._tape)
        Product(hidden, downs, routing, x, up_at=up_at, activation=mlp.activation, add=True).record(
            self._tape
        )
        return x

    def logits(self, x: Rows) -> Rows:
        return head.logits(self._tape, x)
