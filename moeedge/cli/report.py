"""`moeedge report`"""

from __future__ import annotations

from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING

import click

from moeedge.cli.options import ANY_MODEL, PATH, PATH_OR_NAME, json_option, model_argument, output_option
from moeedge.cli.output import print_result
from moeedge.errors import MoeEdgeError, require_torch
from moeedge.runtime.settings import check_range

if TYPE_CHECKING:
    from moeedge.measure.report import OnText
    from moeedge.store.folder import Folder


@click.command(epilog=ANY_MODEL)
@model_argument
@output_option("FILE", "the page", default="NAME-report.html")
@click.option(
    "--text",
    type=PATH,
    help="Measure the KL, the routers and the expert cache on your own text, from a file or a folder.",
)
@click.option(
    "--windows", default=16, metavar="N", help="The number of 512-token windows to use from --text."
)
@click.option(
    "--original",
    type=PATH_OR_NAME,
    help="The model to measure the KL from. The default is its own checkpoint.",
)
@click.option(
    "--target",
    type=PATH_OR_NAME,
    metavar="NAME|FILE",
    help="The device to project speeds for. The default is the bundle's.",
)
@json_option
def report(
    model: str,
    output: Path | None,
    text: Path | None,
    windows: int,
    original: str | None,
    target: str | None,
    as_json: bool,
) -> None:
    """Write an HTML report on a quantised model.

    It opens with a verdict and the next step, and then shows each expert's width, error and traffic.
    """
    import msgspec

    from moeedge import stages
    from moeedge.api.outputs import output_path
    from moeedge.measure.page import PAGE, write_page
    from moeedge.measure.report import make_report

    check_range("--windows", windows, Integral, 1, 64)
    out = output_path(output, model, "report.html")
    PAGE.check_destination(out)
    if (original or target) and not text:
        raise MoeEdgeError("--original and --target are for what is measured on your text. Give --text too.")
    stored = stages.as_stored(model)
    result = make_report(stored, _measure(stored, text, windows, original, target) if text else None)
    write_page(result, out)

    lines = [f"Wrote {out}.", result.verdict, f"Next: {result.next_step}"]
    if tests := {index: layer.router_test for index, layer in enumerate(result.layers) if layer.router_test}:
        flagged = ", ".join(str(index) for index, test in tests.items() if test.concentrated)
        dead = sum(len(test.dead_experts) for test in tests.values())
        lines.append(f"Dead experts on {result.text_tokens:,} tokens: {dead}.")
        lines.append(f"Layers whose top three experts get too many tokens: {flagged or 'none'}.")
    print_result({"output": str(out), **msgspec.to_builtins(result)}, "\n".join(lines), as_json)


def _measure(stored: Folder, text: Path, windows: int, original: str | None, target: str | None) -> OnText:
    require_torch("Measuring on your text")
    from moeedge.api.evaluate import open_original
    from moeedge.device.target import find_target
    from moeedge.loading import load
    from moeedge.measure.on_text import measure_on_text
    from moeedge.quant.corpus import WINDOW, read_corpus, sample
    from moeedge.sources import is_at_hand
    from moeedge.store.manifest import Origin

    manifest = stored.manifest
    device = manifest.target if manifest.target.sm and not target else find_target(target or "cpu")
    sequences = sample(
        read_corpus([text], stored.read_tokenizer(), manifest.text).sequences, windows * WINDOW
    )
    # A checkpoint may be a very large download, so it is fetched only if it is named.
    origin = Origin(original) if original else manifest.origin
    reference = open_original(origin) if original or is_at_hand(origin) else None
    with load(stored.path, "cpu") as model:
        return measure_on_text(stored, model, sequences, reference, device)
