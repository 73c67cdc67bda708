"""Every GPU test and benchmark, with no network and no model files: weights are random, in real shapes."""

from __future__ import annotations

import argparse
import gc
import json
import shutil
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable
from functools import cache
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from moeedge.backends import Draw
from moeedge.backends.cuda.backend import CudaBackend, Launcher
from moeedge.backends.cuda.build import add_kernels, record_plan
from moeedge.backends.cuda.driver import DriverLauncher
from moeedge.backends.cuda.layout import LAYOUT
from moeedge.backends.cuda.plan import Launch, Plan
from moeedge.device import detect
from moeedge.errors import MoeEdgeError
from moeedge.measure.random_model import SHAPES, manifest_for, random_weight
from moeedge.model.spec import LayerNames, Spec
from moeedge.store.manifest import Manifest
from moeedge.store.output import Output
from moeedge.store.weights import DRAFT_HEAD

HERE = Path(__file__).parent
PROMPT, ANSWER, ROUNDS = 2048, 128, 5
BUDGET_SECONDS = 470


def run_tests() -> bool:
    """Side by side, as most of their time goes to compiling."""
    pytest = [sys.executable, "-m", "pytest", "-q", "-m", "gpu"]
    commands = [
        [*pytest, str(path)]
        for path in sorted(HERE.parent.glob("tests/test_*.py"))
        if "pytest.mark.gpu" in path.read_text()
    ]
    if sanitizer := shutil.which("compute-sanitizer"):
        for tool in ("memcheck", "racecheck"):
            commands.append(
                [sanitizer, f"--tool={tool}", "--error-exitcode=1", *pytest, "-k", "test_generation_draws"]
            )
    else:
        print("compute-sanitizer is not on the PATH, so it did not run.")
    running = [subprocess.Popen(command, cwd=HERE.parent) for command in commands]
    return not any([process.wait() for process in running])  # noqa: C419  Every one must be waited for.


def seconds(work: Callable[[], object]) -> float:
    """The median of several runs after a warm-up. `work` must wait for the GPU."""
    times = []
    for _ in range(1 + ROUNDS):
        started = perf_counter()
        work()
        times.append(perf_counter() - started)
    return median(times[1:])


def read_bandwidth() -> float:
    data = torch.rand(1 << 28, device="cuda")
    return 20 * data.nbytes / seconds(lambda: float(sum(data.sum() for _ in range(20))))


def random_backend(
    spec: Spec, make_launcher: Callable[[Manifest, Plan], Launcher], context: int
) -> CudaBackend:
    """As the quantiser would leave it. Layers have the same values, each at its own address."""
    manifest = manifest_for(spec, (LayerNames(index).value for index in range(len(spec.layers))))
    weights, random = spec.layer_weights(0) | spec.outer_weights(), np.random.default_rng(0)
    weights[DRAFT_HEAD] = weights[spec.head]._replace(role="output")

    @cache
    def packed(layer: int | None) -> NDArray[np.uint8]:
        return LAYOUT.pack_file(
            manifest,
            layer,
            lambda name: random_weight(weights[name], 8 if name in manifest.int8 else 4, random),
        )

    def read_file(name: str, buffer: NDArray[np.uint8]) -> None:
        buffer[:] = packed(None if name == LAYOUT.file_name(None) else 0)

    plan = record_plan(manifest)
    return CudaBackend(spec, plan, read_file, make_launcher(manifest, plan), context)


def compiled_launcher(manifest: Manifest, plan: Plan) -> Launcher:
    with tempfile.TemporaryDirectory() as folder:
        output = Output(Path(folder))
        add_kernels(plan, (detect.require_gpu("cuda", "run benchmarks/sass.py").sm,), output)
        return DriverLauncher(output.so_far(manifest), eager=False)


def time_moeedge(backend: CudaBackend, prompt: int, answer: int) -> dict[str, float]:
    tokens = np.random.default_rng(0).integers(backend.spec.vocab, size=prompt).tolist()

    def prefill() -> None:
        *earlier, last = range(0, prompt, backend.chunk)
        for start in earlier:
            backend.read(tokens[start : start + backend.chunk], start, 0)
        backend.read_and_draw(tokens[last:], last, Draw())

    def decode() -> None:
        token: int | None = 0
        for position in range(answer):
            assert token is not None, "the logits are not finite"
            token = backend.read_and_draw([token], position, Draw(seed=position, temperature=1.0))

    return {"prefill": prompt / seconds(prefill), "decode": answer / seconds(decode)}


