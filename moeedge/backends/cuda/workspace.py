"""Naming everything that a model keeps on the GPU: the weights, the KV cache, and fixed buffers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from moeedge.backends.cuda.plan import RECURRENT, Buffer, Kernel, Place
from moeedge.backends.cuda.state import STATE_WORDS
from moeedge.backends.experts.files import LayerFiles
from moeedge.model.spec import Attention, LayerNames, Mlp, layer_of
from moeedge.model.state import model_states
from moeedge.store.layout import weights_file
from moeedge.store.manifest import Manifest
from moeedge.store.planes import PLANES
from moeedge.store.weights import code_range, round_up

# The most tokens in one run of the layers.
CHUNK = 512
ROW_MULTIPLE = (
    128  # A buffer's rows are padded to this, which is the outputs in a program of a prompt's product.
)


class Workspace:
    def __init__(self, manifest: Manifest) -> None:
        self.spec = manifest.spec
        self._states = model_states(self.spec)
        self.regions = manifest.all_regions()
        self._entries = manifest.weights
        self.buffers: dict[str, Buffer] = {}
        self.kernels: dict[str, Kernel] = {}
        self.routes: dict[str, int] = {}
        self._recurrent: dict[str, Place] = {}
        # One buffer for each layer, as very large allocations fail early on a Jetson.
        for layer, size in LayerFiles(manifest).file_sizes.items():
            self._add(weights_file(layer), Buffer("uint8", size, file=weights_file(layer)))
        # The host knows these four by name.
        self.state = self._add("state", Buffer("int32", STATE_WORDS + CHUNK))
        self.logits = self._add("logits", Buffer("float32", round_up(self.spec.vocab, ROW_MULTIPLE)))
        self.seen = self._add("seen", Buffer("int8", self.spec.vocab))
        self.chosen = self._add("chosen", Buffer("int32", 1))
        # There is a counter for each token, each head, or each block of the residual.
        self.counters = self.buffer("counters", (max(2 * CHUNK, self.spec.hidden),), "int32")

    def buffer(self, purpose: str, shape: tuple[int, ...], dtype: str = "float32") -> Place:
        """Layers that ask for the same purpose and shape share one."""
        return self._add(f"{purpose} {shape}", Buffer(dtype, math.prod(shape)))

    def constant(self, name: str, array: NDArray[Any]) -> Place:
        return self._add(name, Buffer(array.dtype.name, array.size, data=array.tobytes()))

    def sequence_state(self, name: str) -> Place:
        """Recurrent states all lie in one buffer, so that one copy saves them."""
        state = self._states[name]
        values = math.prod(state.shape)
        if state.per_position:
            return self._add(name, Buffer(state.dtype, values, per_position=True))
        if name not in self._recurrent:
            used = self.buffers[RECURRENT].count if self._recurrent else 0
            self._add(RECURRENT, Buffer(state.dtype, round_up(used + values, 64)))
            self._recurrent[name] = Place(RECURRENT, state.dtype, 4 * used)
        return self._recurrent[name]

    def angles(self, mixer: Attention) -> Place:
        buffer = Buffer("float32", mixer.rotary_dim, per_position=True, angles=mixer)
        return self._add(f"angles {mixer.rotary_dim} {mixer.rope_theta} {mixer.rope_scaling}", buffer)

    def choices(self, names: LayerNames, mlp: Mlp) -> Place:
        place = self.buffer(names.router, (CHUNK, mlp.active), "int32")
        self.routes[place.buffer] = mlp.active
        return place

    def file_of(self, name: str) -> Place:
        return Place(weights_file(layer_of(name)), "int32")

    def weight(self, name: str, dtype: str) -> Place:
        return Place(self.file_of(name).buffer, dtype, self._entries[name].offset)

    def bank(self, names: Sequence[str]) -> Place:
        """Makes a table with each matrix's first word in its file, its encoding, and its rows."""
        entries = [
            (self._entries[name].offset // 4, _encoding(self.regions[name].bits), self.regions[name].rows)
            for name in names
        ]
        return self.constant(f"{names[0]} bank", np.array(entries, np.int32))

    def _add(self, name: str, buffer: Buffer) -> Place:
        self.buffers[name] = buffer
        return Place(name, buffer.dtype)


def _encoding(bits: int) -> int:
    """From the lowest nibble up: the bits, each plane's width and place, and then the lowest code."""
    planes = sum((plane.width | plane.place << 4) << 8 * at for at, plane in enumerate(PLANES[bits]))
    return bits | planes << 4 | code_range(bits).start << 20
