"""`moeedge eval`"""

from __future__ import annotations

from pathlib import Path

import click

import moeedge
from moeedge.cli.options import (
    ANY_MODEL,
    PATH,
    PATH_OR_NAME,
    backend_options,
    json_option,
    kv_cache_option,
    model_argument,
)
from moeedge.cli.output import format_table, print_result


@click.command("eval", epilog=ANY_MODEL)
@model_argument
@click.option(
    "--text", type=PATH, required=True, metavar="FILE", help="The text to score. Do not use calibration text."
)
@click.option("--windows", default=12, metavar="N", help="The number of 512-token windows to score.")
@click.option(
    "--original",
    type=PATH_OR_NAME,
    metavar="MODEL",
    help="The checkpoint or quantised model to compare with. The default is the source checkpoint.",
)
@kv_cache_option
@backend_options()
@json_option
def evaluate(
    model: str,
    text: Path,
    windows: int,
    original: str | None,
    kv_cache: str | None,
    backend: str | None,
    eager: bool,
    threads: int | None,
    as_json: bool,
) -> None:
    """Measure how closely a quantised model follows the original."""
    quality = moeedge.evaluate(
        model,
        text,
        windows=windows,
        original=original,
        backend=backend,
        threads=threads,
        eager=eager,
        kv_cache=kv_cache,
    )
    routing = quality.routing_agreement
    rows = [
        ("Back end", quality.backend),
        ("Scored", f"{quality.scored_tokens:,} tokens in {quality.windows} window(s)"),
        ("KL from the original", f"{quality.kl:.4f}"),
        ("Top-1 agreement", f"{quality.top1_agreement:.1%}"),
        ("Routing agreement", "no routers" if routing is None else f"{routing:.1%}"),
        ("Perplexity", f"{quality.perplexity:.3f} (the original's is {quality.original_perplexity:.3f})"),
    ]
    print_result(quality, format_table(rows), as_json)
