"""Taking over the codes and scales of an integer checkpoint, with no calibration and no second rounding."""

from __future__ import annotations

import logging
import math
from pathlib import Path

import msgspec
import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor
from torch.nn.functional import pad

from moeedge.model.checkpoint import Checkpoint
from moeedge.model.decoding import Decoded
from moeedge.model.names import Weight
from moeedge.model.text import TOKENIZER
from moeedge.model.tokenizer_reader import read_fitting_text
from moeedge.progress import progress_bar
from moeedge.quant.costs import expected_manifest
from moeedge.quant.matrices import QuantisedMatrix, quantise_table
from moeedge.quant.rounding import round_nearest
from moeedge.quant.settings import QuantSettings
from moeedge.quant.trace import record_trace
from moeedge.quant.workers import Workers
from moeedge.store.head import COARSE_HEAD
from moeedge.store.layout import file_layers, is_matrix, weights_in
from moeedge.store.manifest import Origin, Recipe
from moeedge.store.output import new_output
from moeedge.store.record import RECORD, CalibrationRecord, MatrixRecord
from moeedge.store.sizes import average_bits, model_size
from moeedge.store.trace import TRACE
from moeedge.store.weights import GROUP, WIDTHS, Matrix, Stored, code_range

logger = logging.getLogger(__name__)

# With no calibration, a coarse head of 4 bits would cause most of the error.
_COARSE_HEAD_BITS = 6
_ROWS_AT_ONCE = 4096


def import_codes(checkpoint: Checkpoint, origin: Origin, out: Path, workers: Workers) -> None:
    assert checkpoint.scheme
    spec = replace(checkpoint.spec, mtp=None)
    tokenizer, text = read_fitting_text(checkpoint.files, spec.vocab)
    manifest = expected_manifest(spec, checkpoint.scheme, QuantSettings())
    manifest = replace(manifest, origin=origin, text=text, rotated=False)
    widths = {name: entry.bits for name, entry in manifest.weights.items()}
    errors: dict[str, float] = {}

    def convert(name: str, weight: Weight) -> Stored:
        if not is_matrix(weight):
            return quantise_table(checkpoint.read(name)) if weight.role == "table" else read_floats(name)
        if name == COARSE_HEAD:  # It only picks a shortlist, which the table then scores.
            widths[name] = _COARSE_HEAD_BITS
            return _rounded(checkpoint.read(spec.head), _COARSE_HEAD_BITS).matrix
        stored = checkpoint.read_codes(name)
        matrix, errors[name] = (stored and _exact(*stored)) or _rounded(checkpoint.read(name), WIDTHS[-1])
        widths[name] = matrix.bits
        return matrix

    def read_floats(name: str) -> Stored:
        return checkpoint.read(name).numpy()

    with new_output(out, manifest.kind) as output:
        output.require_disk_space(model_size(manifest, 0))
        logger.info(f"Taking over this checkpoint's {checkpoint.scheme.method} codes as they are.")
        for layer in progress_bar(file_layers(spec), "Importing", unit="file"):
            weights = weights_in(spec, layer) if layer is None else spec.layer_weights(layer)
            found = dict(
                zip(weights, workers.map_threads(lambda x: convert(*x), list(weights.items())), strict=True)
            )
            if any(widths[name] != manifest.bits(name) for name in weights_in(spec, layer)):
                manifest = manifest.with_widths(widths)
            output.pack_weights(manifest, layer, found.__getitem__)
        if rounded := sum(map(bool, errors.values())):
            logger.info(f"{rounded:,} of {len(errors):,} matrices had no codes to keep, and now have 8 bits.")
        output.write_tensors(TRACE, record_trace(output.so_far(manifest), tokenizer)._asdict())
        output.write(TOKENIZER, tokenizer.to_str().encode())
        record = CalibrationRecord([], {name: MatrixRecord(error, None) for name, error in errors.items()})
        output.write(RECORD, msgspec.json.encode(record, order="deterministic"))
        output.finish(replace(manifest, recipe=Recipe("imported", round(average_bits(manifest), 2), 0, [])))


def _exact(stored: Decoded, multiplier: float) -> QuantisedMatrix | None:
    """Returns None if a group has several scales, or FP16 cannot hold one."""
    if not multiplier:
        return None
    inputs = stored.codes.shape[1]
    codes, steps = (_in_groups(each) for each in stored)
    scales = steps[:, :, :1]
    if not (torch.equal(steps, scales.expand_as(steps)) or ((steps == scales) | (codes == 0)).all()):
        return None
    if not (scales > 0).all():  # TensorRT takes only positive scales.
        codes, scales = codes * scales.sign(), torch.where(scales == 0, scales.abs().max(), scales.abs())
    # A power of two moves the scales into FP16's range, and changes none of their bits.
    shift = 2.0 ** -math.frexp(float(scales.max()) or 1)[1]
    halves = (scales * shift).half()
    lowest, highest = map(int, codes.aminmax())
    fitting = (bits for bits in WIDTHS if bits >= 4 and {lowest, highest} <= set(code_range(bits)))
    if not torch.equal(halves.float(), scales * shift) or not (bits := next(fitting, 0)):
        return None
    input_scale = np.full(inputs, shift / multiplier, np.float32)
    arrays = codes.flatten(1).to(torch.int8).numpy(), halves[:, :, 0].numpy()
    return QuantisedMatrix(Matrix(bits, *arrays, input_scale, rotated=False), 0.0)


def _rounded(weight: Tensor, bits: int) -> QuantisedMatrix:
    shift = 1 / (float(weight.abs().max()) or 1)
    parts = [
        round_nearest(_in_groups(rows * shift).flatten(1), bits, 16) for rows in weight.split(_ROWS_AT_ONCE)
    ]
    codes, scales = (torch.cat(each).numpy() for each in zip(*parts, strict=True))
    input_scale = np.full(weight.shape[1], shift, np.float32)
    sample = Matrix(bits, codes[:GROUP], scales[:GROUP], input_scale, rotated=False).dequantise()
    error = (torch.from_numpy(sample) - weight[:GROUP]).norm() / weight[:GROUP].norm().clamp(min=1e-30)
    return QuantisedMatrix(Matrix(bits, codes, scales, input_scale, rotated=False), float(error))


def _in_groups(matrix: Tensor) -> Tensor:
    groups: Tensor = pad(matrix, (0, -matrix.shape[1] % GROUP)).unflatten(1, (-1, GROUP))
    return groups
