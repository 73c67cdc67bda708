"""From a checkpoint to a quantised model: choose the widths, then go through it one layer at a time."""

from __future__ import annotations

import logging
from contextlib import closing, nullcontext
from functools import partial
from pathlib import Path

import msgspec
from msgspec.structs import replace
from torch import Tensor

from moeedge.errors import MoeEdgeError
from moeedge.model.checkpoint import Checkpoint
from moeedge.model.layout import CheckpointFiles
from moeedge.model.text import TOKENIZER
from moeedge.model.tokenizer_reader import read_fitting_text
from moeedge.quant.allocate import Budget, super_experts
from moeedge.quant.corpus import Corpus, excerpts, read_corpus
from moeedge.quant.costs import missing_tokens, notes_size
from moeedge.quant.identity import weights_identity
from moeedge.quant.importing import import_codes
from moeedge.quant.layer import ERROR_SUFFIX
from moeedge.quant.quick_copy import QuickCopy
from moeedge.quant.sampled_text import sample_text
from moeedge.quant.saved_work import SavedWork
from moeedge.quant.settings import QuantSettings
from moeedge.quant.survey import LayerSurvey, is_surveyed, survey
from moeedge.quant.trace import record_trace
from moeedge.quant.weights import quantise_weights
from moeedge.quant.workers import Tensors, Workers
from moeedge.store.cache import digest
from moeedge.store.manifest import Manifest, MlpReport, Origin, Recipe
from moeedge.store.output import new_output
from moeedge.store.record import RECORD, STARVED_BELOW, CalibrationRecord, MatrixRecord
from moeedge.store.sizes import average_bits, model_size
from moeedge.store.trace import TRACE

logger = logging.getLogger(__name__)

# Raise this when the format of saved work changes, or when the same layer would be quantised differently.
_SAVED_WORK_VERSION = 2


def quantize(
    files: CheckpointFiles, origin: Origin, out: Path, settings: QuantSettings, workers: Workers
) -> None:
    with closing(Checkpoint(files)) as checkpoint:
        if settings.keeps_codes(checkpoint.scheme) and not files.adapter:
            if workers.is_leader:
                import_codes(checkpoint, origin, out, workers)
        else:
            _round(checkpoint, origin, out, settings.for_source(checkpoint.scheme), workers)


def _round(
    checkpoint: Checkpoint, origin: Origin, out: Path, settings: QuantSettings, workers: Workers
) -> None:
    files = checkpoint.files
    # Under a limit, the bytes of an MTP head are better spent on the model.
    spec = replace(checkpoint.spec, mtp=None) if settings.limited else checkpoint.spec
    tokenizer, text = read_fitting_text(files, spec.vocab)
    corpus = (
        Corpus([], []) if settings.method == "rtn" else read_corpus(settings.calibration, tokenizer, text)
    )
    given = sum(map(len, corpus.sequences))
    missing = missing_tokens(spec, settings, given)
    manifest = Manifest(
        kind="quantised model",
        origin=origin,
        spec=spec,
        text=text,
        recipe=Recipe(settings.method, settings.average_bits, given + missing, []),
        # Rounding to nearest has no search that could make up for a coarse scale.
        scale_bits=16 if settings.method == "rtn" else 8,
    )
    tokenizer_file = tokenizer.to_str().encode()
    other_bytes = len(tokenizer_file) + len(msgspec.json.encode([origin, text, corpus.sources]))
    budget = Budget(manifest, other_bytes, settings)
    if any(max(sequence) >= spec.vocab for sequence in corpus.sequences):
        raise MoeEdgeError("The calibration text has a token that the model has no embedding for. Remove it.")
    limits = settings.max_size, settings.max_read, settings.survey_tokens
    key = digest([_SAVED_WORK_VERSION, weights_identity(files), manifest.recipe, corpus.sequences, limits])

    def read(name: str) -> Tensor:
        return checkpoint.read(name).to(workers.device)

    with new_output(out, manifest.kind, key) if workers.is_leader else nullcontext() as output:
        copy = QuickCopy(manifest, read, workers, output)
        # A survey reads every layer twice. The copy spares a streamed checkpoint those two downloads.
        surveys_copy = bool(files.remote and corpus.sequences)
        if output:
            copy_size = model_size(copy.manifest, 0) if missing or surveys_copy else 0
            notes = notes_size(spec, settings, given + missing)
            output.require_disk_space(max(copy_size + notes * surveys_copy, budget.largest_size() + notes))
            logger.info(
                f"Quantising on {workers.device}"
                + (f", with {workers.world_size} ranks." if workers.world_size > 1 else ".")
            )
        saved_work = SavedWork(output, workers)
        widths, surveys = budget.narrowest, []
        with closing(copy):
            if missing:
                sample = partial(sample_text, copy, corpus, missing)
                corpus = corpus.with_sampled(saved_work.once("sampled text", sample)["tokens"].tolist())
            if not surveys_copy:
                copy.close()
            if corpus.sequences:
                text_part = excerpts(corpus.sequences, settings.survey_tokens)
                from_copy = surveys_copy and not is_surveyed(spec, saved_work)
                surveyed = survey(spec, copy.reader() if from_copy else read, text_part, workers, saved_work)
                widths, surveys = budget.choose_widths(surveyed), surveyed.layers
        manifest = manifest.with_widths(widths)
        found = quantise_weights(manifest, read, corpus, surveys, workers, saved_work, output)
        if output:
            output.write_tensors(TRACE, record_trace(output.so_far(manifest), tokenizer)._asdict())
            output.write(TOKENIZER, tokenizer_file)
            output.write(RECORD, msgspec.json.encode(_record(corpus, surveys, found), order="deterministic"))
            recipe = Recipe(
                settings.method,
                round(average_bits(manifest), 2) if settings.limited else settings.average_bits,
                sum(map(len, corpus.sequences)),
                [
                    _mlp_report(layer, found[f"tokens {index}"].tolist())
                    for index, layer in enumerate(surveys)
                ],
            )
            output.finish(replace(manifest, recipe=recipe))


def _record(corpus: Corpus, surveys: list[LayerSurvey], found: Tensors) -> CalibrationRecord:
    def short(value: float) -> float:
        return float(f"{value:.4g}")

    sensitivity = {name: short(kl) for layer in surveys for name, kl in layer.sensitivity.items()}
    errors = {
        name.removesuffix(ERROR_SUFFIX): short(float(e))
        for name, e in found.items()
        if name.endswith(ERROR_SUFFIX)
    }
    return CalibrationRecord(
        corpus.sources, {name: MatrixRecord(e, sensitivity.get(name)) for name, e in errors.items()}
    )


def _mlp_report(layer: LayerSurvey, tokens: list[int]) -> MlpReport:
    starved = [expert for expert, count in enumerate(tokens) if count < STARVED_BELOW]
    return MlpReport(tokens, super_experts(layer.peaks), starved)
