"""One model's turn in a benchmark. It has a process to itself, so that its memory is its own."""

from __future__ import annotations

import gc
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from moeedge.device.limits import default_threads
from moeedge.errors import MoeEdgeError
from moeedge.language_model import Model
from moeedge.loading import load_reserving
from moeedge.measure.bandwidth import BandwidthProbe, gpu_bandwidth
from moeedge.measure.sensors import Sensors, find_sensors, peak_resident_bytes
from moeedge.model.text import encode_start
from moeedge.runtime.generation import Generation

SHORT_PROMPT = 32
_PASSAGES, _PASSAGE_CHARACTERS = 12, 2048

Figures = dict[str, float]


class Workload(NamedTuple):
    prompt: int
    answer: int
    depths: tuple[int, ...]  # In rising order.

    def speeds(self) -> dict[str, str]:
        """Returns the title of each speed, by its key."""
        decodes = {f"decode_at_{depth}": f"Decode at depth {depth:,}" for depth in self.depths}
        return decodes | {"prefill": f"Prefill {self.prompt:,}"}

    @property
    def context(self) -> int:
        return max(self.prompt, max(1, *self.depths) + self.answer) + 1


class Setup(NamedTuple):
    backend: str
    threads: int | None
    eager: bool
    memory: int | None = None
    kv_cache: str | None = None

    def load(self, bundle: Path, context: int | None) -> Model:
        options = self.backend, self.threads, context, self.eager, self.memory
        return load_reserving(lambda vocab: 0, bundle, *options, sequences=None, kv_cache=self.kv_cache)


class Trial(NamedTuple):
    backend: str
    power_mode: str | None
    figures: Figures
    latencies: list[float]  # The seconds for each token that was decoded at the least depth.


def run_trial(bundle: Path, setup: Setup, workload: Workload, text: str, on_gpu: bool, seed: int) -> Trial:
    sensors = find_sensors(on_gpu)
    idle = sensors.gpu_bytes()
    model = setup.load(bundle, workload.context)
    backend = model.backend
    figures, latencies = time_model(model, workload, text, sensors, seed)
    figures["peak_bytes"] = peak_resident_bytes()
    if idle is not None and (busy := sensors.gpu_bytes()):
        figures["gpu_bytes"] = busy - idle
    del model  # To make room for the probe.
    gc.collect()
    bandwidth = measure_bandwidth(setup, on_gpu)
    read = figures["bytes_per_token"] * figures[f"decode_at_{workload.depths[0]}"]
    figures |= {"bytes_per_second": read, "bandwidth": bandwidth, "share_of_bandwidth": read / bandwidth}
    return Trial(backend, sensors.power_mode(), figures, latencies)


def measure_bandwidth(setup: Setup, on_gpu: bool) -> float:
    if on_gpu:
        return gpu_bandwidth()
    mebibytes = 1024 if setup.memory is None else min(1024, max(4, setup.memory >> 23 << 2))
    return BandwidthProbe(setup.threads or default_threads(), mebibytes).measure()


def time_model(
    model: Model, workload: Workload, text: str, sensors: Sensors, seed: int
) -> tuple[Figures, list[float]]:
    """Times whole calls of `generate`, so sampling and turning tokens into text count."""
    tokens = np.resize(encode_start(model.tokenizer, text, workload.context), workload.context).tolist()

    def start(length: int, answer: int) -> tuple[Generation[Any], float]:
        model.scheduler.clear_cache()
        started = perf_counter()
        # Greedy text can fall into a loop, whose experts would then stay in the processor's cache.
        settings: dict[str, Any] = {"temperature": 1, "seed": seed, "ignore_eos": True, "speculate": False}
        generation = model.generate(tokens[:length], 1 + answer, **settings)
        generation.step()
        return generation, perf_counter() - started

    list(start(workload.prompt, min(8, workload.context - workload.prompt - 1))[0])  # A warm-up.
    figures = {
        "first_token_seconds": start(min(SHORT_PROMPT, workload.prompt), 0)[1],
        "prefill": workload.prompt / start(workload.prompt, 0)[1],
    }
    # The least depth comes last, which is next to the measuring of bandwidth.
    for depth in reversed(workload.depths):
        generation = start(max(depth, 1), workload.answer)[0]
        latencies, joules = _decode(generation, sensors)
        figures[f"decode_at_{depth}"] = len(latencies) / sum(latencies)
    figures["bytes_per_token"] = generation.bytes_per_token
    figures |= generation.paging._asdict() if generation.paging else {}
    return figures | ({"joules_per_token": joules / len(latencies)} if joules else {}), latencies


def _decode(generation: Generation[Any], sensors: Sensors) -> tuple[list[float], float | None]:
    latencies: list[float] = []

    def work() -> None:
        while not generation.stop_reason:
            started = perf_counter()
            generation.step()
            latencies.append(perf_counter() - started)

    return latencies, sensors.joules(work)


def bits_per_byte(bundle: Path, setup: Setup, text: str) -> float:
    """Passages are cut by characters, so that every tokenizer is scored on nearly the same bytes."""
    model = setup.load(bundle, None)
    bits, size = 0.0, 0
    for start in range(0, min(len(text), _PASSAGES * _PASSAGE_CHARACTERS), _PASSAGE_CHARACTERS):
        passage = text[start : start + _PASSAGE_CHARACTERS]
        encoding = model.tokenizer.encode(passage)
        ids, spans = encoding.ids[: model.context_length], encoding.offsets[: model.context_length]
        # Only the second half is scored, so that every prediction has some context.
        ends = np.maximum.accumulate([end for _, end in spans] or [0])
        first = 1 + int(ends.searchsorted(ends[-1] // 2))
        if first < len(ids):
            logits = model.score(ids[:-1], first - 1).logits
            logits -= logits.max(1, keepdims=True)
            chosen = logits[np.arange(len(logits)), ids[first:]]
            bits += float((np.log(np.exp(logits, out=logits).sum(1)) - chosen).sum() / np.log(2))
            size += len(passage[ends[first - 1] : ends[-1]].encode())
    if not size:
        raise MoeEdgeError("The text is too short to score. Give a few pages.")
    return bits / size
