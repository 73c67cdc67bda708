"""The whole recipe for a set of matrices: scale, rotate, clip and round."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from moeedge.errors import MoeEdgeError
from moeedge.quant.rounding import choose_steps, code_range, round_compensated, round_nearest
from moeedge.quant.transform import awq_scale, column_energy, flat_scale, transform_hessian, transform_weight
from moeedge.store.weights import Matrix, Table

# Rounding goes column by column, so many matrices share each step. This caps the values held for it.
_BATCH_VALUES = 1 << 23
_HEAD_ROWS = 8192


class Job(NamedTuple):
    name: str
    weight: Tensor
    bits: int
    hessian: Callable[[], Tensor] | None  # None rounds to nearest. Made on demand, as each is large.
    input_scale: Tensor | None = None  # None searches for the matrix's own.


def quantise_matrices(jobs: list[Job]) -> dict[str, Matrix]:
    return {name: matrix for batch in _batches(jobs) for name, matrix in _quantise_batch(batch)}


def quantise_head(weight: Tensor, bits: int, hessian: Tensor | None) -> Matrix:
    """In runs of rows, so that a large vocabulary takes no more memory than a layer."""
    scale = choose_input_scale(column_energy(weight), hessian)
    source = None if hessian is None else lambda: hessian
    jobs = [
        Job(f"head part {i}", rows, bits, source, scale) for i, rows in enumerate(weight.split(_HEAD_ROWS))
    ]
    parts = quantise_matrices(jobs)
    codes = np.concatenate([parts[job.name].codes for job in jobs])
    return Matrix(bits, codes, np.concatenate([parts[job.name].scales for job in jobs]), scale.numpy())


def quantise_table(weight: Tensor) -> Table:
    peaks = torch.maximum(weight.amax(1), -weight.amin(1))
    steps = (peaks / code_range(8)[1]).clamp(min=1e-30)
    return Table(round_nearest(weight, steps[:, None], 8).numpy(), steps.numpy())


def choose_input_scale(energy: Tensor, hessian: Tensor | None) -> Tensor:
    return flat_scale(energy) if hessian is None else awq_scale(energy, hessian)


def _batches(jobs: list[Job]) -> Iterator[list[Job]]:
    alike: dict[object, list[Job]] = defaultdict(list)
    for job in jobs:
        alike[job.weight.shape, job.bits, job.hessian is None].append(job)
    for group in alike.values():
        outputs, inputs = group[0].weight.shape
        size = max(1, _BATCH_VALUES // (max(outputs, inputs) * inputs))
        yield from (group[start : start + size] for start in range(0, len(group), size))


def _quantise_batch(jobs: list[Job]) -> Iterator[tuple[str, Matrix]]:
    bits = jobs[0].bits
    scales, weights, steps, hessians = [], [], [], []
    for job in jobs:
        hessian = job.hessian() if job.hessian else None
        scale = job.input_scale
        if scale is None:
            scale = choose_input_scale(column_energy(job.weight), hessian)
        scales.append(scale)
        weights.append(transform_weight(job.weight, scale))
        steps.append(choose_steps(weights[-1], bits, clip=hessian is not None))
        if not (scale.isfinite().all() and (scale > 0).all() and steps[-1].isfinite().all()):
            raise MoeEdgeError(f"The values of {job.name} are too large to quantise. Check the checkpoint.")
        if hessian is not None:
            hessians.append(transform_hessian(hessian, scale))
    if hessians:
        codes = round_compensated(weights, steps, hessians, bits)
    else:
        codes = [round_nearest(weight, step, bits) for weight, step in zip(weights, steps, strict=True)]
    for job, code, step, scale in zip(jobs, codes, steps, scales, strict=True):
        yield job.name, Matrix(bits, code.contiguous().numpy(), step.numpy(), scale.numpy())
