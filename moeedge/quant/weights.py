"""The pass that rounds and writes the weights: each layer in turn, and then the embedding and the head."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor

from moeedge.backends.reference.operations import Reader, Reference
from moeedge.model.names import EMBEDDING, FINAL_NORM, LayerNames
from moeedge.quant.corpus import Corpus
from moeedge.quant.layer import ERROR_SUFFIX, LayerQuantiser
from moeedge.quant.matrices import MatrixTask, quantise_matrices, quantise_table
from moeedge.quant.saved_work import SavedWork
from moeedge.quant.statistics import SecondMoment
from moeedge.quant.survey import LayerSurvey
from moeedge.quant.workers import Tensors, Workers
from moeedge.store.head import COARSE_HEAD
from moeedge.store.manifest import Manifest
from moeedge.store.output import Output
from moeedge.store.weights import Stored


def quantise_weights(
    manifest: Manifest,
    read: Reader,
    corpus: Corpus,
    surveys: list[LayerSurvey],
    workers: Workers,
    saved_work: SavedWork,
    output: Output | None,
) -> Tensors:
    """Quantises and writes each layer, and then the rest. Returns all the errors and token counts."""

    def embed() -> Tensors:
        return {"residual": Reference(manifest.spec, read, corpus.sequences).embed()}

    def step(index: int, state: Tensors) -> Tensors:
        layer = LayerQuantiser(manifest, index, read, corpus.sequences, state["residual"], workers)
        tensors, tokens = layer.run(surveys[index].head_hessians if surveys else {})
        errors = {name: tensors.pop(name) for name in list(tensors) if name.endswith(ERROR_SUFFIX)}
        if output:
            output.write_weights(manifest, index, {name: x.numpy(force=True) for name, x in tensors.items()})
            output.keep()
        return errors | {f"tokens {index}": torch.tensor(tokens, device="cpu")}

    found = saved_work.run_layers("Quantising", range(len(manifest.spec.layers)), embed, step)
    if output:
        outer = _quantise_outer(manifest, read, found["residual"], workers)
        output.pack_weights(manifest, None, outer.__getitem__)
        if manifest.spec.mtp:
            output.pack_weights(
                manifest, len(manifest.spec.layers), partial(_quantise_mtp, manifest, read, workers)
            )
    return found


def _quantise_outer(
    manifest: Manifest, read: Reader, residual: Tensor, workers: Workers
) -> dict[str, Stored]:
    spec = manifest.spec
    seen = None
    if len(residual):
        seen = SecondMoment.of_batches(Reference(spec, read, []).normalise(residual, FINAL_NORM), workers)
    outer: dict[str, Stored] = {name: quantise_table(read(name)) for name in {EMBEDDING, spec.head}}
    task = MatrixTask(COARSE_HEAD, read(spec.head), manifest.bits(COARSE_HEAD), seen)
    coarse_head = quantise_matrices([task], manifest.scale_bits, workers)[COARSE_HEAD].matrix
    return outer | {COARSE_HEAD: coarse_head, FINAL_NORM: read(FINAL_NORM).numpy(force=True)}


def _quantise_mtp(manifest: Manifest, read: Reader, workers: Workers, name: str) -> Stored:
    """Rounds one of an MTP head's weights to nearest."""
    weight, names = read(name), LayerNames(len(manifest.spec.layers))
    if name == names.head_norm:  # The head applies the model's own final norm after this one.
        final = read(FINAL_NORM)
        weight = torch.where(final == 0, 0, weight / final)
    if weight.ndim == 1 or name == names.router:
        return weight.numpy(force=True)
    task = MatrixTask(name, weight, manifest.bits(name), None)
    return quantise_matrices([task], manifest.scale_bits, workers)[name].matrix