def time_kernels(backend: CudaBackend, repeats: int) -> dict[str, float]:
    """Seconds for each token, of each kernel replayed on its own."""
    by_kernel: dict[str, list[Launch]] = defaultdict(list)
    for launch in (launch for name in ("decode", "head", "draw") for launch in backend.plan.programs[name]):
        bank = launch.arguments.get("bank")
        name = backend.plan.kernels[launch.kernel].function
        by_kernel[
            name if bank is None or isinstance(bank, int) else bank.buffer.split(".")[-1].split()[0]
        ].append(launch)

    def time_launches(launches: list[Launch]) -> float:
        backend.read_and_draw([0], backend.context // 32, Draw())  # Leaves real routes and inputs behind.
        enqueue = backend.link(launches * repeats)
        replay = backend.launcher.capture(lambda: enqueue(1))

        def replay_and_wait() -> None:
            replay()
            backend.launcher.memory.download(backend.buffers["chosen"])

        return seconds(replay_and_wait) / repeats

    return {name: time_launches(launches) for name, launches in by_kernel.items()}


def time_transformers(shape: str, limit: float) -> dict[str, Any]:
    """In a process of its own, which can be stopped and gives its memory back."""
    command = [sys.executable, str(HERE / "transformers_peer.py"), shape, str(PROMPT), str(ANSWER)]
    try:
        lines = subprocess.run(command, stdout=subprocess.PIPE, timeout=max(limit, 1)).stdout
    except subprocess.TimeoutExpired as stopped:
        print(f"  transformers was stopped after {limit:.0f} s, so it may be able to go faster than this.")
        lines = stopped.stdout or b""
    return {result["setting"]: result for result in map(json.loads, lines.splitlines())}


def report(shape: str, bandwidth: float, limit: float) -> None:
    backend = random_backend(SHAPES[shape], compiled_launcher, 2 * PROMPT)
    ours, kernels = time_moeedge(backend, PROMPT, ANSWER), time_kernels(backend, repeats=20)
    share = ours["decode"] * backend.bytes_per_token(ANSWER // 2) / bandwidth
    head_bytes = LAYOUT.regions(manifest_for(backend.spec, []), None)[DRAFT_HEAD].size
    print(f"\n{shape} on {backend.description}")
    print(f"  decode: {ours['decode']:,.0f} tokens/s, {share:.0%} of the bandwidth")
    print(f"  prefill of {PROMPT:,}: {ours['prefill']:,.0f} tokens/s")
    head_share = head_bytes / kernels[DRAFT_HEAD] / bandwidth
    print(f"  the head's product ({head_bytes / 1e6:.0f} MB): {head_share:.0%} of the bandwidth")
    print(
        "  microseconds a token:",
        ", ".join(f"{name} {each * 1e6:.0f}" for name, each in kernels.items()),
        flush=True,
    )
    del backend
    gc.collect()
    for setting, peer in time_transformers(shape, limit).items():
        figures = (
            f"{name} {peer[name]:,.0f} tokens/s (ours is {ours[name] / peer[name]:.1f}x)" for name in ours
        )
        print(f"  transformers in BF16, {setting}:", "; ".join(figures))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, action="append", help="default: all")
    parser.add_argument("--no-tests", action="store_true")
    arguments, started = parser.parse_args(), perf_counter()
    detect.require_gpu("cuda", "run benchmarks/sass.py")
    passed = arguments.no_tests or run_tests()
    bandwidth, shapes = read_bandwidth(), arguments.shape or list(SHAPES)
    torch.cuda.empty_cache()
    print(f"Read bandwidth: {bandwidth / 1e9:,.0f} GB/s")
    for done, shape in enumerate(shapes):
        try:
            report(
                shape, bandwidth, (BUDGET_SECONDS - (perf_counter() - started)) / (len(shapes) - done) - 45
            )
        except MoeEdgeError as error:  # Most likely, the shape does not fit on this GPU.
            print(f"\n{shape}: {error}")
    print(f"\nTests {'were skipped' if arguments.no_tests else 'passed' if passed else 'FAILED'}.")
    return int(not passed)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except MoeEdgeError as error:
        sys.exit(str(error))
