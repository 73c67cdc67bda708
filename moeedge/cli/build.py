"""Build a bundle: a quantised model made ready for a device."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from pathlib import Path

from moeedge.cli.plan import verdict
from moeedge.cli.shared import default_output, report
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
    from moeedge import bundling, sources, stages
    from moeedge.backends.experts.budget import Request
    from moeedge.device.detect import detect_target
    from moeedge.device.target import find_target
    from moeedge.errors import say
    from moeedge.loading import choose_context
    from moeedge.measure.plan import Planner
    from moeedge.store.output import check_output

    target = arguments.target and find_target(arguments.target)
    source, out = sources.open_stored(arguments.model), arguments.output
    if source and {"cuda", "tensorrt"} & set(source.manifest.backends) and not target:
        target = source.manifest.target
        if not arguments.backend:  # Which would drop the others.
            out = out or source.path  # A bundle is finished where it lies.
    if not target:
        target = detect_target()
        say(f"Building for this machine, which is the target '{target.name}'.")
    out = out or default_output(arguments.model, Path(target.name).name)
    check_output(out, "bundle")
    if not source:  # Quantising comes first, and must not be what a missing library wastes.
        bundling.check_backends(
            target, arguments.backend or ["tensorrt"] * (target.engines == "tensorrt-rtx")
        )
    source = source or stages.as_quantised(arguments.model)
    backends = list(dict.fromkeys(arguments.backend or bundling.default_backends(source, target)))
    request = Request(choose_context(source.manifest.spec.max_positions, None), may_shorten=True)
    fit = Planner(source.manifest, request).fit(target)
    if fit.remedy:
        say(f"This model may not fit. {verdict(fit)}")
    bundle = stages.build(source, out, target, backends)

    engines = [entry.size for name, entry in bundle.manifest.files.items() if name.endswith(".engine")]
    result = {
        "output": str(out),
        "bytes": bundle.size(),
        "target": target.name,
        "backends": bundle.manifest.backends,
        "engines": len(engines),
        "engine_bytes": sum(engines),
    }
    text = f"Wrote {out}: {bundle.size() / 1e6:,.1f} MB, for '{target.name}' ({', '.join(backends)})"
    report(
        arguments,
        result,
        text + (f", with {len(engines):,} engines of {sum(engines) / 1e6:,.1f} MB." if engines else "."),
    )
