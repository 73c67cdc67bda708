"""Running a plan behind the runtime's interface."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from moeedge.backends import Draw, Observer, Segment, SegmentOutput
from moeedge.backends.cuda.paging import Pager
from moeedge.backends.cuda.plan import Buffer, Launch, Place, Plan
from moeedge.backends.cuda.state import STATE
from moeedge.backends.recorded import Cut, RecordedBackend
from moeedge.backends.state import SequenceState
from moeedge.device.memory import Memory, Tensor
from moeedge.model.rope import rope_table
from moeedge.model.spec import Spec

ReadFile = Callable[[str, NDArray[np.uint8]], None]
_GREEDY = Draw()


class Launcher(Protocol):
    description: str
    platform: str

    @property
    def memory(self) -> Memory: ...

    def another_stream(self) -> Memory: ...

    def bind(self, kernel: str, arguments: Mapping[str, int]) -> Callable[[tuple[int, ...]], None]:
        """Returns a function that queues the kernel on a grid, with these addresses and numbers."""

    def capture(self, enqueue: Callable[[], None]) -> Callable[[], None]:
        """Returns a function that queues the same work as one graph."""


class CudaBackend(RecordedBackend):
    """A token costs one small upload, one graph launch, and a download of the token that was sampled."""

    def __init__(
        self,
        spec: Spec,
        plan: Plan,
        read_file: ReadFile,
        launcher: Launcher,
        context: int,
        pager: Pager | None = None,
    ) -> None:
        self.spec = spec
        self.plan = plan
        self.context = context
        self.chunk = plan.chunk
        self.weight_bytes = plan.weight_bytes
        self.launcher = launcher
        self.memory = launcher.memory
        self.description = launcher.description
        self.platform = launcher.platform
        self._pager = pager
        self.pool = pager.pool if pager else None
        self._states = plan.states(spec)
        shared = (name for name in plan.buffers if name not in self._states)
        self.buffers = {name: self._allocate(plan.buffers[name], read_file) for name in shared}
        decode = plan.programs["decode"]
        self._routers = {x.router: decode[x.end - 1] for x in plan.cuts(spec, decode) if x.router is not None}
        self._count = 0  # The tokens in the segment that is running.
        self._seen: NDArray[np.bool_] | None = None  # The array that the "seen" buffer is a copy of.
        self._seen_length = 0  # The length of the sequence that it covers.

    def new_state(self) -> SequenceState:
        """Graphs hold the KV cache's addresses, so it is allocated once, for the whole context."""
        return SequenceState(self.memory, self._states, lambda length: self.context)

    def link(self, launches: Sequence[Launch], state: SequenceState, *, capture: bool) -> Callable[[], None]:
        """Returns a function that queues the launches. A captured one is for the current number of tokens."""
        tensors = self.buffers | state.tensors
        bound = []
        for launch in launches:
            values = {
                name: given if isinstance(given, int) else tensors[given.buffer].address + given.offset
                for name, given in launch.arguments.items()
            }
            table = launch.arguments.get("bank")
            if self._pager and isinstance(table, Place) and table.buffer in self._pager.tables:
                values["weights"] = self._pager.base_address
            bound.append((self.launcher.bind(launch.kernel, values), launch))

        def enqueue() -> None:
            for start, launch in bound:
                start(launch.grid(self._count))

        return self.launcher.capture(enqueue) if capture else enqueue

    def _forward_one(self, segment: Segment, routes: bool, observer: Observer | None) -> SegmentOutput:
        state, position, tokens, wanted, draw = segment
        self._count = count = len(tokens)
        head = ["head"] if wanted else []
        if draw:
            self._upload_seen(draw, position + count)
            head += ["top-k"] * (draw.top_k > 0) + ["top-p"] * (draw.top_p < 1) + ["draw"]
        self._upload_inputs(segment, row=count - 1)
        if count == 1 and not observer:
            self._launch(state, "decode", *head)
        else:
            self._launch(state, "decode" if count == 1 else "prefill", observer=observer)
            if head:
                self._launch(state, *head)

        chosen = []
        for layer in self._routers if routes else ():
            chosen.append(self._choices(layer)[count - wanted :, : self.spec.layers[layer].mlp.top_k])
        logits = np.empty((0 if draw else wanted, self.spec.vocab), np.float32)
        if draw:
            return SegmentOutput(logits, chosen, int(self.memory.download(self.buffers["chosen"])[0]))
        for back in range(wanted):  # The head scores one row at a time, and has just scored the last.
            if back:
                self._upload_inputs(segment, row=count - 1 - back)
                self._launch(state, "head")
            logits[-1 - back] = self.memory.download(self.buffers["logits"].shaped(self.spec.vocab))
        return SegmentOutput(logits, chosen)

    def _launch(self, state: SequenceState, *programs: str, observer: Observer | None = None) -> None:
        observed = observer is not None
        if (programs, observed) not in state.bound:
            launches = [launch for name in programs for launch in self.plan.programs[name]]
            capture = not observed and "prefill" not in programs  # Prefill's grids depend on the length.
            link = partial(self.link, state=state, capture=capture)
            cuts = self.plan.cuts(self.spec, launches)
            state.bound[programs, observed] = self._stages(launches, cuts, link, observed)
        self._run(state.bound[programs, observed], observer)

    def _upload_inputs(self, segment: Segment, row: int) -> None:
        draw = segment.draw or _GREEDY
        sampling = draw.seed, draw.top_k, draw.top_p, draw.min_p, draw.temperature, draw.penalty
        fields = np.array([(len(segment.tokens), segment.position, self.context, row, *sampling)], STATE)
        words = np.concatenate([fields.view(np.int32), np.array(segment.tokens, np.int32)])
        self.memory.upload(self.buffers["state"], words)

    def _upload_seen(self, draw: Draw, length: int) -> None:
        """The kernels mark each token that they sample, so an answer that simply goes on needs no upload."""
        up_to_date = self._seen is draw.seen and self._seen_length == length
        self._seen = None
        if draw.penalty != 1 and not up_to_date:
            self.memory.upload(self.buffers["seen"], draw.seen)
        self._seen_length = length + 1
        self._seen = draw.seen

    def _allocate(self, buffer: Buffer, read_file: ReadFile) -> Tensor:
        if self._pager and buffer.file:
            trunk = self._pager.read_trunk(buffer.file)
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
        assert self._pager
        for name, table in self._pager.tables_for(layer, offsets).items():
            self.memory.upload(self.buffers[name], table)
