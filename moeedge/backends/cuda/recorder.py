"""The decoder's operations as a list of launches over fixed buffers: one for a token, one for a prompt."""

from __future__ import annotations

from collections.abc import Sequence

from moeedge.backends.cuda import head
from moeedge.backends.cuda.plan import PerTokens, Place
from moeedge.backends.cuda.products import Product, Routing, to_all
from moeedge.backends.cuda.tape import Arguments, Rows, Tape, span
from moeedge.backends.cuda.workspace import CHUNK
from moeedge.model.decoder import Activation
from moeedge.model.spec import EMBEDDING, UNIT_EPS, Attention, Convolution, DeltaNet, LayerNames, Mlp, bias_of
from moeedge.store.weights import GROUP, round_up

_SPLITS = 32  # Decoding divides the context into this many parts, at most.
_CHANNELS = 128  # The channels in a program of `convolve`.


class Recorder:
    """The gains of the norms are not applied here, because they are already folded into the weights."""

    def __init__(self, tape: Tape) -> None:
        self._tape, self._space = tape, tape.space

    def embed(self) -> Rows:
        space, spec = self._space, self._space.spec
        x = self._tape.rows("residual", spec.hidden)
        table = space.weight(EMBEDDING, "int8")
        shape: Arguments = {"VOCAB": spec.vocab, "WIDTH": x.width, "SCALE": float(spec.embedding_scale)}
        self._tape.launch("embed", [PerTokens()], state=space.state, table=table, target=x, **shape)
        return x

    def linear(self, x: Rows, norm: str, matrices: Sequence[str]) -> Sequence[Rows]:
        widths = [self._space.regions[name].weight.shape[0] for name in matrices]
        all_of = self._tape.rows("projected", max(widths), len(matrices))
        Product(x, matrices, to_all(self._tape, len(matrices)), all_of, normalise=True).record(self._tape)
        buffer, stride = all_of.place.buffer, all_of.stride
        return [
            Rows(Place(buffer, "float32", 4 * slot * stride), stride * len(matrices), width)
            for slot, width in enumerate(widths)
        ]

    def attend(self, query: Rows, key: Rows, value: Rows, mixer: Attention, names: LayerNames) -> Rows:
        tape, space = self._tape, self._space
        angles = space.angles(mixer)

        def weight_if(used: bool, name: str) -> Place:
            return space.weight(name, "float32") if used else angles  # A kernel ignores an unused pointer.

        caching: Arguments = {
            "state": space.state,
            "queries": query.place,
            "keys": key.place,
            "values": value.place,
            "angles": angles,
            "query_gains": weight_if(mixer.qk_norm, names.query_norm),
            "key_gains": weight_if(mixer.qk_norm, names.key_norm),
            "key_cache": space.sequence_state(names.key_cache),
            "value_cache": space.sequence_state(names.value_cache),
            "STRIDE": query.stride,
            "GQA_GROUP": mixer.gqa_group,
            "HEAD_DIM": mixer.head_dim,
            "EPS": tape.eps if mixer.qk_norm else 0.0,
            "ROTARY_DIM": mixer.rotary_dim,
        }
        if not tape.decoding:
            tape.launch("rope_and_cache", [PerTokens(), mixer.kv_heads], **caching)
        mixed = tape.rows("mixed", query.width)
        channels = max(16, span(mixer.head_dim))
        block = min(64, 8192 // channels)  # More positions would not fit in shared memory.
        tile = max(16, span(mixer.gqa_group + 1)) if tape.decoding else block
        splits = _SPLITS if tape.decoding else 1
        tape.launch(
            "attend",
            [PerTokens(tile, mixer.gqa_group), mixer.kv_heads, splits],
            target=mixed,
            parts=space.buffer("attention", (mixer.heads, _SPLITS, channels + 4)),
            counters=space.counters,
            sinks=weight_if(mixer.sinks, names.sinks),
            SINKS=mixer.sinks,
            WINDOW=mixer.window or 0,
            SCALE=float(mixer.scale),
            TILE=tile,
            BLOCK=128 if tape.spread and tile * channels <= 2048 else block,
            SPLITS=splits,
            **caching,
        )
        return mixed

    def convolve(
        self, x: Rows, mixer: Convolution | DeltaNet, names: LayerNames, activation: Activation
    ) -> Rows:
        target = self._tape.rows("convolved", x.width)
        self._tape.launch(
            "convolve",
            [-(-x.width // _CHANNELS)],
            state=self._space.state,
            source=x,
            target=target,
            taps=self._space.weight(names.taps, "float32"),
            history=self._space.sequence_state(names.conv_state),
            WIDTH=x.width,
            TAPS=mixer.taps,
            TILE=1 if self._tape.decoding else 16,
            BLOCK=_CHANNELS,
            ACTIVATION=activation,
        )
        return target

    def delta_rule(self, qkv: Rows, beta_decay: Rows, mixer: DeltaNet, names: LayerNames) -> Rows:
        mixed = self._tape.rows("mixed", mixer.heads * mixer.value_dim)
        strip = min(span(mixer.value_dim), 4096 // span(mixer.key_dim))
        self._tape.launch(
            "delta_rule",
            [mixer.heads, -(-mixer.value_dim // strip)],
            state=self._space.state,
            qkv=qkv,
            beta_decay=beta_decay,
            target=mixed,
            decay=self._space.weight(names.decay, "float32"),
            states=self._space.sequence_state(names.recurrent_state),
            KEY_HEADS=mixer.key_heads,
            HEADS=mixer.heads,
            KEY_DIM=mixer.key_dim,
            VALUE_DIM=mixer.value_dim,
            STRIP=strip,
            EPS=UNIT_EPS,
        )
        return mixed

    def normalise(self, x: Rows, gain: str) -> Rows:
        (width,) = self._space.regions[gain].weight.shape
        gains = self._space.weight(gain, "float32")
        grid = PerTokens(), x.width // width
        self._tape.launch("normalise", grid, rows=x, gains=gains, WIDTH=width, EPS=self._tape.eps)
        return x

    def gate(self, x: Rows, by: Rows, activation: Activation) -> Rows:
        grid = PerTokens(), -(-x.width // 512)
        self._tape.launch("gate", grid, rows=x, by=by, WIDTH=x.width, BLOCK=512, ACTIVATION=activation)
        return x

    def add_linear(self, residual: Rows, x: Rows, matrix: str) -> Rows:
        Product(x, [matrix], to_all(self._tape, 1), residual, add=True).record(self._tape)
        return residual

    def route(self, x: Rows, mlp: Mlp, names: LayerNames) -> Routing:
        router, space = mlp.router, self._space
        assert router
        rows = mlp.routed + router.shared_gate
        row_span = span(max(x.width, 256))
        # A small router fits in one program, which then needs no join.
        alone = self._tape.spread and span(rows) * row_span <= 32768
        at_once = span(rows) if alone else max(1, 8192 // row_span)
        choices = space.choices(names, mlp)
        gates = space.buffer("gates", (CHUNK, mlp.active))
        self._tape.launch(
            "route",
            [PerTokens(), -(-rows // at_once)],
            source=x,
            router=space.weight(names.router, "float16"),
            scores=space.buffer("scores", (CHUNK, rows)),
            biases=space.weight(bias_of(names.router), "float32") if router.bias else gates,
            counters=space.counters,
            choices=choices,
            gates=gates,
            WIDTH=x.width,
            EPS=self._tape.eps,
            ROUTED=mlp.routed,
            AT_ONCE=at_once,
            WARPS=8 if alone else 4,
            TOP_K=router.top_k,
            SCORE=router.score,
            BIAS=router.bias or "",
            RENORMALISE=router.renormalise,
            SUM_EPS=float(router.eps),
            SCALE=float(router.scale),
            SHARED=router.shared,
            SHARED_GATE=int(router.shared_gate),
        )
        return Routing(choices, gates, mlp.active)

    def add_experts(self, x: Rows, routing: Routing | None, mlp: Mlp, names: LayerNames) -> Rows:
        tape, experts = self._tape, range(mlp.experts)
        routing = routing or to_all(tape, 1)
        hidden = tape.rows("hidden", 2 * round_up(mlp.width, GROUP), routing.each)
        Product(x, list(map(names.gate_up, experts)), routing, hidden, normalise=True).record(tape)
        downs = list(map(names.down, experts))
        Product(hidden, downs, routing, x, activation=mlp.activation, add=True).record(tape)
        return x

    def logits(self, x: Rows) -> Rows:
        return head.logits(self._tape, x)
