"""A bundle's weights in memory."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from moeedge.backends.cpu.layout import PAGE_BYTES, Region, file_name, file_size, regions
from moeedge.backends.cpu.records import aligned_zeros
from moeedge.store.folder import Folder


class Weights:
    """They are read and not mapped: that checks every byte, and lets them lie in huge pages."""

    def __init__(self, bundle: Folder, threads: int) -> None:
        layers = [None, *range(len(bundle.manifest.spec.layers))]
        names, files = map(file_name, layers), [regions(bundle.manifest, layer) for layer in layers]
        sizes = [file_size(in_file) for in_file in files]
        for layer, size in zip(layers, sizes, strict=True):
            if bundle.entry(file_name(layer)).size != size:
                raise bundle.damaged(file_name(layer), "does not fit the model that the manifest describes")
        starts = list(accumulate(sizes, initial=0))
        self._memory = aligned_zeros(starts[-1], np.uint8, PAGE_BYTES)
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(bundle.read_into, names, np.split(self._memory, starts[1:-1])))
        self.regions: dict[str, Region] = {
            name: region._replace(offset=start + region.offset)
            for start, in_file in zip(starts, files, strict=False)
            for name, region in in_file.items()
        }

    def __getitem__(self, name: str) -> NDArray[np.uint8]:
        region = self.regions[name]
        return self._memory[region.offset : region.offset + region.size]
