"""Export ONNX graphs: the trunk cut at each router, and one graph for each expert."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from pathlib import Path

import moeedge
from moeedge.cli.shared import report


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", help="a quantised model, a checkpoint's folder or a Hugging Face name")
    parser.add_argument("-o", "--output", type=Path, metavar="DIR", help="default: NAME-onnx")
    meaning = "of matrix products and the cache: fp16 for a GPU (the default), or fp32 for a CPU"
    parser.add_argument("--precision", type=str.lower, choices=["fp16", "fp32"], default="fp16", help=meaning)


def main(arguments: Namespace) -> None:
    made = moeedge.export(arguments.model, arguments.output, precision=arguments.precision)
    summary = f"{made.bytes / 1e6:,.1f} MB, {made.graphs:,} graphs, listed in {made.index}"
    report(arguments, made, f"Wrote {made.output}: {summary}.")
