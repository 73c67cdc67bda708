"""The whole recipe for a set of matrices: scale, rotate, clip and round."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from moeedge.errors import MoeEdgeError
from moeedge.quant.rounding import Gptq, code_range, restore, round_nearest
from moeedge.quant.statistics import Moments
from moeedge.quant.transform import awq_scale, column_energy, flat_scale, transform_hessian, transform_weight
from moeedge.quant.workers import Workers
from moeedge.store.weights import Matrix, Table

# Rows that are rounded at once: on a CPU, few enough to stay near the core.
_CPU_ROWS, _GPU_ROWS = 1024, 16384
# About this many rows stand for a matrix when its error is measured.
_SAMPLED_ROWS = 64


class MatrixTask(NamedTuple):
    name: str
    weight: Tensor
    bits: int
    inputs: Moments | None  # None rounds to nearest.
    input_scale: Tensor | None = None  # None searches for the matrix's own.
    heads: Tensor | None = None  # [heads, width, width]: the Hessians of a query's or a key's outputs.


class QuantisedMatrix(NamedTuple):
    matrix: Matrix
    error: float  # The RMS of the outputs' error, over that of the outputs.


def quantise_matrices(tasks: list[MatrixTask], workers: Workers) -> dict[str, QuantisedMatrix]:
    """Those of one shape and width are rounded as a batch."""
    alike: dict[object, list[MatrixTask]] = defaultdict(list)
    for task in tasks:
        alike[task.weight.shape, task.bits, task.inputs is None, task.heads is None or task.name].append(task)
    return {name: rounded for batch in alike.values() for name, rounded in _quantise_batch(batch, workers)}


def quantise_table(weight: Tensor) -> Table:
    peaks = torch.maximum(weight.amax(1), -weight.amin(1))
    steps = (peaks / code_range(8)[1]).clamp(min=1e-30)
    codes = (weight / steps[:, None]).round_().to(torch.int8)
    return Table(codes.numpy(force=True), steps.numpy(force=True))


def _quantise_batch(tasks: list[MatrixTask], workers: Workers) -> Iterator[tuple[str, QuantisedMatrix]]:
    bits, scales, hessians = tasks[0].bits, [], []
    for task in tasks:
        energy = column_energy(task.weight)
        hessian = task.inputs.hessian(energy) if task.inputs else None
        if not (energy.isfinite().all() and (hessian is None or hessian.diagonal().isfinite().all())):
            raise MoeEdgeError(f"The values of {task.name} are too large to quantise. Check the checkpoint.")
        if task.input_scale is not None:
            scales.append(task.input_scale)
        else:
            scales.append(flat_scale(energy) if hessian is None else awq_scale(energy, hessian))
        if hessian is not None:
            hessians.append(transform_hessian(hessian, scales[-1]))
    # INT8's error is under a hundredth of INT4's, and not worth compensating.
    gptq = Gptq(torch.stack(hessians)) if hessians and bits == 4 else None

    def round_rows(rows: slice) -> tuple[Tensor, Tensor]:
        weights = torch.stack(
            [transform_weight(j.weight[rows], s) for j, s in zip(tasks, scales, strict=True)]
        )
        if not gptq:
            return round_nearest(weights, bits)
        return gptq.round(weights) if heads is None else gptq.round_heads(weights, heads)

    heads = tasks[0].heads
    size = len(tasks[0].weight) if heads is not None else _GPU_ROWS if workers.on_gpu else _CPU_ROWS
    runs = workers.map_threads(
        round_rows, [slice(at, at + size) for at in range(0, len(tasks[0].weight), size)]
    )
    codes, steps = (torch.cat(parts, 1) for parts in zip(*runs, strict=True))
    for index, (task, scale) in enumerate(zip(tasks, scales, strict=True)):
        arrays = (tensor.contiguous().numpy(force=True) for tensor in (codes[index], steps[index], scale))
        error = _error(task.weight, scale, codes[index], steps[index], hessians[index] if hessians else None)
        yield task.name, QuantisedMatrix(Matrix(bits, *arrays), error)


def _error(weight: Tensor, scale: Tensor, codes: Tensor, steps: Tensor, hessian: Tensor | None) -> float:
    rows = slice(None, None, len(weight) // _SAMPLED_ROWS + 1)
    exact = transform_weight(weight[rows], scale)
    both = torch.stack([restore(codes[rows], steps[rows]) - exact, exact])
    error, whole = (both * (both if hessian is None else both @ hessian)).sum((1, 2))
    return float((error / whole.clamp(min=1e-30)).sqrt())
