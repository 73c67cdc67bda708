"""A discrete GPU that cannot hold the model, with the CPU computing the experts that it lacks."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress

from moeedge.backends import Observer
from moeedge.backends.cuda.backend import CudaBackend
from moeedge.backends.cuda.paging import DeviceSlots
from moeedge.backends.cuda.placement import Placement
from moeedge.backends.cuda.plan import MAILBOX, Counts, Launch, Plan
from moeedge.backends.cuda.runner import Launcher, ReadFile
from moeedge.backends.experts.mailbox import ANSWERED, REQUESTED, STOPPED, TIMED_OUT, OpenWorker
from moeedge.backends.experts.pool import Traffic
from moeedge.device.memory import Tensor
from moeedge.errors import MoeEdgeError
from moeedge.model.spec import Spec

logger = logging.getLogger(__name__)

_LONG_PROMPT = 64  # With fewer tokens, no expert has enough of them to be worth a copy.
_LONGEST_STOP = 5.0  # In seconds.
_NO_ANSWER = (
    "The CPU did not compute its experts within several seconds, so the GPU stopped waiting. "
    "Check that the host is neither swapping nor overloaded, and ask again."
)


class SplitBackend(CudaBackend):
    """A decoded token is one graph and one CPU program, which signal to each other through pinned memory."""

    def __init__(
        self,
        spec: Spec,
        plan: Plan,
        read_file: ReadFile,
        launcher: Launcher,
        context: int,
        slots: DeviceSlots,
        open_worker: OpenWorker,
    ) -> None:
        super().__init__(spec, plan, read_file, launcher, context, slots)
        self._placement = Placement(slots, launcher, open_worker)
        self._worker = worker = self._placement.worker
        self._tensor, self._signals = slots.tensor, worker.mailbox.signals
        shift = launcher.pin(worker.mailbox.memory) - worker.mailbox.memory.ctypes.data
        for name, array in worker.mailbox._asdict().items():
            self.buffers[f"{MAILBOX} {name}"] = Tensor(array.ctypes.data + shift, array.shape, array.dtype)
        self._is_streaming = self._is_serving = False
        self._server = ThreadPoolExecutor(1, "moeedge-experts")
        self._copies: list[tuple[int, int, int]] = []  # A layer, an expert and an offset.
        self.description += f" with experts on {worker.description}"
        source = "" if worker.all_experts is not None else ", and reads those that do not fit from the disk"
        logger.info(f"The GPU holds the most used experts. The CPU computes the others{source}.")

    @property
    def traffic(self) -> Traffic:
        return self._placement.traffic

    def link(self, launches: Sequence[Launch], counts: Counts, *, capture: bool) -> Callable[[], None]:
        """Streamed experts are copied after the CPU has been given its work, so that the two overlap."""
        functions = [self.plan.kernels[launch.kernel].function for launch in launches]
        if not (self._stops_at_routers(counts) and "hand_over" in functions):
            return super().link(launches, counts, capture=capture)
        cut = functions.index("hand_over") + 1
        before = super().link(launches[:cut], counts, capture=capture)
        after = super().link(launches[cut:], counts, capture=capture)

        def run() -> None:
            before()
            for layer, expert, offset in self._copies:
                data = self._worker.read(layer, expert)
                self.memory.upload(self._tensor.rows(len(data), offset), data)
            after()

        return run

    def _program(self, counts: Counts, *, cut: bool) -> str:
        return f"split {super()._program(counts, cut=True)}"

    def _stops_at_routers(self, counts: Counts) -> bool:
        return self._placement.streams and counts.tokens >= _LONG_PROMPT

    def _after_router(self, layer: int, guessed: int | None) -> None:
        if self._is_streaming:
            offsets, copies = self._placement.stream(layer, self._choices(layer))
            self._copies = [(layer, *each) for each in copies]
            self._point_to_experts(layer, offsets)

    def _launch(self, programs: tuple[str, ...], counts: Counts, observer: Observer | None) -> None:
        if not counts.tokens:  # Only the head runs.
            return super()._launch(programs, counts, observer)
        self._stop()  # Ctrl-C may have left a step running.
        self._is_streaming = self._stops_at_routers(counts)
        for layer in list(self._placement.changed):
            self._point_to_experts(layer, self._placement.publish(layer))
        self._placement.changed.clear()
        self._signals[[REQUESTED, ANSWERED, TIMED_OUT]] = 0
        try:
            self._is_serving = True
            serving = self._server.submit(self._serve, self._count)
            super()._launch(programs, counts, observer)
            # Waiting for the GPU keeps a core busy, and the worker wants them all. It ends before the head.
            wait([serving], timeout=1)
            self.memory.wait()
            if self._signals[TIMED_OUT]:
                raise MoeEdgeError(_NO_ANSWER)
            serving.result()
        finally:
            self._stop()
        return self._placement.after_step(self._count)

    def _serve(self, tokens: int) -> None:
        try:
            self._worker.serve(tokens)
        except BaseException:
            self._signals[ANSWERED] = STOPPED
            raise

    def _stop(self) -> None:
        """Lets what was queued end, and then ends the worker's wait for any layer that was not."""
        if self._is_serving:
            with suppress(MoeEdgeError):  # A GPU that has failed sends no more requests.
                self.memory.wait()
            self._signals[REQUESTED] = STOPPED
            if wait([self._server.submit(lambda: None)], timeout=_LONGEST_STOP).not_done:
                raise MoeEdgeError(_NO_ANSWER)
            self._is_serving = False
