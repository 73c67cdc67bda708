"""Quantise a Hugging Face model."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from pathlib import Path

from moeedge.cli.shared import default_output, report
from moeedge.errors import MoeEdgeError

_METHODS = {
    "per-expert-awq": "give every expert its own AWQ scales (the default)",
    "shared-awq": "share the gate and up scales among a layer's experts",
    "rtn": "round to nearest with no calibration: quick, and further from the original",
}


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", help="a Hugging Face name or a checkpoint's folder")
    parser.add_argument("-o", "--output", type=Path, metavar="DIR", help="default: NAME-int4 or NAME-int8")
    methods = parser.add_mutually_exclusive_group()
    for method, meaning in _METHODS.items():
        methods.add_argument(f"--{method}", dest="method", action="store_const", const=method, help=meaning)
    parser.add_argument("--bits", type=int, choices=[4, 8], default=4, help="default: 4")
    parser.add_argument("--calibration", type=Path, metavar="FILE", help="your own text, plain or as .jsonl")
    parser.set_defaults(method="per-expert-awq")


def main(arguments: Namespace) -> None:
    from moeedge import stages

    if arguments.calibration and arguments.method == "rtn":
        raise MoeEdgeError("--rtn does not calibrate. Leave out either --rtn or --calibration.")
    out = arguments.output or default_output(arguments.model, f"int{arguments.bits}")
    folder = stages.quantize(arguments.model, out, arguments.method, arguments.bits, arguments.calibration)
    recipe = folder.manifest.recipe
    supers = [(layer, expert) for layer, bank in enumerate(recipe.banks) for expert in bank.super_experts]
    starved = [(layer, expert) for layer, bank in enumerate(recipe.banks) for expert in bank.starved_experts]
    lines = [
        f"Wrote {out}: {folder.size() / 1e6:,.1f} MB, INT{recipe.bits}, {recipe.method}, "
        f"{recipe.calibration_tokens:,} calibration tokens."
    ]
    if supers:
        lines.append(f"Super experts, kept in INT8: {_listed(supers)}.")
    if starved:
        lines.append(f"Experts with too few tokens, which used their layer's statistics: {_listed(starved)}.")
    result = {
        "output": str(out),
        "bytes": folder.size(),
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
