"""Measuring what rounding each matrix to INT4 would cost, by a pass through the original model and back."""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from moeedge.backends.reference.operations import Reader, Reference
from moeedge.model.decoder import run_layer
from moeedge.model.spec import Spec
from moeedge.quant.corpus import SequenceBatch, cut_into_batches
from moeedge.quant.probe import LayerProbe, noise_spread, probe_head
from moeedge.quant.saved_work import SavedWork
from moeedge.quant.workers import Tensors, Workers

_BATCH_TOKENS, _HEAD_TOKENS = 1024, 128
# A text's first tokens are many times more sensitive than the rest, and far rarer in use than in excerpts.
_OPENING = 24
# The costliest twentieth of tokens count no more than the next. Or they, and so chance, would decide it all.
_CAP = 0.95


class LayerSurvey(NamedTuple):
    sensitivity: dict[str, float]  # For each matrix, the KL that it is expected to add in INT4.
    traffic: list[float]  # For each expert, the share of tokens that reach it,
    peaks: list[float]  # and its largest output.
    heads: Tensors  # For the query and the key, the Hessian of each head's outputs.


def survey(
    spec: Spec, read: Reader, sequences: list[list[int]], workers: Workers, saved_work: SavedWork
) -> list[LayerSurvey]:
    """Each layer's input waits on disk for the way back, so memory follows one layer."""
    batches = cut_into_batches(sequences, _BATCH_TOKENS)
    lengths = [len(sequence) for batch in batches for sequence in batch.sequences]
    counted = torch.cat([torch.arange(n, device=workers.device) >= min(_OPENING, n // 4) for n in lengths])

    def read_layer(index: int) -> Tensors:
        names = list(spec.layer_weights(index))
        return dict(zip(names, workers.map_threads(read, names), strict=True))

    def embed() -> Tensors:
        return {"x": Reference(spec, read, [s for batch in batches for s in batch.sequences]).embed()}

    def forward(index: int, state: Tensors) -> Tensors:
        saved_work.save(f"input {index}", state)
        weights = read_layer(index)

        def run(batch: SequenceBatch) -> Tensors:
            ops = Reference(spec, weights.__getitem__, batch.sequences)
            return {"x": run_layer(ops, spec, index, state["x"][batch.rows])}

        return {"x": torch.cat([result["x"] for result in workers.map_ranks(run, batches)])}

    def turn_back(last: Tensor) -> Tensors:
        ops = Reference(spec, cache(read), [])
        ops.logits(last[:1])  # Reads the head once, before the threads need it.

        def run(start: int) -> Tensors:
            return {"gradient": probe_head(ops, last[start : start + _HEAD_TOKENS], seed=start)}

        results = workers.map_ranks(run, range(0, len(last), _HEAD_TOKENS))
        return {"gradient": torch.cat([result["gradient"] for result in results])}

    def backward(index: int, state: Tensors) -> Tensors:
        inputs = saved_work.load(f"input {index}")["x"]
        weights = read_layer(index)
        names = _matrices(spec, index)
        spreads = dict(
            zip(names, workers.map_threads(noise_spread, [weights[name] for name in names]), strict=True)
        )

        def run(batch: SequenceBatch) -> Tensors:
            probe = LayerProbe(spec, index, weights, spreads, batch)
            return probe.run(inputs[batch.rows], state["gradient"][batch.rows])

        results = list(workers.map_ranks(run, batches))
        parts = {key: [result[key] for result in results] for key in results[0]}
        return {name: _hedged(torch.stack(parts[name]).sum(0)) for name in names if name in parts} | {
            "gradient": torch.cat(parts["gradient"]),
            f"costs {index}": _capped_mean(torch.cat(parts["costs"])[counted]),
            f"traffic {index}": torch.cat(parts["used"])[counted].mean(0),
            f"peaks {index}": torch.stack(parts["peaks"]).amax(0),
        }

    layers = range(len(spec.layers))
    last = saved_work.run_layers("Surveying", layers, embed, forward)["x"]
    found = saved_work.run_layers("Measuring sensitivity", layers[::-1], lambda: turn_back(last), backward)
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
