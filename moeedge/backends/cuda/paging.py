"""A pool of experts on the GPU, which is filled from the disk or from host memory."""

from __future__ import annotations

import threading
from functools import cache

import numpy as np
from numpy.typing import NDArray

from moeedge.backends.cuda.plan import Plan
from moeedge.backends.experts.budget import starting_policy
from moeedge.backends.experts.files import LayerFiles
from moeedge.backends.experts.pool import ExpertPool, on_threads
from moeedge.device.memory import Memory
from moeedge.model.spec import LayerNames
from moeedge.store.folder import Folder
from moeedge.store.pieces import page_aligned

# Kernels find a matrix by a signed 32-bit count of words, which is taken from the pool's middle.
_LARGEST_POOL = 16 << 30


class Pager:
    def __init__(
        self,
        bundle: Folder,
        plan: Plan,
        files: LayerFiles,
        size: int,
        copier: Memory,
        *,
        on_host: bool,
    ) -> None:
        """`copier` has a stream of its own, so that filling a slot overlaps with the kernels."""
        self._plan = plan
        self._pieces = pieces = files.open(bundle)
        self._trunks = {files.names[layer]: (layer, size) for layer, size in files.trunk_sizes.items()}
        self._down_offsets = {n: files.down_offsets(n) for n, sizes in enumerate(files.sizes) if sizes}
        self.tables = {name for layer in self._down_offsets for name in _table_names(layer)}
        policy = starting_policy(bundle.manifest, files.sizes, min(size, _LARGEST_POOL))
        slots = copier.allocate((policy.pool,), np.dtype(np.uint8))
        self._middle = policy.pool // 8192 * 4096
        self.base_address = slots.address + self._middle
        staging = threading.local()

        def from_disk(layer: int, expert: int) -> NDArray[np.uint8]:
            if not hasattr(staging, "buffer"):
                staging.buffer = page_aligned(max(policy.sizes))
            return pieces[layer].read(1 + expert, staging.buffer)

        read = cache(lambda layer, expert: from_disk(layer, expert).copy()) if on_host else from_disk

        def fill(layer: int, expert: int, offset: int) -> None:
            data = read(layer, expert)
            copier.enter()
            copier.upload(slots.rows(len(data), offset), data)
            copier.wait()

        self.pool = ExpertPool(policy, on_threads(fill))
        self.pool.preload()

    def read_trunk(self, file: str) -> NDArray[np.uint8]:
        layer, size = self._trunks[file]
        return self._pieces[layer].read(0, page_aligned(size))

    def tables_for(self, layer: int, offsets: NDArray[np.int64]) -> dict[str, NDArray[np.int32]]:
        """Returns the layer's two tables of matrices by name, for experts at these offsets in the pool."""
        tables, gate_ups = {}, offsets - self._middle
        for name, starts in zip(
            _table_names(layer), (gate_ups, gate_ups + self._down_offsets[layer]), strict=True
        ):
            tables[name] = np.frombuffer(self._plan.buffers[name].data or b"", np.int32).copy()
            tables[name][::3] = starts // 4
        return tables


def _table_names(layer: int) -> tuple[str, str]:
    names = LayerNames(layer)
    return f"{names.gate_up(0)} bank", f"{names.down(0)} bank"
