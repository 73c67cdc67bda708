"""Runs everything that needs a GPU. A stage that fails or hangs does not stop the later ones."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from time import perf_counter

import psutil

from moeedge.device import detect
from moeedge.device.limits import default_threads, free_memory
from moeedge.errors import MoeEdgeError

ROOT = Path(__file__).parents[1]
TEST_SECONDS, ALL_SECONDS = 240, 400
PROCESS_BYTES = 3 << 30  # A test process holds torch, Triton's compiler and a CUDA context.
SANITIZER_TOOLS = "memcheck", "racecheck", "synccheck"
PYTEST = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", "-p", "no:cacheprovider", "-p", "no:benchmark"]


def checks(processes: int) -> dict[str, list[str]]:
    # Only these files are collected, as the others import packages that the host may lack.
    files = [str(path) for path in sorted(ROOT.glob("tests/test_*.py")) if "mark.gpu" in path.read_text()]
    commands = {"tests": [*PYTEST, "-rfEs", "-n", str(min(processes, 8)), *files]}
    if not (sanitizer := shutil.which("compute-sanitizer")):
        print("compute-sanitizer is not on the PATH, so it will not run.")
        return commands
    # The tests import torch before their first CUDA call. cuda-bindings asks the driver for functions that it
    # may not have, which would count as errors, and moeedge checks its own calls.
    options = ["--error-exitcode=1", "--launch-timeout=600", "--report-api-errors=no"]
    for tool in SANITIZER_TOOLS:
        test = "tests/test_cuda.py::test_every_kernel_runs"
        commands[tool] = [sanitizer, f"--tool={tool}", *options, *PYTEST, test]
    return commands


def run(name: str, command: list[str], seconds: float) -> str:
    """Prints the command's output in one piece, and gives a line for the summary."""
    started = perf_counter()
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = psutil.Popen(command, cwd=ROOT, stdout=log, stderr=subprocess.STDOUT)
        try:
            verdict = "FAILED" if process.wait(seconds) else "passed"
        except psutil.TimeoutExpired:
            verdict = "FAILED by running out of time"
            for each in (*process.children(recursive=True), process):
                each.kill()
        log.seek(0)
        print(f"\n== {name}\n{log.read()}", flush=True)
    return f"{name}: {verdict} ({perf_counter() - started:.0f} s)"


def main() -> int:
    detect.require_gpu("cuda", "run `make test`")
    os.environ["TQDM_DISABLE"] = "1"
    started, processes = perf_counter(), max(1, min(default_threads(), free_memory() // PROCESS_BYTES))
    commands = checks(processes)
    # A small machine takes the checks one at a time, and needs longer for each.
    side_by_side = processes > 2 * len(commands)
    limit = TEST_SECONDS if side_by_side else 10 * TEST_SECONDS
    with ThreadPoolExecutor(len(commands) if side_by_side else 1) as pool:
        verdicts = list(pool.map(lambda name: run(name, commands[name], limit), commands))
    left = max(ALL_SECONDS - (perf_counter() - started), ALL_SECONDS - TEST_SECONDS)
    timings = [sys.executable, "benchmarks/gpu.py", "--seconds", str(left)]
    verdicts.append(run("timings", timings, left + limit / 8))
    print(*verdicts, sep="\n")
    return int(any("FAILED" in verdict for verdict in verdicts))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except MoeEdgeError as error:
        sys.exit(str(error))
