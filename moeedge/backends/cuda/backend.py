"""Running a plan behind the runtime's interface."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from moeedge.backends import Draw, Observer, Routing
from moeedge.backends.cuda.paging import POOL, Pager
from moeedge.backends.cuda.plan import RECURRENT, Buffer, Launch, Place, Plan
from moeedge.backends.cuda.state import STATE
from moeedge.device.memory import Memory, Tensor
from moeedge.model.rope import rope_table
from moeedge.model.spec import Spec

ReadFile = Callable[[str, NDArray[np.uint8]], None]
_PLAIN = Draw()


class Launcher(Protocol):
    description: str
    platform: str

    @property
    def memory(self) -> Memory: ...

    def another_stream(self) -> Memory: ...

    def bind(self, kernel: str, arguments: Mapping[str, int]) -> Callable[[tuple[int, ...]], None]:
        """A function that queues the kernel on a grid, with these addresses and numbers."""

    def capture(self, enqueue: Callable[[], None]) -> Callable[[], None]:
        """A function that queues the same work as one graph."""


class CudaBackend:
    """A token costs one small upload, one graph launch, and a download of the token that was drawn."""

    observer: Observer | None = None

    def __init__(
        self,
        spec: Spec,
        plan: Plan,
        read_file: ReadFile,
        launcher: Launcher,
        context: int,
        pager: Pager | None = None,
    ) -> None:
        self.spec, self.context, self.chunk = spec, context, plan.chunk
        self.plan, self.launcher, self._memory = plan, launcher, launcher.memory
        self.description, self._pager, self.pool = launcher.description, pager, pager.pool if pager else None
        self.platform = launcher.platform
        self.buffers = {name: self._allocate(buffer, read_file) for name, buffer in plan.buffers.items()}
        self.buffers |= {POOL: pager.slots} if pager else {}
        self._prefill = list(map(self.link, self._cut("prefill")))
        self._graphs: dict[tuple[str, ...], list[Callable[[], None]]] = {}
        self._wanted = range(0)
        self._seen: NDArray[np.bool_] | None = None

    def read(self, tokens: Sequence[int], position: int, wanted: int) -> None:
        self._set_state(tokens, position)
        self._wanted = range(len(tokens) - wanted, len(tokens))
        count = len(tokens)
        if self.observer:
            parts = self._cut("decode" if count == 1 else "prefill")
            self._run([partial(self._observe, self.observer, part, count) for part in parts], count)
        elif count == 1:
            self._replay("decode")
        else:
            self._run([partial(part, count) for part in self._prefill], count)

    def logits(self) -> NDArray[np.float32]:
        logits = np.empty((len(self._wanted), self.spec.vocab), np.float32)
        for out, row in zip(logits, self._wanted, strict=True):
            self._set_state([], 0, row)
            self._replay("head")
            out[:] = self._memory.download(self.buffers["logits"].shaped(self.spec.vocab))
        return logits

    def read_and_draw(self, tokens: Sequence[int], position: int, draw: Draw) -> int | None:
        if len(tokens) > 1:
            self.read(tokens, position, 1)
        self._set_state(tokens, position, len(tokens) - 1, draw)
        self._wanted = range(len(tokens) - 1, len(tokens))
        # The kernels mark what they draw, so this is sent only when another answer takes over.
        if draw.penalty != 1 and self._seen is not draw.seen:
            self._memory.upload(self.buffers["seen"], draw.seen)
        self._seen = draw.seen
        steps = {"decode": len(tokens) == 1, "head": True, "top-k": draw.top_k > 0, "top-p": draw.top_p < 1}
        self._replay(*(name for name, needed in steps.items() if needed), "draw")
        token = int(self._memory.download(self.buffers["chosen"])[0])
        return token if token >= 0 else None

    def routes(self) -> list[NDArray[np.int32]]:
        choices = (self.buffers[name].shaped(self.chunk, each) for name, each in self.plan.routes)
        routers = [layer.mlp.router for layer in self.spec.layers if layer.mlp.router]
        return [
            self._memory.download(tensor)[self._wanted, : router.top_k]
            for tensor, router in zip(choices, routers, strict=False)
        ]

    def save_state(self) -> NDArray[np.float32]:
        self._memory.enter()
        return self._memory.download(self.buffers[RECURRENT])

    def restore_state(self, state: NDArray[np.float32]) -> None:
        self._memory.enter()
        self._memory.upload(self.buffers[RECURRENT], state)

    def bytes_per_token(self, position: int) -> int:
        return self.plan.weight_bytes + self.spec.past_bytes(position)

    def link(self, launches: Sequence[Launch]) -> Callable[[int], None]:
        """A function that queues these launches for a number of tokens."""

        def bind(launch: Launch) -> Callable[[tuple[int, ...]], None]:
            given = launch.arguments.items()
            values = {
                name: x if isinstance(x, int) else self.buffers[x.buffer].address + x.offset
                for name, x in given
            }
            return self.launcher.bind(launch.kernel, values)

        bound = [(bind(launch), launch) for launch in launches]

        def enqueue(tokens: int) -> None:
            for start, launch in bound:
                start(launch.grid(tokens))

        return enqueue

    def _observe(self, observer: Observer, launches: Sequence[Launch], count: int) -> None:
        residual = self.plan.programs["decode"][0].arguments["target"]  # Where the embedding goes.
        functions = [self.plan.kernels[launch.kernel].function for launch in launches]

        def rows(place: Place | int) -> Tensor:
            assert isinstance(place, Place)
            buffer = self.buffers[place.buffer]
            return buffer.shaped(count, buffer.shape[0] // self.chunk)

        for launch, function, following in zip(launches, functions, [*functions[1:], None], strict=True):
            self.link([launch])(count)
            if launch.arguments.get("target") == residual:
                observer.residual(self._memory.download(rows(residual))[:, : self.spec.hidden])
            elif function == "route" and following != "route":  # The first of two is the pager's guess.
                tensors = [rows(launch.arguments[name]) for name in ("choices", "gates")]
                given = observer.route(Routing(*map(self._memory.download, tensors)))
                for tensor, array in zip(tensors, given, strict=True):
                    self._memory.upload(tensor, array)

    def _allocate(self, buffer: Buffer, read_file: ReadFile) -> Tensor:
        if self._pager and buffer.file:
            trunk = self._pager.read_trunk(buffer.file)
            return self._memory.upload(self._memory.allocate(trunk.shape, trunk.dtype), trunk)
        count = buffer.count * (self.context if buffer.per_position else 1)
        tensor = self._memory.allocate((count,), np.dtype(buffer.dtype))
        if buffer.file:  # The host holds one at a time, which matters where it shares the GPU's memory.
            contents = np.empty(count, np.uint8)
            read_file(buffer.file, contents)
            self._memory.upload(tensor, contents)
        elif buffer.data:
            self._memory.upload(tensor, np.frombuffer(buffer.data, buffer.dtype))
        elif buffer.angles:
            self._memory.upload(tensor, rope_table(buffer.angles, 0, self.context))
        return tensor

    def _set_state(self, tokens: Sequence[int], position: int, row: int = 0, draw: Draw = _PLAIN) -> None:
        # The kernels trust these, so a caller's slip must stop here.
        assert 0 <= position <= self.context - len(tokens) and all(
            0 <= each < self.spec.vocab for each in tokens
        )
        # A later row means that these tokens have been read, and only the head is left.
        if tokens and not position and not row and RECURRENT in self.buffers:
            self.restore_state(np.zeros(self.buffers[RECURRENT].shape, np.float32))
        sampling = draw.seed, draw.top_k, draw.top_p, draw.min_p, draw.temperature, draw.penalty
        state = np.array([(len(tokens), position, self.context, row, *sampling)], STATE).view(np.int32)
        self._memory.enter()
        self._memory.upload(self.buffers["state"], np.concatenate([state, np.array(tokens, np.int32)]))

    def _replay(self, *programs: str) -> None:
        if programs not in self._graphs:
            parts = map(self.link, self._cut(*programs))
            self._graphs[programs] = [self.launcher.capture(partial(part, 1)) for part in parts]
        self._run(self._graphs[programs], 1)

    def _cut(self, *programs: str) -> list[list[Launch]]:
        launches = [launch for name in programs for launch in self.plan.programs[name]]
        return self._pager.cut(launches) if self._pager else [launches]

    def _run(self, parts: Sequence[Callable[[], None]], count: int) -> None:
        if self._pager:
            self._pager.run(parts, count, self._memory, self.buffers)
        else:
            parts[0]()
