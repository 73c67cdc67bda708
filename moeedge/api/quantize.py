"""`moeedge.quantize`"""

from __future__ import annotations

import dataclasses
import logging
import os
from collections.abc import Sequence
from numbers import Integral, Real
from pathlib import Path
from statistics import median
from typing import get_args

from moeedge import stages
from moeedge.api.outputs import Written, output_path
from moeedge.arguments import AnyPath, as_list, as_path, one_of
from moeedge.backends.experts.budget import MemoryLimits
from moeedge.device.target import Target, find_target
from moeedge.errors import MoeEdgeError, explaining_os_errors
from moeedge.loading import choose_context
from moeedge.measure.plan import FEWEST_BITS, Planner
from moeedge.measure.summary import count_widths
from moeedge.model.architecture import read_config, read_spec
from moeedge.model.schemes import read_scheme
from moeedge.quant.corpus import MAX_TOKENS
from moeedge.quant.settings import Effort, QuantSettings
from moeedge.runtime.settings import check_range, parse_size
from moeedge.sources import find_config
from moeedge.store.folder import Folder
from moeedge.store.manifest import Method
from moeedge.store.output import check_output
from moeedge.store.record import read_record
from moeedge.store.sizes import bytes_per_token
from moeedge.store.weights import WIDTHS

logger = logging.getLogger(__name__)

_FP16_SCALE_BITS = 0.125  # What an imported scale adds to each weight, over a scale of one byte.


class QuantisedModel(Written):
    """The result of `quantize`.

    Attributes:
        bytes_per_token: About how many bytes of weights are read to decode one token.
        widths: The number of matrices with each number of bits.
        int8_matrices: The number of matrices with 8 bits.
        method: The quantisation method.
        bits: The average number of bits for each weight of the matrices, without their scales.
        calibration_tokens: The number of tokens that calibration used, with those that the model sampled.
        super_experts: The (layer, expert) pairs that are kept at 8 bits because their outputs are very large.
        starved_experts: The (layer, expert) pairs that got too few calibration tokens, and so used the
            statistics of their layer.
        rounding_error: The RMS of a typical matrix's error in its outputs, over that of the outputs. It is
            0 if the checkpoint's own codes were taken over.
    """

    bytes_per_token: int
    widths: dict[int, int]
    int8_matrices: int
    method: str
    bits: float
    calibration_tokens: int
    super_experts: list[tuple[int, int]]
    starved_experts: list[tuple[int, int]]
    rounding_error: float


