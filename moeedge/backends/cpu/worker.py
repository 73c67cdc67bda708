"""Experts alone, computed for a GPU or for another rank."""

from __future__ import annotations

from collections.abc import Callable
from time import perf_counter

import numpy as np
from numpy.typing import NDArray

from moeedge.backends import describe_threads
from moeedge.backends.cpu.batch import CHUNK
from moeedge.backends.cpu.compiler import load_kernels
from moeedge.backends.cpu.isa import choose_isa
from moeedge.backends.cpu.kernels.attention import scratch_floats
from moeedge.backends.cpu.kernels.mailbox import Receive, SendReply
from moeedge.backends.cpu.needs import worker_needs
from moeedge.backends.cpu.paging import HostPool
from moeedge.backends.cpu.products import ProductRecorder
from moeedge.backends.cpu.threads import Threads, yield_address
from moeedge.backends.experts.budget import FREE_SHARE
from moeedge.backends.experts.files import LayerFiles
from moeedge.backends.experts.mailbox import Held, Mailbox
from moeedge.backends.experts.policy import Sizes
from moeedge.backends.experts.usage import host_memory_use
from moeedge.device.limits import default_threads
from moeedge.errors import MoeEdgeError
from moeedge.store.folder import Folder
from moeedge.store.pieces import page_aligned

_TIMED_TOKENS = 96


class CpuWorker:
    def __init__(
        self, bundle: Folder, sizes: Sizes, held: Held, pool_bytes: int | None, threads: int
    ) -> None:
        """`HostPool` describes the three arguments in the middle."""
        spec, isa, files = bundle.manifest.spec, choose_isa(), LayerFiles(bundle.manifest)
        self.description = f"cpu ({isa.name}, {describe_threads(threads)})"
        self.held, self.mailbox = held, Mailbox.of(spec)
        self._pieces = files.open(bundle)
        self.pool = pool = HostPool(files, self._pieces, sizes, held, pool_bytes)
        self.tally = np.zeros(len(pool.policy.sizes), np.int64)
        self.choices = np.zeros(len(self.mailbox.choices), np.int64)  # Those that the kernels read.
        self._batch = np.array([0, 0, 0, 1, 0], np.int64)
        self._threads = Threads(load_kernels(isa), threads, scratch_floats(isa))
        self._recorder = recorder = ProductRecorder(spec, bundle.manifest.all_regions(), isa, self._batch)
        self._layers: dict[int, Callable[[], None]] = {}
        self._active = [layer.mlp.active for layer in spec.layers]

        rows, signals, step = self.mailbox.rows[:, : spec.hidden], self.mailbox.signals, []
        no_gates = np.zeros(len(self.choices), np.float32)
        routed = [(layer, each.mlp) for layer, each in enumerate(spec.layers) if each.mlp.router]
        for number, (layer, mlp) in enumerate(routed, 1):
            chosen = self.choices[: CHUNK * mlp.active].reshape(CHUNK, -1)
            choices = recorder.choices(chosen, no_gates, mlp.experts)
            recorder.call(
                Receive,
                signals=signals,
                number=number,
                sent=self.mailbox.choices,
                choices=choices,
                tally=self.tally[pool.policy.of_layer(layer)],
                yield_core=yield_address(),
            )
            recorder.compute_parts(rows, choices, self.mailbox.parts, pool, layer)
            recorder.call(SendReply, signals=signals, number=number)
            step += (calls := recorder.take_calls())
            self._layers[layer] = self._threads.link(calls[1:-1])
        self._serve = self._threads.link(step)

    @property
    def all_experts(self) -> NDArray[np.uint8] | None:
        return None if self.pool.pages else self.pool.memory

    def read(self, layer: int, expert: int) -> NDArray[np.uint8]:
        if not self.pool.pages:
            return self.pool.place_of(layer, expert)
        size = self.pool.policy.sizes[self.pool.policy.starts[layer] + expert]
        return self._pieces[layer].read(1 + expert, page_aligned(size))

    def serve(self, tokens: int) -> None:
        self._run(self._serve, tokens)
        self.pool.note(tokens)

    def compute(self, layer: int, tokens: int) -> None:
        """Runs one layer with no signals, on the mailbox's rows and on `choices`."""
        self._run(self._layers[layer], tokens)

    def seconds_per_choice(self) -> float:
        """It times the layer with the most experts here, with every token sent to the same few."""
        layer = max(self._layers, key=lambda layer: self.held[layer].sum())
        experts = np.flatnonzero(self.held[layer])[: self._active[layer]]
        count = _TIMED_TOKENS * self._active[layer]
        self.choices[:count] = np.resize(experts, count)
        seconds = []
        for _ in range(3):
            started = perf_counter()
            self.compute(layer, _TIMED_TOKENS)
            seconds.append(perf_counter() - started)
        return min(seconds) / count

    def _run(self, program: Callable[[], None], tokens: int) -> None:
        self._batch[1] = tokens
        self.pool.before_pass()
        program()
        self.pool.check_pass()


def worker_for_gpu(bundle: Folder, threads: int | None, held: Held) -> CpuWorker:
    """It keeps every expert if it can, so that any can leave the GPU. Otherwise it pages its own."""
    threads = threads or default_threads()
    files, use = LayerFiles(bundle.manifest), host_memory_use()
    needs = worker_needs(files, files.sizes, use.taken, threads)
    room = int(FREE_SHARE * use.free) - needs.fixed
    if room < needs.least_for_experts:
        raise MoeEdgeError(
            "There is too little free host memory for the experts that the GPU cannot hold. "
            "Close other programs, or use a smaller model."
        )
    return CpuWorker(bundle, files.sizes, held, room if room < needs.all_experts else None, threads)
