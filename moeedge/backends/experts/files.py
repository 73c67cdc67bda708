"""A bundle's layer files. Each has the layer's trunk, which every token reads, and then its experts."""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import NDArray

from moeedge.backends.experts.budget import Allocation, MemoryNeeds
from moeedge.backends.experts.mailbox import Held
from moeedge.model.names import LayerNames
from moeedge.model.state import States
from moeedge.store.folder import Folder
from moeedge.store.layout import WEIGHTS, WeightEntry, file_layers, weights_file, weights_in
from moeedge.store.manifest import Manifest
from moeedge.store.pieces import Pieces


class LayerFiles:
    def __init__(
        self, manifest: Manifest, entries: dict[str, WeightEntry] | None = None, folder: str = WEIGHTS
    ) -> None:
        """`entries` and `folder` describe other files than the manifest's own, with the same weights."""
        self.manifest = manifest
        entries = entries or manifest.weights
        self.names = {layer: weights_file(layer, folder) for layer in file_layers(manifest.spec)}
        # An MTP head is loaded only if memory is left over, so it is not among the files that must fit.
        self.mtp_file = self.names.pop(len(manifest.spec.layers), None)
        self._pieces: dict[int | None, list[list[WeightEntry]]] = {}
        for layer in self.names:
            in_file = {name: entries[name] for name in weights_in(manifest.spec, layer)}
            experts = [[in_file.pop(up), in_file.pop(down)] for up, down in self._expert_names(layer)]
            self._pieces[layer] = [list(in_file.values()), *experts]
        sizes = {layer: [sum(x.size for x in piece) for piece in self._pieces[layer]] for layer in self.names}
        self.file_sizes = {layer: sum(each) for layer, each in sizes.items()}
        self.trunk_sizes = {layer: each[0] for layer, each in sizes.items()}
        self.sizes = [each[1:] for layer, each in sizes.items() if layer is not None]  # Of each expert.

    def needs(self, working_bytes: int, states: States, working_per_position: int = 0) -> MemoryNeeds:
        fixed = sum(self.trunk_sizes.values()) + working_bytes
        return MemoryNeeds.of(fixed, working_per_position, states, self.sizes)

    def all_held(self) -> list[NDArray[np.bool_]]:
        return [np.ones(len(layer), bool) for layer in self.sizes]

    def sizes_of(self, held: Held) -> list[list[int]]:
        """Returns the sizes, with 0 for each expert that lies elsewhere."""
        return [
            np.multiply(sizes, own, dtype=int, casting="unsafe").tolist()
            for sizes, own in zip(self.sizes, held, strict=True)
        ]

    def has_room_for_mtp(self, allocation: Allocation) -> bool:
        size = self.manifest.files[self.mtp_file].size if self.mtp_file else math.inf
        return allocation.pool is None and size <= allocation.spare

    def experts(self, layer: int) -> list[list[WeightEntry]]:
        """Returns the entries of each expert's two matrices."""
        return self._pieces[layer][1:]

    def down_offsets(self, layer: int) -> NDArray[np.int64]:
        """Returns where each expert's down matrix starts, from the start of the expert."""
        return np.array([gate_up.size for gate_up, _ in self.experts(layer)])

    def open(self, bundle: Folder) -> dict[int | None, Pieces]:
        """Opens every file. Its piece 0 is the trunk, and each later piece is an expert."""
        return {layer: Pieces(bundle, name, self._pieces[layer]) for layer, name in self.names.items()}

    def _expert_names(self, layer: int | None) -> list[tuple[str, str]]:
        if layer is None or not (mlp := self.manifest.spec.layers[layer].mlp).router:
            return []
        names = LayerNames(layer)
        return [(names.gate_up(expert), names.down(expert)) for expert in range(mlp.experts)]
