"""Misses of each way to choose an expert to evict, replayed on a real model's routing."""

from __future__ import annotations

import heapq
from argparse import ArgumentParser
from collections import OrderedDict
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import moeedge
from moeedge.backends.experts.policy import HALF_LIFE, LfuPolicy
from moeedge.measure.replay import replay_paging
from moeedge.model.files import read_text
from moeedge.model.text import encode_start
from moeedge.store.folder import Folder

Trace = NDArray[np.int32]  # [tokens, layers, chosen]


def by_frequency(trace: Trace, shares: NDArray[np.float64], slots: int, half_life: float) -> int:
    policy = LfuPolicy(np.ones(shares.shape, int).tolist(), shares.ravel().tolist(), slots, half_life)
    return round(trace.size * (1 - replay_paging(policy, dict(enumerate(trace.swapaxes(0, 1))))))


def least_recent(uses: list[int], most_used: list[int]) -> int:
    held, misses = OrderedDict.fromkeys(reversed(most_used)), 0
    for expert in uses:
        if expert not in held:
            misses += 1
            held.popitem(last=False)
        held[expert] = None
        held.move_to_end(expert)
    return misses


def optimum(uses: list[int], most_used: list[int]) -> int:
    """Belady's rule, which knows the future: evict the one whose next use is furthest."""
    upcoming, next_uses = dict[int, int](), [0] * len(uses)
    for at in reversed(range(len(uses))):
        next_uses[at], upcoming[uses[at]] = upcoming.get(uses[at], len(uses)), at
    held, misses = set(most_used), 0
    furthest = sorted((-upcoming.get(expert, len(uses)), expert) for expert in most_used)
    for expert, next_use in zip(uses, next_uses, strict=True):
        if expert not in held:
            misses += 1
            held.remove(heapq.heappop(furthest)[1])
            held.add(expert)
        heapq.heappush(furthest, (-next_use, expert))
    return misses


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path, help="of a model whose layers are all alike")
    parser.add_argument("--text", type=Path, nargs="+", required=True)
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--resident", type=float, nargs="+", default=[0.5, 0.25])
    parser.add_argument(
        "--half-lives", type=float, nargs="+", default=[HALF_LIFE / 4, HALF_LIFE, HALF_LIFE * 4]
    )
    arguments = parser.parse_args()

    model = moeedge.load(arguments.bundle)
    shares = np.array(Folder(arguments.bundle).manifest.expert_shares())
    titles = [f"LfuPolicy, half-life {each:g}" for each in arguments.half_lives]
    print("Text", "Resident", "LRU", "Calibration's counts alone", *titles, "Optimum", sep=" | ")
    for path in arguments.text:
        tokens = encode_start(model.tokenizer, read_text(path), arguments.tokens)
        trace = np.stack(model.score(tokens).routes, axis=1)
        uses = (trace + shares.shape[1] * np.arange(len(shares))[:, None]).ravel().tolist()
        for resident in arguments.resident:
            most_used = np.argsort(-shares, axis=None)[: int(resident * shares.size)].tolist()
            by_lfu = [
                by_frequency(trace, shares, len(most_used), each) for each in (1e12, *arguments.half_lives)
            ]
            misses = [least_recent(uses, most_used), *by_lfu, optimum(uses, most_used)]
            print(
                path.stem,
                f"{resident:.0%}",
                *(f"{each / len(uses):.1%}" for each in misses),
                sep=" | ",
                flush=True,
            )


if __name__ == "__main__":
    main()
