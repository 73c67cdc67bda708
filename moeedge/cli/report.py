"""`moeedge report`"""

from __future__ import annotations

from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING

import click

from moeedge.cli.options import ANY_MODEL, PATH, json_option, model_argument, output_option
from moeedge.cli.output import print_result
from moeedge.errors import MoeEdgeError, require_torch
from moeedge.runtime.settings import check_range

if TYPE_CHECKING:
    from moeedge.measure.report import RouterTest
    from moeedge.store.folder import Folder


@click.command(epilog=ANY_MODEL)
@model_argument
@output_option("FILE", "the page", default="NAME-report.html")
@click.option(
    "--text",
    type=PATH,
    help="Test the routers on your own text: a folder, or a plain text or JSON Lines file.",
)
@click.option(
    "--windows", default=16, metavar="N", help="The number of 512-token windows to use from --text."
)
@json_option
def report(model: str, output: Path | None, text: Path | None, windows: int, as_json: bool) -> None:
    """Write an HTML report on a quantised model.

    It shows the bit width, the quantisation error and the share of tokens of each expert.
    """
    import msgspec

    from moeedge import stages
    from moeedge.api.outputs import output_path
    from moeedge.measure.page import PAGE, write_page
    from moeedge.measure.report import make_report

    check_range("--windows", windows, Integral, 1, 64)
    out = output_path(output, model, "report.html")
    PAGE.check_destination(out)
    stored = stages.as_stored(model)
    result = make_report(stored, _test_routers(model, stored, text, windows) if text else None)
    write_page(result, out)

    lines = [f"Wrote {out}."]
    if tests := {index: layer.router_test for index, layer in enumerate(result.layers) if layer.router_test}:
        flagged = ", ".join(str(index) for index, test in tests.items() if test.concentrated)
        dead = sum(len(test.dead_experts) for test in tests.values())
        lines.append(f"Dead experts on {result.text_tokens:,} tokens: {dead}.")
        lines.append(f"Layers whose top three experts get too many tokens: {flagged or 'none'}.")
    print_result({"output": str(out), **msgspec.to_builtins(result)}, "\n".join(lines), as_json)


def _test_routers(model: str, stored: Folder, text: Path, windows: int) -> list[RouterTest | None]:
    require_torch("Testing the routers")
    from moeedge.measure.routing import measure_routers
    from moeedge.quant.corpus import WINDOW, read_corpus, sample

    if not any(layer.mlp.router for layer in stored.manifest.spec.layers):
        raise MoeEdgeError(f"{model} is a dense model, with no routers to test. Leave out --text.")
    corpus = read_corpus([text], stored.read_tokenizer(), stored.manifest.text)
    return measure_routers(stored, sample(corpus.sequences, windows * WINDOW))
