"""`moeedge export`"""

from __future__ import annotations

from pathlib import Path

import click

import moeedge
from moeedge.cli.options import json_option, model_argument, output_option
from moeedge.cli.output import megabytes, print_result


@click.command()
@model_argument
@output_option("DIR", "the graphs", default="NAME-onnx")
@click.option(
    "--precision",
    type=click.Choice(["fp16", "fp32"], case_sensitive=False),
    default="fp16",
    help="The precision of matrix products and the KV cache. Use fp16 for a GPU, and fp32 for a CPU.",
)
@json_option
def export(model: str, output: Path | None, precision: str, as_json: bool) -> None:
    """Export a model as ONNX graphs.

    The model is cut at each router, and each expert gets a graph of its own.

    MODEL is a quantised model, a checkpoint's folder or a Hugging Face name.
    """
    result = moeedge.export(model, output, precision=precision)
    summary = f"{megabytes(result.bytes)}, {result.graphs:,} graphs, listed in {result.index}"
    print_result(result, f"Wrote {result.output}: {summary}.", as_json)
