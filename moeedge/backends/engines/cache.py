"""What trunks read of past tokens, where it lies: keys and values, recurrent states, and positions."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from moeedge.backends.engines.index import MIN_CAPACITY, STATES, Index, Port, trunk_name
from moeedge.device.memory import Memory, Tensor
from moeedge.model.rope import rope_table
from moeedge.model.spec import Attention, Mixer, Spec
from moeedge.store.weights import pad_to, round_up

_CACHED = "keys", "values"
_UPDATES = *(f"new_{name}" for name in _CACHED), *(f"next_{name}" for name in STATES)
_POSITIONAL = "cosines", "sines", "cache_mask", "causal_mask", "cache_places", "token_places", "query_places"


class Cache:
    """A graph has fixed shapes and reads the whole capacity. So that grows in steps of at most a quarter,
    which keeps both the waste and the copying in proportion to the length."""

    def __init__(self, memory: Memory, spec: Spec, index: Index) -> None:
        self._memory, self._mixers = memory, [layer.mixer for layer in spec.layers]
        self._inputs = [index.graphs[trunk_name(layer)].inputs for layer in range(len(spec.layers))]
        self.capacity = 0

        def allocate(port: Port) -> Tensor:
            shape = tuple(index.axes[axis][-1] if isinstance(axis, str) else axis for axis in port.shape)
            return memory.allocate(shape, np.dtype(port.dtype))

        self._layers = [
            {name: allocate(ports[name]) for name in STATES if name in ports} for ports in self._inputs
        ]
        # Layers whose mixers are alike take turns at these.
        self._shared: dict[Mixer, dict[str, Tensor]] = {}
        for layer, mixer in enumerate(self._mixers):
            if mixer not in self._shared:
                graph = index.graphs[trunk_name(layer)]
                ports = graph.inputs | graph.outputs
                self._shared[mixer] = {
                    name: allocate(ports[name]) for name in (*_POSITIONAL, *_UPDATES) if name in ports
                }
        self._placed: dict[Mixer, dict[str, Tensor]] = {}

    @staticmethod
    def capacity_for(length: int) -> int:
        return round_up(length, max(MIN_CAPACITY, 1 << length.bit_length() >> 3))

    def resize(self, capacity: int, kept: int) -> None:
        self.capacity = 0  # Until every layer is done, in case this is interrupted.
        for layer, ports in zip(self._layers, self._inputs, strict=True):
            for name in ports.keys() & _CACHED:
                old, (heads, _, channels) = layer.get(name), ports[name].shape
                new = self._memory.allocate(
                    (int(heads), capacity, int(channels)), np.dtype(ports[name].dtype)
                )
                if old and kept:
                    self._memory.copy_positions(new, 0, old, kept)
                layer[name] = new
                if old:
                    self._memory.free(old)
        self.capacity = capacity

    def place(self, position: int, count: int) -> None:
        """Readies it for this many tokens from this position on."""
        self._position, self._count = position, count
        if not position:
            self.restore_state([np.zeros(tensor.shape, tensor.dtype) for tensor in self._states()])
        for mixer, shared in self._shared.items():
            arrays = self._positional_arrays(mixer, position, count) if isinstance(mixer, Attention) else {}
            placed = self._placed[mixer] = dict(shared)
            for name, tensor in shared.items():
                if name in arrays:
                    placed[name] = self._memory.upload(tensor, arrays[name])
                elif name.startswith("new_"):
                    placed[name] = tensor.shaped(tensor.shape[0], count, tensor.shape[2])

    def tensors(self, layer: int) -> dict[str, Tensor]:
        return self._placed[self._mixers[layer]] | self._layers[layer]

    def update(self, layer: int) -> None:
        """Once its trunk has run."""
        placed = self._placed[self._mixers[layer]]
        for name, tensor in self._layers[layer].items():
            if name in _CACHED:
                self._memory.copy_positions(tensor, self._position, placed[f"new_{name}"], self._count)
            else:
                flat = 1, 1, tensor.nbytes // tensor.dtype.itemsize
                self._memory.copy_positions(tensor.shaped(*flat), 0, placed[f"next_{name}"].shaped(*flat), 1)

    def save_state(self) -> list[NDArray[Any]]:
        return list(map(self._memory.download, self._states()))

    def restore_state(self, state: list[NDArray[Any]]) -> None:
        for tensor, array in zip(self._states(), state, strict=True):
            self._memory.upload(tensor, array)

    def _states(self) -> list[Tensor]:
        return [layer[name] for layer in self._layers for name in STATES if name in layer]

    def _positional_arrays(self, mixer: Attention, position: int, count: int) -> dict[str, NDArray[Any]]:
        cached = np.arange(self.capacity)
        tokens = np.arange(position, position + count)
        cos, sin = np.split(rope_table(mixer, position, position + count)[:, None], 2, axis=2)
        queries = tokens.repeat(mixer.gqa_group)[:, None]
        arrays = (
            pad_to(np.concatenate([cos, cos], axis=2), count, 1, mixer.head_dim, value=1),
            pad_to(np.concatenate([-sin, sin], axis=2), count, 1, mixer.head_dim),
            np.where(cached < position, 0, -np.inf),
            np.where(tokens <= queries, 0, -np.inf),
        )
        return dict(zip(_POSITIONAL, (*arrays, cached, tokens, queries), strict=True))
