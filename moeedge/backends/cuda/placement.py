"""Which experts lie on the GPU, while the CPU computes the rest."""

from __future__ import annotations

import logging
from concurrent.futures import Future, ThreadPoolExecutor, wait
from time import perf_counter

import numpy as np
from numpy.typing import NDArray

from moeedge.backends.cuda.paging import DeviceSlots
from moeedge.backends.cuda.runner import Launcher
from moeedge.backends.experts.mailbox import OpenWorker
from moeedge.backends.experts.policy import ABSENT, SWAP_EVERY
from moeedge.backends.experts.pool import Traffic
from moeedge.errors import MoeEdgeError

logger = logging.getLogger(__name__)


class Placement:
    def __init__(self, slots: DeviceSlots, launcher: Launcher, open_worker: OpenWorker) -> None:
        self._slots, self._policy = slots, slots.policy
        # The policy's offsets are where experts are going. These are where the kernels find them now.
        self._offsets = self._policy.offsets.copy()
        self._layers = [self._policy.of_layer(layer) for layer in range(len(self._policy.starts) - 1)]
        self.worker = open_worker([self._offsets[experts] == ABSENT for experts in self._layers])
        self.changed = {layer for layer, held in enumerate(self.worker.held) if len(held)}
        self._noted = Traffic()
        self._unnoted_tokens = 0
        self._mover = ThreadPoolExecutor(1, "moeedge-mover")
        self._moves: Future[dict[int, int]] | None = None

        self.streams = self._pin_experts(launcher)
        started = perf_counter()
        self._move_in({expert: int(self._offsets[expert]) for expert in self._policy.holders.tolist()})
        self._seconds_per_byte = (perf_counter() - started) / self._policy.pool
        self._seconds_per_choice = self.worker.seconds_per_choice() if self.streams else 0.0

    @property
    def traffic(self) -> Traffic:
        """A miss is a choice that the CPU computes, and the bytes are those that moved to the GPU."""
        counts, (uses, misses, moved) = self.worker.tally, self._noted
        return Traffic(uses + int(counts.sum()), misses + int(counts @ (self._offsets == ABSENT)), moved)

    def publish(self, layer: int) -> NDArray[np.int64]:
        """Gives the CPU the layer's absent experts. Returns the offsets for the GPU."""
        offsets = self._offsets[self._layers[layer]]
        self.worker.held[layer][:] = offsets == ABSENT
        return offsets

    def after_step(self, tokens: int) -> None:
        """The GPU must be idle. A move counts from the next round on, however soon it ends.

        So the placement depends only on the tokens so far, and not on timing.
        """
        self._unnoted_tokens += tokens
        if self._unnoted_tokens < SWAP_EVERY:
            return
        self._noted = self.traffic
        self._policy.note(self.worker.tally, self._unnoted_tokens)
        self.worker.tally[:] = self._unnoted_tokens = 0
        # Each line leaves a state that is safe, so neither an error nor Ctrl-C can publish an unfilled slot.
        if moves := self._moves:
            wait([moves])
            self._moves = None
            self._place(moves.result())
        self._policy.swap()
        differing = np.flatnonzero(self._offsets != self._policy.offsets).tolist()
        self._place(dict.fromkeys(differing, ABSENT))
        entering = [expert for expert in differing if self._policy.offsets[expert] != ABSENT]
        offsets = dict(zip(entering, self._policy.offsets[entering].tolist(), strict=True))
        self._moves = self._mover.submit(self._move_in, offsets)
        moved = sum(self._policy.sizes[expert] for expert in entering)
        self._noted = self._noted._replace(bytes_read=self._noted.bytes_read + moved)

    def stream(
        self, layer: int, choices: NDArray[np.integer]
    ) -> tuple[NDArray[np.int64], list[tuple[int, int]]]:
        """Takes the busiest absent experts off the CPU, while copying them would end before its own work.

        Returns the layer's offsets for this step, and each expert to copy with its offset.
        """
        offsets, copies = self.publish(layer).copy(), []
        counts = np.bincount(choices.ravel(), minlength=len(offsets)) * (offsets == ABSENT)
        sizes, left, used = self._policy.sizes[self._layers[layer]], int(counts.sum()), 0
        for expert in np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)].tolist():
            stop = used + sizes[expert]
            if stop > self._slots.staging or stop * self._seconds_per_byte > left * self._seconds_per_choice:
                break
            offsets[expert] = self._policy.pool + used
            copies.append((expert, self._policy.pool + used))
            used, left = stop, left - int(counts[expert])
        self.changed.add(layer)
        self.worker.held[layer][:] = offsets == ABSENT
        return offsets, copies

    def _place(self, offsets: dict[int, int]) -> None:
        self.changed |= {self._policy.locate(expert)[0] for expert in offsets}
        self._offsets[list(offsets)] = list(offsets.values())

    def _move_in(self, offsets: dict[int, int]) -> dict[int, int]:
        for expert, offset in offsets.items():
            self._slots.fill(offset, self.worker.read(*self._policy.locate(expert)))
        return offsets

    def _pin_experts(self, launcher: Launcher) -> bool:
        if (experts := self.worker.all_experts) is None:
            return False
        try:
            launcher.pin(experts)
        except MoeEdgeError as error:
            logger.warning(f"Long prompts may be slower, because the experts cannot be pinned: {error}")
            return False
        return True
