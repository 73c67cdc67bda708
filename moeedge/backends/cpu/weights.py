"""A bundle's weights in memory."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from moeedge.backends.cpu.records import aligned_zeros
from moeedge.backends.experts.files import LayerFiles
from moeedge.model.names import layer_of
from moeedge.store.folder import Folder
from moeedge.store.layout import PAGE_BYTES


class Weights:
    """The files are read instead of mapped, so that every byte is checked and huge pages can be used."""

    def __init__(self, bundle: Folder, files: LayerFiles, threads: int, *, with_experts: bool = True) -> None:
        sizes = files.file_sizes if with_experts else files.trunk_sizes
        starts = list(accumulate(sizes.values(), initial=0))
        memory = aligned_zeros(starts[-1], np.uint8, PAGE_BYTES)
        self._files = dict(zip(sizes, np.split(memory, starts[1:-1]), strict=True))
        self._entries = bundle.manifest.weights
        self.regions = bundle.manifest.all_regions()
        self.pieces = {} if with_experts else files.open(bundle)

        def read(layer: int | None) -> None:
            if with_experts:
                bundle.read_into(files.names[layer], self._files[layer])
            else:
                self.pieces[layer].read(0, self._files[layer])

        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(read, sizes))

    def load_mtp(self, bundle: Folder, file: str) -> None:
        memory = aligned_zeros(bundle.entry(file).size, np.uint8, PAGE_BYTES)
        bundle.read_into(file, memory)
        self._files[len(bundle.manifest.spec.layers)] = memory

    def __getitem__(self, name: str) -> NDArray[np.uint8]:
        """Returns a weight's bytes. For an expert that was not loaded, the result has no meaning."""
        return self._files[layer_of(name)][self._entries[name].offset :]
