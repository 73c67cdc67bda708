"""Two ranks in network namespaces, beside one paged process. It needs Linux, root and iproute2."""

from __future__ import annotations

import fcntl
import json
import multiprocessing
import os
import select
import struct
import subprocess
import sys
from argparse import ArgumentParser
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any

_SPACES = [f"moeedge-{os.getpid()}-{rank}" for rank in range(2)]
_ADDRESSES = "10.77.0.1", "10.77.0.2"
_TUNSETIFF, _TUN_WITHOUT_HEADER = 0x400454CA, 0x1001  # From linux/if_tun.h.
_PROMPT = "Write a short story about a lighthouse keeper who finds a message in a bottle."


def ip(*words: str) -> None:
    subprocess.run(["ip", *words], check=True)


def relay(tunnels: list[int], delay: float) -> None:
    """Passes packets between the tunnels, late. Not every kernel has netem, which would do the same."""
    os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(1))
    waiting: deque[tuple[float, int, bytes]] = deque()
    while True:
        timeout = max(0, waiting[0][0] - perf_counter()) if waiting else None
        for tunnel in select.select(tunnels, [], [], timeout)[0]:
            waiting.append((perf_counter() + delay, sum(tunnels) - tunnel, os.read(tunnel, 1 << 16)))
        while waiting and waiting[0][0] <= perf_counter():
            os.write(*waiting.popleft()[1:])


@contextmanager
def network(round_trip: float) -> Iterator[None]:
    with ExitStack() as undo:
        names = [f"moe{os.getpid()}-{rank}" for rank in range(2)]
        if round_trip:
            tunnels = [undo.enter_context(Path("/dev/net/tun").open("r+b", 0)).fileno() for _ in names]
            for tunnel, name in zip(tunnels, names, strict=True):
                fcntl.ioctl(tunnel, _TUNSETIFF, struct.pack("16sH", name.encode(), _TUN_WITHOUT_HEADER))
        else:
            ip("link", "add", names[0], "type", "veth", "peer", "name", names[1])
        for space, name, address in zip(_SPACES, names, _ADDRESSES, strict=True):
            ip("netns", "add", space)
            undo.callback(ip, "netns", "delete", space)
            ip("link", "set", name, "netns", space)
            ip("-n", space, "address", "add", f"{address}/24", "dev", name)
            for link in (name, "lo"):
                ip("-n", space, "link", "set", link, "mtu", "65000", "up")
        if round_trip:
            process = multiprocessing.get_context("fork").Process(
                target=relay, args=(tunnels, round_trip / 2)
            )
            process.start()
            undo.callback(process.kill)
        yield


def on_ranks(words: list[str]) -> dict[str, Any]:
    processes = []
    for rank, space in enumerate(_SPACES):
        torchrun = (
            "-m",
            "torch.distributed.run",
            "--nnodes=2",
            f"--node-rank={rank}",
            f"--master-addr={_ADDRESSES[0]}",
        )
        command = "ip", "netns", "exec", space, sys.executable, *torchrun, "-m", "moeedge", *words
        processes.append(subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE))
    return dict(json.loads(b"".join(process.communicate()[0] for process in processes)))


def alone(words: list[str]) -> dict[str, Any]:
    return dict(json.loads(subprocess.check_output([sys.executable, "-m", "moeedge", *words], input=b"")))


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("bundle")
    parser.add_argument("--memory", required=True, help="for the paged process")
    parser.add_argument("--round-trips", type=float, nargs="+", default=[0, 0.2, 1], help="added, in ms")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    threads = max(1, len(os.sched_getaffinity(0)) // 2)
    common = [
        "run",
        arguments.bundle,
        "-p",
        _PROMPT,
        "--max-tokens=200",
        "--context=512",
        "--no-speculate",
        "--json",
    ]
    words, paged = [*common, f"--threads={threads}"], f"--memory={arguments.memory}"
    results: dict[str, list[dict[str, Any]]] = {}
    for _ in range(arguments.rounds):
        ran = {
            "One process, with one rank's cores": alone(words),
            "Paged, with one rank's cores": alone([*words, paged]),
            "Paged, with all cores": alone([*common, paged]),
        }
        for round_trip in arguments.round_trips:
            with network(round_trip / 1e3):
                ran[f"Two ranks, {round_trip:g} ms"] = on_ranks(words)
        assert len({tuple(each["token_ids"]) for each in ran.values()}) == 1, "the tokens differ"
        for way, each in ran.items():
            results.setdefault(way, []).append(each)
    for way, runs in results.items():
        prefill = median(each["prefill_tokens"] / each["prefill_seconds"] for each in runs)
        print(
            f"{way}: {median(each['tokens_per_second'] for each in runs):.1f} tokens/s, prefill {prefill:.0f}"
        )


if __name__ == "__main__":
    main()
