"""Writes a report as one HTML page, which has no scripts and needs no network."""

from __future__ import annotations

import math
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from moeedge.measure.document import Document
from moeedge.measure.replay import CONTEXT
from moeedge.measure.report import CAPACITY_FACTOR, CONCENTRATED_ABOVE, ExpertReport, LayerReport, Report
from moeedge.store.record import STARVED_BELOW, TOPPED_UP_BELOW
from moeedge.store.weights import WIDTHS

PAGE = Document("report", "page.html", '<!DOCTYPE html>\n<html lang="en" data-generator="moeedge">')
_SHADES = 9


class Cell(NamedTuple):
    style: str
    note: str


class HeatMap(NamedTuple):
    title: str
    caption: str
    legend: list[Cell]
    rows: list[list[Cell]]


def write_page(report: Report, path: Path) -> None:
    PAGE.write(
        path,
        report=report,
        maps=_heat_maps(report),
        capacity_factor=CAPACITY_FACTOR,
        concentrated_above=CONCENTRATED_ABOVE,
        context=CONTEXT,
        starved_below=STARVED_BELOW,
        thin_below=TOPPED_UP_BELOW,
    )


def _heat_maps(report: Report) -> list[HeatMap]:
    maps = []
    if report.coverage:
        counts = [[expert.calibration_tokens or 0 for expert in layer.experts] for layer in report.layers]
        maps.append(_traffic("Traffic in calibration", counts))
    if any(layer.router_test for layer in report.layers):
        counts = [layer.router_test.tokens if layer.router_test else [] for layer in report.layers]
        maps.append(_traffic("Traffic in your text", counts))
    maps.append(_widths(report.layers))
    first = next(expert for layer in report.layers for expert in layer.experts).down
    if first.error is not None:
        caption = "The relative error of an expert's two products together."
        maps.append(_scaled("Error", caption, report.layers, _error, "{:.1%}".format))
    if first.sensitivity is not None:
        caption = "The KL that an expert was expected to add at 4 bits."
        maps.append(_scaled("Sensitivity", caption, report.layers, _sensitivity, "{:.1e}".format, math.log))
    return maps


def _traffic(title: str, counts: list[list[int]]) -> HeatMap:
    def cell(tokens: int, even: float) -> Cell:
        shade = _shade((math.log2(tokens / even) + 2) / 4) if tokens else "none"
        return Cell(shade, f"{tokens:,} tokens, {tokens / even:.2f} times an even share")

    legend = [
        Cell("none", "none"),
        Cell(_shade(0), "¼ or less"),
        Cell(_shade(0.5), "1"),
        Cell(_shade(1), "4 or more"),
    ]
    rows = [[cell(tokens, sum(row) / len(row)) for tokens in row] for row in counts]
    return HeatMap(title, "The tokens that each expert received, divided by an even share.", legend, rows)


def _widths(layers: list[LayerReport]) -> HeatMap:
    def cell(expert: ExpertReport) -> Cell:
        marks = [mark for mark in ("super", "starved") if getattr(expert, mark)]
        note = ", ".join([f"gate/up {expert.gate_up.bits} bits", f"down {expert.down.bits} bits", *marks])
        return Cell(" ".join([shade((2 * expert.gate_up.bits + expert.down.bits) / 3), *marks]), note)

    def shade(bits: float) -> str:
        return _shade((bits - WIDTHS[0]) / (WIDTHS[-1] - WIDTHS[0]))

    legend = [Cell(shade(bits), str(bits)) for bits in WIDTHS]
    legend += [Cell(f"{shade(8)} super", "super"), Cell(f"{shade(4)} starved", "starved")]
    rows = [list(map(cell, layer.experts)) for layer in layers]
    return HeatMap("Width", "The average bits of an expert's weights.", legend, rows)


def _scaled(
    title: str,
    caption: str,
    layers: list[LayerReport],
    value_of: Callable[[ExpertReport], float],
    format_value: Callable[[float], str],
    transform: Callable[[float], float] = float,
) -> HeatMap:
    """The shades span the 2nd to the 98th percentile, so that a few outliers do not hide the rest."""
    values = [list(map(value_of, layer.experts)) for layer in layers]
    ranked = sorted(value for row in values for value in row if value > 0) or [1.0]
    low, high = ranked[len(ranked) // 50], ranked[-1 - len(ranked) // 50]

    def cell(value: float) -> Cell:
        level = (transform(max(value, low)) - transform(low)) / (transform(high) - transform(low) or 1)
        return Cell(_shade(level), format_value(value))

    legend = [
        Cell(_shade(0), f"{format_value(low)} or less"),
        Cell(_shade(1), f"{format_value(high)} or more"),
    ]
    return HeatMap(title, caption, legend, [list(map(cell, row)) for row in values])


def _error(expert: ExpertReport) -> float:
    return math.hypot(expert.gate_up.error or 0, expert.down.error or 0)


def _sensitivity(expert: ExpertReport) -> float:
    return (expert.gate_up.sensitivity or 0) + (expert.down.sensitivity or 0)


def _shade(level: float) -> str:
    return f"s{round(min(max(level, 0), 1) * (_SHADES - 1))}"
