"""`moeedge.quantize`"""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import get_args

from moeedge import stages
from moeedge.api.outputs import Written, output_path
from moeedge.arguments import AnyPath, as_list, as_path, one_of
from moeedge.backends.cpu.layout import LAYOUT
from moeedge.errors import explaining_os_errors
from moeedge.quant.settings import QuantSettings
from moeedge.runtime.settings import parse_size
from moeedge.store.folder import Folder
from moeedge.store.manifest import Method
from moeedge.store.output import check_output


class QuantisedModel(Written):
    bytes_per_token: int
    int8_matrices: int
    method: str
    bits: int
    calibration_tokens: int
    super_experts: list[tuple[int, int]]  # Each is a layer and an expert.
    starved_experts: list[tuple[int, int]]


@explaining_os_errors()
def quantize(
    model: AnyPath,
    out: AnyPath | None = None,
    method: str = "per-expert-awq",
    *,
    bits: int = 4,
    calibration: AnyPath | Sequence[AnyPath] = (),
    max_size: str | int | None = None,
    max_read: str | int | None = None,
    adapter: AnyPath | None = None,
    device: str | None = None,
) -> QuantisedModel | None:
    """Quantises a checkpoint, given as a folder or a Hugging Face name.

    `method` is "per-expert-awq", "shared-awq" or "rtn". `calibration` names files or folders of text.
    `max_size` and `max_read`, such as "822MB", limit the result's size and what a token reads of it.
    `adapter` is a LoRA adapter to merge. `device` is "cpu", "cuda" or "cuda:N".
    Under torchrun the ranks share the work, and all but the first return None.
    """
    name = as_path("model", model)
    settings = QuantSettings(
        method=one_of("method", method, get_args(Method)),
        bits=one_of("bits", bits, (4, 8)),
        calibration=tuple(Path(as_path("calibration", each)) for each in as_list(calibration)),
        max_size=None if max_size is None else parse_size(max_size),
        max_read=None if max_read is None else parse_size(max_read),
    )
    path = output_path(out, name, f"int{bits}")
    if os.environ.get("RANK", "0") == "0":  # Under torchrun, only the first rank writes.
        check_output(path, "quantised model")
    folder = stages.quantize(
        name,
        path,
        settings,
        device=None if device is None else str(device).lower(),
        adapter=None if adapter is None else as_path("adapter", adapter),
        ranks=True,
    )
    return None if folder is None else _describe(folder)


def _describe(folder: Folder) -> QuantisedModel:
    recipe = folder.manifest.recipe
    mlps = list(enumerate(recipe.mlps))
    return QuantisedModel(
        output=str(folder.path),
        bytes=folder.size(),
        bytes_per_token=LAYOUT.bytes_per_token(folder.manifest),
        int8_matrices=len(folder.manifest.int8),
        method=recipe.method,
        bits=recipe.bits,
        calibration_tokens=recipe.calibration_tokens,
        super_experts=[(layer, expert) for layer, mlp in mlps for expert in mlp.super_experts],
        starved_experts=[(layer, expert) for layer, mlp in mlps for expert in mlp.starved_experts],
    )
