"""The CPU's half of a model that is split with a GPU: a request's cost, and a laptop's projected speed."""

from __future__ import annotations

from argparse import ArgumentParser
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter

import numpy as np
from msgspec.structs import replace

import moeedge
from moeedge.backends.cpu.worker import CpuWorker
from moeedge.backends.experts.budget import MemoryLimits
from moeedge.backends.experts.files import LayerFiles
from moeedge.backends.experts.mailbox import REQUESTED
from moeedge.backends.experts.policy import ABSENT, LfuPolicy
from moeedge.bundling import build
from moeedge.device.limits import default_threads
from moeedge.device.target import find_target
from moeedge.measure.bandwidth import BandwidthProbe
from moeedge.measure.expected_speed import Host, TokenWork, split_seconds
from moeedge.measure.plan import Planner
from moeedge.measure.random_model import SHAPES, RandomModel, manifest_for
from moeedge.measure.replay import replay_moves
from moeedge.model.files import read_text
from moeedge.model.mixers import Attention
from moeedge.model.spec import Layer
from moeedge.model.text import encode_start
from moeedge.quant.settings import DEFAULT_BITS
from moeedge.store.folder import Folder
from moeedge.store.sizes import bytes_per_token

_QWEN = SHAPES["qwen3-30b-a3b"]
_LAYERS, _EXPERTS = 24, 16  # Together they are far larger than any cache.


def time_requests(threads: int) -> None:
    """Every request is already in the mailbox, so this is all that the CPU adds between the two signals."""
    layer = Layer(Attention(1, 1, 64, 1.0, 1e4), replace(_QWEN.layers[0].mlp, experts=_EXPERTS))
    with TemporaryDirectory() as folder:
        source = RandomModel(replace(_QWEN, vocab=95, layers=(layer,) * _LAYERS))
        bundle = build(source, Path(folder) / "bundle", find_target("cpu"), ["cpu"])
        files = LayerFiles(bundle.manifest)
        worker = CpuWorker(bundle, files.sizes, files.all_held(), None, threads)
    probe, random, size = BandwidthProbe(threads), np.random.default_rng(0), np.mean(files.sizes)
    worker.mailbox.signals[REQUESTED] = _LAYERS
    for count in (0, 1, 2, 4):
        rounds = []
        for _ in range(15):
            streaming, seconds = count * size / probe.measure(2), 0.0
            for turn in range(2 * _EXPERTS):
                worker.mailbox.rows[0] = random.standard_normal(_QWEN.hidden)
                worker.mailbox.choices[:8] = chosen = (np.arange(8) + max(1, count) * turn) % _EXPERTS
                for held in worker.held:
                    held[:], held[chosen[:count]] = False, True
                started = perf_counter()
                worker.serve(1)
                seconds += (perf_counter() - started) / (2 * _EXPERTS * _LAYERS)
            rounds.append((seconds, streaming, seconds - streaming))
        taken, streaming, over = (1e6 * median(each) for each in zip(*rounds, strict=True))
        print(f"{count} experts: {taken:.1f} µs, where streaming takes {streaming:.1f}. Over: {over:.1f}")


def project(bundle: Path, texts: list[Path], target_name: str, bandwidths: list[float]) -> None:
    target, manifest = find_target(target_name), manifest_for(_QWEN, DEFAULT_BITS)
    paged = Planner(manifest, MemoryLimits(4096)).fit(target).paged
    assert paged
    print(
        f"{target.name} holds {paged.resident_share:.0%} of Qwen3-30B-A3B's experts, with a context of 4,096."
    )
    model, shares = moeedge.load(bundle), np.array(Folder(bundle).manifest.expert_shares())
    work, read = TokenWork.of(manifest), bytes_per_token(manifest)
    for path in texts:
        routes = dict(enumerate(model.score(encode_start(model.tokenizer, read_text(path), 2048)).routes))
        slots = int(paged.resident_share * shares.size)
        policy = LfuPolicy(np.ones(shares.shape, int).tolist(), shares.ravel().tolist(), slots)
        unmoved = np.mean([policy.offsets[policy.starts[n] + x] != ABSENT for n, x in routes.items()])
        hits, moves = replay_moves(policy, routes)
        speeds = [1 / split_seconds(target, Host(0, each), work, read, hits) for each in bandwidths]
        projected = ", ".join(f"{x:.0f} at {each:g} GB/s" for x, each in zip(speeds, bandwidths, strict=True))
        print(f"{path.stem}: hits {hits:.1%} with {moves:.1f} moves a token, and {unmoved:.1%} with none.")
        print(f"  Projected tokens/s: {projected}")


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path, help="a real model whose layers are all alike, for its routing")
    parser.add_argument("--text", type=Path, nargs="+", required=True)
    parser.add_argument("--target", default="rtx-4060")
    parser.add_argument("--host-bandwidth", type=float, nargs="+", default=[40, 60, 80])
    parser.add_argument("--threads", type=int, default=default_threads())
    arguments = parser.parse_args()
    time_requests(arguments.threads)
    project(arguments.bundle, arguments.text, arguments.target, arguments.host_bandwidth)


if __name__ == "__main__":
    main()
