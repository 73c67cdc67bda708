"""Times a bundle and llama.cpp by turns, with the memory bandwidth measured in between."""

from __future__ import annotations

import argparse
import json
import subprocess
from collections import defaultdict
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import NamedTuple

import numpy as np

import moeedge
from moeedge.errors import say
from moeedge.measure.bandwidth import BandwidthProbe


class Case(NamedTuple):
    name: str
    prompt: int  # Tokens that are timed as a prompt.
    answer: int  # Tokens that are timed one by one.
    depth: int  # Tokens already in the cache.


CASES = (
    Case("Decode 128", 0, 128, 0),
    Case("Decode 128 at depth 2,048", 0, 128, 2048),
    Case("Prefill 512", 512, 0, 0),
)


def time_moeedge(model: moeedge.Model, case: Case, random: np.random.Generator) -> tuple[float, float]:
    """Tokens and bytes per second, by the clock around `generate`. Like llama-bench, on random tokens."""
    prompt = random.integers(model.spec.vocab, size=case.prompt or case.depth or 1).tolist()
    model.context.clear()
    started = perf_counter()
    # Greedy text from a random prompt can repeat one token, whose experts would then stay in the cache.
    generation = model.generate(
        prompt, 1 + case.answer, temperature=2.0, seed=int(prompt[0]), ignore_eos=True
    )
    next(generation)
    if case.prompt:
        return case.prompt / (perf_counter() - started), 0.0
    started, before = perf_counter(), generation.timing.decode_tokens
    list(generation)
    rate = (generation.timing.decode_tokens - before) / (perf_counter() - started)
    return rate, rate * generation.bytes_per_token


def time_llama_cpp(program: Path, gguf: Path, case: Case, threads: int) -> float:
    options = {"-m": gguf, "-t": threads, "-p": case.prompt, "-n": case.answer, "-d": case.depth}
    command = [str(program.absolute()), *(str(word) for pair in options.items() for word in pair)]
    finished = subprocess.run([*command, "-fa", "1", "-r", "1", "-o", "json"], capture_output=True, text=True)
    if finished.returncode:
        raise SystemExit(f"llama-bench failed on {gguf}:\n{finished.stderr}")
    return float(json.loads(finished.stdout)[0]["avg_ts"])


def spread(values: list[float]) -> str:
    return f"{median(values):.1f} ({min(values):.1f} to {max(values):.1f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle")
    parser.add_argument("--llama-bench", type=Path, required=True, metavar="PROGRAM")
    parser.add_argument(
        "--gguf", type=Path, required=True, nargs="+", help="the same model; the fastest counts"
    )
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    for path in (arguments.llama_bench, *arguments.gguf):
        if not path.is_file():
            parser.error(f"{path} is not a file")

    model, probe = (
        moeedge.load(arguments.bundle, threads=arguments.threads),
        BandwidthProbe(arguments.threads),
    )
    random = np.random.default_rng(0)
    ours, shares, bandwidths = defaultdict(list), defaultdict(list), []
    theirs: dict[Case, dict[Path, list[float]]] = {case: defaultdict(list) for case in CASES}
    time_moeedge(model, CASES[-1], random)  # llama-bench warms up too.
    for number in range(arguments.rounds):
        for case in CASES:
            say(f"Round {number + 1} of {arguments.rounds}: {case.name}")
            rate, read = time_moeedge(model, case, random)
            bandwidths.append(probe.measure() / 1e9)
            ours[case].append(rate)
            shares[case].append(read / 1e9 / bandwidths[-1])
            for gguf in arguments.gguf:
                theirs[case][gguf].append(
                    time_llama_cpp(arguments.llama_bench, gguf, case, arguments.threads)
                )

    print(f"Tokens/s on {model.backend}: the median and range of {arguments.rounds} rounds.")
    print(f"Read bandwidth: {spread(bandwidths)} GB/s.\n")
    print("| | moeedge | llama.cpp's best | Ratio | Share of bandwidth |\n|---|---|---|---|---|")
    for case in CASES:
        gguf, peer = max(theirs[case].items(), key=lambda item: median(item[1]))
        ratio, share = median(ours[case]) / median(peer), f"{median(shares[case]):.0%}" if case.answer else ""
        print(
            f"| {case.name} | {spread(ours[case])} | {spread(peer)}, {gguf.stem} | {ratio:.2f}x | {share} |"
        )


if __name__ == "__main__":
    main()
