"""One sequence's KV cache and recurrent state, in the memory of any back end."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from moeedge.device.memory import Memory, Tensor
from moeedge.model.state import PAGE, States, bytes_per_position, sequence_bytes
from moeedge.store.weights import round_up

Snapshot = dict[str, NDArray[Any]]


def whole_pages(length: int) -> int:
    return round_up(length, PAGE)


class SequenceState:
    """It takes no memory until its first use. A KV tensor is [heads, capacity, channels]."""

    def __init__(
        self, memory: Memory, states: States, positions_for: Callable[[int], int], reserved: int = 0
    ) -> None:
        """`positions_for` gives the positions that a sequence of some length takes memory for.

        The capacity is never under `reserved`. That suits the host, where untouched memory costs nothing.
        """
        self._memory = memory
        self._states = states
        self._positions_for = positions_for
        self._reserved = reserved
        self.recurrent = [name for name, state in states.items() if not state.per_position]
        self.irreversible = [name for name in self.recurrent if not states[name].window]  # Even for a draft.
        # The scheduler asks for the size at every step, and a GPU's state has two tensors for each layer.
        self._fixed_bytes = sequence_bytes(states, 0)
        self._position_bytes = bytes_per_position(states)
        self.capacity = 0
        self.tensors: dict[str, Tensor] = {}
        self._before_draft: dict[str, Tensor] = {}
        # A back end keeps here what it has bound to these tensors' addresses, such as CUDA graphs.
        self.bound: dict[Hashable, Any] = {}

    def nbytes(self, length: int) -> int:
        return self._fixed_bytes + self._positions_for(length) * self._position_bytes

    def prepare(self, start: int, stop: int) -> None:
        """Keeps the positions before `start`, and makes room for those before `stop`."""
        self._memory.enter()
        capacity = max(self._positions_for(stop), self._reserved)
        if capacity != self.capacity:
            self._resize(capacity, kept=start)
        if start == 0:
            self.restore({name: np.zeros(self.tensors[name].shape, np.float32) for name in self.irreversible})

    def copy_prefix(self, source: SequenceState, length: int) -> None:
        """Copies the start of the KV cache. The recurrent state must then be restored from a snapshot."""
        self.prepare(0, length)
        for name in self.tensors.keys() - self.recurrent:
            ours, theirs = self.tensors[name], source.tensors[name]
            self._memory.copy_positions(
                ours, 0, theirs, min(whole_pages(length), ours.shape[1], theirs.shape[1])
            )

    def snapshot(self) -> Snapshot:
        self._memory.enter()
        return {name: self._memory.download(self.tensors[name]) for name in self.recurrent}

    def restore(self, snapshot: Snapshot) -> None:
        self._memory.enter()
        for name, array in snapshot.items():
            self._memory.upload(self.tensors[name], array)

    def save_before_draft(self) -> None:
        """Unlike a snapshot, this copy of the recurrent state stays on the device."""
        self._memory.enter()
        for name in self.irreversible:
            tensor = self.tensors[name]
            if name not in self._before_draft:
                self._before_draft[name] = self._memory.allocate(tensor.shape, tensor.dtype)
            self._memory.copy(self._before_draft[name], tensor)

    def undo_draft(self) -> None:
        for name in self.irreversible:
            self._memory.copy(self.tensors[name], self._before_draft[name])

    def release(self) -> None:
        """Gives the memory back. The state can be used again from position 0."""
        self._unbind()
        for tensors in (self.tensors, self._before_draft):
            while tensors:
                self._memory.free(tensors.popitem()[1])

    def _resize(self, capacity: int, kept: int) -> None:
        self._unbind()
        for name, state in self._states.items():
            old = self.tensors.get(name)
            if old and not state.per_position:
                continue
            shape = (state.shape[0], capacity, state.shape[1]) if state.per_position else state.shape
            new = self._memory.allocate(shape, np.dtype(state.dtype))
            if old and kept:
                self._memory.copy_positions(new, 0, old, kept)
            self.tensors[name] = new
            if old:
                self._memory.free(old)
        self.capacity = capacity

    def _unbind(self) -> None:
        self.capacity = 0  # If an interrupt follows, the next `prepare` resizes every tensor again.
        self._memory.enter()
        self._memory.wait()  # A graph must not be destroyed while it runs.
        self.bound.clear()
