"""The decoder's operations as a list of launches over fixed buffers: one for a token, one for a prompt."""

from __future__ import annotations

from collections.abc import Sequence

from moeedge.backends.cuda import head
from moeedge.backends.cuda.layout import ROW_MULTIPLE
from moeedge.backends.cuda.plan import PerTokens, Place
from moeedge.backends.cuda.products import Product, Routing, to_all
from moeedge.backends.cuda.tape import Arguments, Rows, Tape, span
from moeedge.backends.cuda.workspace import CHUNK
from moeedge.model.spec import EMBEDDING, Attention, Bank, LayerNames
from moeedge.store.weights import round_up

_SPLITS = 32  # Of the context, while decoding.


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
        space, sharing, channels = self._space, mixer.sharing, max(16, span(mixer.head_dim))
        shared: Arguments = {
            "state": space.state,
            "queries": query.place,
            "key_cache": space.cache(names.key, mixer),
            "value_cache": space.cache(names.value, mixer),
            "STRIDE": query.stride,
            "SHARING": sharing,
            "SIZE": mixer.head_dim,
            "SPAN": channels,
        }
        angles = space.angles(mixer)
        gains = [
            space.weight(name, "float32") if mixer.qk_norm else angles
            for name in (names.query_norm, names.key_norm)
        ]
        biases = [space.weight(name, "float32") if mixer.bias else angles for name in names.biases]
        self._tape.launch(
            "remember",
            [PerTokens(), mixer.heads],
            keys=key.place,
            values=value.place,
            angles=angles,
            query_gains=gains[0],
            key_gains=gains[1],
            query_biases=biases[0],
            key_biases=biases[1],
            value_biases=biases[2],
            BIAS=mixer.bias,
            EPS=self._tape.eps if mixer.qk_norm else 0.0,
            **shared,
        )
        mixed = self._tape.rows("mixed", query.width)
        block = max(16, min(64, 8192 // channels))  # To fit shared memory.
        tile, splits = (max(16, span(sharing)), _SPLITS) if self._tape.decoding else (block, 1)
        self._tape.launch(
            "attend",
            [PerTokens(tile, sharing), mixer.kv_heads, splits],
            target=mixed.place,
            parts=space.buffer("attention", (mixer.heads, _SPLITS, channels + 4)),
            counters=space.counters,
            TARGET_STRIDE=mixed.stride,
            SCALE=float(mixer.scale),
            TILE=tile,
            BLOCK=block,
            SPLITS=splits,
            **shared,
        )
        return mixed

    def add_linear(self, residual: Rows, x: Rows, matrix: str) -> Rows:
        Product(x, [matrix], to_all(self._tape, 1), residual, add=True).record(self._tape)
        return residual

    def route(self, x: Rows, bank: Bank, names: LayerNames) -> Routing:
        assert bank.router
        space, at_once = self._space, max(1, 8192 // span(max(x.width, 256)))
        choices, gates = space.choices(names, bank), space.buffer("gates", (CHUNK, bank.active))
        self._tape.launch(
            "route",
            [PerTokens(), -(-bank.experts // at_once)],
            source=x.place,
            router=space.weight(names.router, "float16"),
            scores=space.buffer("scores", (CHUNK, bank.experts)),
            counters=space.counters,
            choices=choices,
            gates=gates,
            WIDTH=x.width,
            SPAN=span(x.width),
            STRIDE=x.stride,
            EPS=self._tape.eps,
            EXPERTS=bank.experts,
            EXPERT_SPAN=span(bank.experts),
            AT_ONCE=at_once,
            EACH=bank.active,
            RENORMALISE=bank.router.renormalise,
        )
        return Routing(choices, gates, bank.active)

    def add_experts(self, x: Rows, routing: Routing | None, bank: Bank, names: LayerNames) -> Rows:
        routing, experts = routing or to_all(self._tape, 1), range(bank.experts)
        up_at = round_up(bank.width, ROW_MULTIPLE)
        hidden = self._tape.rows("hidden", 2 * up_at, routing.each)
        gate_ups, downs = ([name(expert) for expert in experts] for name in (names.gate_up, names.down))
        Product(x, gate_ups, routing, hidden, normalise=True).record(self._tape)
        Product(hidden, downs, routing, x, up_at=up_at, add=True).record(self._tape)
        return x

    def logits(self, x: Rows) -> Rows:
        return head.logits(self._tape, x)
