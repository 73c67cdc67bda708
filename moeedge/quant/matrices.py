"""The whole recipe for a set of matrices: scale, rotate, clip and round."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from moeedge.errors import MoeEdgeError
from moeedge.quant.rounding import Gptq, dequantise_codes, round_nearest
from moeedge.quant.statistics import SecondMoment
from moeedge.quant.transform import awq_scale, column_energy, flat_scale, transform_hessian, transform_weight
from moeedge.quant.workers import Workers
from moeedge.store.weights import Matrix, ScaleBits, Table, code_range

# How many rows are rounded at once. On a CPU they are few enough to stay in the core's cache.
_CPU_ROWS, _GPU_ROWS = 1024, 16384
# A matrix's error is measured on a sample of about this many rows.
_SAMPLED_ROWS = 64


class MatrixTask(NamedTuple):
    """A matrix to quantise, and what calibration found out about it."""

    name: str
    weight: Tensor
    bits: int
    inputs: SecondMoment | None  # Without it, weights are rounded to nearest.
    input_scale: Tensor | None = None  # Without it, AWQ searches for this matrix's own scale.
    head_hessians: Tensor | None = None  # [heads, head_dim, head_dim], for a query or key projection.


class QuantisedMatrix(NamedTuple):
    matrix: Matrix
    error: float  # The RMS of the outputs' error, divided by the RMS of the outputs.


def quantise_matrices(
    tasks: list[MatrixTask], scale_bits: ScaleBits, workers: Workers
) -> dict[str, QuantisedMatrix]:
    """Quantises the matrices. Those with the same shape and width are rounded as one batch."""
    batches: dict[object, list[MatrixTask]] = defaultdict(list)
    for task in tasks:
        alone = None if task.head_hessians is None else task.name  # Such a matrix cannot share a batch.
        batches[task.weight.shape, task.bits, task.inputs is None, alone].append(task)
    return {
        name: result
        for batch in batches.values()
        for name, result in _quantise_batch(batch, scale_bits, workers)
    }


def quantise_table(weight: Tensor) -> Table:
    peaks = torch.maximum(weight.amax(1), -weight.amin(1))
    scales = (peaks / code_range(8)[-1]).clamp(min=1e-30)
    codes = (weight / scales[:, None]).round_().to(torch.int8)
    return Table(codes.numpy(force=True), scales.numpy(force=True))


def _quantise_batch(
    tasks: list[MatrixTask], scale_bits: ScaleBits, workers: Workers
) -> Iterator[tuple[str, QuantisedMatrix]]:
    bits = tasks[0].bits
    head_hessians = tasks[0].head_hessians
    input_scales, hessians = [], []
    for task in tasks:
        energy = column_energy(task.weight)
        hessian = task.inputs.hessian(energy) if task.inputs else None
        if not (energy.isfinite().all() and (hessian is None or hessian.diagonal().isfinite().all())):
            raise MoeEdgeError(f"The values of {task.name} are too large to quantise. Check the checkpoint.")
        if task.input_scale is not None:
            input_scales.append(task.input_scale)
        else:
            input_scales.append(flat_scale(energy) if hessian is None else awq_scale(energy, hessian))
        if hessian is not None:
            hessians.append(transform_hessian(hessian, input_scales[-1]))
    # The error of 8 bits is under a hundredth of that of 4, so it is not worth compensating.
    gptq = Gptq(torch.stack(hessians), bits) if hessians and bits < 8 else None

    def round_rows(rows: slice) -> tuple[Tensor, Tensor]:
        pairs = zip(tasks, input_scales, strict=True)
        weights = torch.stack([transform_weight(task.weight[rows], scale) for task, scale in pairs])
        if not gptq:
            return round_nearest(weights, bits, scale_bits)
        return gptq.round(weights) if head_hessians is None else gptq.round_heads(weights, head_hessians)

    outputs = len(tasks[0].weight)
    at_once = _GPU_ROWS if workers.on_gpu else _CPU_ROWS
    if head_hessians is not None:  # The rows of a head depend on each other, so they cannot be split.
        at_once = outputs
    chunks = workers.map_threads(round_rows, [slice(at, at + at_once) for at in range(0, outputs, at_once)])
    all_codes, all_scales = (torch.cat(parts, 1) for parts in zip(*chunks, strict=True))
    for index, (task, input_scale) in enumerate(zip(tasks, input_scales, strict=True)):
        codes, scales = all_codes[index], all_scales[index]
        arrays = [tensor.contiguous().numpy(force=True) for tensor in (codes, scales, input_scale)]
        error = _error(task.weight, input_scale, codes, scales, hessians[index] if hessians else None)
        yield task.name, QuantisedMatrix(Matrix(bits, arrays[0], arrays[1], arrays[2]), error)


def _error(
    weight: Tensor, input_scale: Tensor, codes: Tensor, scales: Tensor, hessian: Tensor | None
) -> float:
    rows = slice(None, None, len(weight) // _SAMPLED_ROWS + 1)
    exact = transform_weight(weight[rows], input_scale)
    both = torch.stack([dequantise_codes(codes[rows], scales[rows]) - exact, exact])
    error, whole = (both * (both if hessian is None else both @ hessian)).sum((1, 2))
    return float((error / whole.clamp(min=1e-30)).sqrt())
