"""Speed away from the headline: short and long prompts, and sampling over a large vocabulary."""

from __future__ import annotations

from argparse import ArgumentParser
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

from msgspec.structs import replace

import moeedge
from moeedge.bundling import build
from moeedge.device.target import find_target
from moeedge.measure.random_model import SHAPES, RandomModel
from moeedge.model.files import read_text
from moeedge.model.text import encode_start
from moeedge.runtime.generation import Timing

_SAMPLING = {
    "temperature": 0.8,
    "top_p": 0.95,
    "repetition_penalty": 1.1,
    "frequency_penalty": 0.3,
    "seed": 0,
}


def timed(model: moeedge.Model, prompt: list[int], tokens: int, **settings: Any) -> Timing:
    model.scheduler.clear_cache()
    list(generation := model.generate(prompt, 1 + tokens, ignore_eos=True, speculate=False, **settings))
    return generation.timing


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("bundle")
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--prompts", type=int, nargs="*", default=[1, 17, 500, 8000])
    parser.add_argument("--threads", type=int)
    parser.add_argument("--vocab", type=int, default=151936, help="or 0 to leave out sampling")
    arguments = parser.parse_args()

    model = moeedge.load(arguments.bundle, threads=arguments.threads)
    print(model.backend)
    for length in arguments.prompts:
        prompt = encode_start(model.tokenizer, read_text(arguments.text), length)
        runs = [
            timed(model, prompt, 64, temperature=1, seed=seed) for seed in range(5 if length < 2000 else 1)
        ]
        first, rate = median(x.prefill_seconds for x in runs), median(64 / x.decode_seconds for x in runs)
        print(
            f"Prompt {length:,}: first token in {1e3 * first:,.0f} ms, then {rate:.0f} tokens/s", flush=True
        )
    if arguments.vocab:
        with TemporaryDirectory() as folder:
            # Random weights give nearly even odds, which is the worst case for top-p.
            source = RandomModel(replace(SHAPES["granite"], vocab=arguments.vocab))
            model = moeedge.load(build(source, Path(folder) / "bundle", find_target("cpu"), ["cpu"]).path)
        pairs = [(timed(model, [at], 16), timed(model, [at], 16, **_SAMPLING)) for at in range(40)]
        share = median(greedy.decode_seconds / sampled.decode_seconds for greedy, sampled in pairs)
        print(f"Top-p and penalties over {arguments.vocab:,} words: {share:.1%} of greedy speed")


if __name__ == "__main__":
    main()
