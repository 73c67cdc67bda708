"""Times the cuda back end with no network and no model files: weights are random, in real shapes."""

from __future__ import annotations

import argparse
import gc
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable, Collection, Sequence
from functools import cache
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from moeedge.backends import Draw, Segment
from moeedge.backends.cuda.backend import CudaBackend
from moeedge.backends.cuda.build import add_kernels, record_plan
from moeedge.backends.cuda.driver import DriverLauncher
from moeedge.backends.cuda.plan import Launch, Place, Plan
from moeedge.backends.cuda.runner import Launcher
from moeedge.backends.cuda.step import StepInputs, rounded
from moeedge.backends.experts.usage import memory_use
from moeedge.backends.state import SequenceState
from moeedge.device import detect
from moeedge.device.cuda import Cuda
from moeedge.errors import MoeEdgeError
from moeedge.measure.bandwidth import gpu_bandwidth
from moeedge.measure.plan import count_parameters
from moeedge.measure.random_model import SHAPES, RandomModel, manifest_for
from moeedge.model.spec import Spec
from moeedge.store.head import COARSE_HEAD
from moeedge.store.layout import weights_file
from moeedge.store.manifest import Manifest
from moeedge.store.output import Output

HERE = Path(__file__).parent
PROMPT, ANSWER, STREAMS, ROUNDS = 2048, 128, 8, 5
# Besides the weights: the cache, buffers and the host's copy of a layer.
WORKING_BYTES = 3 << 29


def seconds(work: Callable[[], object]) -> float:
    """The median of several runs after a warm-up. `work` must wait for the GPU."""
    times = []
    for _ in range(1 + ROUNDS):
        started = perf_counter()
        work()
        times.append(perf_counter() - started)
    return median(times[1:])


def random_backend(
    spec: Spec, make_launcher: Callable[[Manifest, Plan], Launcher], context: int
) -> CudaBackend:
    """Every matrix has 4 bits. Layers of one kind have the same values, each at its own address."""
    model = RandomModel(spec)
    manifest = model.manifest

    first_alike = {weights_file(n): spec.layers.index(layer) for n, layer in enumerate(spec.layers)}

    @cache
    def packed(layer: int | None) -> NDArray[np.uint8]:
        with tempfile.TemporaryDirectory() as folder:
            output = Output(Path(folder))
            output.pack_weights(manifest, layer, model.weight_reader())
            return np.fromfile(output.staging / weights_file(layer), np.uint8)

    def read_file(name: str, buffer: NDArray[np.uint8]) -> None:
        buffer[:] = packed(first_alike.get(name))

    plan = record_plan(manifest, gpu.multiprocessors if (gpu := detect.find_gpu()) else 1)
    return CudaBackend(spec, plan, read_file, make_launcher(manifest, plan), context)


def compiled_launcher(manifest: Manifest, plan: Plan) -> Launcher:
    with tempfile.TemporaryDirectory() as folder:
        output = Output(Path(folder))
        add_kernels(plan, (detect.require_gpu("cuda", "run benchmarks/sass.py").sm,), output)
        return DriverLauncher(output.so_far(manifest), eager=False)


def time_moeedge(backend: CudaBackend, prompt: int, answer: int) -> dict[str, float]:
    tokens = np.random.default_rng(0).integers(backend.spec.vocab, size=prompt).tolist()

    state = backend.new_state()

    def prefill() -> None:
        *earlier, last = range(0, prompt, backend.chunk)
        for start in earlier:
            backend.forward([Segment(state, start, tokens[start : start + backend.chunk])])
        backend.forward([Segment(state, last, tokens[last:], 1, Draw())])

    def decode(depth: int, states: Sequence[SequenceState]) -> None:
        latest = list(range(len(states)))
        for position in range(depth, depth + answer):
            segments = [
                Segment(each, position, [token], 1, Draw(position * STREAMS + number, temperature=1.0))
                for number, (each, token) in enumerate(zip(states, latest, strict=True))
            ]
            latest = [output.tokens[0] for output in backend.forward(segments)]
            assert min(latest) >= 0, "the logits are not finite"

    streams = [backend.new_state() for _ in range(STREAMS)]
    return {
        "prefill": prompt / seconds(prefill),
        "deep decode": answer / seconds(lambda: decode(prompt, [state])),
        "decode": answer / seconds(lambda: decode(0, [state])),
        "streams": STREAMS * answer / seconds(lambda: decode(0, streams)),
    }


def time_kernels(
    backend: CudaBackend, programs: Sequence[str], tokens: int, position: int, repeats: int
) -> dict[str, float]:
    """Each kernel's seconds in a step.

    A token's kernel replayed alone would find its weights in the L2 cache, so its time is what the step saves
    without it. A prompt's kernels are replayed alone, as leaving one out would change the routes of the rest.
    """
    launches = [launch for name in programs for launch in backend.plan.programs[name]]
    prompt = np.random.default_rng(0).integers(backend.spec.vocab, size=tokens).tolist()
    segment = Segment(backend.new_state(), position, prompt, 1, Draw())
    segment.state.prepare(0, position + tokens)
    counts = rounded(StepInputs([segment]).counts._replace(scored=1))

    def label(launch: Launch) -> str:
        function, bank = backend.plan.kernels[launch.kernel].function, launch.arguments.get("bank")
        return f"{function} {bank.buffer.split()[0].split('.')[-1]}" if isinstance(bank, Place) else function

    def time_only(kept: Collection[str]) -> float:
        backend.forward([segment])  # This leaves real routes and inputs behind.
        replay = backend.link([launch for launch in launches if label(launch) in kept], counts, capture=True)

        def replay_and_wait() -> None:
            for _ in range(repeats):
                replay()
            backend.launcher.memory.wait()

        return seconds(replay_and_wait) / repeats

    names = list(dict.fromkeys(map(label, launches)))
    whole = time_only(names)
    return {"all": whole} | {
        name: time_only([name]) if tokens > 1 else whole - time_only(set(names) - {name}) for name in names
    }


