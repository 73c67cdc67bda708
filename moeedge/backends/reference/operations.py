"""The decoder's operations in float32 torch."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad, rms_norm, scaled_dot_product_attention, silu, softplus

from moeedge import backends
from moeedge.backends.reference.recurrence import scan
from moeedge.model.mixers import UNIT_EPS, Attention, Convolution, DeltaNet, Mamba2, Recurrence
from moeedge.model.names import EMBEDDING, FINAL_NORM, LayerNames, bias_of
from moeedge.model.operations import Activation
from moeedge.model.rope import rope_table
from moeedge.model.spec import SILU, Glu, Mlp, Router, Spec
from moeedge.store.head import COARSE_HEAD, shortlist

Reader = Callable[[str], Tensor]

_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "linear": lambda x: x,
    "sigmoid": torch.sigmoid,
    "silu": silu,
}


class Routing(NamedTuple):
    experts: Tensor  # [tokens, active]
    gates: Tensor


class Reference:
    """Runs independent sequences side by side from their start, or one sequence on from its state."""

    observer: backends.Observer | None = None
    state: Mapping[str, Tensor] | None = None  # It is updated in place.
    position = 0

    def __init__(
        self, spec: Spec, read: Reader, sequences: Sequence[Sequence[int]], *, rescored_rows: int = 0
    ) -> None:
        """With `rescored_rows`, the logits outside a shortlist of that size come from the coarse head."""
        self.spec = spec
        self.read = read
        self.routes: list[Tensor] = []
        self._biased = _biased_matrices(spec)
        self._sequences = sequences
        self._rescored_rows = rescored_rows

    def embed(self) -> Tensor:
        tokens = [token for sequence in self._sequences for token in sequence]
        return self._observed(self.read(EMBEDDING)[tokens] * self.spec.embedding_scale)

    def linear(self, x: Tensor, norm: str, matrices: Sequence[str]) -> Sequence[Tensor]:
        x = self.normalise(x, norm)
        return [self._project(x, matrix) for matrix in matrices]

    def per_head(self, x: Tensor, matrices: Sequence[str]) -> Tensor:
        return torch.cat(list(map(self._project, x.chunk(len(matrices), 1), matrices)), 1)

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mixer: Attention,
        names: LayerNames,
        latent: Tensor | None,
    ) -> Tensor:
        query = query.unflatten(1, (mixer.heads, -1))
        key, value = (x.unflatten(1, (mixer.kv_heads, -1)) for x in (key, value))
        if mixer.qk_norm:
            query, key = self.normalise(query, names.query_norm), self.normalise(key, names.key_norm)
        if latent is not None:
            query = torch.cat([query, latent.unflatten(1, (mixer.heads, -1))], 2)
        sequences = self._by_sequence(query, key, value)
        return torch.cat([self._attend_one(q, k, v, mixer, names) for q, k, v in sequences]).flatten(1)

    def convolve(
        self, x: Tensor, mixer: Convolution | Recurrence, names: LayerNames, activation: Activation
    ) -> Tensor:
        taps = self.read(names.taps).view(mixer.taps, -1)
        results = []
        for (rows,) in self._by_sequence(x):
            run = torch.cat([self._load(names.conv_state, torch.zeros_like(taps[1:])), rows])
            self._store(names.conv_state, run[len(rows) :])
            results.append(
                torch.stack([run[at : at + len(rows)] * tap for at, tap in enumerate(taps)]).sum(0)
            )
        bias = self.read(names.conv_bias) if isinstance(mixer, Mamba2) else 0
        return _ACTIVATIONS[activation](torch.cat(results) + bias)

    def scan(self, qkv: Tensor, rates: Tensor, mixer: Recurrence, names: LayerNames) -> Tensor:
        keys, is_delta_rule = mixer.key_heads * mixer.key_dim, isinstance(mixer, DeltaNet)
        both = qkv[:, : 2 * keys].unflatten(1, (-1, mixer.key_dim))
        if is_delta_rule:
            both = both * (both.square().sum(2, keepdim=True) + UNIT_EPS).rsqrt()
        query, key = both.repeat_interleave(mixer.heads // mixer.key_heads, 1).chunk(2, 1)
        value = qkv[:, 2 * keys :].unflatten(1, (mixer.heads, -1))
        factor, bias, *skip = self.read(names.decay).split(mixer.heads)
        beta = time_step = softplus(rates[:, -mixer.heads :] + bias)
        if is_delta_rule:
            query, beta = query * mixer.key_dim**-0.5, rates[:, : mixer.heads].sigmoid()
        results = []
        for parts in self._by_sequence(query, key, value, beta, factor * time_step):
            q, k, v, b, d = (part.transpose(0, 1) for part in parts)
            state = self._load(
                names.recurrent_state, qkv.new_zeros(mixer.heads, mixer.key_dim, mixer.value_dim)
            )
            mixed, state = scan(q, k, v, b[..., None], d[..., None], state, is_delta_rule)
            self._store(names.recurrent_state, state)
            results.append(mixed.transpose(0, 1))
        return (torch.cat(results) + (skip[0][:, None] * value if skip else 0)).flatten(1)

    def gate(self, x: Tensor, by: Tensor, activation: Activation) -> Tensor:
        return x * _ACTIVATIONS[activation](by)

    def add_linear(self, residual: Tensor | None, x: Tensor, matrix: str) -> Tensor:
        product = self._project(x, matrix)
        return product if residual is None else self._observed(residual + product)

    def add_normalised(
        self, residual: Tensor, branches: Sequence[Tensor], gain: str, scale: str | None
    ) -> Tensor:
        total = residual + self.normalise(sum(branches[1:], branches[0]), gain)
        return self._observed(total * self.read(scale) if scale else total)

    def route(self, x: Tensor, mlp: Mlp, names: LayerNames) -> Routing:
        router = mlp.router
        assert router
        scores, shared_gate = self.router_scores(x, mlp, names)
        keys = scores + self.read(bias_of(names.router)) if router.bias == "selection" else scores
        experts = self.choose(keys, router)
        gates = scores.gather(1, experts)
        if router.renormalise:
            gates = gates / (gates.sum(1, keepdim=True) + router.eps)
        self.routes.append(experts)
        shared = torch.arange(mlp.routed, mlp.experts, device=x.device).expand(len(x), -1)
        experts = torch.cat([experts, shared], 1)
        gates = torch.cat([gates * router.scale, shared_gate.expand(shared.shape)], 1)
        if not self.observer:
            return Routing(experts, gates)
        given = self.observer.route(backends.Routing(experts.numpy(), gates.numpy()))
        return Routing(torch.tensor(given.experts).long(), torch.tensor(given.gates))

    def choose(self, keys: Tensor, router: Router) -> Tensor:
        if groups := router.groups:
            grouped = keys.unflatten(1, (groups.count, -1))
            kept = grouped.topk(groups.summed).values.sum(2).topk(groups.kept).indices
            mask = torch.full_like(grouped[..., 0], -torch.inf).scatter(1, kept, 0)
            keys = (grouped + mask[..., None]).flatten(1)
        return keys.topk(router.top_k).indices

    def add_experts(
        self, residual: Tensor | None, x: Tensor, routing: Routing | None, mlp: Mlp, names: LayerNames
    ) -> Tensor:
        tokens, gates = sort_by_expert(x, routing, mlp)
        # One gather for all experts, as its gradient is then one scatter.
        inputs = self.normalise(x, names.mlp_norm).index_select(0, torch.cat(tokens))
        total = torch.zeros_like(x) if residual is None else residual.clone()
        for expert, rows in enumerate(inputs.split([len(own) for own in tokens])):
            if len(rows):
                total.index_add_(
                    0, tokens[expert], self.expert(rows, gates[expert], names, expert) * gates[expert]
                )
        return total if residual is None else self._observed(total)

    def logits(self, x: Tensor) -> Tensor:
        x = self.normalise(x, FINAL_NORM) * self.spec.logit_scale
        logits = x @ self.read(self.spec.head).T
        if self._rescored_rows:
            coarse = x @ self.read(COARSE_HEAD).T
            logits = logits.where(torch.from_numpy(shortlist(coarse.numpy(), self._rescored_rows)), coarse)
        return self.soft_cap(logits)

    def soft_cap(self, logits: Tensor) -> Tensor:
        return (logits / cap).tanh() * cap if (cap := self.spec.logit_cap) else logits

    def normalise(self, x: Tensor, gain: str, groups: int = 1) -> Tensor:
        gains = self.read(gain).view(groups, -1)
        runs = x.unflatten(-1, (-1, *gains.shape))
        return (rms_norm(runs, gains.shape[1:], None, self.spec.norm_eps) * gains).flatten(-3)

    def router_scores(self, x: Tensor, mlp: Mlp, names: LayerNames) -> tuple[Tensor, Tensor]:
        """Returns the scores of the routed experts, and the gate of the shared ones."""
        assert mlp.router
        logits = self.normalise(x, mlp.router.norm(names)) @ self.read(names.router).T
        shared_gate = logits[:, -1:].sigmoid() if mlp.router.shared_gate else x.new_ones(1)
        logits = logits[:, : mlp.routed]
        if mlp.router.bias == "logit":
            logits = logits + self.read(bias_of(names.router))
        return logits.softmax(1) if mlp.router.score == "softmax" else logits.sigmoid(), shared_gate

    def expert(self, x: Tensor, gate: Tensor, names: LayerNames, expert: int) -> Tensor:
        hidden = self._project(x, names.gate_up(expert), gate)
        hidden = _activate_expert(hidden, self.spec.layers[names.index].mlp.activation)
        return self._project(hidden, names.down(expert), gate)

    def multiply(self, x: Tensor, matrix: str, gate: Tensor | None = None) -> Tensor:
        """Every quantised product passes here, where calibration watches it. `gate` is for the watcher."""
        return x @ self.read(matrix).T

    def _observed(self, residual: Tensor) -> Tensor:
        if self.observer:
            self.observer.residual(residual.numpy())
        return residual

    def _project(self, x: Tensor, matrix: str, gate: Tensor | None = None) -> Tensor:
        product = self.multiply(x, matrix, gate)
        return product + self.read(bias_of(matrix)) if matrix in self._biased else product

    def _by_sequence(self, *rows: Tensor) -> Iterator[tuple[Tensor, ...]]:
        lengths = [len(sequence) for sequence in self._sequences]
        return zip(*(each.split(lengths) for each in rows), strict=True)

    def _load(self, name: str, initial: Tensor) -> Tensor:
        return self.state[name] if self.state else initial

    def _store(self, name: str, value: Tensor) -> None:
        if self.state:
            self.state[name].copy_(value)

    def _attend_one(
        self, query: Tensor, key: Tensor, value: Tensor, mixer: Attention, names: LayerNames
    ) -> Tensor:
        start, stop = self.position, self.position + len(query)
        angles = torch.from_numpy(rope_table(mixer, start, stop)).to(query.device)
        query, key = _apply_rope(query, angles), _apply_rope(key, angles)
        if self.state:
            keys, values = (self.state[name].transpose(0, 1) for name in (names.key_cache, names.value_cache))
            keys[start:stop], values[start:stop] = key, value
            key, value = keys[:stop], values[:stop]
        if mixer.latent:  # With values as wide as the keys, torch has a faster kernel.
            key = value = torch.cat([key, value], 2)
        mask = None
        if start or mixer.window or mixer.sinks:
            seen = (
                query.new_ones(len(query), len(key)).tril(start).triu(start + 1 - (mixer.window or len(key)))
            )
            mask = seen.log()
            if mixer.sinks:  # A sink is one more position, of zeros, whose score comes from the mask alone.
                key, value = (pad(x, (0, 0, 0, 0, 0, 1)) for x in (key, value))
                sinks = self.read(names.sinks)[:, None, None].expand(-1, len(query), 1)
                mask = torch.cat([mask.expand(mixer.heads, -1, -1), sinks], 2)[None]
        query, key, value = (x.transpose(0, 1)[None] for x in (query, key, value))
        mixed = scaled_dot_product_attention(
            query, key, value, mask, is_causal=mask is None, scale=mixer.scale, enable_gqa=True
        )
        return mixed[0, ..., -mixer.value_dim :].transpose(0, 1)


@cache
def _biased_matrices(spec: Spec) -> set[str]:
    return {name for name, weight in spec.weights().items() if weight.biased}


def sort_by_expert(x: Tensor, routing: Routing | None, mlp: Mlp) -> tuple[tuple[Tensor, ...], ...]:
    """Returns each expert's tokens, and their gates as a column."""
    experts, gates = routing or Routing(x.new_zeros(len(x), 1, dtype=torch.long), x.new_ones(len(x), 1))
    order = experts.flatten().argsort(stable=True)
    counts = experts.flatten().bincount(minlength=mlp.experts).tolist()
    return (order // mlp.active).split(counts), gates.flatten()[order, None].split(counts)


def _activate_expert(x: Tensor, glu: Glu | None) -> Tensor:
    if not glu:
        return x.relu().square()
    gate, up = x.chunk(2, dim=1)
    if glu == SILU:
        return silu(gate) * up
    limit = glu.limit or torch.inf
    gate, up = gate.clamp(max=limit), up.clamp(-limit, limit) + glu.shift
    return gate * (glu.alpha * (gate + glu.cubic * gate**3)).sigmoid() * up


def _apply_rope(heads: Tensor, angles: Tensor) -> Tensor:
    cos, sin = angles[:, None].tensor_split(2, dim=-1)
    first, second, rest = heads.tensor_split([cos.shape[-1], angles.shape[-1]], dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=-1)
