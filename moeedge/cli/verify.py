"""Check and time a bundle's back ends on this device, and print a report to share."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from numbers import Integral
from typing import TYPE_CHECKING

from moeedge.cli.doctor import describe_machine
from moeedge.cli.shared import ANY_MODEL, add_backend_arguments, add_memory_argument, report, table
from moeedge.errors import MoeEdgeError
from moeedge.runtime.settings import BUNDLE_BACKENDS, MAX_THREADS, check_range

if TYPE_CHECKING:
    from moeedge.measure.verify import Finding


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", help=ANY_MODEL)
    parser.add_argument("--context", type=int, metavar="N", help="use fewer tokens than the check's 584")
    add_memory_argument(parser)
    add_backend_arguments(parser, BUNDLE_BACKENDS, default="each of the bundle's")


def main(arguments: Namespace) -> None:

    from moeedge import stages
    from moeedge.measure.trial import Setup
    from moeedge.measure.verify import verify

    if arguments.context is not None:
        check_range("--context", arguments.context, Integral, 4)
    if arguments.threads is not None:
        check_range("--threads", arguments.threads, Integral, 1, MAX_THREADS)
    bundle = stages.as_bundle(arguments.model, arguments.backend)
    backends = [arguments.backend] if arguments.backend else bundle.manifest.backends
    setups = [Setup(backend, arguments.threads, arguments.eager, arguments.memory) for backend in backends]
    found = verify(bundle, setups, arguments.context)

    bundle_lines = {"Model": found.model, "Built for": found.target}
    sections = [table(describe_machine(found.machine) | bundle_lines), *map(_describe, found.backends)]
    report(arguments, found, "\n\n".join(sections))
    if failed := [each.backend for each in found.backends if each.status == "failed"]:
        raise MoeEdgeError(f"{' and '.join(failed)} failed. If the report names no remedy, please share it.")
    if not any(each.status == "passed" for each in found.backends):
        raise MoeEdgeError("No back end of this bundle can run here. The report says what each one needs.")


def _describe(finding: Finding) -> str:
    lines = {finding.backend: finding.status.upper(), "  Ran on": finding.description}
    if finding.share_of_error_limit is not None:
        closest = f"the largest error is {finding.share_of_error_limit:.0%} of its limit"
        lines["  Self-check"] = f"every operation on {finding.checked_tokens} tokens; {closest}"
    elif finding.checked_tokens is not None:
        lines["  Self-check"] = f"only the logits of {finding.checked_tokens} tokens, as it has no trace"
    if finding.replay_equals_eager:
        lines["  Graph replay"] = "equals eager launches"
    if finding.prefill_tokens_per_second:
        lines[f"  Prefill {finding.prompt_tokens}"] = f"{finding.prefill_tokens_per_second:,.0f} tokens/s"
    if finding.bytes_per_second and finding.bandwidth:
        share = (
            f"{finding.bytes_per_second / finding.bandwidth:.0%} of the {finding.bandwidth / 1e9:,.0f} GB/s"
        )
        lines["  Decode"] = f"{finding.decode_tokens_per_second:,.1f} tokens/s, reading {share} measured"
    lines["  Problem"] = finding.problem
    return table({name: value for name, value in lines.items() if value})
