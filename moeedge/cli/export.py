"""Export ONNX graphs: the trunk cut at each router, and one graph for each expert."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from pathlib import Path

from moeedge.cli.shared import default_output, report


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", help="a quantised model, a checkpoint's folder or a Hugging Face name")
    parser.add_argument("-o", "--output", type=Path, metavar="DIR", help="default: NAME-onnx")
    meaning = "of matrix products and the cache: fp16 for a GPU (the default), or fp32 for a CPU"
    parser.add_argument("--precision", type=str.lower, choices=["fp16", "fp32"], default="fp16", help=meaning)


def main(arguments: Namespace) -> None:
    from moeedge import stages
    from moeedge.backends.engines.index import INDEX, read_index
    from moeedge.device.target import Target
    from moeedge.store.output import check_output

    out = arguments.output or default_output(arguments.model, "onnx")
    check_output(out, "bundle")
    folder = stages.build(
        stages.as_quantised(arguments.model), out, Target("any"), ["onnxruntime"], arguments.precision
    )
    graphs = len(read_index(folder).graphs)
    result = {"output": str(out), "bytes": folder.size(), "graphs": graphs, "index": str(out / INDEX)}
    report(
        arguments,
        result,
        f"Wrote {out}: {folder.size() / 1e6:,.1f} MB, {graphs:,} graphs, listed in {INDEX}.",
    )
