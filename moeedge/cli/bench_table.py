"""The table that `moeedge bench` prints."""

from __future__ import annotations

from typing import TYPE_CHECKING

from moeedge.cli.output import format_table

if TYPE_CHECKING:
    from moeedge.measure.bench import Benchmark, Entrant

# Each figure has a title, a factor that converts it to the title's unit, and a number of decimals.
_SIZES = {
    "parameters": ("Parameters, millions", 1e-6, 0),
    "active_parameters": ("Active, millions", 1e-6, 0),
}
_DETAILS = {
    "first_token_seconds": ("First token, ms", 1e3, 0),
    "p50_seconds": ("Token latency p50, ms", 1e3, 1),
    "p99_seconds": ("Token latency p99, ms", 1e3, 1),
    "peak_bytes": ("Peak memory, MB", 1e-6, 0),
    "gpu_bytes": ("GPU memory, MB", 1e-6, 0),
    "bytes_per_token": ("Read for a token, MB", 1e-6, 0),
    "bytes_per_second": ("Read while decoding, GB/s", 1e-9, 1),
    "bandwidth": ("Measured bandwidth, GB/s", 1e-9, 1),
    "share_of_bandwidth": ("Share of bandwidth, %", 100, 0),
    "hit_rate": ("Expert hits, %", 100, 1),
    "fetched_per_token": ("Experts fetched for a token, MB", 1e-6, 1),
    "joules_per_token": ("Joules for a token", 1, 3),
    "bits_per_byte": ("Bits per byte", 1, 3),
}


def format_benchmark(benchmark: Benchmark) -> str:
    entrants = benchmark.entrants
    rows = [
        ["", *(f"{each.name} (speed only)" if each.speed_only else each.name for each in entrants)],
        ["Weights", *(each.quantiser or "" for each in entrants)],
    ]
    if len({each.backend for each in entrants} - {None}) > 1:
        rows.append(["Back end", *(each.backend or "" for each in entrants)])
    rows += [_row(entrants, key, *style) for key, style in _SIZES.items()]
    for key, title in benchmark.workload.speeds().items():
        ours, *others = (each.figures[key].median for each in entrants)
        rows.append(_row(entrants, key, f"{title}, tokens/s", 1, 1))
        rows.append(["  speed-up over it", "", *(f"{ours / other:.2f}x" for other in others)])
    rows += [_row(entrants, key, *style) for key, style in _DETAILS.items()]
    mode = f", power mode {benchmark.power_mode}" if benchmark.power_mode else ""
    heading = f"On {benchmark.backend}{mode}: the median and range of {benchmark.rounds} round(s)."
    return f"{heading}\n\n{format_table(row for row in rows if any(row[1:]))}"


def _row(entrants: list[Entrant], key: str, title: str, factor: float, decimals: int) -> list[str]:
    def cell(entrant: Entrant) -> str:
        if not (spread := entrant.figures.get(key)):
            return ""
        middle, low, high = (f"{x * factor:,.{decimals}f}" for x in (spread.median, spread.low, spread.high))
        return middle if low == high else f"{middle} ({low} to {high})"

    return [title, *map(cell, entrants)]
