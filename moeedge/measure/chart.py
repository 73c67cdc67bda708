"""Draws a benchmark's speeds as an SVG bar chart."""

from __future__ import annotations

from pathlib import Path

from moeedge.measure.bench import Benchmark
from moeedge.measure.document import Document

CHART = Document("chart", "chart.svg", '<svg xmlns="http://www.w3.org/2000/svg" data-generator="moeedge"')


def write_chart(benchmark: Benchmark, path: Path) -> None:
    panels = {
        title: [(entrant, entrant.figures[key]) for entrant in benchmark.entrants]
        for key, title in benchmark.workload.speeds().items()
    }
    CHART.write(path, benchmark=benchmark, panels=panels)
