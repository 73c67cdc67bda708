"""The program cut at each router, so that experts can be read into a pool between the parts."""

from __future__ import annotations

import logging
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from moeedge.backends import Observer
from moeedge.backends.cpu.kernels.base import Matrix
from moeedge.backends.cpu.program import Program
from moeedge.backends.cpu.recorder import RoutedLayer
from moeedge.backends.cpu.records import aligned_zeros
from moeedge.backends.cpu.threads import Call, Threads
from moeedge.backends.experts.budget import starting_policy
from moeedge.backends.experts.files import LayerFiles
from moeedge.backends.experts.pool import ExpertPool, Fill, on_threads
from moeedge.backends.packing import PAGE_BYTES
from moeedge.device.disk import ReadQueue
from moeedge.store.pieces import Pieces

logger = logging.getLogger(__name__)

_ADDRESSES = slice(Matrix.fields.index("factors"), None, len(Matrix.fields))


class PagedProgram:
    def __init__(
        self,
        team: Threads,
        calls: Sequence[Call],
        residual: NDArray[np.float32],
        layers: Sequence[RoutedLayer],
        split: LayerFiles,
        pieces: dict[int | None, Pieces],
        pool_bytes: int,
    ) -> None:
        heat = starting_policy(split.manifest, split.sizes, pool_bytes)
        memory = aligned_zeros(heat.pool, np.uint8, PAGE_BYTES)

        self.pool, self._start = ExpertPool(heat, _filler(pieces, memory)), memory.ctypes.data
        self.pool.preload()
        self._stops, first = [], 0
        for layer, later in zip(layers, [*layers[1:], None], strict=True):
            # The next router's guess comes first, as the layer's own then overwrites the gates.
            guess = [calls[later.route]] if later else []
            part = [*calls[first : layer.route], *guess, calls[layer.route]]
            run = Program(team, part, residual, {len(part) - 1: layer})
            self._stops.append((run, layer, later, self._start + split.down_offsets(layer.number)))
            first = layer.route + 1
        self._finish = Program(team, calls[first:], residual, {})

    def __call__(self, count: int, observer: Observer | None) -> None:
        for run, layer, later, down_starts in self._stops:
            run(count, observer)
            self.pool.fetch(layer.number, _choices(layer), later and (later.number, _choices(later)))
            places, (gate_ups, downs) = self.pool.places(layer.number), layer.matrices
            np.add(places, self._start, out=gate_ups[_ADDRESSES])
            np.add(places, down_starts, out=downs[_ADDRESSES])
        self._finish(count, observer)


def _filler(pieces: dict[int | None, Pieces], memory: NDArray[np.uint8]) -> Fill:
    try:
        queue = ReadQueue()
    except OSError as error:
        logger.warning(f"Experts will be read on threads, which is slower: {error.strerror}.")
        return on_threads(lambda layer, expert, place: pieces[layer].read(1 + expert, memory[place:]))
    return lambda layer, expert, place: pieces[layer].start(1 + expert, memory[place:], queue)


def _choices(layer: RoutedLayer) -> NDArray[np.int64]:
    first, count = layer.batch[:2].tolist()
    return layer.chosen[first : first + count]
