"""Measuring each matrix's sensitivity to INT4, with a forward and a backward pass of the original model."""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from moeedge.backends.reference.operations import Reader, Reference
from moeedge.model.decoder import run_layer
from moeedge.model.spec import Spec
from moeedge.quant.corpus import SequenceBatch, cut_into_batches
from moeedge.quant.probe import LayerProbe, noise_profile, probe_head
from moeedge.quant.saved_work import SavedWork
from moeedge.quant.workers import Tensors, Workers

_BATCH_TOKENS, _HEAD_TOKENS = 1024, 128
# A text's first tokens are not counted. They are many times more sensitive than the rest, and they are far
# more common in short excerpts than in real use.
_SKIPPED_TOKENS = 24
# A token's cost is capped at this quantile. Otherwise a few tokens, and so chance, would decide the widths.
_CAP_QUANTILE = 0.95
_BACKWARD = "Measuring sensitivity"


class LayerSurvey(NamedTuple):
    sensitivity: dict[str, float]  # For each matrix, the KL that it is expected to add in INT4.
    traffic: list[float]  # For each expert, the share of tokens that reach it.
    peaks: list[float]  # For each expert, its largest output.
    head_hessians: Tensors  # For the query and key projections, the Hessian of each head's outputs.


class Survey(NamedTuple):
    layers: list[LayerSurvey]
    head_sensitivity: float  # That of the coarse head.
    tokens: int


def is_surveyed(spec: Spec, saved_work: SavedWork) -> bool:
    """Whether an earlier run has finished the survey, so that `survey` will read no weights."""
    return saved_work.layers_done(_BACKWARD) == len(spec.layers)


def survey(
    spec: Spec, read: Reader, sequences: list[list[int]], workers: Workers, saved_work: SavedWork
) -> Survey:
    """Measures every layer. Inputs wait on disk for the backward pass, so only one layer is in memory."""
    batches = cut_into_batches(sequences, _BATCH_TOKENS)
    lengths = [len(sequence) for batch in batches for sequence in batch.sequences]
    counted = torch.cat(
        [torch.arange(n, device=workers.device) >= min(_SKIPPED_TOKENS, n // 4) for n in lengths]
    )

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

    def start_backward(last: Tensor) -> Tensors:
        ops = Reference(spec, cache(read), [])
        profile = noise_profile(ops.read(spec.head))  # This reads the head once, before the threads need it.

        def run(start: int) -> Tensors:
            return probe_head(ops, last[start : start + _HEAD_TOKENS], profile, seed=start)

        results = list(workers.map_ranks(run, range(0, len(last), _HEAD_TOKENS)))
        gradient, costs = (torch.cat([result[key] for result in results]) for key in ("gradient", "costs"))
        return {"gradient": gradient, "head cost": costs[counted].mean()}

    def backward(index: int, state: Tensors) -> Tensors:
        inputs = saved_work.load(f"input {index}")["x"]
        weights = read_layer(index)
        names = _matrices(spec, index)
        profiles = dict(
            zip(names, workers.map_threads(noise_profile, [weights[name] for name in names]), strict=True)
        )

        def run(batch: SequenceBatch) -> Tensors:
            probe = LayerProbe(spec, index, weights, profiles, batch)
            return probe.run(inputs[batch.rows], state["gradient"][batch.rows])

        results = list(workers.map_ranks(run, batches))
        parts = {key: [result[key] for result in results] for key in results[0]}
        head_hessians = {name: _damped(torch.stack(parts[name]).sum(0)) for name in names if name in parts}
        return head_hessians | {
            "gradient": torch.cat(parts["gradient"]),
            f"costs {index}": _capped_mean(torch.cat(parts["costs"])[counted]),
            f"traffic {index}": torch.cat(parts["used"]).mean(0),
            f"peaks {index}": torch.stack(parts["peaks"]).amax(0),
        }

    layers = range(len(spec.layers))
    last = saved_work.run_layers("Surveying", layers, embed, forward)["x"]
    found = saved_work.run_layers(_BACKWARD, layers[::-1], lambda: start_backward(last), backward)
    surveys = [
        LayerSurvey(
            dict(zip(_matrices(spec, index), found[f"costs {index}"].tolist(), strict=True)),
            found[f"traffic {index}"].tolist(),
            found[f"peaks {index}"].tolist(),
            {name: found[name] for name in _matrices(spec, index) if name in found},
        )
        for index in layers
    ]
    return Survey(surveys, float(found["head cost"]), len(counted))


def _matrices(spec: Spec, index: int) -> list[str]:
    return [name for name, weight in spec.layer_weights(index).items() if weight.role != "float"]


def _capped_mean(costs: Tensor) -> Tensor:
    """Averages [tokens, matrices] over the tokens, after capping each token's total."""
    totals = costs.sum(1, keepdim=True).clamp(min=1e-30)
    return (costs * (totals.quantile(_CAP_QUANTILE) / totals).clamp(max=1)).mean(0)


def _damped(hessians: Tensor) -> Tensor:
    diagonal = hessians.diagonal(dim1=1, dim2=2)
    diagonal += 0.05 * diagonal.mean(1, keepdim=True) + 1e-12
    return hessians
