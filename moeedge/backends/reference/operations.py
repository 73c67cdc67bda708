"""The decoder's operations in float32 torch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import rms_norm, scaled_dot_product_attention, silu

from moeedge.model.rope import rope_table
from moeedge.model.spec import EMBEDDING, FINAL_NORM, Attention, Bank, LayerNames, Spec
from moeedge.store.weights import DRAFT_HEAD, RESCORED_ROWS

Reader = Callable[[str], Tensor]


class Routing(NamedTuple):
    experts: Tensor  # [tokens, top_k]
    gates: Tensor


class Cache:
    """One sequence's keys and values, by layer, of which the first `length` positions count."""

    def __init__(self) -> None:
        self.length = 0
        self._layers: dict[str, tuple[Tensor, Tensor]] = {}

    def extend(self, layer: str, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        keys, values = self._layers.get(layer, (key, value))
        self._layers[layer] = torch.cat([keys[: self.length], key]), torch.cat([values[: self.length], value])
        return self._layers[layer]


class Reference:
    """Runs independent sequences side by side, or one sequence after its cache."""

    def __init__(
        self,
        spec: Spec,
        read: Reader,
        sequences: Sequence[Sequence[int]],
        *,
        cache: Cache | None = None,
        two_step_head: bool = False,
    ) -> None:
        self.spec, self.read = spec, read
        self.routes: list[Tensor] = []
        self._sequences, self._cache, self._two_step_head = sequences, cache, two_step_head

    def embed(self) -> Tensor:
        tokens = [token for sequence in self._sequences for token in sequence]
        return self.read(EMBEDDING)[tokens] * self.spec.embedding_scale

    def linear(self, x: Tensor, norm: str, matrices: Sequence[str]) -> Sequence[Tensor]:
        x = self.normalise(x, norm)
        return [self.multiply(x, matrix) for matrix in matrices]

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, mixer: Attention, names: LayerNames
    ) -> Tensor:
        if mixer.bias:
            query, key, value = (
                x + self.read(b) for x, b in zip((query, key, value), names.biases, strict=True)
            )
        query, key, value = (x.unflatten(1, (-1, mixer.head_dim)) for x in (query, key, value))
        if mixer.qk_norm:
            query, key = self.normalise(query, names.query_norm), self.normalise(key, names.key_norm)
        lengths = [len(sequence) for sequence in self._sequences]
        sequences = zip(query.split(lengths), key.split(lengths), value.split(lengths), strict=True)
        return torch.cat([self._attend_one(q, k, v, mixer, names) for q, k, v in sequences]).flatten(1)

    def add_linear(self, residual: Tensor, x: Tensor, matrix: str) -> Tensor:
        return residual + self.multiply(x, matrix)

    def route(self, x: Tensor, bank: Bank, names: LayerNames) -> Routing:
        assert bank.router
        gates, experts = self.router_chances(x, names).topk(bank.router.top_k)
        self.routes.append(experts)
        return Routing(experts, gates / gates.sum(1, keepdim=True) if bank.router.renormalise else gates)

    def add_experts(self, x: Tensor, routing: Routing | None, bank: Bank, names: LayerNames) -> Tensor:
        tokens, gates = sort_by_expert(x, routing, bank)
        # One gather for all experts, as its gradient is then one scatter.
        inputs = self.normalise(x, names.bank_norm).index_select(0, torch.cat(tokens))
        total = x.clone()
        for expert, rows in enumerate(inputs.split([len(own) for own in tokens])):
            if len(rows):
                total.index_add_(
                    0, tokens[expert], self.expert(rows, gates[expert], names, expert) * gates[expert]
                )
        return total

    def logits(self, x: Tensor) -> Tensor:
        x = self.normalise(x, FINAL_NORM) * self.spec.logit_scale
        exact = x @ self.read(self.spec.head).T
        if not self._two_step_head:
            return exact
        draft = x @ self.read(DRAFT_HEAD).T
        best = draft.topk(min(RESCORED_ROWS, self.spec.vocab)).indices
        return draft.scatter_(1, best, exact.gather(1, best))

    def normalise(self, x: Tensor, gain: str) -> Tensor:
        return rms_norm(x, x.shape[-1:], self.read(gain), self.spec.norm_eps)

    def router_chances(self, x: Tensor, names: LayerNames) -> Tensor:
        return (self.normalise(x, names.bank_norm) @ self.read(names.router).T).softmax(1)

    def expert(self, x: Tensor, gate: Tensor, names: LayerNames, expert: int) -> Tensor:
        gated, up = self.multiply(x, names.gate_up(expert), gate).chunk(2, dim=1)
        return self.multiply(silu(gated) * up, names.down(expert), gate)

    def multiply(self, x: Tensor, matrix: str, gate: Tensor | None = None) -> Tensor:
        """Every quantised product passes here, where calibration watches it. `gate` is for the watcher."""
        return x @ self.read(matrix).T

    def _attend_one(
        self, query: Tensor, key: Tensor, value: Tensor, mixer: Attention, names: LayerNames
    ) -> Tensor:
        start = self._cache.length if self._cache else 0
        angles = torch.from_numpy(rope_table(mixer, start, start + len(query))).to(query.device)
        query, key = _turn(query, angles), _turn(key, angles)
        if self._cache:
            key, value = self._cache.extend(names.prefix, key, value)
        visible = torch.ones(len(query), len(key), dtype=torch.bool).tril(start) if start else None
        query, key, value = (x.transpose(0, 1)[None] for x in (query, key, value))
        mixed = scaled_dot_product_attention(
            query, key, value, visible, is_causal=not start, scale=mixer.scale, enable_gqa=True
        )
        return mixed[0].transpose(0, 1)


def sort_by_expert(x: Tensor, routing: Routing | None, bank: Bank) -> tuple[tuple[Tensor, ...], ...]:
    """Each expert's tokens, and their gates as a column."""
    experts, gates = routing or Routing(x.new_zeros(len(x), 1, dtype=torch.long), x.new_ones(len(x), 1))
    order, counts = (
        experts.flatten().argsort(stable=True),
        experts.flatten().bincount(minlength=bank.experts).tolist(),
    )
    return (order // bank.active).split(counts), gates.flatten()[order, None].split(counts)


def _turn(heads: Tensor, angles: Tensor) -> Tensor:
    cos, sin = angles[:, None].chunk(2, dim=-1)
    first, second = heads.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)