@explaining_os_errors()
def quantize(
    model: AnyPath,
    out: AnyPath | None = None,
    method: str = "per-expert-awq",
    *,
    bits: float | None = None,
    calibration: AnyPath | Sequence[AnyPath] = (),
    max_size: str | int | None = None,
    max_read: str | int | None = None,
    target: AnyPath | None = None,
    context: int | None = None,
    reserve: str | int | None = None,
    effort: str = "normal",
    expert_tokens: int | None = None,
    adapter: AnyPath | None = None,
    device: str | None = None,
    stream: bool | None = None,
) -> QuantisedModel | None:
    """Quantises a checkpoint and writes the result to a folder. This needs the `convert` extra.

    With the default settings, the codes of an integer checkpoint are taken over exactly where they can be.

    Args:
        model: A Hugging Face name or a checkpoint's folder.
        out: The folder to write. The default is NAME-int4 in the current folder, or with `bits`
            a name such as NAME-int8.
        method: "per-expert-awq" gives every expert its own AWQ scales. "shared-awq" shares the gate and up
            scales among the experts of a layer. "rtn" rounds to nearest, with no calibration.
        bits: The average width of the matrices, from 2 to 8, such as 3.25. The default is 4.2, or as many
            as the limits allow. "rtn" takes 2, 3, 4, 5, 6 or 8, and its default is 4.
        calibration: Files or folders of your own text. The default is the built-in calibration set.
        max_size: A limit on the result's size, in bytes or as text such as "822MB". Room that is left under
            a limit is used to make the most sensitive matrices wider.
        max_read: A limit on the weights that are read for each token, in the same form.
        target: A device, as a name such as "orin-nx" or as a .toml file. If the model would not fit its
            memory, it gets the most bits that do.
        context: The context length that must fit on the target too. The default is as for `load`.
        reserve: Memory to leave for the target's other work, in bytes or as text such as "2GiB".
        effort: "normal", or "high", which takes about twice as long and is a little more accurate.
        expert_tokens: The model samples more calibration text until an average expert has this many tokens.
            The default is 8,192. With 0, nothing is sampled.
        adapter: A LoRA adapter to merge, as a folder or a Hugging Face name.
        device: "cpu", "cuda" or "cuda:N". The default is a GPU if there is one.
        stream: Whether to fetch each layer from Hugging Face when it is needed, and then drop it. The default
            is to do so only if the disk has no room for the whole checkpoint.

    Returns:
        A summary that can also be used as the folder's path. Under torchrun the ranks share the work, and
        all but the first return None.

    Raises:
        MoeEdgeError: If an argument is wrong, or a file cannot be read or written.
    """
    name = as_path("model", model)
    if bits is not None:
        check_range("bits", bits, Real, WIDTHS[0], WIDTHS[-1])
    if expert_tokens is not None:
        check_range("expert_tokens", expert_tokens, Integral, 0, MAX_TOKENS)
    settings = QuantSettings(
        method=one_of("method", method, get_args(Method)),
        bits=None if bits is None else int(bits) if bits in WIDTHS else float(bits),
        calibration=tuple(Path(as_path("calibration", each)) for each in as_list(calibration)),
        max_size=None if max_size is None else parse_size(max_size),
        max_read=None if max_read is None else parse_size(max_read),
        effort=one_of("effort", effort, get_args(Effort)),
        expert_tokens=None if expert_tokens is None else int(expert_tokens),
    )
    if target is not None:
        settings = _fitted(settings, name, find_target(as_path("target", target)), context, reserve)
    elif context is not None or reserve is not None:
        raise MoeEdgeError("--context and --reserve say what must fit on a device. Name it with --target.")
    path = output_path(out, name, f"int{bits or 4:g}")
    if os.environ.get("RANK", "0") == "0":  # Under torchrun, only the first rank writes.
        check_output(path, "quantised model")
    folder = stages.quantize(
        name,
        path,
        settings,
        device=None if device is None else str(device).lower(),
        adapter=None if adapter is None else as_path("adapter", adapter),
        ranks=True,
        stream=stream,
    )
    return None if folder is None else _describe(folder)


def _fitted(
    settings: QuantSettings, model: str, target: Target, context: int | None, reserve: str | int | None
) -> QuantSettings:
    """Lowers the average width until the model fits the target."""
    if settings.method == "rtn":
        raise MoeEdgeError("--target chooses each matrix's width by calibration. Leave out --rtn.")
    config = read_config(find_config(model))
    spec, scheme = read_spec(config), read_scheme(config)
    reserved = 0 if reserve is None else parse_size(reserve)
    limits = MemoryLimits(choose_context(spec.max_positions, context), reserved=reserved)
    most = Planner(spec, limits).most_bits(target)
    if most is None:
        raise MoeEdgeError(
            f"The target '{target.name}' does not say how much memory it has. Add memory_gb to it."
        )
    if most < FEWEST_BITS:
        raise MoeEdgeError(
            f"This model does not fit '{target.name}' at any width, with {limits.context:,} tokens. "
            "Lower --context or --reserve, or leave out --target and run it from an expert cache."
        )
    bits = min(most, settings.for_source(scheme).average_bits)
    logger.info(
        f"'{target.name}' holds up to {min(most, 8):g} bits, with {limits.context:,} tokens of context."
    )
    if scheme and settings.keeps_codes(scheme) and scheme.width + _FP16_SCALE_BITS <= most:
        return settings
    return dataclasses.replace(settings, bits=bits)


def _describe(folder: Folder) -> QuantisedModel:
    recipe = folder.manifest.recipe
    widths = count_widths(folder.manifest)
    mlps, record = list(enumerate(recipe.mlps)), read_record(folder)
    return QuantisedModel(
        output=str(folder.path),
        bytes=folder.size(),
        bytes_per_token=bytes_per_token(folder.manifest),
        widths=widths,
        int8_matrices=widths.get(8, 0),
        method=recipe.method,
        bits=recipe.bits,
        calibration_tokens=recipe.calibration_tokens,
        super_experts=[(layer, expert) for layer, mlp in mlps for expert in mlp.super_experts],
        starved_experts=[(layer, expert) for layer, mlp in mlps for expert in mlp.starved_experts],
        rounding_error=median(each.error for each in record.matrices.values()) if record else 0.0,
    )
