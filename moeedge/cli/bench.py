"""`moeedge bench`"""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING

import click

from moeedge.arguments import short_name
from moeedge.cli.bench_table import format_benchmark
from moeedge.cli.list_options import ListCommand, ListOption
from moeedge.cli.options import (
    ANY_MODEL,
    PATH,
    PATH_OR_NAME,
    backend_options,
    check_exclusive,
    json_option,
    kv_cache_option,
    memory_option,
    model_argument,
    output_option,
)
from moeedge.cli.output import print_result
from moeedge.errors import MoeEdgeError
from moeedge.runtime.settings import BUNDLE_BACKENDS, check_range

if TYPE_CHECKING:
    from moeedge.measure.bench import Contender
    from moeedge.measure.trial import Setup, Workload
    from moeedge.store.folder import Folder

_PROMPT_TOKENS = 512
_DEFAULT_DEPTHS = (0, 512, 2048)


@click.command(cls=ListCommand, epilog=ANY_MODEL)
@model_argument
@output_option("SVG", "the chart", default="NAME-bench.svg")
@click.option(
    "--baseline",
    "baselines",
    type=PATH_OR_NAME,
    multiple=True,
    metavar="MODEL",
    help="A model to compare with. It can be repeated. "
    "The default is two generated dense models, which match the active and the total size.",
)
@click.option("--no-baseline", is_flag=True, help="Time the model without any baseline.")
@click.option(
    "--compare-backends", is_flag=True, help="Time each of the bundle's back ends that can run here."
)
@click.option(
    "--text", type=PATH, metavar="FILE", help="The text for the prompts. It is also scored in bits per byte."
)
@click.option(
    "--llama-bench",
    type=PATH,
    metavar="PROGRAM",
    help="Also time llama.cpp or ik_llama.cpp, with its llama-bench.",
)
@click.option(
    "--gguf", "ggufs", cls=ListOption, type=PATH, metavar="FILE...", help="The models for llama.cpp."
)
@click.option(
    "--depths",
    cls=ListOption,
    type=int,
    metavar="N...",
    help="The numbers of tokens in the KV cache when decoding starts. The default is 0 512 2048.",
)
@click.option("--tokens", default=128, metavar="N", help="The number of tokens to decode.")
@click.option("--rounds", default=5, metavar="N", help="How many times to time each model.")
@memory_option
@kv_cache_option
@backend_options(BUNDLE_BACKENDS)
@json_option
def bench(
    model: str,
    output: Path | None,
    baselines: tuple[str, ...],
    no_baseline: bool,
    compare_backends: bool,
    text: Path | None,
    llama_bench: Path | None,
    ggufs: tuple[Path, ...],
    depths: tuple[int, ...],
    tokens: int,
    rounds: int,
    memory: int | None,
    kv_cache: str | None,
    backend: str | None,
    eager: bool,
    threads: int | None,
    as_json: bool,
) -> None:
    """Compare a model's speed with dense models and llama.cpp."""
    check_exclusive(
        {"--baseline": baselines, "--no-baseline": no_baseline, "--compare-backends": compare_backends}
    )

    import msgspec

    from moeedge import stages
    from moeedge.api.outputs import output_path
    from moeedge.measure.baselines import baseline_for, generated_baselines
    from moeedge.measure.bench import Contender, run_benchmark
    from moeedge.measure.chart import CHART, write_chart
    from moeedge.measure.llama_cpp import LlamaCpp
    from moeedge.measure.trial import Setup

    out = output_path(output, model, "bench.svg")
    CHART.check_destination(out)
    check_range("--rounds", rounds, Integral, 1, 100)
    check_range("--tokens", tokens, Integral, 2, 4096)
    for depth in depths:
        check_range("--depths", depth, Integral, 0)
    _check_llama_cpp(llama_bench, ggufs)
    prose = _read_text(text)

    bundle = stages.as_bundle(model, backend)
    setup = Setup(backend or bundle.manifest.backends[0], threads, eager, memory, kv_cache)
    baseline_setup = setup._replace(memory=None)  # The memory limit is only for the model under test.
    if compare_backends:
        contenders = _one_for_each_backend(bundle, setup)
    else:
        contenders = [Contender(short_name(model), bundle, setup)]
    for name in baselines:
        contenders.append(
            Contender(short_name(name), baseline_for(bundle, setup.backend, name), baseline_setup)
        )
    workload = _workload(depths, tokens, min(each.bundle.manifest.spec.max_positions for each in contenders))
    is_moe = any(layer.mlp.router for layer in bundle.manifest.spec.layers)
    if is_moe and not (baselines or no_baseline or compare_backends or memory):
        for name, generated in generated_baselines(bundle, setup.backend).items():
            contenders.append(Contender(name, generated, baseline_setup, speed_only=True))
    peers = [LlamaCpp(llama_bench, gguf) for gguf in ggufs] if llama_bench else []

    benchmark = run_benchmark(contenders, peers, workload, rounds, prose, score_text=text is not None)
    result = msgspec.to_builtins(benchmark) | {"workload": workload._asdict(), "chart": str(out)}
    print_result(result, format_benchmark(benchmark), as_json)
    write_chart(benchmark, out)
    click.echo(f"Wrote {out}.", err=True)


def _check_llama_cpp(program: Path | None, ggufs: Sequence[Path]) -> None:
    if bool(program) != bool(ggufs):
        raise MoeEdgeError("--llama-bench and --gguf go together. Give both.")
    for path in filter(None, [program, *ggufs]):
        if not path.is_file():
            raise MoeEdgeError(f"{path} is not a file. Check the path.")


def _read_text(path: Path | None) -> str:
    from moeedge.quant.corpus import default_prose
    from moeedge.quant.documents import read_prose

    text = (read_prose(path) if path else default_prose()).strip()
    if not text:
        raise MoeEdgeError(f"{path} is empty. Give a few pages of text.")
    return text


def _one_for_each_backend(bundle: Folder, setup: Setup) -> list[Contender]:
    """The back end of `setup` comes first, because the table compares the others with the first."""
    from moeedge.measure.bench import Contender
    from moeedge.measure.doctor import diagnose

    names = list(dict.fromkeys([setup.backend, *bundle.manifest.backends]))
    abilities = diagnose(names).backends
    contenders = []
    for name in names:
        if abilities[name].usable:
            contenders.append(Contender(name, bundle, setup._replace(backend=name)))
        else:
            click.echo(f"Leaving {name} out. {abilities[name].detail}", err=True)
    if not contenders:
        raise MoeEdgeError(f"No back end of {bundle.path} can run here. The reasons are above.")
    return contenders


def _workload(depths: Sequence[int], tokens: int, max_context: int) -> Workload:
    from moeedge.measure.trial import Workload

    max_depth = max(max_context - tokens - 1, 0)
    depths = depths or [depth for depth in _DEFAULT_DEPTHS if depth <= max_depth]
    workload = Workload(min(_PROMPT_TOKENS, max_context - 1), tokens, tuple(sorted(set(depths))))
    if workload.context > max_context:
        raise MoeEdgeError(f"A model's context is only {max_context:,} tokens. Lower --depths or --tokens.")
    return workload
