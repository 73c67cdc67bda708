"""A bundle's weights in memory."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from moeedge.backends.cpu.records import aligned_zeros
from moeedge.backends.experts.files import LayerFiles
from moeedge.backends.packing import PAGE_BYTES, Region
from moeedge.store.folder import Folder


class Weights:
    """The files are read instead of mapped, so that every byte is checked and huge pages can be used."""

    def __init__(self, bundle: Folder, files: LayerFiles, threads: int, *, with_experts: bool = True) -> None:
        sizes = [cuts[-1 if with_experts else 1] for cuts in files.cuts.values()]
        starts = list(accumulate(sizes, initial=0))
        self._memory = aligned_zeros(starts[-1], np.uint8, PAGE_BYTES)
        self.pieces = {} if with_experts else files.open(bundle)

        def read(layer: int | None, buffer: NDArray[np.uint8]) -> None:
            if with_experts:
                bundle.read_into(files.layout.file_name(layer), buffer)
            else:
                self.pieces[layer].read(0, buffer)

        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(read, files.cuts, np.split(self._memory, starts[1:-1])))
        self.regions: dict[str, Region] = {
            name: region._replace(offset=start + region.offset)
            for start, in_file in zip(starts, files.regions.values(), strict=False)
            for name, region in in_file.items()
        }

    def __getitem__(self, name: str) -> NDArray[np.uint8]:
        """Returns a weight's bytes. For an expert that was not loaded, the result has no meaning."""
        region = self.regions[name]
        return self._memory[region.offset : region.offset + region.size]
