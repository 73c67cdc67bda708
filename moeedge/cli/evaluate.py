"""Measure how closely a quantised model follows the original."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from pathlib import Path

import moeedge
from moeedge.cli.shared import ANY_MODEL, add_backend_arguments, report, table


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", help=ANY_MODEL)
    parser.add_argument(
        "--text", type=Path, required=True, metavar="FILE", help="text that calibration did not see"
    )
    parser.add_argument(
        "--windows", type=int, default=12, metavar="N", help="of 512 tokens each (default: 12)"
    )
    parser.add_argument(
        "--original",
        metavar="MODEL",
        help="a checkpoint (default: the one that was quantised) or a quantised model",
    )
    add_backend_arguments(parser)


def main(arguments: Namespace) -> None:
    options = {
        name: getattr(arguments, name) for name in ("windows", "original", "backend", "threads", "eager")
    }
    quality = moeedge.evaluate(arguments.model, arguments.text, **options)
    lines = {
        "Back end": quality.backend,
        "Scored": f"{quality.scored_tokens:,} tokens in {quality.windows} window(s)",
        "KL from the original": f"{quality.kl:.4f}",
        "Top-1 agreement": f"{quality.top1_agreement:.1%}",
        "Routing agreement": "no routers"
        if quality.routing_agreement is None
        else f"{quality.routing_agreement:.1%}",
        "Perplexity": f"{quality.perplexity:.3f} (the original's is {quality.original_perplexity:.3f})",
    }
    report(arguments, quality, table(lines))
