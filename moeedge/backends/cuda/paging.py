"""A plan cut at each router, with its experts in a pool of slots on the GPU."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from moeedge.backends.cuda.plan import Launch, Place, Plan
from moeedge.backends.experts.budget import starting_policy
from moeedge.backends.experts.files import LayerFiles
from moeedge.backends.experts.pool import ExpertPool, on_threads
from moeedge.device.memory import Memory, Tensor
from moeedge.model.spec import LayerNames
from moeedge.store.folder import Folder
from moeedge.store.pieces import page_aligned

POOL = "expert pool"
# Kernels find a matrix by a signed 32-bit count of words, which is taken from the pool's middle.
_LARGEST_POOL = 16 << 30


class Stop(NamedTuple):
    layer: int
    choices: str  # The names of buffers.
    each: int
    banks: tuple[str, str]
    down_offsets: NDArray[np.int64]


class Pager:
    def __init__(
        self,
        bundle: Folder,
        plan: Plan,
        split: LayerFiles,
        pool_bytes: int,
        copier: Memory,
        *,
        in_host_memory: bool,
    ) -> None:
        """`copier` has a stream of its own, so that filling a slot overlaps with the kernels."""
        self._plan, self._pieces = plan, split.open(bundle)
        self.trunks = {split.layout.file_name(layer): (layer, cuts[1]) for layer, cuts in split.cuts.items()}
        heat = starting_policy(bundle.manifest, split.sizes, min(pool_bytes, _LARGEST_POOL))
        self.slots, self._middle = copier.allocate((heat.pool,), np.dtype(np.uint8)), heat.pool // 8192 * 4096
        pieces, slots, staging = self._pieces, self.slots, threading.local()

        def from_disk(layer: int, expert: int) -> NDArray[np.uint8]:
            if not hasattr(staging, "buffer"):
                staging.buffer = page_aligned(max(heat.sizes))
            return pieces[layer].read(1 + expert, staging.buffer)

        read = cache(lambda layer, expert: from_disk(layer, expert).copy()) if in_host_memory else from_disk

        def fill(layer: int, expert: int, place: int) -> None:
            data = read(layer, expert)
            copier.enter()
            copier.upload(slots.rows(len(data), place), data)
            copier.wait()

        self.pool = ExpertPool(heat, on_threads(fill))
        self.pool.preload()
        routed = [LayerNames(layer) for layer, sizes in enumerate(split.sizes) if sizes]
        self._stops = [
            Stop(
                n.index,
                choices,
                each,
                (f"{n.gate_up(0)} bank", f"{n.down(0)} bank"),
                split.down_offsets(n.index),
            )
            for n, (choices, each) in zip(routed, plan.routes, strict=True)
        ]

    def read_trunk(self, file: str) -> NDArray[np.uint8]:
        layer, size = self.trunks[file]
        return self._pieces[layer].read(0, page_aligned(size))

    def cut(self, launches: Sequence[Launch]) -> list[list[Launch]]:
        """Every part but the last ends with a router, just after the next router's guess."""
        banks = {bank for stop in self._stops for bank in stop.banks}
        routers = [each for each in launches if self._plan.kernels[each.kernel].function == "route"]
        parts: list[list[Launch]] = [[]]
        for launch in launches:
            if isinstance(bank := launch.arguments.get("bank"), Place) and bank.buffer in banks:
                launch = replace(
                    launch, arguments=launch.arguments | {"weights": Place(POOL, "int32", self._middle)}
                )
            if routers and launch is routers[0]:
                parts[-1] += [*routers[1:2], routers.pop(0)]
                parts.append([])
            else:
                parts[-1].append(launch)
        return parts

    def run(
        self, parts: Sequence[Callable[[], None]], count: int, memory: Memory, buffers: Mapping[str, Tensor]
    ) -> None:
        def choices(stop: Stop) -> NDArray[np.int32]:
            return memory.download(buffers[stop.choices].shaped(count, stop.each))

        for part, stop, later in zip(parts[:-1], self._stops, [*self._stops[1:], None], strict=False):
            part()
            # The download has waited for every kernel that could read a slot which now changes hands.
            self.pool.fetch(stop.layer, choices(stop), later and (later.layer, choices(later)))
            starts = self.pool.places(stop.layer) - self._middle
            for bank, offsets in zip(stop.banks, (starts, starts + stop.down_offsets), strict=True):
                entries = np.frombuffer(self._plan.buffers[bank].data or b"", np.int32).copy()
                entries[::3] = offsets // 4
                memory.upload(buffers[bank], entries)
        parts[-1]()
