"""A bundle's weights in memory."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from moeedge.backends.cpu.layout import LAYOUT
from moeedge.backends.cpu.records import aligned_zeros
from moeedge.backends.packing import PAGE_BYTES, Region, file_size
from moeedge.store.folder import Folder


class Weights:
    """They are read and not mapped: that checks every byte, and lets them lie in huge pages."""

    def __init__(self, bundle: Folder, threads: int) -> None:
        files = LAYOUT.files(bundle.manifest)
        starts = list(accumulate(map(file_size, files.values()), initial=0))
        self._memory = aligned_zeros(starts[-1], np.uint8, PAGE_BYTES)
        with ThreadPoolExecutor(threads) as pool:
            list(
                pool.map(bundle.read_into, map(LAYOUT.file_name, files), np.split(self._memory, starts[1:-1]))
            )
        self.regions: dict[str, Region] = {
            name: region._replace(offset=start + region.offset)
            for start, in_file in zip(starts, files.values(), strict=False)
            for name, region in in_file.items()
        }

    def __getitem__(self, name: str) -> NDArray[np.uint8]:
        region = self.regions[name]
        return self._memory[region.offset : region.offset + region.size]
