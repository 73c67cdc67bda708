"""`moeedge plan`"""

from __future__ import annotations

import math
from functools import partial
from typing import TYPE_CHECKING

import click

import moeedge
from moeedge.cli.options import (
    ANY_MODEL,
    PATH_OR_NAME,
    byte_size,
    context_option,
    json_option,
    memory_option,
    model_argument,
    reserve_option,
)
from moeedge.cli.output import format_table, megabytes, print_result

if TYPE_CHECKING:
    from moeedge.api.plan import Preparation
    from moeedge.measure.plan import Fit, Paged

_CAVEAT = (
    "Speeds are projections, from bytes, instruction counts, launches and power modes. None is measured."
)
_FITS = {True: "yes", False: "no", None: "unknown"}

_megabytes = partial(megabytes, decimals=0)


@click.command(epilog=ANY_MODEL)
@model_argument
@click.option(
    "--target",
    type=PATH_OR_NAME,
    metavar="NAME|FILE",
    help="The device: a name such as cpu, orin or rtx, or a .toml file. The default is all known ones.",
)
@context_option
@memory_option
@reserve_option
@click.option(
    "--refill",
    type=float,
    metavar="GB/S",
    help="How fast experts that are not in memory can be loaded. "
    "The default is 2 from a disk, and 10 from the host to a discrete GPU.",
)
@click.option(
    "--host-memory",
    type=byte_size,
    metavar="SIZE",
    help="The memory of the machine around a discrete GPU. The default is 32GiB.",
)
@click.option(
    "--host-bandwidth",
    type=float,
    metavar="GB/S",
    help="How fast its CPU reads that memory. The default is 60.",
)
@json_option
def plan(
    model: str,
    target: str | None,
    context: int | None,
    memory: int | None,
    reserve: int | None,
    refill: float | None,
    host_memory: int | None,
    host_bandwidth: float | None,
    as_json: bool,
) -> None:
    """Show whether a model fits a device, and how fast it could run.

    Only the model's config is read.
    """
    result = moeedge.plan(
        model,
        target=target,
        context=context,
        memory=memory,
        reserve=reserve,
        refill=refill,
        host_memory=host_memory,
        host_bandwidth=host_bandwidth,
    )
    active = f"{result.active_parameters / 1e6:,.0f} million are active"
    rows = [
        ("Parameters", f"{result.parameters / 1e6:,.0f} million, of which {active}"),
        ("Quantised", _megabytes(result.quantised_bytes)),
        ("KV cache", f"{_megabytes(result.cache_bytes)} for {result.context:,} tokens"),
        *(_preparation_rows(result.preparation) if result.preparation else []),
    ]
    if target:
        sections = [format_table(rows + _detail_rows(result.targets[0]))]
    else:
        sections = [format_table(rows), _overview(result.targets)]
    if any(fit.projected_tokens_per_second or fit.paged for fit in result.targets):
        sections.append(_CAVEAT)
    print_result(result, "\n\n".join(sections), as_json)


def _preparation_rows(needs: Preparation) -> list[tuple[str, str]]:
    time = (
        f"{needs.seconds / 3600:.1f} hours"
        if needs.seconds > 5400
        else f"{math.ceil(needs.seconds / 60)} min"
    )
    rows = [
        (
            "Quantising takes",
            f"About {time} on {needs.cores} cores, and {_megabytes(needs.disk_bytes)} of disk",
        )
    ]
    if needs.download_bytes:
        disk, download = map(_megabytes, (needs.streamed_disk_bytes, needs.streamed_download_bytes))
        rows += [("  to download", _megabytes(needs.download_bytes))]
        rows += [("  with --stream", f"{disk} of disk, and {download} to download")]
    return rows


def _detail_rows(fit: Fit) -> list[tuple[str, str]]:
    rows = [
        ("Bundle", f"{_megabytes(fit.bundle_bytes)}, for the {fit.backend} back end"),
        ("Fits", f"{_FITS[fit.fits].capitalize()}. {fit.verdict()}"),
        ("Read for each token", _megabytes(fit.bytes_per_token)),
        *_speed_rows(fit),
        ("Least memory", _megabytes(fit.least_bytes)),
    ]
    if fit.available_bytes:
        rows.append(("Best size that fits", _describe_best(fit)))
    if fit.paged:
        rows.append(("Expert cache", _describe_expert_cache(fit.paged)))
        for number, each in enumerate(fit.paged.placements):
            speed = f"{each.projected_tokens_per_second:,.0f} tokens/s"
            rows.append((f"Experts {each.name}", speed if number else f"{speed}, which is what `run` does"))
    return rows


def _speed_rows(fit: Fit) -> list[tuple[str, str]]:
    if not fit.ceiling_tokens_per_second:
        return [("Expected speed", "Unknown, because the target has no bandwidth_gb_per_s")]
    rows = []
    if speed := fit.projected_tokens_per_second:
        at_full_context = f"{fit.projected_tokens_per_second_at_full_context:,.0f} with a full KV cache"
        rows.append(
            ("Expected speed", f"{speed:,.0f} tokens/s{' paged' * bool(fit.paged)}, and {at_full_context}")
        )
    modes = fit.projected_tokens_per_second_by_power_mode
    rows += [(f"  at {mode}", f"{each:,.0f} tokens/s") for mode, each in modes.items()]
    return [*rows, ("Bandwidth's limit", f"{fit.ceiling_tokens_per_second:,.0f} tokens/s")]


def _describe_best(fit: Fit) -> str:
    if not fit.best:
        return "None"
    speed = fit.best.projected_tokens_per_second
    return f"{_megabytes(fit.best.bytes)} at {fit.best.bits:g} bits" + (
        f", {speed:,.0f} tokens/s" if speed else ""
    )


def _describe_expert_cache(paged: Paged) -> str:
    held = f"{paged.resident_share:.0%} of the experts and {paged.context:,} tokens of context"
    fetched = f"{_megabytes(paged.fetched_per_token)} a token at {paged.refill_gb_per_s:g} GB/s"
    return f"{held}: {paged.hit_rate:.0%} hits, and {fetched}"


def _overview(fits: list[Fit]) -> str:
    rows = [("Target", "Needs", "Has", "Fits", "Tokens/s", "Best size that fits", "")]
    for fit in fits:
        has = _megabytes(fit.available_bytes) if fit.available_bytes else "-"
        speed = f"{fit.projected_tokens_per_second:,.0f}" if fit.projected_tokens_per_second else "-"
        speed += " paged" * bool(fit.paged)
        best = _describe_best(fit) if fit.available_bytes else "-"
        rows.append(
            (fit.target, _megabytes(fit.needed_bytes), has, _FITS[fit.fits], speed, best, fit.remedy or "")
        )
    return format_table(rows, align_right={1, 2, 3, 4})
