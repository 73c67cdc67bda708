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
from moeedge.model.text import TOKENIZER
from moeedge.runtime.settings import parse_size
from moeedge.store.folder import SELF_CHECK, Folder
from moeedge.store.layout import file_layers
from moeedge.store.output import new_output
from moeedge.store.packing import Bytes, pack_weight

_CONTEXT, _TOKENS = 4096, 256


def time_backend(backend: Backend, distinct: int) -> str:
    """The text is drawn from `distinct` tokens. The first rounds let the experts find their places."""
    state, random = backend.new_state(), np.random.default_rng(0)
    rates = []
    for length, steps in (1, _TOKENS), (backend.chunk, 1):
        for _ in range(4 if backend.traffic else 2):
            before, started = backend.traffic, perf_counter()
            for position in range(steps):
                tokens = random.integers(distinct, size=length).tolist()
                backend.forward([Segment(state, position, tokens, 1, Draw())])
        rates.append(f"{length * steps / (perf_counter() - started):,.1f} tokens/s")
        if length == 1 and backend.traffic and before:
            rates[0] += f" with {backend.traffic.since(before).hit_rate:.0%} hits"
    return f"decode {rates[0]}, prefill {rates[1]}"


def random_bundle(folder: Path) -> Folder:
    """With a large embedding, each token has its own experts. Only the routers differ between layers."""
    source = RandomModel(replace(SHAPES["qwen3-30b-a3b"], embedding_scale=1e4))
    manifest, read = source.manifest, source.weight_reader()
    packed: dict[str, Bytes] = {}
    with new_output(folder / "model", "quantised model") as output:
        for layer in file_layers(manifest.spec):
            shared = {name: name.replace(f".{layer}.", ".0.", 1) for name in manifest.regions(layer)}
            for name, region in manifest.regions(layer).items():
                if shared[name] not in packed or region.weight.role == "float":
                    packed[shared[name]] = pack_weight(manifest.spec, name, region, read)
            output.write_weights(manifest, layer, {name: packed[shared[name]] for name in shared})
        for name in (SELF_CHECK, TOKENIZER):
            output.write(name, source.read(name))
        output.finish(manifest)
    return build(Folder(folder / "model"), folder / "bundle", detect_target(), ["cuda"])


def compare(bundle: Folder, memory: int, threads: int, distinct: int) -> None:
    ways: dict[str, Callable[[], Backend]] = {
        "GPU and CPU": partial(open_backend, bundle, "cuda", threads, _CONTEXT, memory, eager=False),
        "Copied to the GPU": partial(
            on_cuda, bundle, MemoryLimits(_CONTEXT, memory=memory), None, eager=False
        ),
        "CPU alone": partial(open_backend, bundle, "cpu", threads, _CONTEXT, None, eager=False),
    }
    for name, opener in ways.items():
        print(f"{name}: {time_backend(opener(), distinct)}", flush=True)
        gc.collect()


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path, nargs="?", help="default: random, in Qwen3-30B-A3B's shape")
    parser.add_argument("--memory", type=parse_size, default="8GB")
    parser.add_argument("--threads", type=int, default=8)
    parser.add_argument(
        "--distinct",
        type=int,
        default=32,
        help="tokens in the text; 32 route about as widely as a real model",
    )
    arguments = parser.parse_args()
    with TemporaryDirectory() as folder:
        bundle = Folder(arguments.bundle) if arguments.bundle else random_bundle(Path(folder))
        compare(bundle, arguments.memory, arguments.threads, arguments.distinct)


if __name__ == "__main__":
    main()
