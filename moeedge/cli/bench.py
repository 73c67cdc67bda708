"""Time a model beside dense baselines, and beside llama.cpp."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING

from moeedge.arguments import short_name
from moeedge.cli.shared import (
    ANY_MODEL,
    add_backend_arguments,
    add_memory_argument,
    default_output,
    report,
)
from moeedge.errors import MoeEdgeError, say
from moeedge.runtime.settings import BUNDLE_BACKENDS, check_range

if TYPE_CHECKING:
    from moeedge.measure.bench import Benchmark, Contender, Entrant
    from moeedge.measure.trial import Setup, Workload
    from moeedge.store.folder import Folder

_PROMPT, _DEPTHS = 512, (0, 512, 2048)

# Each figure's title, the factor that gives its unit, and its decimals.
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


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", help=ANY_MODEL)
    parser.add_argument(
        "-o", "--output", type=Path, metavar="SVG", help="the chart (default: NAME-bench.svg)"
    )
    baselines = parser.add_mutually_exclusive_group()
    baselines.add_argument(
        "--baseline",
        action="append",
        default=[],
        metavar="MODEL",
        help="may be repeated (default: generated dense models of equal active and equal total size)",
    )
    baselines.add_argument("--no-baseline", action="store_true")
    baselines.add_argument(
        "--compare-backends",
        action="store_true",
        help="time each of the bundle's back ends that can run here",
    )
    parser.add_argument("--text", type=Path, metavar="FILE", help="the prompts, also scored in bits per byte")
    parser.add_argument("--llama-bench", type=Path, metavar="PROGRAM", help="also time llama.cpp")
    parser.add_argument(
        "--gguf", type=Path, nargs="+", action="extend", default=[], metavar="FILE", help="its models"
    )
    parser.add_argument("--depths", type=int, nargs="+", metavar="N", help="default: 0 512 2048")
    parser.add_argument("--tokens", type=int, default=128, metavar="N", help="to decode (default: 128)")
    parser.add_argument("--rounds", type=int, default=5, metavar="N", help="default: 5")
    add_memory_argument(parser)
    add_backend_arguments(parser, BUNDLE_BACKENDS)


def main(arguments: Namespace) -> None:
    import msgspec

    from moeedge import stages
    from moeedge.measure.baselines import baseline_for, generated_baselines
    from moeedge.measure.bench import Contender, run_benchmark
    from moeedge.measure.chart import CHART, write_chart
    from moeedge.measure.llama_cpp import LlamaCpp
    from moeedge.measure.trial import Setup
    from moeedge.quant.corpus import default_prose
    from moeedge.quant.documents import read_prose

    out = arguments.output or default_output(arguments.model, "bench.svg")
    CHART.check_destination(out)
    _check(arguments)
    text = (read_prose(arguments.text) if arguments.text else default_prose()).strip()
    if not text:
        raise MoeEdgeError(f"{arguments.text} is empty. Give a few pages of text.")
    bundle = stages.as_bundle(arguments.model, arguments.backend)
    setup = Setup(
        arguments.backend or bundle.manifest.backends[0], arguments.threads, arguments.eager, arguments.memory
    )
    name, unlimited = short_name(arguments.model), setup._replace(memory=None)
    contenders = (
        _each_backend(bundle, setup) if arguments.compare_backends else [Contender(name, bundle, setup)]
    )
    for model in arguments.baseline:
        baseline = baseline_for(bundle, setup.backend, model)
        contenders.append(Contender(short_name(model), baseline, unlimited))
    workload = _workload(arguments, min(each.bundle.manifest.spec.max_positions for each in contenders))
    sparse = any(layer.mlp.router for layer in bundle.manifest.spec.layers)
    if sparse and not (
        arguments.baseline or arguments.no_baseline or arguments.compare_backends or arguments.memory
    ):
        generated = generated_baselines(bundle, setup.backend)
        contenders += [Contender(name, made, unlimited, speed_only=True) for name, made in generated.items()]
    peers = [LlamaCpp(arguments.llama_bench, gguf) for gguf in arguments.gguf]
    benchmark = run_benchmark(
        contenders, peers, workload, arguments.rounds, text, score_text=bool(arguments.text)
    )
    result = msgspec.to_builtins(benchmark) | {"workload": workload._asdict(), "chart": str(out)}
    report(arguments, result, _describe(benchmark))
    write_chart(benchmark, out)
    say(f"Wrote {out}.")


def _each_backend(bundle: Folder, setup: Setup) -> list[Contender]:
    """The setup's own comes first, so that the rest are set against it."""
    from moeedge.measure.bench import Contender
    from moeedge.measure.doctor import diagnose

    names = list(dict.fromkeys([setup.backend, *bundle.manifest.backends]))
    abilities, contenders = diagnose(names).backends, []
    for name in names:
        if abilities[name].usable:
            contenders.append(Contender(name, bundle, setup._replace(backend=name)))
        else:
            say(f"Leaving {name} out. {abilities[name].detail}")
    if not contenders:
        raise MoeEdgeError(f"No back end of {bundle.path} can run here. The reasons are above.")
    return contenders