def time_transformers(shape: str, limit: float) -> dict[str, Any]:
    """In a process of its own, which can be stopped and gives its memory back."""
    command = [sys.executable, str(HERE / "transformers_peer.py"), shape, str(PROMPT), str(ANSWER)]
    try:
        lines = subprocess.run(command, stdout=subprocess.PIPE, timeout=max(limit, 1)).stdout
    except subprocess.TimeoutExpired as stopped:
        print(f"  transformers was stopped after {limit:.0f} s, so it may be able to go faster than this.")
        lines = stopped.stdout or b""
    return {result["setting"]: result for result in map(json.loads, lines.splitlines())}


def report(shape: str, bandwidth: float, free_bytes: int) -> dict[str, float]:
    spec, manifest = SHAPES[shape], manifest_for(SHAPES[shape])
    if (needed := sum(entry.size for entry in manifest.weights.values()) + WORKING_BYTES) > free_bytes:
        print(f"\n{shape} is left out: it needs {needed / 1e9:.1f} GB, and {free_bytes / 1e9:.1f} are free.")
        return {}
    backend = random_backend(spec, compiled_launcher, 2 * PROMPT)
    speeds = time_moeedge(backend, PROMPT, ANSWER)
    together = speeds["streams"]
    share = speeds["decode"] * backend.bytes_per_token(ANSWER // 2) / bandwidth
    print(f"\n{shape} on {backend.description}")
    print(f"  decode: {speeds['decode']:,.0f} tokens/s, {share:.0%} of the bandwidth")
    print(f"  decode at depth {PROMPT:,}: {speeds['deep decode']:,.0f} tokens/s")
    print(f"  {STREAMS} streams: {together:,.0f} tokens/s, {together / speeds['decode']:.1f}x one")
    print(f"  prefill of {PROMPT:,}: {speeds['prefill']:,.0f} tokens/s")
    profiles = {
        f"a token at depth {ANSWER}": time_kernels(backend, ["decode", "head", "draw"], 1, ANSWER, 10),
        f"{backend.chunk} prompt tokens": time_kernels(backend, ["prefill"], backend.chunk, 0, 1),
    }
    for step, kernels in profiles.items():
        times = ", ".join(f"{name} {each * 1e6:.0f}" for name, each in kernels.items())
        print(f"  microseconds for {step}: {times}", flush=True)
    head = manifest.weights[COARSE_HEAD].size / next(iter(profiles.values()))[f"project {COARSE_HEAD}"]
    print(f"  the largest product, the coarse head: {head / bandwidth:.0%} of the bandwidth")
    return speeds


def report_peer(shape: str, ours: dict[str, float], free_bytes: int, limit: float) -> None:
    if len(SHAPES[shape].attentions) < len(SHAPES[shape].layers):
        print(f"{shape}: transformers is left out, as its fast DeltaNet kernels are another package.")
        return
    if 2 * count_parameters(SHAPES[shape])[0] + WORKING_BYTES > free_bytes:
        print(f"{shape}: transformers is left out, as its BF16 weights do not fit.")
        return
    for setting, peer in time_transformers(shape, limit).items():
        figures = (
            f"{name} {peer[name]:,.0f} tokens/s (ours is {ours[name] / peer[name]:.1f}x)"
            for name in ("decode", "prefill")
        )
        print(f"{shape}, transformers in BF16, {setting}:", "; ".join(figures), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, action="append", help="default: all that fit")
    parser.add_argument("--seconds", type=float, default=3600, help="stop transformers by this time")
    parser.add_argument("--no-peer", action="store_true", help="leave transformers out")
    arguments = parser.parse_args()
    deadline = perf_counter() + arguments.seconds
    detect.require_gpu("cuda", "run benchmarks/sass.py")
    bandwidth, room = gpu_bandwidth(), memory_use(Cuda("cuda"))
    print(f"Bandwidth of a copy: {bandwidth / 1e9:,.0f} GB/s")
    timed = {}
    for shape in arguments.shape or SHAPES:
        if speeds := report(shape, bandwidth, room.free - room.taken):
            timed[shape] = speeds
        gc.collect()  # The GPU may not hold two at once.
    if arguments.no_peer:
        return
    # Ours all come first, so that a slow peer costs none of them.
    for done, (shape, speeds) in enumerate(timed.items()):
        report_peer(shape, speeds, room.free - room.taken, (deadline - perf_counter()) / (len(timed) - done))


if __name__ == "__main__":
    try:
        main()
    except MoeEdgeError as error:
        sys.exit(str(error))
