"""Build a bundle: a quantised model laid out for a device."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from pathlib import Path

from moeedge.cli.shared import default_output, report


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", help="a quantised model, a checkpoint's folder or a Hugging Face name")
    parser.add_argument("-o", "--output", type=Path, metavar="BUNDLE", help="default: NAME-TARGET")
    parser.add_argument("--target", type=str.lower, choices=["cpu"], default="cpu", help="default: cpu")
    parser.add_argument("--backend", type=str.lower, choices=["cpu"], help="default: the target's own")


def main(arguments: Namespace) -> None:
    from moeedge import stages

    out = arguments.output or default_output(arguments.model, arguments.target)
    bundle = stages.build(stages.as_quantised(arguments.model), out)
    result = {"output": str(out), "bytes": bundle.size(), "backends": bundle.manifest.backends}
    report(
        arguments,
        result,
        f"Wrote {out}: {bundle.size() / 1e6:,.1f} MB, for {', '.join(bundle.manifest.backends)}.",
    )
