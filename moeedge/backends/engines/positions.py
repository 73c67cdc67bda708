"""The inputs and outputs of trunks that depend on a segment's position and on its sequence's state."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from moeedge.backends import Segment
from moeedge.backends.engines.index import MIN_CAPACITY, STATES, Index, Port, trunk_name
from moeedge.device.memory import Memory, Tensor
from moeedge.model.mixers import Attention, Mixer
from moeedge.model.names import LayerNames
from moeedge.model.rope import rope_table
from moeedge.model.spec import Spec
from moeedge.store.weights import pad_to, round_up

_UPDATES = "new_keys", "new_values", *(f"next_{name}" for name in STATES)
_POSITIONAL = "cosines", "sines", "cache_mask", "causal_mask", "cache_places", "token_places", "query_places"


def capacity_for(length: int) -> int:
    """A graph has fixed shapes, and reads the KV cache's whole capacity.

    So that grows in steps of at most a quarter, which keeps the waste and the copying in proportion.
    """
    return round_up(length, max(MIN_CAPACITY, 1 << length.bit_length() >> 3))


class StatePorts:
    def __init__(self, memory: Memory, spec: Spec, index: Index) -> None:
        self._memory = memory
        self._mixers = [layer.mixer for layer in spec.layers]
        self._ports: list[dict[str, str]] = []  # For each layer, the state that each of its ports reads.
        self._buffers: dict[Mixer, dict[str, Tensor]] = {}  # Layers whose mixers are alike share these.
        self._placed: dict[Mixer, dict[str, Tensor]] = {}

        def allocate(port: Port) -> Tensor:
            shape = tuple(index.axes[axis][-1] if isinstance(axis, str) else axis for axis in port.shape)
            return memory.allocate(shape, np.dtype(port.dtype))

        for layer, mixer in enumerate(self._mixers):
            inputs = ("keys", "values") if isinstance(mixer, Attention) else STATES
            self._ports.append(dict(zip(inputs, mixer.states(LayerNames(layer)), strict=False)))
            if mixer not in self._buffers:
                graph = index.graphs[trunk_name(layer)]
                ports = graph.inputs | graph.outputs
                self._buffers[mixer] = {
                    name: allocate(ports[name]) for name in (*_POSITIONAL, *_UPDATES) if name in ports
                }

    def place(self, segment: Segment) -> None:
        for mixer, buffers in self._buffers.items():
            arrays = _positional_arrays(mixer, segment) if isinstance(mixer, Attention) else {}
            placed = self._placed[mixer] = dict(buffers)
            for name, tensor in buffers.items():
                if name in arrays:
                    placed[name] = self._memory.upload(tensor, arrays[name])
                elif name.startswith("new_"):
                    placed[name] = tensor.shaped(tensor.shape[0], len(segment.tokens), tensor.shape[2])

    def tensors(self, layer: int, segment: Segment) -> dict[str, Tensor]:
        states = {port: segment.state.tensors[name] for port, name in self._ports[layer].items()}
        return self._placed[self._mixers[layer]] | states

    def update(self, layer: int, segment: Segment) -> None:
        """Copies the results of the layer's trunk into the sequence's state."""
        placed, copy = self._placed[self._mixers[layer]], self._memory.copy_positions
        for port, name in self._ports[layer].items():
            tensor = segment.state.tensors[name]
            if port in STATES:
                flat = 1, 1, tensor.nbytes // tensor.dtype.itemsize
                copy(tensor.shaped(*flat), 0, placed[f"next_{port}"].shaped(*flat), 1)
            else:
                copy(tensor, segment.position, placed[f"new_{port}"], len(segment.tokens))


def _positional_arrays(mixer: Attention, segment: Segment) -> dict[str, NDArray[Any]]:
    start, count = segment.position, len(segment.tokens)
    cached = np.arange(segment.state.capacity)
    tokens = np.arange(start, start + count)
    cos, sin = np.array_split(rope_table(mixer, start, start + count)[:, None], 2, axis=2)
    queries = tokens.repeat(mixer.gqa_group)[:, None]
    arrays = (
        pad_to(np.concatenate([cos, cos], axis=2), count, 1, mixer.head_dim, value=1),
        pad_to(np.concatenate([-sin, sin], axis=2), count, 1, mixer.head_dim),
        np.where(cached < start, 0, -np.inf),
        np.where(tokens <= queries, 0, -np.inf),
    )
    return dict(zip(_POSITIONAL, (*arrays, cached, tokens, queries), strict=True))
