"""Measuring what rounding each matrix to INT4 would cost, by a pass through the original model and back.

To second order, an error d in a product's output costs E[(g . d)^2] / 2 in KL, where g is the gradient of a
random probe whose covariance is the logits' Fisher information.
"""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from moeedge.backends.reference.operations import Reader, Reference, Routing, sort_by_expert
from moeedge.model.decoder import run_layer
from moeedge.model.spec import Bank, LayerNames, Spec
from moeedge.quant.corpus import Batch, cut_into_batches, excerpts
from moeedge.quant.journal import Journal
from moeedge.quant.team import Team, Tensors
from moeedge.quant.transform import column_energy

SURVEY_TOKENS = 6144
_BATCH_TOKENS, _HEAD_TOKENS = 1024, 128
# A text's first tokens are many times more sensitive than the rest, and far rarer in use than in excerpts.
_OPENING = 24
# The costliest twentieth of tokens count no more than the next. Or they, and so chance, would decide it all.
_CAP = 0.95

# The variance of INT4's error over that of a weight.
INT4_NOISE = 0.0085
# The real cost over that of such noise, as measured on Granite with text that calibration had not seen.
# Compensation lowers it. Errors that add up over a sequence's tokens, as a value's do, raise it.
REAL_COST = {"query": 0.12, "key": 0.08, "value": 1.1, "output": 0.7, "gate_up": 0.86, "down": 1.0}


class LayerSurvey(NamedTuple):
    sensitivity: dict[str, float]  # For each matrix, the KL that it is expected to add in INT4.
    traffic: list[float]  # For each expert, the share of tokens that reach it,
    peaks: list[float]  # and its largest output.
    heads: Tensors  # For the query and the key, the Hessian of each head's outputs.