def _check(arguments: Namespace) -> None:
    check_range("--rounds", arguments.rounds, Integral, 1, 100)
    check_range("--tokens", arguments.tokens, Integral, 2, 4096)
    for depth in arguments.depths or []:
        check_range("--depths", depth, Integral, 0)
    if bool(arguments.llama_bench) != bool(arguments.gguf):
        raise MoeEdgeError("--llama-bench and --gguf go together. Give both.")
    for path in filter(None, [arguments.llama_bench, *arguments.gguf]):
        if not path.is_file():
            raise MoeEdgeError(f"{path} is not a file. Check the path.")


def _workload(arguments: Namespace, longest: int) -> Workload:
    from moeedge.measure.trial import Workload

    deepest = longest - arguments.tokens - 1
    depths = arguments.depths or [depth for depth in _DEPTHS if depth <= max(deepest, 0)]
    workload = Workload(min(_PROMPT, longest - 1), arguments.tokens, tuple(sorted(set(depths))))
    if workload.context > longest:
        raise MoeEdgeError(f"A model's context is only {longest:,} tokens. Lower --depths or --tokens.")
    return workload


def _describe(benchmark: Benchmark) -> str:
    entrants, speeds = benchmark.entrants, benchmark.workload.speeds()
    rows = [["", *(each.name + " (speed only)" * each.speed_only for each in entrants)]]
    rows.append(["Weights", *(each.quantiser or "" for each in entrants)])
    if len({each.backend for each in entrants} - {None}) > 1:
        rows.append(["Back end", *(each.backend or "" for each in entrants)])
    rows += [_row(entrants, key, *style) for key, style in _SIZES.items()]
    for key, title in speeds.items():
        ours, *others = (each.figures[key].median for each in entrants)
        rows.append(_row(entrants, key, f"{title}, tokens/s", 1, 1))
        rows.append(["  speed-up over it", "", *(f"{ours / other:.2f}x" for other in others)])
    rows += [_row(entrants, key, *style) for key, style in _DETAILS.items()]
    rows = [row for row in rows if any(row[1:])]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    mode = f", power mode {benchmark.power_mode}" if benchmark.power_mode else ""
    heading = f"On {benchmark.backend}{mode}: the median and range of {benchmark.rounds} round(s).\n"
    return "\n".join([heading, *("   ".join(map(str.ljust, row, widths)).rstrip() for row in rows)])


def _row(entrants: list[Entrant], key: str, title: str, factor: float, decimals: int) -> list[str]:
    def cell(entrant: Entrant) -> str:
        if not (spread := entrant.figures.get(key)):
            return ""
        middle, low, high = (f"{x * factor:,.{decimals}f}" for x in (spread.median, spread.low, spread.high))
        return middle if low == high else f"{middle} ({low} to {high})"

    return [title, *map(cell, entrants)]
