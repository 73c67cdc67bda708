"""Build a bundle: a quantised model made ready for a device."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from pathlib import Path

import moeedge
from moeedge.cli.shared import report
from moeedge.runtime.settings import BUNDLE_BACKENDS


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "model", help="a quantised model or a checkpoint; or an export or a bundle, to add engines"
    )
    parser.add_argument("-o", "--output", type=Path, metavar="BUNDLE", help="default: NAME-TARGET")
    parser.add_argument(
        "--target", help="cpu, orin, rtx, another name or a .toml file (default: this machine)"
    )
    parser.add_argument(
        "--backend",
        type=str.lower,
        choices=BUNDLE_BACKENDS,
        action="append",
        help="may be repeated (default: the target's own)",
    )


def main(arguments: Namespace) -> None:
    bundle = moeedge.build(
        arguments.model, arguments.output, target=arguments.target, backend=arguments.backend
    )
    size, backends = f"{bundle.bytes / 1e6:,.1f} MB", ", ".join(bundle.backends)
    text = f"Wrote {bundle.output}: {size}, for '{bundle.target}' ({backends})"
    engines = (
        f", with {bundle.engines:,} engines of {bundle.engine_bytes / 1e6:,.1f} MB" if bundle.engines else ""
    )
    report(arguments, bundle, f"{text}{engines}.")