def survey(
    spec: Spec, read: Reader, sequences: list[list[int]], team: Team, journal: Journal
) -> list[LayerSurvey]:
    """Each layer's input waits on disk for the way back, so memory follows one layer."""
    batches, layers = (
        cut_into_batches(excerpts(sequences, SURVEY_TOKENS), _BATCH_TOKENS),
        range(len(spec.layers)),
    )
    lengths = [len(sequence) for batch in batches for sequence in batch.sequences]
    counted = torch.cat([torch.arange(n, device=team.device) >= min(_OPENING, n // 4) for n in lengths])

    def read_layer(index: int) -> Tensors:
        names = list(spec.layer_weights(index))
        return dict(zip(names, team.spread(read, names), strict=True))

    def embed() -> Tensors:
        return {"x": Reference(spec, read, [s for batch in batches for s in batch.sequences]).embed()}

    def forward(index: int, state: Tensors) -> Tensors:
        journal.save(f"input {index}", state)
        weights = read_layer(index)

        def run(batch: Batch) -> Tensors:
            ops = Reference(spec, weights.__getitem__, batch.sequences)
            return {"x": run_layer(ops, spec, index, state["x"][batch.rows])}

        return {"x": torch.cat([result["x"] for result in team.deal(run, batches)])}

    def backward(index: int, state: Tensors) -> Tensors:
        inputs, weights = journal.load(f"input {index}")["x"], read_layer(index)
        names = _matrices(spec, index)
        energies = dict(zip(names, team.spread(_energies, [weights[name] for name in names]), strict=True))

        def run(batch: Batch) -> Tensors:
            ops, x = _Probe(spec, weights, batch, index, energies), inputs[batch.rows].requires_grad_()
            (gradient,) = torch.autograd.grad(
                run_layer(ops, spec, index, x), x, state["gradient"][batch.rows]
            )
            return {
                "gradient": gradient,
                "costs": ops.costs,
                "used": ops.used,
                "peaks": ops.peaks,
            } | ops.heads

        results = list(team.deal(run, batches))
        costs, used = (torch.cat([result[key] for result in results])[counted] for key in ("costs", "used"))
        heads = {
            name: _hedged(torch.stack([r[name] for r in results]).sum(0))
            for name in names
            if name in results[0]
        }
        return heads | {
            "gradient": torch.cat([result["gradient"] for result in results]),
            f"costs {index}": _capped_mean(costs),
            f"traffic {index}": used.mean(0),
            f"peaks {index}": torch.stack([result["peaks"] for result in results]).amax(0),
        }

    last = journal.carry("Surveying", layers, embed, forward)["x"]
    found = journal.carry(
        "Measuring sensitivity", layers[::-1], lambda: _probe(spec, read, last, team), backward
    )
    return [
        LayerSurvey(
            dict(zip(_matrices(spec, index), found[f"costs {index}"].tolist(), strict=True)),
            found[f"traffic {index}"].tolist(),
            found[f"peaks {index}"].tolist(),
            {name: found[name] for name in _matrices(spec, index) if name in found},
        )
        for index in layers
    ]


def _matrices(spec: Spec, index: int) -> list[str]:
    return [name for name, weight in spec.layer_weights(index).items() if weight.role != "float"]


def _capped_mean(costs: Tensor) -> Tensor:
    """Of [tokens, matrices], over the tokens."""
    totals = costs.sum(1, keepdim=True).clamp(min=1e-30)
    return (costs * (totals.quantile(_CAP) / totals).clamp(max=1)).mean(0)


def _hedged(hessians: Tensor) -> Tensor:
    diagonal = hessians.diagonal(dim1=1, dim2=2)
    diagonal += 0.05 * diagonal.mean(1, keepdim=True) + 1e-12
    return hessians


def _energies(weight: Tensor) -> tuple[Tensor, Tensor]:
    """How rounding noise is spread over the inputs, which scaling evens out, and over the outputs."""
    columns = column_energy(weight)
    return columns / columns.mean(), torch.linalg.vector_norm(weight, dim=1).square() / weight.shape[1]


def _probe(spec: Spec, read: Reader, last: Tensor, team: Team) -> Tensors:
    """The probe's gradient at the last residual."""
    ops = Reference(spec, cache(read), [])
    ops.logits(last[:1])  # Reads the head once, before the threads need it.

    def run(start: int) -> Tensors:
        x = last[start : start + _HEAD_TOKENS].requires_grad_()
        logits = ops.logits(x)
        chances, seeded = logits.detach().softmax(1), torch.Generator().manual_seed(start)
        signs = torch.randint(2, logits.shape, generator=seeded, dtype=torch.int8, device="cpu") * 2 - 1
        probe = chances.sqrt() * signs.to(x.device)
        probe -= chances * probe.sum(1, keepdim=True)
        return {"gradient": torch.autograd.grad(logits, x, probe)[0]}

    results = team.deal(run, range(0, len(last), _HEAD_TOKENS))
    return {"gradient": torch.cat([result["gradient"] for result in results])}


class _Probe(Reference):
    def __init__(
        self,
        spec: Spec,
        weights: Tensors,
        batch: Batch,
        index: int,
        energies: dict[str, tuple[Tensor, Tensor]],
    ) -> None:
        super().__init__(spec, weights.__getitem__, batch.sequences)
        self._layer, self._weights, self._energies = spec.layers[index], spec.layer_weights(index), energies
        like, tokens = weights[LayerNames(index).bank_norm], batch.rows.stop - batch.rows.start
        self.costs = like.new_zeros(tokens, len(energies))
        self.used, self.peaks = (
            like.new_zeros(tokens, self._layer.bank.experts),
            like.new_zeros(self._layer.bank.experts),
        )
        self.heads: Tensors = {}
        self._columns = dict(zip(energies, self.costs.T, strict=True))
        self._tokens: Tensor | slice = slice(None)  # Those that the current product is for.

    def add_experts(self, x: Tensor, routing: Routing | None, bank: Bank, names: LayerNames) -> Tensor:
        self._tokens_of = sort_by_expert(x, routing, bank)[0]
        return super().add_experts(x, routing, bank, names)

    def expert(self, x: Tensor, gate: Tensor, names: LayerNames, expert: int) -> Tensor:
        self._tokens = self._tokens_of[expert]
        output = super().expert(x, gate, names, expert)
        self.used[self._tokens, expert], self.peaks[expert] = 1, output.detach().abs().max()
        return output

    def multiply(self, x: Tensor, matrix: str, gate: Tensor | None = None) -> Tensor:
        (columns, rows), role, tokens = self._energies[matrix], self._weights[matrix].role, self._tokens
        noise = x.detach().square() @ columns * (INT4_NOISE * REAL_COST[role] / 2)

        def observe(gradient: Tensor) -> None:
            self._columns[matrix][tokens] = noise * (gradient.square() @ rows)
            if role in ("query", "key"):
                heads = (
                    normalize(gradient, eps=1e-20)
                    .unflatten(1, (-1, self._layer.mixer.head_dim))
                    .transpose(0, 1)
                )
                self.heads[matrix] = heads.mT @ heads

        product = super().multiply(x, matrix)
        product.register_hook(observe)
        return product
