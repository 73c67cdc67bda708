"""Say whether a model fits a device and how fast it could go, from its config alone."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from numbers import Real
from typing import TYPE_CHECKING

from moeedge.cli.shared import ANY_MODEL, add_context_argument, add_memory_argument, report, table
from moeedge.errors import say
from moeedge.runtime.settings import check_range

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
    import msgspec

    from moeedge import sources
    from moeedge.backends.experts.budget import Request
    from moeedge.device.target import find_target, known_targets
    from moeedge.loading import choose_context
    from moeedge.measure.plan import Planner, count_parameters
    from moeedge.model.architecture import read_config, read_spec

    if arguments.refill is not None:
        check_range("--refill", arguments.refill, Real, 0.001, 10_000)
    targets = [find_target(arguments.target)] if arguments.target else known_targets().values()
    stored = sources.open_stored(arguments.model)
    spec = stored.manifest.spec if stored else read_spec(read_config(sources.find_config(arguments.model)))
    context = choose_context(spec.max_positions, arguments.context)
    planner = Planner(
        stored.manifest if stored else spec, Request(context, arguments.context is None, arguments.memory)
    )
    (total, active), quantised = count_parameters(spec), planner.quantised_bytes()
    fits = [planner.fit(target, arguments.refill) for target in targets]

    if smaller := [
        fit.target for fit in fits if arguments.memory and fit.available_bytes != arguments.memory
    ]:
        say(f"--memory is more than {', '.join(smaller)} can give, so the device's own memory is used there.")
    lines = {
        "Parameters": f"{total / 1e6:,.0f} million, of which {active / 1e6:,.0f} million are active",
        "Quantised": _megabytes(quantised),
        "Cache": f"{_megabytes(planner.cache_bytes)} for {context:,} tokens",
    }
    parts = [table(lines | _details(fits[0]))] if arguments.target else [table(lines), _overview(fits)]
    if any(fit.projected_tokens_per_second or fit.paged for fit in fits):
        parts.append(_CAVEAT)
    result = {
        "parameters": total,
        "active_parameters": active,
        "quantised_bytes": quantised,
        "context": context,
        "cache_bytes": planner.cache_bytes,
        "targets": msgspec.to_builtins(fits),
    }
    report(arguments, result, "\n\n".join(parts))


def verdict(fit: Fit) -> str:
    needs = f"It needs about {_megabytes(fit.needed_bytes)}"
    if fit.available_bytes is None:
        return f"{needs}. Add memory_gb to the target to see whether that fits."
    return f"{needs} of the {_megabytes(fit.available_bytes)} on '{fit.target}'. {fit.remedy or ''}".strip()


def _details(fit: Fit) -> dict[str, str]:
    empty, full = fit.projected_tokens_per_second, fit.projected_tokens_per_second_at_full_context
    return {
        "Bundle": f"{_megabytes(fit.bundle_bytes)}, for the {fit.backend} back end",
        "Fits": f"{_answer(fit).capitalize()}. {verdict(fit)}",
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
