"""A pool of experts in host memory, which is filled from the disk."""

from __future__ import annotations

import logging

import numpy as np
from numpy.typing import NDArray

from moeedge.backends.cpu.records import aligned_zeros
from moeedge.backends.experts.budget import starting_policy
from moeedge.backends.experts.files import LayerFiles
from moeedge.backends.experts.pool import ExpertPool, Fill, on_threads
from moeedge.device.disk import ReadQueue
from moeedge.store.layout import PAGE_BYTES
from moeedge.store.pieces import Pieces

logger = logging.getLogger(__name__)


def open_pool(files: LayerFiles, pieces: dict[int | None, Pieces], size: int) -> tuple[ExpertPool, int]:
    """Returns the pool and its address."""
    policy = starting_policy(files.manifest, files.sizes, size)
    memory = aligned_zeros(policy.pool, np.uint8, PAGE_BYTES)
    pool = ExpertPool(policy, _filler(pieces, memory))
    pool.preload()
    return pool, memory.ctypes.data


def _filler(pieces: dict[int | None, Pieces], memory: NDArray[np.uint8]) -> Fill:
    try:
        queue = ReadQueue()
    except OSError as error:
        logger.warning(f"Experts will be read on threads, which is slower: {error.strerror}.")
        return on_threads(lambda layer, expert, offset: pieces[layer].read(1 + expert, memory[offset:]))
    return lambda layer, expert, offset: pieces[layer].start(1 + expert, memory[offset:], queue)
