"""Slots for some of the experts on the GPU, and filling them from the disk as tokens need them."""

from __future__ import annotations

import threading
from functools import cache

import numpy as np
from numpy.typing import NDArray

from moeedge.backends.cuda.plan import Plan
from moeedge.backends.experts.budget import starting_policy
from moeedge.backends.experts.files import LayerFiles
from moeedge.backends.experts.policy import ABSENT, smallest_pool
from moeedge.backends.experts.pool import ExpertPool, on_threads
from moeedge.device.memory import Memory
from moeedge.model.names import LayerNames
from moeedge.store.folder import Folder
from moeedge.store.pieces import page_aligned

# Kernels find a matrix by a signed 32-bit count of words, which is taken from the pool's middle.
_LARGEST_POOL = 16 << 30


class DeviceSlots:
    def __init__(
        self, bundle: Folder, plan: Plan, files: LayerFiles, size: int, copier: Memory, staging: int = 0
    ) -> None:
        """`copier` has a stream of its own, so that filling a slot overlaps with the kernels.

        Up to `staging` bytes of the size come after the policy's slots.
        """
        self._plan, self._copier = plan, copier
        self._pieces = files.open(bundle)
        self._trunks = {files.names[layer]: (layer, size) for layer, size in files.trunk_sizes.items()}
        self._down_offsets = {n: files.down_offsets(n) for n, sizes in enumerate(files.sizes) if sizes}
        self.tables = {name for layer in self._down_offsets for name in _table_names(layer)}
        size = min(size, _LARGEST_POOL)
        self.staging = min(staging, size - smallest_pool(files.sizes))
        self.policy = starting_policy(bundle.manifest, files.sizes, size - self.staging)
        self.tensor = copier.allocate((self.policy.pool + self.staging,), np.dtype(np.uint8))
        self._middle = self.tensor.nbytes // 8192 * 4096
        self.base_address = self.tensor.address + self._middle

    def fill(self, offset: int, data: NDArray[np.uint8]) -> None:
        """Any thread may call this."""
        self._copier.enter()
        self._copier.upload(self.tensor.rows(len(data), offset), data)
        self._copier.wait()

    def paged(self, *, on_host: bool) -> ExpertPool:
        """With `on_host`, an expert stays in host memory after its first read."""
        staging = threading.local()

        def from_disk(layer: int, expert: int) -> NDArray[np.uint8]:
            if not hasattr(staging, "buffer"):
                staging.buffer = page_aligned(max(self.policy.sizes))
            return self._pieces[layer].read(1 + expert, staging.buffer)

        read = cache(lambda layer, expert: from_disk(layer, expert).copy()) if on_host else from_disk
        pool = ExpertPool(
            self.policy, on_threads(lambda layer, expert, at: self.fill(at, read(layer, expert)))
        )
        pool.preload()
        return pool

    def read_trunk(self, file: str) -> NDArray[np.uint8]:
        layer, size = self._trunks[file]
        return self._pieces[layer].read(0, page_aligned(size))

    def tables_for(self, layer: int, offsets: NDArray[np.int64]) -> dict[str, NDArray[np.int32]]:
        """Returns the layer's two tables of matrices by name, for experts at these offsets in the pool."""
        tables, gate_ups = {}, offsets.clip(0) - self._middle
        for name, starts in zip(
            _table_names(layer), (gate_ups, gate_ups + self._down_offsets[layer]), strict=True
        ):
            tables[name] = np.frombuffer(self._plan.buffers[name].data or b"", np.int32).copy()
            tables[name][::3] = starts // 4
            tables[name][1::3] *= offsets != ABSENT  # An absent expert has 0 bits.
        return tables


def _table_names(layer: int) -> tuple[str, str]:
    names = LayerNames(layer)
    return f"{names.gate_up(0)} bank", f"{names.down(0)} bank"
