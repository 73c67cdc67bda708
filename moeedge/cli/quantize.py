"""Quantise a Hugging Face model."""

from __future__ import annotations

import os
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from moeedge.cli.shared import byte_size, default_output, report
from moeedge.errors import MoeEdgeError

if TYPE_CHECKING:
    from moeedge.store.folder import Folder

_METHODS = {
    "per-expert-awq": "give every expert its own AWQ scales (the default)",
    "shared-awq": "share the gate and up scales among a layer's experts",
    "rtn": "round to nearest with no calibration: quick, and further from the original",
}


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", nargs="?", help="a Hugging Face name or a checkpoint's folder")
    parser.add_argument("-o", "--output", type=Path, metavar="DIR", help="default: NAME-int4 or NAME-int8")
    parser.add_argument("--adapter", metavar="PATH", help="a LoRA adapter to merge, as PEFT saves it")
    methods = parser.add_mutually_exclusive_group()
    for method, meaning in _METHODS.items():
        methods.add_argument(f"--{method}", dest="method", action="store_const", const=method, help=meaning)
    parser.add_argument("--bits", type=int, choices=[4, 8], default=4, help="default: 4")
    parser.add_argument(
        "--calibration",
        nargs="+",
        action="extend",
        default=[],
        metavar="PATH",
        help="your own text: files or folders, as prose, JSON or JSON Lines",
    )
    parser.add_argument(
        "--max-size", type=byte_size, metavar="SIZE", help="of the result, such as 822MB or 4GiB"
    )
    parser.add_argument(
        "--max-read", type=byte_size, metavar="SIZE", help="of the weights read for each token"
    )
    parser.add_argument(
        "--device", type=str.lower, help="cpu, cuda or cuda:N (default: a GPU if there is one)"
    )
    parser.set_defaults(method="per-expert-awq")


def main(arguments: Namespace) -> None:
    from moeedge import sources
    from moeedge.quant.settings import Settings
    from moeedge.store.folder import Folder
    from moeedge.store.output import check_output

    if arguments.model is None:  # It came after --calibration, which took it for one of its own.
        if len(arguments.calibration) < 2:
            raise MoeEdgeError("Name the model to quantise: a Hugging Face name or a checkpoint's folder.")
        arguments.model = arguments.calibration.pop()
    paths = tuple(map(Path, arguments.calibration))
    settings = Settings(arguments.method, arguments.bits, paths, arguments.max_size, arguments.max_read)
    out = arguments.output or default_output(arguments.model, f"int{arguments.bits}")
    if os.environ.get("RANK", "0") == "0":  # Under torchrun, only the first rank writes.
        check_output(out, "quantised model")
    checkpoint, origin = sources.find_checkpoint(arguments.model, adapter=arguments.adapter)
    from moeedge.quant.quantize import quantize
    from moeedge.quant.team import gather_team

    with gather_team(arguments.device, ranks=True) as team:
        quantize(checkpoint, origin, out, settings, team)
    if team.leads:
        _summarise(arguments, Folder(out))


def _summarise(arguments: Namespace, folder: Folder) -> None:
    from moeedge.backends.cpu.layout import LAYOUT

    out, read = folder.path, LAYOUT.bytes_per_token(folder.manifest)
    recipe = folder.manifest.recipe
    supers = [(layer, expert) for layer, bank in enumerate(recipe.banks) for expert in bank.super_experts]
    starved = [(layer, expert) for layer, bank in enumerate(recipe.banks) for expert in bank.starved_experts]
    lines = [
        f"Wrote {out}: {folder.size() / 1e6:,.1f} MB, INT{recipe.bits}, {recipe.method}, "
        f"{recipe.calibration_tokens:,} calibration tokens.",
        f"{len(folder.manifest.int8):,} matrices are INT8, and a token reads about {read / 1e6:,.1f} MB.",
    ]
    if supers:
        lines.append(f"Super experts, kept in INT8: {_listed(supers)}.")
    if starved:
        lines.append(f"Experts with too few tokens, which used their layer's statistics: {_listed(starved)}.")
    result = {
        "output": str(out),
        "bytes": folder.size(),
        "bytes_per_token": read,
        "int8_matrices": len(folder.manifest.int8),
        "method": recipe.method,
        "bits": recipe.bits,
        "calibration_tokens": recipe.calibration_tokens,
        "super_experts": supers,
        "starved_experts": starved,
    }
    report(arguments, result, "\n".join(lines))


def _listed(experts: list[tuple[int, int]], most: int = 8) -> str:
    named = ", ".join(f"layer {layer} expert {expert}" for layer, expert in experts[:most])
    return named if len(experts) <= most else f"{named} and {len(experts) - most} more (see --json)"
