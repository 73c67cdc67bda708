"""The caches of a batch's sequences: which one a request gets, and keeping them all within memory."""

from __future__ import annotations

from moeedge.backends import SAVED_STATES
from moeedge.backends.experts.budget import CACHE_STEP
from moeedge.device.limits import free_memory, resident_bytes
from moeedge.runtime.context import Context
from moeedge.store.weights import round_up

_WORTH_COPYING = 16  # Tokens.


class Slots:
    def __init__(self, first: Context, count: int) -> None:
        spec, batching = first.backend.spec, first.batching
        self.all = [first, *(first.fork() for _ in range(count - 1 if batching else 0))]
        self._idle = list(self.all)  # The longest idle comes first.
        self._position_bytes = 2 * spec.cached_per_position
        self._state_bytes = 4 * spec.state_values * (1 + SAVED_STATES)
        self._capacity = self._size(first.backend.context)
        if batching and not batching.has_budget:
            self._capacity = max(self._capacity, (free_memory() - resident_bytes()) // 2)

    def take(self, tokens: list[int]) -> Context | None:
        """One that holds as much of these as any does, or None if there is no room yet."""
        if not self._idle:
            return None
        shared = {slot: slot.shared_with(tokens) for slot in self.all}
        # A slot that is mostly another conversation is left to it, while there is an older one to take.
        heirs = [slot for slot in self._idle if 2 * shared[slot] > len(slot.cached)]
        slot = max(heirs, key=shared.__getitem__, default=self._idle[0])
        if not self.make_room(slot, len(tokens)):
            return None
        self._idle.remove(slot)
        source = max(self.all, key=lambda each: (each.reusable(tokens), each.shared_with(tokens)))
        if (length := source.shared_with(tokens)) > shared[slot] + _WORTH_COPYING:
            slot.copy_from(source, length)
        return slot

    def give_back(self, slot: Context) -> None:
        self._idle.append(slot)

    def make_room(self, slot: Context, length: int) -> bool:
        """For it to grow to this length, by emptying idle slots if that is enough."""
        if length > slot.reach:
            others = [each for each in self.all if each is not slot]
            spare = self._capacity - self._size(length)
            if sum(self._size(each.reach) for each in others if each not in self._idle) > spare:
                return False
            for idle in self._idle:
                if idle is not slot and sum(self._size(each.reach) for each in others) > spare:
                    idle.forget()
            slot.reach = length
        return True

    def _size(self, length: int) -> int:
        return round_up(length, CACHE_STEP) * self._position_bytes + self._state_bytes * (length > 0)
