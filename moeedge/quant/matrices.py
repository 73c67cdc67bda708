"""The whole recipe for a set of matrices: scale, rotate, clip and round."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from moeedge.errors import MoeEdgeError
from moeedge.quant.rounding import Compensator, code_range, restore, round_nearest
from moeedge.quant.statistics import Moments
from moeedge.quant.team import Team
from moeedge.quant.transform import awq_scale, column_energy, flat_scale, transform_hessian, transform_weight
from moeedge.store.weights import Matrix, Table

# Rows that are rounded at once: on a CPU, few enough to stay near the core.
_CPU_ROWS, _GPU_ROWS = 1024, 16384
# About this many rows stand for a matrix when its error is measured.
_SAMPLED_ROWS = 64


class Job(NamedTuple):
    name: str
    weight: Tensor
    bits: int
    inputs: Moments | None  # None rounds to nearest.
    input_scale: Tensor | None = None  # None searches for the matrix's own.
    heads: Tensor | None = None  # [heads, width, width]: the Hessians of a query's or a key's outputs.


class Rounded(NamedTuple):
    matrix: Matrix
    error: float  # The RMS of the outputs' error, over that of the outputs.


def quantise_matrices(jobs: list[Job], team: Team) -> dict[str, Rounded]:
    """Those of one shape and width are rounded as a batch."""
    alike: dict[object, list[Job]] = defaultdict(list)
    for job in jobs:
        alike[job.weight.shape, job.bits, job.inputs is None, job.heads is None or job.name].append(job)
    return {name: rounded for batch in alike.values() for name, rounded in _quantise_batch(batch, team)}


def quantise_table(weight: Tensor) -> Table:
    peaks = torch.maximum(weight.amax(1), -weight.amin(1))
    steps = (peaks / code_range(8)[1]).clamp(min=1e-30)
    codes = (weight / steps[:, None]).round_().to(torch.int8)
    return Table(codes.numpy(force=True), steps.numpy(force=True))


def _quantise_batch(jobs: list[Job], team: Team) -> Iterator[tuple[str, Rounded]]:
    bits, scales, hessians = jobs[0].bits, [], []
    for job in jobs:
        energy = column_energy(job.weight)
        hessian = job.inputs.hessian(energy) if job.inputs else None
        if not (energy.isfinite().all() and (hessian is None or hessian.diagonal().isfinite().all())):
            raise MoeEdgeError(f"The values of {job.name} are too large to quantise. Check the checkpoint.")
        if job.input_scale is not None:
            scales.append(job.input_scale)
        else:
            scales.append(flat_scale(energy) if hessian is None else awq_scale(energy, hessian))
        if hessian is not None:
            hessians.append(transform_hessian(hessian, scales[-1]))
    # INT8's error is under a hundredth of INT4's, and not worth compensating.
    compensator = Compensator(torch.stack(hessians)) if hessians and bits == 4 else None

    def round_rows(rows: slice) -> tuple[Tensor, Tensor]:
        weights = torch.stack(
            [transform_weight(j.weight[rows], s) for j, s in zip(jobs, scales, strict=True)]
        )
        if not compensator:
            return round_nearest(weights, bits)
        return compensator.round(weights) if heads is None else compensator.round_heads(weights, heads)

    heads = jobs[0].heads
    size = len(jobs[0].weight) if heads is not None else _GPU_ROWS if team.on_gpu else _CPU_ROWS
    runs = team.spread(round_rows, [slice(at, at + size) for at in range(0, len(jobs[0].weight), size)])
    codes, steps = (torch.cat(parts, 1) for parts in zip(*runs, strict=True))
    for index, (job, scale) in enumerate(zip(jobs, scales, strict=True)):
        arrays = (tensor.contiguous().numpy(force=True) for tensor in (codes[index], steps[index], scale))
        error = _error(job.weight, scale, codes[index], steps[index], hessians[index] if hessians else None)
        yield job.name, Rounded(Matrix(bits, *arrays), error)


def _error(weight: Tensor, scale: Tensor, codes: Tensor, steps: Tensor, hessian: Tensor | None) -> float:
    rows = slice(None, None, len(weight) // _SAMPLED_ROWS + 1)
    exact = transform_weight(weight[rows], scale)
    both = torch.stack([restore(codes[rows], steps[rows]) - exact, exact])
    error, whole = (both * (both if hessian is None else both @ hessian)).sum((1, 2))
    return float((error / whole.clamp(min=1e-30)).sqrt())
