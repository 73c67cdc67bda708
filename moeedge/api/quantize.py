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
    """The result of `quantize`.

    Attributes:
        bytes_per_token: About how many bytes of weights the CPU back end reads to decode one token.
        int8_matrices: The number of matrices that are stored in INT8.
        method: The quantisation method.
        bits: The number of bits for each weight of the other matrices.
        calibration_tokens: The number of tokens that calibration used.
        super_experts: The (layer, expert) pairs that are kept in INT8 because their outputs are very large.
        starved_experts: The (layer, expert) pairs that got too few calibration tokens, and so used the
            statistics of their layer.
    """

    bytes_per_token: int
    int8_matrices: int
    method: str
    bits: int
    calibration_tokens: int
    super_experts: list[tuple[int, int]]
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
    """Quantises a checkpoint and writes the result to a folder. This needs the `convert` extra.

    Args:
        model: A Hugging Face name or a checkpoint's folder.
        out: The folder to write. The default is NAME-int4 or NAME-int8 in the current folder.
        method: "per-expert-awq" gives every expert its own AWQ scales. "shared-awq" shares the gate and up
            scales among the experts of a layer. "rtn" rounds to nearest, with no calibration.
        bits: 4 or 8.
        calibration: Files or folders of your own text. The default is the built-in calibration set.
        max_size: A limit on the result's size, in bytes or as text such as "822MB". Room that is left under
            a limit is used to keep more matrices in INT8.
        max_read: A limit on the weights that are read for each token, in the same form.
        adapter: A LoRA adapter to merge, as a folder or a Hugging Face name.
        device: "cpu", "cuda" or "cuda:N". The default is a GPU if there is one.

    Returns:
        A summary that can also be used as the folder's path. Under torchrun the ranks share the work, and
        all but the first return None.

    Raises:
        MoeEdgeError: If an argument is wrong, or a file cannot be read or written.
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
