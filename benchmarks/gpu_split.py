"""A capped GPU with the CPU computing its missing experts, beside copying them and beside the CPU alone."""

from __future__ import annotations

import gc
from argparse import ArgumentParser
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

import numpy as np
from msgspec.structs import replace

from moeedge.backends import Backend, Draw, Segment
from moeedge.backends.cuda.driver import on_cuda
from moeedge.backends.experts.budget import MemoryLimits
from moeedge.bundling import build
from moeedge.device.detect import detect_target
from moeedge.loading import open_backend
from moeedge.measure.random_model import SHAPES, RandomModel
from moeedge.runtime.settings import parse_size
from moeedge.store.folder import Folder

_CONTEXT, _TOKENS = 4096, 128


def time_backend(backend: Backend) -> str:
    state, random = backend.new_state(), np.random.default_rng(0)
    rates = []
    for length, steps in (backend.chunk, 1), (1, _TOKENS):
        for _ in range(2):  # The first round is a warm-up.
            before, started = backend.traffic, perf_counter()
            for position in range(steps):
                tokens = random.integers(backend.spec.vocab, size=length).tolist()
                backend.forward([Segment(state, position, tokens, 1, Draw())])
        rates.append(length * steps / (perf_counter() - started))
    hits = f", {backend.traffic.since(before).hit_rate:.0%} hits" if backend.traffic and before else ""
    return f"prefill {rates[0]:,.0f} and decode {rates[1]:,.1f} tokens/s{hits}"


def compare(bundle: Folder, memory: int, threads: int) -> None:
    ways: dict[str, Callable[[], Backend]] = {
        "GPU and CPU": partial(open_backend, bundle, "cuda", threads, _CONTEXT, memory, eager=False),
        "Copied to the GPU": partial(
            on_cuda, bundle, MemoryLimits(_CONTEXT, memory=memory), None, eager=False
        ),
        "CPU alone": partial(open_backend, bundle, "cpu", threads, _CONTEXT, None, eager=False),
    }
    for name, opener in ways.items():
        print(f"{name}: {time_backend(opener())}", flush=True)
        gc.collect()


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path, nargs="?", help="default: random, in Qwen3-30B-A3B's shape")
    parser.add_argument("--memory", type=parse_size, default="8GB")
    parser.add_argument("--threads", type=int, default=8)
    arguments = parser.parse_args()
    if arguments.bundle:
        return compare(Folder(arguments.bundle), arguments.memory, arguments.threads)
    # With a large embedding, each token has its own experts. That is wider routing than a real model's.
    source = RandomModel(replace(SHAPES["qwen3-30b-a3b"], embedding_scale=1e4))
    with TemporaryDirectory() as folder:
        bundle = build(source, Path(folder) / "bundle", detect_target(), ["cuda"])
        return compare(bundle, arguments.memory, arguments.threads)


if __name__ == "__main__":
    main()
