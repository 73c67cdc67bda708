"""Decoding under a memory budget, beside the disk's own limit and beside plain mmap paging. Linux only."""

from __future__ import annotations

import json
import os
import subprocess
import sys
from argparse import SUPPRESS, ArgumentParser
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any
from unittest.mock import patch

import numpy as np
from numpy.typing import NDArray

import moeedge
from moeedge.backends.cpu.records import aligned_zeros
from moeedge.backends.experts.files import LayerFiles
from moeedge.backends.experts.usage import MemoryUse
from moeedge.measure.sensors import peak_resident_bytes
from moeedge.model.files import read_text
from moeedge.model.names import layer_of
from moeedge.model.text import encode_start
from moeedge.runtime.settings import parse_size
from moeedge.store.folder import Folder
from moeedge.store.layout import PAGE_BYTES, WEIGHTS

_CONTEXT, _PROMPT, _TOKENS = 512, 64, 192


class MappedWeights:
    """The same kernels on mapped files, with the paging left to the system."""

    def __init__(self, bundle: Folder, split: LayerFiles, *_: object, **__: object) -> None:
        self.regions = bundle.manifest.all_regions()
        self._entries = bundle.manifest.weights
        self._files = {
            layer: np.memmap(bundle.location / name, mode="r") for layer, name in split.names.items()
        }

    def __getitem__(self, name: str) -> NDArray[np.uint8]:
        return self._files[layer_of(name)][self._entries[name].offset :]


def decode(bundle: Path, text: Path, way: str, memory: int) -> dict[str, Any]:
    """The text's own tokens are fed one by one, so that every way meets the same routing."""
    if way == "mmap":
        patch("moeedge.backends.cpu.backend.Weights", MappedWeights).start()
        patch("moeedge.backends.cpu.backend.host_memory_use", lambda: MemoryUse(0, 1 << 50)).start()
    model = moeedge.load(bundle, context=_CONTEXT, memory=memory if way == "pool" else None)
    tokens = encode_start(model.tokenizer, read_text(text), _PROMPT + _TOKENS)
    backend = model.scheduler.backend
    model.score(tokens[:_PROMPT], _PROMPT - 1)
    before, started = backend.traffic, perf_counter()
    for end in range(_PROMPT, len(tokens)):
        model.score(tokens[: end + 1], end)
    result = {"rate": _TOKENS / (perf_counter() - started), "peak": peak_resident_bytes()}
    return result | (backend.traffic.since(before)._asdict() if backend.traffic and before else {})


def disk_bandwidth(bundle: Folder, size: int) -> float:
    """Of direct reads as large as an expert, at the best number of them at once."""
    paths, random = sorted((bundle.path / WEIGHTS).glob("layer-*.bin")), np.random.default_rng()
    files = [(os.open(path, os.O_RDONLY | os.O_DIRECT), path.stat().st_size) for path in paths]

    def read(count: int) -> int:
        buffer = aligned_zeros(size + (8 << 20), np.uint8, 2 << 20)[
            :size
        ].data  # A huge page, as the pool has.
        picks = [files[at] for at in random.integers(len(files), size=count)]
        return sum(os.preadv(fd, [buffer], int(random.integers(end - size)) & -4096) for fd, end in picks)

    def rate(readers: int) -> float:
        with ThreadPoolExecutor(readers) as pool:
            started = perf_counter()
            return sum(pool.map(read, [(1 << 30) // size // readers] * readers)) / (perf_counter() - started)

    return max(map(rate, (1, 2, 4, 8)))


def uncache(bundle: Path) -> None:
    for path in (bundle / WEIGHTS).iterdir():
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--text", type=Path, nargs="+", required=True)
    parser.add_argument("--memory", required=True)
    parser.add_argument("--cgroup", type=Path, help="a control group limited to the same memory, for mmap")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--way", help=SUPPRESS)
    arguments = parser.parse_args()
    if arguments.way:
        if arguments.cgroup and arguments.way != "resident":
            (arguments.cgroup / "cgroup.procs").write_text(str(os.getpid()))
        return print(
            json.dumps(
                decode(arguments.bundle, arguments.text[0], arguments.way, parse_size(arguments.memory))
            )
        )

    bundle = Folder(arguments.bundle)
    size = int(np.mean(np.concatenate(LayerFiles(bundle.manifest).sizes)))
    for text in arguments.text:
        rounds: list[dict[str, float]] = []
        for _ in range(arguments.rounds):
            ran = {}
            for way in ["resident", *["mmap"] * bool(arguments.cgroup), "pool"]:
                uncache(bundle.path)
                ran[way] = json.loads(
                    subprocess.check_output([sys.executable, *sys.argv, "--way", way, "--text", text])
                )
            disk, pool = disk_bandwidth(bundle, size & -PAGE_BYTES), ran["pool"]
            limit = min(ran["resident"]["rate"], disk * _TOKENS / (pool["misses"] * size))
            rounds.append(
                {f"{way}, tokens/s": each["rate"] for way, each in ran.items()}
                | {
                    "disk, GB/s": disk / 1e9,
                    "limit, tokens/s": limit,
                    "% of limit": 100 * pool["rate"] / limit,
                }
                | {
                    "% missed": 100 * pool["misses"] / pool["uses"],
                    "MB read a token": pool["bytes_read"] / _TOKENS / 1e6,
                }
                | {"peak, MiB": pool["peak"] / 2**20}
            )
        print(
            text.stem,
            *(f"{key}: {median(x[key] for x in rounds):.1f}" for key in rounds[0]),
            sep=" | ",
            flush=True,
        )


if __name__ == "__main__":
    main()
