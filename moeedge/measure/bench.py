"""Times models in interleaved rounds, so that a change in the machine's speed affects all of them."""

from __future__ import annotations

import logging
import multiprocessing
import signal
from collections.abc import Callable, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from functools import partial
from statistics import median
from typing import NamedTuple, TypeVar

import numpy as np
from msgspec import Struct

from moeedge.backends.engines.index import read_index
from moeedge.device import detect
from moeedge.device.limits import default_threads
from moeedge.errors import MoeEdgeError
from moeedge.logs import with_current_log_level
from moeedge.measure.llama_cpp import LlamaCpp
from moeedge.measure.plan import count_parameters
from moeedge.measure.trial import Figures, Setup, Trial, Workload, bits_per_byte, run_trial
from moeedge.store.folder import Folder

logger = logging.getLogger(__name__)

T = TypeVar("T")


class Contender(NamedTuple):
    name: str
    bundle: Folder
    setup: Setup
    speed_only: bool = False  # The model's weights are random, so its quality is not scored.


class Spread(Struct):
    median: float
    low: float
    high: float


class Entrant(Struct):
    name: str
    figures: dict[str, Spread]
    speed_only: bool = False
    quantiser: str | None = None
    backend: str | None = None


class Benchmark(Struct):
    backend: str
    power_mode: str | None
    rounds: int
    workload: Workload
    entrants: list[Entrant]  # The others are compared with the first.


def run_benchmark(
    contenders: Sequence[Contender],
    peers: Sequence[LlamaCpp],
    workload: Workload,
    rounds: int,
    text: str,
    *,
    score_text: bool,
) -> Benchmark:
    first = contenders[0]
    scores: list[Figures] = [{} for _ in contenders]
    for contender, score in zip(contenders, scores, strict=True):
        if score_text and not contender.speed_only:
            logger.info(f"Scoring the text: {contender.name}")
            score["bits_per_byte"] = _in_new_process(
                partial(bits_per_byte, contender.bundle.path, contender.setup._replace(memory=None), text)
            )
    trials: list[list[Trial]] = [[] for _ in contenders]
    peer_figures: list[list[Figures]] = [[] for _ in peers]
    for number in range(rounds):
        for contender, its_trials in zip(contenders, trials, strict=True):
            logger.info(f"Round {number + 1} of {rounds}: {contender.name}")
            bundle = contender.bundle
            setup = contender.setup
            on_gpu = runs_on_gpu(bundle, setup.backend)
            its_trials.append(
                _in_new_process(partial(run_trial, bundle.path, setup, workload, text, on_gpu, number))
            )
        for peer, figures in zip(peers, peer_figures, strict=True):
            logger.info(f"Round {number + 1} of {rounds}: {peer.name} on {peer.gguf.name}")
            threads = first.setup.threads or default_threads()
            figures.append(peer.time(workload, threads, runs_on_gpu(first.bundle, first.setup.backend)))
    entrants = list(map(_summarise, contenders, trials, scores)) + [
        Entrant(f"{peer.name}, {peer.gguf.stem}", _spreads(figures))
        for peer, figures in zip(peers, peer_figures, strict=True)
    ]
    return Benchmark(trials[0][0].backend, trials[0][0].power_mode, rounds, workload, entrants)


def runs_on_gpu(bundle: Folder, backend: str) -> bool:
    if backend == "onnxruntime":
        return read_index(bundle).precision == "fp16" and detect.find_gpu() is not None
    return backend != "cpu"


def _in_new_process(work: Callable[[], T]) -> T:
    spawn = multiprocessing.get_context("spawn")
    # With the default handler, Ctrl-C ends the child without a traceback.
    default_sigint = (signal.SIGINT, signal.SIG_DFL)
    with ProcessPoolExecutor(1, spawn, signal.signal, default_sigint) as process:
        try:
            return process.submit(with_current_log_level(work)).result()
        except BrokenExecutor:
            raise MoeEdgeError(
                "The process that ran this model was killed, most likely because memory ran out. "
                "Give a smaller --baseline, or --no-baseline."
            ) from None


def _summarise(contender: Contender, trials: list[Trial], score: Figures) -> Entrant:
    manifest = contender.bundle.manifest
    total, active = count_parameters(manifest.spec)
    p50, p99 = np.percentile([each for trial in trials for each in trial.latencies], [50, 99]).tolist()
    overall = {"parameters": total, "active_parameters": active, "p50_seconds": p50, "p99_seconds": p99}
    quantiser = (
        f"{manifest.recipe.bits:g} bits, {'random' if contender.speed_only else manifest.recipe.method}"
    )
    figures = _spreads([trial.figures for trial in trials]) | _spreads([overall | score])
    return Entrant(contender.name, figures, contender.speed_only, quantiser, trials[0].backend)


def _spreads(rounds: list[Figures]) -> dict[str, Spread]:
    values = {key: [each[key] for each in rounds if key in each] for figures in rounds for key in figures}
    return {key: Spread(median(each), min(each), max(each)) for key, each in values.items()}
