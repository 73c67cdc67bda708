"""A bundle's layer files. Each has the layer's trunk, which every token reads, and then its experts."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from moeedge.backends.experts.budget import MemoryNeeds
from moeedge.backends.experts.pool import READERS
from moeedge.backends.packing import Layout, file_size
from moeedge.model.spec import LayerNames
from moeedge.model.state import States
from moeedge.store.folder import Folder
from moeedge.store.manifest import Manifest
from moeedge.store.pieces import Pieces


class LayerFiles:
    def __init__(self, layout: Layout, manifest: Manifest) -> None:
        self.layout = layout
        self.manifest = manifest
        self.regions = layout.files(manifest)
        self.cuts: dict[int | None, list[int]] = {}
        for layer, in_file in self.regions.items():
            starts = [in_file[name].offset for name, _ in self._experts(layer)]
            self.cuts[layer] = [0, *starts, file_size(in_file)]
        self.sizes = [
            [stop - start for start, stop in pairwise(cuts[1:])]
            for layer, cuts in self.cuts.items()
            if layer is not None
        ]

    def needs(self, working_bytes: int, states: States, working_per_position: int = 0) -> MemoryNeeds:
        trunks = sum(cuts[1] for cuts in self.cuts.values())
        return MemoryNeeds.of(trunks + working_bytes, working_per_position, states, self.sizes)

    def down_offsets(self, layer: int) -> NDArray[np.int64]:
        """Returns where each expert's down matrix starts, from the start of the expert."""
        in_file = self.regions[layer]
        return np.array([in_file[down].offset - in_file[up].offset for up, down in self._experts(layer)])

    def open(self, bundle: Folder) -> dict[int | None, Pieces]:
        """Opens every file. Its piece 0 is the trunk, and each later piece is an expert."""

        def open_one(layer: int | None) -> Pieces:
            return Pieces(bundle, self.layout.file_name(layer), self.cuts[layer])

        with ThreadPoolExecutor(READERS) as readers:
            return dict(zip(self.cuts, readers.map(open_one, self.cuts), strict=True))

    def _experts(self, layer: int | None) -> list[tuple[str, str]]:
        if layer is None or not (mlp := self.manifest.spec.layers[layer].mlp).router:
            return []
        names = LayerNames(layer)
        return [(names.gate_up(expert), names.down(expert)) for expert in range(mlp.experts)]
