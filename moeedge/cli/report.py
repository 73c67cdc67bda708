"""Write a page on a quantised model's experts, widths, errors and routing."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING

from moeedge.cli.shared import ANY_MODEL, default_output, report
from moeedge.errors import MoeEdgeError, require_torch

if TYPE_CHECKING:
    from moeedge.measure.report import RouterTest
    from moeedge.store.folder import Folder


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", help=ANY_MODEL)
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", help="default: NAME-report.html")
    parser.add_argument(
        "--text",
        type=Path,
        metavar="FILE",
        help="test the routers on your own text: plain, .jsonl or a folder",
    )
    parser.add_argument(
        "--windows", type=int, default=16, metavar="N", help="use about N x 512 of its tokens (default: 16)"
    )


def main(arguments: Namespace) -> None:
    import msgspec

    from moeedge import sources, stages
    from moeedge.measure.page import PAGE, write_page
    from moeedge.measure.report import make_report
    from moeedge.runtime.settings import check_range

    check_range("--windows", arguments.windows, Integral, 1, 64)
    out = arguments.output or default_output(arguments.model, "report.html")
    PAGE.check_destination(out)
    stored = sources.open_stored(arguments.model) or stages.as_quantised(arguments.model)
    result = make_report(stored, _test_routers(stored, arguments) if arguments.text else None)
    write_page(result, out)

    lines = [f"Wrote {out}."]
    if tests := {index: layer.router_test for index, layer in enumerate(result.layers) if layer.router_test}:
        flagged = ", ".join(str(index) for index, test in tests.items() if test.concentrated)
        dead = sum(len(test.dead_experts) for test in tests.values())
        lines.append(f"Dead experts on {result.text_tokens:,} tokens: {dead}.")
        lines.append(f"Layers whose top three experts take too much: {flagged or 'none'}.")
    report(arguments, {"output": str(out), **msgspec.to_builtins(result)}, "\n".join(lines))


def _test_routers(stored: Folder, arguments: Namespace) -> list[RouterTest | None]:
    require_torch("Testing the routers")
    from moeedge.measure.routing import measure_routers
    from moeedge.quant.corpus import WINDOW, read_corpus, sample

    if not any(layer.mlp.router for layer in stored.manifest.spec.layers):
        raise MoeEdgeError(f"{arguments.model} is a dense model, with no routers to test. Leave out --text.")
    if stored.manifest.kind == "bundle":
        raise MoeEdgeError(
            f"{arguments.model} is a bundle. --text needs the quantised model it was built from."
        )
    corpus = read_corpus([arguments.text], stored.read_tokenizer(), stored.manifest.text)
    return measure_routers(stored, sample(corpus.sequences, arguments.windows * WINDOW))
