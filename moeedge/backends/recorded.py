"""Running a recorded forward pass: whole, or in stages, to page experts in or to show an observer."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from moeedge.backends import Backend, Observer, Routing
from moeedge.backends.experts.pool import ExpertPool, Traffic
from moeedge.device.memory import Memory, Tensor

Call = TypeVar("Call")


class Cut(NamedTuple):
    """A place between two recorded calls, where the residual is complete or a router has just run."""

    end: int  # The number of calls before it.
    router: int | None = None  # That router's layer.
    router_calls: int = 1


class Stage(NamedTuple):
    run: Callable[[], None]
    cut: Cut | None  # The last stage has none.
    guessed: int | None = None  # The layer whose router this stage also ran early, as a guess.


class RecordedBackend(Backend):
    memory: Memory
    pool: ExpertPool | None = None  # The host fills it after each router.
    guesses_routes = True  # This needs each router to have calls of its own.

    @property
    def traffic(self) -> Traffic | None:
        return self.pool.traffic if self.pool else None

    def _stages(
        self,
        calls: Sequence[Call],
        cuts: Sequence[Cut],
        link: Callable[[Sequence[Call]], Callable[[], None]],
        observed: bool,
        at_routers: bool = False,
    ) -> list[Stage]:
        """`link` turns some calls into one function. The pass is cut only where the host must step in."""
        routers = [cut for cut in cuts if cut.router is not None] if self.pool or at_routers else []
        next_router = dict(pairwise(routers)) if self.pool and self.guesses_routes else {}
        stages, start = [], 0
        for cut in cuts if observed else routers:
            part = list(calls[start : cut.end])
            if guess := next_router.get(cut):
                # Routers share their buffer of gates, so the guess runs before the layer's own router.
                part[-cut.router_calls : -cut.router_calls] = calls[
                    guess.end - guess.router_calls : guess.end
                ]
            stages.append(Stage(link(part), cut, guess.router if guess else None))
            start = cut.end
        return [*stages, Stage(link(calls[start:]), None)]

    def _run(self, stages: Sequence[Stage], observer: Observer | None) -> None:
        for run, cut, guessed in stages:
            run()
            if cut and cut.router is not None:
                self._at_router(cut.router, guessed, observer)
            elif cut and observer:
                observer.residual(self._residual(cut)[:, : self.spec.hidden])

    def _at_router(self, layer: int, guessed: int | None, observer: Observer | None) -> None:
        if observer:
            tensors = self._routing(layer)
            forced = observer.route(Routing(*map(self.memory.download, tensors)))
            for tensor, array in zip(tensors, forced, strict=True):
                self.memory.upload(tensor, array)
        self._after_router(layer, guessed)

    def _after_router(self, layer: int, guessed: int | None) -> None:
        if self.pool:
            # Reading the choices waits for the device, so no kernel still reads a slot that is now refilled.
            guess = None if guessed is None else (guessed, self._choices(guessed))
            self.pool.fetch(layer, self._choices(layer), guess)
            self._point_to_experts(layer, self.pool.offsets(layer))

    def _choices(self, layer: int) -> NDArray[np.integer]:
        return self.memory.download(self._routing(layer)[0])

    @abstractmethod
    def _residual(self, cut: Cut) -> NDArray[np.float32]:
        """Returns a row for each token, which may be padded."""

    @abstractmethod
    def _routing(self, layer: int) -> tuple[Tensor, Tensor]:
        """Returns where the router has left its experts and its gates, each as [tokens, active]."""

    def _point_to_experts(self, layer: int, offsets: NDArray[np.int64]) -> None:
        """Tells the layer's kernels where each expert lies in the pool. It is needed only with a pool."""
        raise NotImplementedError
