"""Running recorded calls: all at once, or one by one for an observer."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from moeedge.backends import Observer, Routing
from moeedge.backends.cpu.kernels.project import Accumulate
from moeedge.backends.cpu.kernels.tables import Embed
from moeedge.backends.cpu.recorder import RoutedLayer
from moeedge.backends.cpu.threads import Call, Threads


class Program:
    def __init__(
        self,
        team: Threads,
        calls: Sequence[Call],
        residual: NDArray[np.float32],
        routers: dict[int, RoutedLayer],
    ) -> None:
        """`routers` gives the layer of each call whose choices count, by the call's place in the list."""
        self._team, self._calls, self._residual, self._routers = team, calls, residual, routers
        self._whole = team.link(calls)

    def __call__(self, count: int, observer: Observer | None) -> None:
        if observer is None:
            return self._whole()
        for place, ((kernel, _), run) in enumerate(zip(self._calls, self._steps, strict=True)):
            run()
            if kernel in (Embed, Accumulate):
                observer.residual(self._residual[:count])
            elif layer := self._routers.get(place):
                experts, gates = layer.chosen[:count], layer.gates[:count]
                experts[:], gates[:] = observer.route(Routing(experts, gates))

    @cached_property
    def _steps(self) -> list[Callable[[], None]]:
        return [self._team.link([call]) for call in self._calls]
