"""Naming everything that a model keeps on the GPU: the weights, the KV cache, and fixed buffers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from moeedge.backends.cuda.plan import ADDRESSES, RECURRENT, VERSION, Buffer, Kernel, Launch, Place, Plan
from moeedge.backends.cuda.state import (
    BLOCK_ROWS,
    CHUNK,
    MOST_DECODED,
    MOST_SCORED,
    MOST_SEGMENTS,
    STATE_UNIT,
    STEP,
)
from moeedge.model.mixers import Attention
from moeedge.model.names import LayerNames, layer_of
from moeedge.model.spec import Mlp
from moeedge.model.state import model_states
from moeedge.store.layout import file_layers, weights_file, weights_in
from moeedge.store.manifest import Manifest
from moeedge.store.sizes import bytes_per_token
from moeedge.store.weights import round_up


class Workspace:
    def __init__(self, manifest: Manifest) -> None:
        self.spec = spec = manifest.spec
        self.regions = manifest.all_regions()
        self.buffers: dict[str, Buffer] = {}
        self.kernels: dict[str, Kernel] = {}
        self._manifest = manifest
        self._states = model_states(spec, with_mtp=True)
        self._routes: dict[str, int] = {}
        self._recurrent: dict[str, int] = {}
        self._addressed: list[str] = []
        # One buffer for each layer, as very large allocations fail early on a Jetson.
        for layer in file_layers(spec):
            size = sum(manifest.weights[name].size for name in weights_in(spec, layer))
            self._add(weights_file(layer), Buffer("uint8", size, file=weights_file(layer)))
        # The host knows these by name.
        self.step = self._add("step", Buffer("int32", STEP.itemsize // 4))
        self.logits = self._add("logits", Buffer("float32", MOST_SCORED * round_up(spec.vocab, BLOCK_ROWS)))
        self.seen = self._add("seen", Buffer("int8", MOST_SCORED * spec.vocab))
        self.chosen = self._add("chosen", Buffer("int32", MOST_SCORED))
        self._add(ADDRESSES, Buffer("int64", MOST_SEGMENTS * len(self._states)))
        # There is a counter for each scored row, each head of a decoded token, or each block of a row.
        heads = max((mixer.heads for mixer in spec.attentions), default=1)
        self.counters = self.buffer(
            "counters", (max(MOST_SCORED, MOST_DECODED * heads, spec.hidden),), "int32"
        )

    def plan(self, programs: dict[str, list[Launch]]) -> Plan:
        routes, weight_bytes = list(self._routes.items()), bytes_per_token(self._manifest)
        return Plan(
            CHUNK, weight_bytes, self.buffers, self.kernels, programs, routes, VERSION, self._addressed
        )

    def buffer(self, purpose: str, shape: tuple[int, ...], dtype: str = "float32") -> Place:
        """Layers that ask for the same purpose and shape share one."""
        return self._add(f"{purpose} {shape}", Buffer(dtype, math.prod(shape)))

    def constant(self, name: str, array: NDArray[Any]) -> Place:
        return self._add(name, Buffer(array.dtype.name, array.size, data=array.tobytes()))

    def kv_cache(self, name: str) -> Place:
        state = self._states[name]
        self._add(name, Buffer(state.dtype, math.prod(state.shape), per_position=True))
        return self._addresses(name)

    def recurrent(self, name: str) -> tuple[Place, int]:
        """Recurrent states all lie in one buffer, so that one copy saves them. This also gives the offset."""
        if name not in self._recurrent:
            used = self.buffers[RECURRENT].count if self._recurrent else 0
            values = math.prod(self._states[name].shape)
            self._add(RECURRENT, Buffer("float32", round_up(used + values, STATE_UNIT)))
            self._recurrent[name] = used // STATE_UNIT
        return self._addresses(RECURRENT), self._recurrent[name]

    def angles(self, mixer: Attention) -> Place:
        if not mixer.rotary_dim:
            return self.buffer("no angles", (1,))
        buffer = Buffer("float32", mixer.rotary_dim, per_position=True, angles=mixer)
        return self._add(f"angles {mixer.rotary_dim} {mixer.rope_theta} {mixer.rope_scaling}", buffer)

    def choices(self, names: LayerNames, mlp: Mlp) -> Place:
        place = self.buffer(names.router, (CHUNK, mlp.active), "int32")
        self._routes[place.buffer] = mlp.active
        return place

    def file_of(self, name: str) -> Place:
        return Place(weights_file(layer_of(name)), "int32")

    def weight(self, name: str, dtype: str) -> Place:
        return Place(self.file_of(name).buffer, dtype, self._manifest.weights[name].offset)

    def bank(self, names: Sequence[str]) -> Place:
        """Makes a table with each matrix's first word in its file, its bits, and its rows."""
        entries = [
            (self._manifest.weights[name].offset // 4, self.regions[name].bits, self.regions[name].rows)
            for name in names
        ]
        return self.constant(f"{names[0]} bank", np.array(entries, np.int32))

    def _addresses(self, name: str) -> Place:
        if name not in self._addressed:
            self._addressed.append(name)
        return Place(ADDRESSES, "int64", 8 * MOST_SEGMENTS * self._addressed.index(name))

    def _add(self, name: str, buffer: Buffer) -> Place:
        self.buffers[name] = buffer
        return Place(name, buffer.dtype)
