"""Sharing out work among threads, and among the ranks that torchrun started.

Each piece of work runs on one thread and results come back in order, so no sum depends on how many threads or
ranks there are. That also suits the quantiser's many small operations better than threading each of them.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from typing import TypeVar

import safetensors.numpy
import safetensors.torch
import torch
import torch.distributed as distributed
from torch import Tensor

from moeedge.device.limits import default_threads
from moeedge.errors import Interrupted, MoeEdgeError

Item = TypeVar("Item")
Result = TypeVar("Result")
Tensors = dict[str, Tensor]

# Each thread holds an expert's working set, so this bounds the memory on a large machine.
_MAX_THREADS = 16
# A rank that dies is noticed at once. The timeout only has to outlast a slow rank's share of a layer.
_RANK_TIMEOUT = timedelta(hours=6)


class Workers:
    """This process's device and threads, and its place among the ranks."""

    def __init__(
        self, device: torch.device, pool: ThreadPoolExecutor | None, rank: int, world_size: int
    ) -> None:
        self.device = device
        self.on_gpu = device.type != "cpu"
        self.rank, self.world_size = rank, world_size
        self._pool = pool
        self._main_thread = threading.current_thread()

    @property
    def is_leader(self) -> bool:
        """Only the leader writes files and talks to the user."""
        return self.rank == 0

    def map_threads(self, work: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Result]:
        """Maps `work` over this process's threads.

        Only the main thread uses the pool. A single item runs on the calling thread, so that the calls
        which it makes to this method can use the pool.
        """
        if self._pool and len(items) > 1 and threading.current_thread() is self._main_thread:
            return self._pool.map(work, items)
        return map(work, items)

    def map_ranks(self, work: Callable[[Item], Tensors], items: Sequence[Item]) -> Iterator[Tensors]:
        """Maps `work` over all ranks and their threads. Every rank gets every result."""
        mine = self.map_threads(work, items[self.rank :: self.world_size])
        for index in range(len(items)):
            owner = index % self.world_size
            yield self.broadcast(next(mine) if owner == self.rank else {}, owner)

    def broadcast(self, tensors: Tensors, owner: int = 0) -> Tensors:
        """Returns the tensors of the rank `owner`, on every rank."""
        if self.world_size == 1:
            return tensors
        sent = bytearray(to_bytes(tensors))
        size = torch.tensor(len(sent), device="cpu")
        try:
            distributed.broadcast(size, owner)
            data = sent if owner == self.rank else bytearray(int(size))
            distributed.broadcast(torch.frombuffer(data, dtype=torch.uint8), owner)
        except RuntimeError:
            raise Interrupted(f"Rank {self.rank} lost another rank. See that rank's message.") from None
        return from_bytes(bytes(data), self.device)


def to_bytes(tensors: Tensors) -> bytes:
    return safetensors.numpy.save(
        {name: tensor.contiguous().numpy(force=True) for name, tensor in tensors.items()}
    )


def from_bytes(data: bytes, device: torch.device) -> Tensors:
    # The copy is aligned like any other tensor. A product's last bits can depend on that.
    return {name: tensor.to(device, copy=True) for name, tensor in safetensors.torch.load(data).items()}


@contextmanager
def start_workers(device_name: str | None, *, ranks: bool = False) -> Iterator[Workers]:
    """Chooses the device and starts the threads. With `ranks`, it also joins torchrun's other processes."""
    size = int(os.environ.get("WORLD_SIZE", 1)) if ranks else 1
    device = _choose_device(device_name, int(os.environ.get("LOCAL_RANK", 0)))
    with ExitStack() as stack:
        pool = None
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        stack.callback(torch.set_num_threads, threads)
        if device.type == "cpu":
            pool = ThreadPoolExecutor(
                min(threads, default_threads(), _MAX_THREADS), "quantiser", torch.set_num_threads, (1,)
            )
            stack.callback(pool.shutdown, cancel_futures=True)
            stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            _prefer_onednn()
        else:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            stack.callback(torch.use_deterministic_algorithms, torch.are_deterministic_algorithms_enabled())
            torch.use_deterministic_algorithms(True)
        if size > 1:
            distributed.init_process_group("gloo", timeout=_RANK_TIMEOUT)
            stack.callback(distributed.destroy_process_group)
        try:
            yield Workers(device, pool, distributed.get_rank() if size > 1 else 0, size)
        except torch.OutOfMemoryError:
            raise Interrupted(f"{device} ran out of memory. Free some, or use --device cpu.") from None


def _prefer_onednn() -> None:
    """Sends matrix products to oneDNN, which is over twice as fast as MKL on AMD's processors with AVX-512.

    The only switch for that also allows BF16. So it is undone on a processor where oneDNN takes that offer.
    """
    # Each expert has its own number of tokens. A plan for each such shape would be kept, and take gigabytes.
    for variable in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(variable, "32")
    sample = torch.randn(256, 256, generator=torch.Generator().manual_seed(0), device="cpu")
    torch.set_float32_matmul_precision("medium")
    if (sample @ sample - sample.double() @ sample.double()).abs().max() > 1e-3:
        torch.set_float32_matmul_precision("highest")


def _choose_device(name: str | None, local_rank: int) -> torch.device:
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    known = {"cpu": torch.device("cpu")} | {
        f"cuda:{index}": torch.device("cuda", index) for index in range(gpus)
    }
    if gpus:
        known["cuda"] = torch.device("cuda", local_rank % gpus)
    if name is None:
        return known.get("cuda", known["cpu"])
    if name not in known:
        remedy = "" if gpus else " For a GPU, install a CUDA build of torch and check nvidia-smi."
        raise MoeEdgeError(f"torch has no device '{name}' here. Choose from: {', '.join(known)}.{remedy}")
    return known[name]
