"""Measure how closely a quantised model follows the original."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from numbers import Integral
from pathlib import Path

from moeedge.cli.shared import ANY_MODEL, add_backend_arguments, report, table
from moeedge.errors import MoeEdgeError, require_torch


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
    require_torch("Running the original model")
    import msgspec

    from moeedge import sources, stages
    from moeedge.backends.reference.backend import dequantising
    from moeedge.loading import load
    from moeedge.measure.quality import Original, evaluate, read_windows
    from moeedge.model.checkpoint import Checkpoint
    from moeedge.quant.documents import read_prose
    from moeedge.runtime.settings import check_range

    check_range("--windows", arguments.windows, Integral, 1, 4096)
    text = read_prose(arguments.text)
    stored = sources.open_stored(arguments.model) or stages.as_quantised(arguments.model)
    origin = stored.manifest.origin
    if not (arguments.original or origin.revision or Path(origin.model).exists()):
        raise MoeEdgeError(f"The original model is no longer at {origin.model}. Name it with --original.")
    name, revision = (arguments.original, None) if arguments.original else (origin.model, origin.revision)
    if sources.open_stored(name):
        weights = stages.as_quantised(name)
        original = Original(
            name, weights.manifest.spec, dequantising(weights.weight_reader()), quantised=True
        )
    else:
        adapter = None if arguments.original else origin.adapter
        checkpoint = Checkpoint(sources.find_checkpoint(name, revision, adapter)[0])
        original = Original(name, checkpoint.spec, checkpoint.read, quantised=False)
    model = load(stored.path, arguments.backend, arguments.threads, eager=arguments.eager)
    quality = evaluate(model, original, read_windows(model, text, arguments.windows))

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
    report(arguments, msgspec.to_builtins(quality), table(lines))
