"""Say whether a model fits a device and how fast it could go, from its config alone."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING

import moeedge
from moeedge.cli.shared import ANY_MODEL, add_context_argument, add_memory_argument, report, table

if TYPE_CHECKING:
    from moeedge.measure.plan import Fit, Paged

_CAVEAT = "Speeds are projections: the whole bandwidth over the bytes that a token reads, or that it fetches."


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", help=ANY_MODEL)
    parser.add_argument(
        "--target", help="a name, as for build, or a .toml file (default: a table of them all)"
    )
    add_context_argument(parser)
    add_memory_argument(parser)
    meaning = "how fast missing experts arrive (default: 2 from a disk, and 10 to a discrete GPU)"
    parser.add_argument("--refill", type=float, metavar="GB/S", help=meaning)


def main(arguments: Namespace) -> None:
    options = {name: getattr(arguments, name) for name in ("target", "context", "memory", "refill")}
    found = moeedge.plan(arguments.model, **options)
    total, active, fits = found.parameters / 1e6, found.active_parameters / 1e6, found.targets
    lines = {
        "Parameters": f"{total:,.0f} million, of which {active:,.0f} million are active",
        "Quantised": _megabytes(found.quantised_bytes),
        "Cache": f"{_megabytes(found.cache_bytes)} for {found.context:,} tokens",
    }
    parts = [table(lines | _details(fits[0]))] if arguments.target else [table(lines), _overview(fits)]
    if any(fit.projected_tokens_per_second or fit.paged for fit in fits):
        parts.append(_CAVEAT)
    report(arguments, found, "\n\n".join(parts))


def _details(fit: Fit) -> dict[str, str]:
    empty, full = fit.projected_tokens_per_second, fit.projected_tokens_per_second_at_full_context
    return {
        "Bundle": f"{_megabytes(fit.bundle_bytes)}, for the {fit.backend} back end",
        "Fits": f"{_answer(fit).capitalize()}. {fit.verdict()}",
        "Read for each token": _megabytes(fit.bytes_per_token),
        "Decode ceiling": f"{empty:,.0f} tokens/s, and {full:,.0f} with a full cache"
        if empty
        else "Unknown, as the target has no bandwidth_gb_per_s",
        "Least memory": _megabytes(fit.least_bytes),
    } | ({"Expert cache": _describe_paged(fit.paged)} if fit.paged else {})


def _describe_paged(paged: Paged) -> str:
    held = f"{paged.resident_share:.0%} of the experts and {paged.context:,} tokens of context"
    fetched = f"{_megabytes(paged.fetched_per_token)} a token at {paged.refill_gb_per_s:g} GB/s"
    return f"{held}: {paged.hit_rate:.0%} hits, and {fetched}"


def _overview(fits: list[Fit]) -> str:
    rows = [("Target", "Needs", "Has", "Fits", "Tokens/s", "")]
    for fit in fits:
        has = _megabytes(fit.available_bytes) if fit.available_bytes else "-"
        speed = f"{fit.projected_tokens_per_second:,.0f}" if fit.projected_tokens_per_second else "-"
        rows.append((fit.target, _megabytes(fit.needed_bytes), has, _answer(fit), speed, fit.remedy or ""))
    return "\n".join("{:12}{:>12}{:>12}{:>6}{:>10}  {}".format(*row).rstrip() for row in rows)


def _answer(fit: Fit) -> str:
    return {True: "yes", False: "no", None: "unknown"}[fit.fits]


def _megabytes(count: int) -> str:
    return f"{count / 1e6:,.0f} MB"
