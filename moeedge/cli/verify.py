"""`moeedge verify`"""

from __future__ import annotations

from numbers import Integral
from typing import TYPE_CHECKING

import click

from moeedge.cli.doctor import machine_rows
from moeedge.cli.options import ANY_MODEL, backend_options, json_option, memory_option, model_argument
from moeedge.cli.output import format_table, print_result
from moeedge.errors import MoeEdgeError
from moeedge.runtime.settings import BUNDLE_BACKENDS, MAX_THREADS, check_range

if TYPE_CHECKING:
    from moeedge.measure.verify import Finding


@click.command(epilog=ANY_MODEL)
@model_argument
@click.option("--context", type=int, metavar="N", help="Check only this many tokens. The full check has 584.")
@memory_option
@backend_options(BUNDLE_BACKENDS, default="every back end of the bundle")
@json_option
def verify(
    model: str,
    context: int | None,
    memory: int | None,
    backend: str | None,
    eager: bool,
    threads: int | None,
    as_json: bool,
) -> None:
    """Check and time a bundle's back ends on this device.

    You can attach the printed report to a bug report.
    """
    from moeedge import stages
    from moeedge.measure.trial import Setup
    from moeedge.measure.verify import verify as verify_bundle

    if context is not None:
        check_range("--context", context, Integral, 4)
    if threads is not None:
        check_range("--threads", threads, Integral, 1, MAX_THREADS)
    bundle = stages.as_bundle(model, backend)
    backends = [backend] if backend else bundle.manifest.backends
    result = verify_bundle(bundle, [Setup(name, threads, eager, memory) for name in backends], context)

    rows = [*machine_rows(result.machine), ("Model", result.model), ("Built for", result.target)]
    for finding in result.backends:
        rows += [(), *_finding_rows(finding)]
    print_result(result, format_table(rows), as_json)
    if failed := [each.backend for each in result.backends if each.status == "failed"]:
        raise MoeEdgeError(f"{' and '.join(failed)} failed. If the report names no remedy, please share it.")
    if not any(each.status == "passed" for each in result.backends):
        raise MoeEdgeError("No back end of this bundle can run here. The report says what each one needs.")


def _finding_rows(finding: Finding) -> list[tuple[str, str]]:
    values = {finding.backend: finding.status.upper(), "  Ran on": finding.description}
    if finding.share_of_error_limit is not None:
        closest = f"the largest error is {finding.share_of_error_limit:.0%} of its limit"
        values["  Self-check"] = f"every operation on {finding.checked_tokens} tokens; {closest}"
    elif finding.checked_tokens is not None:
        values["  Self-check"] = f"only the logits of {finding.checked_tokens} tokens, as it has no trace"
    if finding.replay_equals_eager:
        values["  Graph replay"] = "equals eager launches"
    if finding.prefill_tokens_per_second:
        values[f"  Prefill {finding.prompt_tokens}"] = f"{finding.prefill_tokens_per_second:,.0f} tokens/s"
    if finding.bytes_per_second and finding.bandwidth:
        share = finding.bytes_per_second / finding.bandwidth
        values["  Decode"] = (
            f"{finding.decode_tokens_per_second:,.1f} tokens/s, "
            f"reading {share:.0%} of the {finding.bandwidth / 1e9:,.0f} GB/s measured"
        )
    values["  Problem"] = finding.problem
    return [(label, value) for label, value in values.items() if value]
