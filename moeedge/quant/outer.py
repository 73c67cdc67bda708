"""Quantising the weights outside the layers: the embedding and the head."""

from __future__ import annotations

from torch import Tensor

from moeedge.backends.reference.operations import Reader, Reference
from moeedge.model.spec import EMBEDDING, FINAL_NORM
from moeedge.quant.matrices import MatrixTask, quantise_matrices, quantise_table
from moeedge.quant.statistics import SecondMoment
from moeedge.quant.workers import Workers
from moeedge.store.head import COARSE_HEAD
from moeedge.store.manifest import Manifest
from moeedge.store.weights import Stored


def quantise_outer(manifest: Manifest, read: Reader, residual: Tensor, workers: Workers) -> dict[str, Stored]:
    spec = manifest.spec
    seen = None
    if len(residual):
        seen = SecondMoment.of_batches(Reference(spec, read, []).normalise(residual, FINAL_NORM), workers)
    outer: dict[str, Stored] = {name: quantise_table(read(name)) for name in {EMBEDDING, spec.head}}
    task = MatrixTask(COARSE_HEAD, read(spec.head), manifest.bits(COARSE_HEAD), seen)
    coarse_head = quantise_matrices([task], workers)[COARSE_HEAD].matrix
    return outer | {COARSE_HEAD: coarse_head, FINAL_NORM: read(FINAL_NORM).numpy(force=True)}
