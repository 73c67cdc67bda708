"""Quantise a Hugging Face model."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

import moeedge
from moeedge.cli.shared import byte_size, report
from moeedge.errors import MoeEdgeError

if TYPE_CHECKING:
    from moeedge.api.quantize import QuantisedModel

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
    if arguments.model is None:  # It came after --calibration, which took it for one of its own.
        if len(arguments.calibration) < 2:
            raise MoeEdgeError("Name the model to quantise: a Hugging Face name or a checkpoint's folder.")
        arguments.model = arguments.calibration.pop()
    names = "method", "bits", "calibration", "max_size", "max_read", "adapter", "device"
    options = {name: getattr(arguments, name) for name in names}
    if made := moeedge.quantize(arguments.model, arguments.output, **options):
        report(arguments, made, _summarise(made))


def _summarise(made: QuantisedModel) -> str:
    lines = [
        f"Wrote {made.output}: {made.bytes / 1e6:,.1f} MB, INT{made.bits}, {made.method}, "
        f"{made.calibration_tokens:,} calibration tokens.",
        f"{made.int8_matrices:,} matrices are INT8, "
        f"and a token reads about {made.bytes_per_token / 1e6:,.1f} MB.",
    ]
    if made.super_experts:
        lines.append(f"Super experts, kept in INT8: {_listed(made.super_experts)}.")
    if starved := made.starved_experts:
        lines.append(f"Experts with too few tokens, which used their layer's statistics: {_listed(starved)}.")
    return "\n".join(lines)


def _listed(experts: list[tuple[int, int]], most: int = 8) -> str:
    named = ", ".join(f"layer {layer} expert {expert}" for layer, expert in experts[:most])
    return named if len(experts) <= most else f"{named} and {len(experts) - most} more (see --json)"
