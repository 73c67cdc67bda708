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
    """They are read and not mapped: that checks every byte, and lets them lie in huge pages."""

    def __init__(self, bundle: Folder, split: LayerFiles, threads: int, *, with_experts: bool = True) -> None:
        starts = list(
            accumulate((cuts[-1 if with_experts else 1] for cuts in split.cuts.values()), initial=0)
        )
        self._memory = aligned_zeros(starts[-1], np.uint8, PAGE_BYTES)
        self.pieces = {} if with_experts else split.open(bundle)

        def read(layer: int | None, buffer: NDArray[np.uint8]) -> None:
            if with_experts:
                bundle.read_into(split.layout.file_name(layer), buffer)
            else:
                self.pieces[layer].read(0, buffer)

        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(read, split.cuts, np.split(self._memory, starts[1:-1])))
        self.regions: dict[str, Region] = {
            name: region._replace(offset=start + region.offset)
            for start, in_file in zip(starts, split.regions.values(), strict=False)
            for name, region in in_file.items()
        }

    def __getitem__(self, name: str) -> NDArray[np.uint8]:
        """It means nothing for an expert that was left out."""
        region = self.regions[name]
        return self._memory[region.offset : region.offset + region.size]
