"""A rank other than 0, which holds only its share of the experts."""

from __future__ import annotations

import logging

import numpy as np

from moeedge.backends.cpu.needs import worker_needs
from moeedge.backends.cpu.worker import CpuWorker
from moeedge.backends.experts.budget import MemoryLimits, fit_budget
from moeedge.backends.experts.files import LayerFiles
from moeedge.backends.experts.mailbox import MOST_TOKENS
from moeedge.backends.experts.usage import host_memory_use
from moeedge.device.limits import default_threads
from moeedge.errors import MoeEdgeError
from moeedge.ranks.group import HEADER_WORDS, HEARTBEAT, STOP, RankGroup, owners, request_buffer
from moeedge.store.folder import Folder

logger = logging.getLogger(__name__)


def follow(group: RankGroup, bundle: Folder, threads: int | None, memory: int | None) -> None:
    """Computes experts for rank 0, until that one ends."""
    spec, worker = bundle.manifest.spec, _open_worker(group, bundle, threads, memory)
    group.meet(bundle.manifest)
    request, last_layer = request_buffer(spec), 0
    arrived = group.receive(request, 0)
    while True:
        arrived()
        layer, tokens = request[:HEADER_WORDS].tolist()
        reply = np.zeros(1, np.float32)
        if layer not in (HEARTBEAT, STOP):
            # The kernels trust these numbers, and they have come over a network.
            if not (0 <= layer < len(spec.layers) and 0 < tokens <= MOST_TOKENS):
                raise _garbled()
            start = HEADER_WORDS + tokens * spec.layers[layer].mlp.active
            choices, held = request[HEADER_WORDS:start], worker.held[layer]
            if choices.view(np.uint32).max() >= len(held):
                raise _garbled()
            worker.choices[: len(choices)] = choices
            rows = request[start : start + tokens * spec.hidden].view(np.float32)
            worker.mailbox.rows[:tokens, : spec.hidden] = rows.reshape(tokens, -1)
            if layer <= last_layer:
                worker.pool.note(tokens)
            worker.compute(last_layer := layer, tokens)
            reply = worker.mailbox.parts[held[choices].nonzero()[0]]
        if layer == STOP:
            return group.send(reply, 0)()
        sent, arrived = group.send(reply, 0), group.receive(request, 0)
        sent()


def _open_worker(group: RankGroup, bundle: Folder, threads: int | None, memory: int | None) -> CpuWorker:
    threads = threads or max(1, default_threads() // group.on_this_host)
    held = [layer == group.rank for layer in owners(bundle.manifest, group.count)]
    files, use = LayerFiles(bundle.manifest), host_memory_use()
    needs = worker_needs(files, files.sizes_of(held), use.taken, threads)
    pool_bytes = fit_budget(needs, MemoryLimits(0, memory=memory), use.free // group.on_this_host).pool
    worker = CpuWorker(bundle, needs.experts, held, pool_bytes, threads)
    share = f"{sum(int(layer.sum()) for layer in held):,} of {sum(map(len, held)):,}"
    logger.info(f"Rank {group.rank} computes {share} experts, on {worker.description}.")
    return worker


def _garbled() -> MoeEdgeError:
    return MoeEdgeError("Rank 0 sent a request that does not fit this model. Start all the ranks again.")
