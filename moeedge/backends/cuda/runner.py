"""A plan's buffers on the device, and its launches as functions."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from moeedge.backends import Draw
from moeedge.backends.cuda.paging import DeviceSlots
from moeedge.backends.cuda.plan import Buffer, Counts, Launch, Place, Plan
from moeedge.backends.recorded import Cut, RecordedBackend
from moeedge.device.memory import Memory, Tensor
from moeedge.model.rope import rope_table
from moeedge.model.spec import Spec
from moeedge.store.layout import weights_file

ReadFile = Callable[[str, NDArray[np.uint8]], None]


class Launcher(Protocol):
    description: str
    platform: str

    @property
    def memory(self) -> Memory: ...

    def pin(self, array: NDArray[np.uint8]) -> int:
        """Keeps host memory in place until the launcher ends. Returns its address for the kernels."""

    def another_stream(self) -> Memory: ...

    def bind(self, kernel: str, arguments: Mapping[str, int]) -> Callable[[tuple[int, ...]], None]:
        """Returns a function that queues the kernel on a grid, with these addresses and numbers."""

    def capture(self, enqueue: Callable[[], None]) -> Callable[[], None]:
        """Returns a function that queues the same work as one graph."""


class PlanRunner(RecordedBackend):
    """A subclass tells the kernels about each step, in the way that the plan's version expects."""

    def __init__(
        self,
        spec: Spec,
        plan: Plan,
        read_file: ReadFile,
        launcher: Launcher,
        context: int,
        slots: DeviceSlots | None = None,
        has_mtp: bool = False,
    ) -> None:
        self.has_mtp = has_mtp
        self.spec = spec
        self.plan = plan
        self.context = context
        self.chunk = plan.chunk
        self.weight_bytes = plan.weight_bytes
        self.launcher = launcher
        self.memory = launcher.memory
        self.description = launcher.description
        self.platform = launcher.platform
        self._slots = slots
        self._states = plan.states(spec)
        unused = None if has_mtp else weights_file(len(spec.layers))
        shared = (name for name in plan.buffers if name not in self._states and name != unused)
        self.buffers = {name: self._allocate(plan.buffers[name], read_file) for name in shared}
        prefill = plan.programs["prefill"]
        self._routers = {
            x.router: prefill[x.end - 1] for x in plan.cuts(spec, prefill) if x.router is not None
        }
        self._count = 0  # The tokens in the step that is running.
        # For each row of the "seen" buffer: the array that it is a copy of, and that sequence's length.
        self._seen: dict[int, tuple[NDArray[np.bool_], int]] = {}

    def bind(self, launches: Sequence[Launch], tensors: Mapping[str, Tensor]) -> Callable[[Counts], None]:
        """Returns a function that queues the launches for a step of some size."""
        bound = []
        for launch in launches:
            values = {
                name: given if isinstance(given, int) else tensors[given.buffer].address + given.offset
                for name, given in launch.arguments.items()
            }
            table = launch.arguments.get("bank")
            if self._slots and isinstance(table, Place) and table.buffer in self._slots.tables:
                values |= {"weights": self._slots.base_address} if "weights" in values else {}
            bound.append((self.launcher.bind(launch.kernel, values), launch))

        def enqueue(counts: Counts) -> None:
            for start, launch in bound:
                if min(grid := launch.grid(counts)):
                    start(grid)

        return enqueue

    def _upload_seen(self, row: int, draw: Draw | None, length: int) -> None:
        """The kernels mark each token that they sample, so an answer that simply goes on needs no upload."""
        seen, covered = self._seen.pop(row, (None, 0))
        if draw and draw.penalty != 1:
            if seen is not draw.seen or covered != length:
                self.memory.upload(
                    self.buffers["seen"].rows(len(draw.seen), row * self.spec.vocab), draw.seen
                )
            self._seen[row] = draw.seen, length + 1

    def _allocate(self, buffer: Buffer, read_file: ReadFile) -> Tensor:
        if self._slots and buffer.file:
            trunk = self._slots.read_trunk(buffer.file)
            return self.memory.upload(self.memory.allocate(trunk.shape, trunk.dtype), trunk)
        count = buffer.count * (self.context if buffer.per_position else 1)
        tensor = self.memory.allocate((count,), np.dtype(buffer.dtype))
        if buffer.file:  # The host holds one file at a time, which matters where it shares the GPU's memory.
            contents = np.empty(count, np.uint8)
            read_file(buffer.file, contents)
            self.memory.upload(tensor, contents)
        elif buffer.data:
            self.memory.upload(tensor, np.frombuffer(buffer.data, buffer.dtype))
        elif buffer.angles:
            self.memory.upload(tensor, rope_table(buffer.angles, 0, self.context))
        return tensor

    def _rows(self, launch: Launch, argument: str) -> Tensor:
        place = launch.arguments[argument]
        assert isinstance(place, Place)
        buffer = self.buffers[place.buffer]
        return buffer.shaped(self._count, buffer.shape[0] // self.plan.chunk)

    def _residual(self, cut: Cut) -> NDArray[np.float32]:
        return self.memory.download(self._rows(self.plan.programs["decode"][0], "target"))

    def _routing(self, layer: int) -> tuple[Tensor, Tensor]:
        return self._rows(self._routers[layer], "choices"), self._rows(self._routers[layer], "gates")

    def _point_to_experts(self, layer: int, offsets: NDArray[np.int64]) -> None:
        assert self._slots
        for name, table in self._slots.tables_for(layer, offsets).items():
            self.memory.upload(self.buffers[name], table)
