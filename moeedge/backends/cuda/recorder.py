"""The decoder's operations as a list of launches over fixed buffers: one for a token, one for a prompt."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from moeedge.backends.cuda.layout import ROW_MULTIPLE
from moeedge.backends.cuda.plan import Constant, Kernel, Launch, PerTokens, Place
from moeedge.backends.cuda.state import SHORTLIST_SHIFTS, Bound
from moeedge.backends.cuda.workspace import CHUNK, Workspace
from moeedge.model.spec import EMBEDDING, FINAL_NORM, Attention, Bank, LayerNames
from moeedge.store.weights import DRAFT_HEAD, round_up

_SPLITS = 32  # Of the context, while decoding.
_TOKEN_TILE, _LOGIT_BLOCK, _RESCORE_BLOCK = 64, 1024, 256


class Rows(NamedTuple):
    place: Place
    stride: int
    width: int


class Routing(NamedTuple):
    choices: Place
    gates: Place
    each: int


def _span(count: int) -> int:
    """Triton's blocks are powers of two."""
    return 1 << (count - 1).bit_length()


class Recorder:
    """Norms' gains are already in the weights."""

    def __init__(self, space: Workspace, *, decoding: bool) -> None:
        self._space, self._spec, self._decoding = space, space.spec, decoding
        self._launches: list[Launch] = []
        self._eps = max(float(self._spec.norm_eps), 1e-37)

    def take_launches(self) -> list[Launch]:
        launches, self._launches = self._launches, []
        return launches

    def embed(self) -> Rows:
        x, space = self.rows("residual", self._spec.hidden), self._space
        table, scale = space.weight(EMBEDDING, "int8"), float(self._spec.embedding_scale)
        shape = {"VOCAB": self._spec.vocab, "WIDTH": x.width, "SPAN": _span(x.width), "STRIDE": x.stride}
        self._launch(
            "embed", [PerTokens()], state=space.state, table=table, target=x.place, SCALE=scale, **shape
        )
        return x

    def linear(self, x: Rows, norm: str, matrices: Sequence[str]) -> Sequence[Rows]:
        widths = [self._space.regions[name].weight.shape[0] for name in matrices]
        all_of = self.rows("projected", max(widths), len(matrices))
        self._multiply(x, matrices, self._to_all(len(matrices)), all_of, eps=self._eps)
        return [
            Rows(
                Place(all_of.place.buffer, "float32", 4 * slot * all_of.stride),
                all_of.stride * len(matrices),
                width,
            )
            for slot, width in enumerate(widths)
        ]

    def attend(self, query: Rows, key: Rows, value: Rows, mixer: Attention, names: LayerNames) -> Rows:
        space, sharing, span = self._space, mixer.heads // mixer.kv_heads, max(16, _span(mixer.head_dim))
        shared: dict[str, Place | Constant] = {
            "state": space.state,
            "queries": query.place,
            "key_cache": space.cache(names.key, mixer),
            "value_cache": space.cache(names.value, mixer),
            "STRIDE": query.stride,
            "SHARING": sharing,
            "SIZE": mixer.head_dim,
            "SPAN": span,
        }
        angles = space.angles(mixer)
        gains = [
            space.weight(name, "float32") if mixer.qk_norm else angles
            for name in (names.query_norm, names.key_norm)
        ]
        self._launch(
            "remember",
            [PerTokens(), mixer.heads],
            keys=key.place,
            values=value.place,
            angles=angles,
            query_gains=gains[0],
            key_gains=gains[1],
            EPS=self._eps if mixer.qk_norm else 0.0,
            **shared,
        )
        mixed, block = (
            self.rows("mixed", query.width),
            max(16, min(64, 8192 // span)),
        )  # To fit shared memory.
        tile, splits = (max(16, _span(sharing)), _SPLITS) if self._decoding else (block, 1)
        self._launch(
            "attend",
            [PerTokens(tile, sharing), mixer.kv_heads, splits],
            target=mixed.place,
            parts=space.buffer("attention", (mixer.heads, _SPLITS, span + 4)),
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
        self._multiply(x, [matrix], self._to_all(1), residual, add=True)
        return residual

    def route(self, x: Rows, bank: Bank, names: LayerNames) -> Routing:
        assert bank.router
        space, at_once = self._space, max(1, 8192 // _span(max(x.width, 256)))
        choices, gates = space.choices(names, bank), space.buffer("gates", (CHUNK, bank.active))
        self._launch(
            "route",
            [PerTokens(), -(-bank.experts // at_once)],
            source=x.place,
            router=space.weight(names.router, "float16"),
            scores=space.buffer("scores", (CHUNK, bank.experts)),
            counters=space.counters,
            choices=choices,
            gates=gates,
            WIDTH=x.width,
            SPAN=_span(x.width),
            STRIDE=x.stride,
            EPS=self._eps,
            EXPERTS=bank.experts,
            EXPERT_SPAN=_span(bank.experts),
            AT_ONCE=at_once,
            EACH=bank.active,
            RENORMALISE=bank.router.renormalise,
        )
        return Routing(choices, gates, bank.active)

    def add_experts(self, x: Rows, routing: Routing | None, bank: Bank, names: LayerNames) -> Rows:
        routing, experts = routing or self._to_all(1), range(bank.experts)
        up_at = round_up(bank.width, ROW_MULTIPLE)
        hidden = self.rows("hidden", 2 * up_at, routing.each)
        self._multiply(x, [names.gate_up(expert) for expert in experts], routing, hidden, eps=self._eps)
        self._multiply(hidden, [names.down(expert) for expert in experts], routing, x, up_at=up_at, add=True)
        return x

    def logits(self, x: Rows) -> Rows:
        """For the one row that the state names."""
        assert self._decoding
        space, vocab = self._space, self._spec.vocab
        logits = Rows(space.logits, round_up(vocab, ROW_MULTIPLE), vocab)
        self._multiply(x, [DRAFT_HEAD], self._to_all(1), logits, eps=self._eps)
        self.narrow(Bound.SHORTLIST, SHORTLIST_SHIFTS)
        programs = -(-vocab // _RESCORE_BLOCK)
        self._launch(
            "rescore",
            [programs],
            table=space.weight(self._spec.head, "int8"),
            source=x.place,
            gains=space.weight(FINAL_NORM, "float32"),
            seen=space.seen,
            WIDTH=x.width,
            SPAN=_span(x.width),
            STRIDE=x.stride,
            EPS=self._eps,
            BLOCK=_RESCORE_BLOCK,
            PROGRAM_SPAN=_span(programs),
            **self._over_logits(),
        )
        return logits

    def draw(self) -> None:
        space, programs = self._space, -(-self._spec.vocab // _LOGIT_BLOCK)
        shape = {"BLOCK": _LOGIT_BLOCK, "PROGRAM_SPAN": _span(programs)}
        self._launch("draw", [programs], seen=space.seen, chosen=space.chosen, **shape, **self._over_logits())

    def rows(self, purpose: str, width: int, each: int = 1) -> Rows:
        stride = round_up(width, ROW_MULTIPLE)
        return Rows(self._space.buffer(purpose, (CHUNK * each, stride)), stride, width)

    def _multiply(
        self,
        x: Rows,
        names: Sequence[str],
        routing: Routing,
        target: Rows,
        *,
        eps: float = 0.0,
        up_at: int = 0,
        add: bool = False,
    ) -> None:
        space, each, region = self._space, routing.each, self._space.regions[names[0]]
        inputs, span, blocks = region.columns, _span(region.columns), target.stride // ROW_MULTIPLE
        bank: dict[str, Place | Constant] = {
            "weights": space.file_of(names[0]),
            "bank": space.bank(names),
            "INPUTS": inputs,
        }
        reading: dict[str, Place | Constant] = bank | {
            "choices": routing.choices,
            "source": x.place,
            "SOURCE_STRIDE": x.stride,
            "EACH": each,
        }
        reading |= {"WIDTH": region.weight.shape[1], "SPAN": span, "EPS": eps, "UP_AT": up_at}
        parts = self.rows("parts", target.width, each) if add else target
        if self._decoding:
            chunks = min(
                32, (inputs & -inputs) // 32
            )  # Of 32 inputs, side by side. The rest of a block is rows.
            self._launch(
                "matvec",
                [blocks * chunks // 8, each],
                state=space.state,
                gates=routing.gates,
                target=target.place,
                parts=parts.place,
                counters=space.counters,
                staging=space.buffer("staging", (each, span + span // 8)),
                STRIDE=target.stride,
                ADD=add,
                CHUNKS=chunks,
                **reading,
            )
            return

        prepared: dict[str, Place | Constant] = {
            "inputs": space.buffer("inputs", (CHUNK * each, inputs), "float16"),
            "peaks": space.buffer("peaks", (CHUNK * each,)),
        }
        groups: dict[str, Place | Constant] = {
            "members": space.buffer("members", (len(names), CHUNK), "int32"),
            "counts": space.buffer("counts", (len(names),), "int32"),
            "MOST": CHUNK,
        }
        self._launch("prepare", [PerTokens(), each], **prepared, **reading)
        if not up_at:  # An expert's second matrix has the groups of its first.
            self._launch(
                "group", [len(names)], state=space.state, choices=routing.choices, EACH=each, **groups
            )
        shape: dict[str, Place | Constant] = {"STRIDE": target.stride, "ROWS": ROW_MULTIPLE}
        axes = PerTokens(_TOKEN_TILE), blocks, len(names)
        self._launch(
            "matmul", axes, target=parts.place, TILE=_TOKEN_TILE, **bank, **prepared, **groups, **shape
        )
        if add:
            self._launch(
                "combine",
                [PerTokens(), blocks],
                parts=parts.place,
                gates=routing.gates,
                target=target.place,
                EACH=each,
                **shape,
            )

    def _to_all(self, matrices: int) -> Routing:
        choices = self._space.constant(
            f"all of {matrices}", np.tile(np.arange(matrices, dtype=np.int32), CHUNK)
        )
        return Routing(choices, self._space.constant("ones", np.ones(CHUNK, np.float32)), matrices)

    def narrow(self, bound: Bound, shifts: Sequence[int]) -> None:
        programs = -(-self._spec.vocab // _LOGIT_BLOCK)
        for shift in shifts:
            self._launch(
                "narrow",
                [programs],
                shift=shift,
                BLOCK=_LOGIT_BLOCK,
                BOUND=bound.value,
                **self._over_logits(),
            )

    def _over_logits(self) -> dict[str, Place | Constant]:
        space, vocab = self._space, self._spec.vocab
        return {
            "state": space.state,
            "logits": space.logits,
            "bounds": space.buffer("bounds", (len(Bound),), "int32"),
            "parts": space.buffer("logit parts", (-(-vocab // _LOGIT_BLOCK), 32)),
            "counters": space.counters,
            "VOCAB": vocab,
        }

    def _launch(self, function: str, axes: Sequence[int | PerTokens], **given: Place | Constant) -> None:
        """As in the kernels, constants have upper-case names."""
        constants = {
            name: value for name, value in given.items() if name.isupper() and not isinstance(value, Place)
        }
        arguments = {
            name: value for name, value in given.items() if name.islower() and not isinstance(value, float)
        }
        types = tuple(
            (name, each.dtype if isinstance(each, Place) else "scalar") for name, each in arguments.items()
        )
        kernel = Kernel(function, types, tuple(sorted(constants.items())))
        self._space.kernels[kernel.key] = kernel
        self._launches.append(Launch(kernel.key, tuple(axes), arguments))
