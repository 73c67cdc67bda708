"""From a checkpoint to a quantised model, one layer at a time."""

from __future__ import annotations

from functools import cache, partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from tokenizers import Tokenizer
from tqdm import tqdm

from moeedge.backends.reference.backend import dequantising
from moeedge.backends.reference.operations import Reader, Reference
from moeedge.errors import MoeEdgeError
from moeedge.model.checkpoint import Checkpoint
from moeedge.model.decoder import run_layer
from moeedge.model.spec import EMBEDDING, FINAL_NORM, LayerNames, Spec
from moeedge.model.text import TOKENIZER, read_text_settings, read_tokenizer
from moeedge.quant import corpus
from moeedge.quant.allocate import INT8_ROLES, super_experts
from moeedge.quant.calibrate import Calibration, LayerStatistics
from moeedge.quant.matrices import Job, choose_input_scale, quantise_head, quantise_matrices, quantise_table
from moeedge.quant.transform import column_energy
from moeedge.store.folder import SELF_CHECK, weights_file
from moeedge.store.manifest import BankReport, Manifest, Method, Origin, Recipe
from moeedge.store.output import new_output
from moeedge.store.weights import DRAFT_HEAD, Matrix, Stored, to_tensors

_CHECK_TEXT = "Rivers run to the sea, and 2 + 2 = 4."
_CHECK_TOKENS = 8


def quantize(
    folder: Path,
    origin: Origin,
    out: Path,
    method: Method,
    bits: Literal[4, 8],
    calibration_file: Path | None,
) -> None:
    checkpoint = Checkpoint(folder)
    spec, tokenizer = checkpoint.spec, read_tokenizer(folder)
    if tokenizer.get_vocab_size() > spec.vocab:
        raise MoeEdgeError(
            f"The tokenizer in {folder} has {tokenizer.get_vocab_size()} tokens, and the model only "
            f"{spec.vocab}. Use the model's own {TOKENIZER}."
        )
    text = read_text_settings(folder, tokenizer)
    files = [calibration_file] if calibration_file else corpus.default_files()
    sequences = [] if method == "rtn" else corpus.read_sequences(files, tokenizer, text)

    with new_output(out, "quantised model") as output, torch.inference_mode():
        calibration = Calibration(spec, checkpoint.read, sequences) if sequences else None
        outer = _quantise_outer(spec, checkpoint.read)
        check = _SelfCheck(spec, tokenizer, outer)
        int8: set[str] = set()
        reports = []

        def save(layer: int | None, weights: dict[str, Stored]) -> None:
            int8.update(name for name, w in weights.items() if isinstance(w, Matrix) and w.bits == 8)
            output.write_tensors(weights_file(layer), to_tensors(weights))

        for index in tqdm(range(len(spec.layers)), "Quantising", unit="layer"):
            read = cache(checkpoint.read)
            seen = calibration.observe_layer(index, read) if calibration else None
            weights = quantise_layer(spec, index, read, seen, bits, shared=method == "shared-awq")
            save(index, weights)
            check.run_layer(index, weights)
            if seen:
                reports.append(_report(seen))
            del read, seen, weights  # Or two layers would be in memory at once.

        hessian = calibration.head_hessian(checkpoint.read) if calibration else None
        outer[DRAFT_HEAD] = quantise_head(checkpoint.read(spec.head), bits, hessian)
        save(None, outer)
        output.write_tensors(SELF_CHECK, check.finish(outer))
        output.write(TOKENIZER, tokenizer.to_str().encode())
        recipe = Recipe(method, bits, sum(map(len, sequences)), reports)
        output.finish(
            Manifest(
                kind="quantised model",
                origin=origin,
                spec=spec,
                text=text,
                recipe=recipe,
                int8=frozenset(int8),
            )
        )


def quantise_layer(
    spec: Spec, index: int, read: Reader, seen: LayerStatistics | None, bits: int, *, shared: bool
) -> dict[str, Stored]:
    names, bank = LayerNames(index), spec.layers[index].bank
    supers = super_experts(seen.expert_peaks) if seen else []
    protected = {name for expert in supers for name in (names.gate_up(expert), names.down(expert))}
    shared_scale = None
    if shared and seen:
        energies = [column_energy(read(names.gate_up(expert))) for expert in range(bank.experts)]
        shared_scale = choose_input_scale(torch.stack(energies).mean(0), seen.bank_hessian())

    floats: dict[str, Stored] = {}
    jobs = []
    for name, weight in spec.layer_weights(index).items():
        if weight.role == "float":
            floats[name] = read(name).numpy()
            continue
        width = 8 if weight.role in INT8_ROLES or name in protected else bits
        hessian = partial(seen.hessian, name) if seen else None
        jobs.append(Job(name, read(name), width, hessian, shared_scale if weight.role == "gate_up" else None))
    return floats | quantise_matrices(jobs)


def _quantise_outer(spec: Spec, read: Reader) -> dict[str, Stored]:
    tables: dict[str, Stored] = {name: quantise_table(read(name)) for name in {EMBEDDING, spec.head}}
    return tables | {FINAL_NORM: read(FINAL_NORM).numpy()}


def _report(seen: LayerStatistics) -> BankReport:
    tokens = [seen.expert_tokens[expert] for expert in range(seen.bank.experts)]
    return BankReport(tokens, super_experts(seen.expert_peaks), seen.starved_experts())


class _SelfCheck:
    """A few tokens, carried through the quantised layers, whose logits every back end must reproduce."""

    def __init__(self, spec: Spec, tokenizer: Tokenizer, outer: dict[str, Stored]) -> None:
        self._spec = spec
        self._tokens = (tokenizer.encode(_CHECK_TEXT).ids or [0])[: min(_CHECK_TOKENS, spec.max_positions)]
        self._residual = self._on(outer).embed()

    def run_layer(self, index: int, weights: dict[str, Stored]) -> None:
        self._residual = run_layer(self._on(weights), self._spec, index, self._residual)

    def finish(self, outer: dict[str, Stored]) -> dict[str, NDArray[Any]]:
        logits = self._on(outer).logits(self._residual)
        if not logits.isfinite().all():
            raise MoeEdgeError("The model's logits are not finite. Check the checkpoint.")
        return {"tokens": np.array(self._tokens, np.int32), "logits": logits.numpy()}

    def _on(self, weights: dict[str, Stored]) -> Reference:
        return Reference(self._spec, dequantising(weights.__getitem__), [self._tokens], two_step_head=True)
