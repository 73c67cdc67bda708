"""Which sequence state holds which tokens, so that a request computes only what no earlier one has.

Ctrl-C can come between any two statements. So a slot's records are always cleared before its state changes,
and written again afterwards: they may say less than the state holds, but never more.
"""

from __future__ import annotations

from collections.abc import Sequence
from time import perf_counter

import numpy as np

from moeedge.backends import Backend
from moeedge.backends.state import SequenceState, Snapshot
from moeedge.model.state import SNAPSHOTS
from moeedge.runtime.request import Request

# A recurrent state is saved this far before a prompt's end, as a chat's next turn may change that part.
_MARGIN = 8
# In tokens. A shorter prefix is not worth copying, and a shorter prompt is not worth a second snapshot.
_WORTH_COPYING, _WORTH_SPLITTING = 16, 128


def _common_length(first: list[int], second: list[int]) -> int:
    length = min(len(first), len(second))
    first, second = first[:length], second[:length]
    return length if first == second else int(np.not_equal(first, second).argmax())


class Slot:
    """A sequence state, and the tokens that it holds."""

    def __init__(self, state: SequenceState) -> None:
        self.state = state
        self.tokens: list[int] = []
        self.owner: int | None = None  # The number of the request that may go on from the last token.
        self.nbytes = 0
        self.last_used = 0.0
        self._snapshots: dict[int, Snapshot] = {}  # By the number of tokens before each.
        self._snapshot_at: Sequence[int] = ()
        self._recurrent_at: int | None = None  # Where the recurrent state stands, if that is known.

    def shared(self, prefix: list[int]) -> int:
        return _common_length(self.tokens, prefix)

    def restorable(self, prefix: list[int]) -> int:
        """Returns how many of the shared tokens a copy of this slot could go on from."""
        shared = self.shared(prefix)
        return (
            max((at for at in self._snapshots if at <= shared), default=0) if self.state.recurrent else shared
        )

    def rewind(self, prefix: list[int]) -> None:
        """Goes back to the last position from which this prefix can be continued."""
        shared = kept = self.shared(prefix)
        if self.state.recurrent and self._recurrent_at != shared:
            self._recurrent_at = None
            if kept := self.restorable(prefix):
                self._snapshots[kept] = self._snapshots.pop(kept)  # This makes it the last to be dropped.
                self.state.restore(self._snapshots[kept])
        self._snapshots = {at: each for at, each in self._snapshots.items() if at <= kept}
        del self.tokens[kept:]
        self._recurrent_at = kept
        if self.state.recurrent:
            # Where two texts have parted, a third is likely to part too.
            parting = [shared] if len(prefix) - kept > _WORTH_SPLITTING else []
            self._snapshot_at = [*parting, len(prefix) + 1 - _MARGIN]

    def next_stop(self, limit: int) -> int:
        """Returns where the next segment must end, so that the recurrent state can be saved there."""
        return min([limit, *(at for at in self._snapshot_at if at > len(self.tokens))])

    def begin_forward(self) -> None:
        self.owner = self._recurrent_at = None
        self.last_used = perf_counter()

    def end_forward(self, tokens: Sequence[int]) -> None:
        self.tokens += tokens
        self._recurrent_at = len(self.tokens)
        if self._recurrent_at in self._snapshot_at:
            self._snapshots = dict(list(self._snapshots.items())[1 - SNAPSHOTS :])
            self._snapshots[self._recurrent_at] = self.state.snapshot()

    def drop_draft(self, start: int, kept: int) -> None:
        """Keeps this many tokens. A recurrent state goes back further, to the start of the last segment."""
        self._recurrent_at = None
        if self.state.irreversible:
            self.state.undo_draft()
            kept = start
        del self.tokens[kept:]
        self._recurrent_at = kept

    def copy_prefix(self, source: Slot, length: int) -> None:
        self.clear()
        self.state.copy_prefix(source.state, length)
        self._snapshots = {at: each for at, each in source._snapshots.items() if at <= length}
        self.tokens = source.tokens[:length]

    def clear(self) -> None:
        self.owner = self._recurrent_at = None
        self._snapshots = {}
        self.tokens = []

    def release(self) -> None:
        self.clear()
        self.state.release()
        self.nbytes = 0


class PrefixCache:
    def __init__(self, backend: Backend, slots: int) -> None:
        self.slots = [Slot(backend.new_state()) for _ in range(slots)]
        self._capacity = max(self.slots[0].state.nbytes(backend.context), backend.spare_bytes)

    def assign(self, requests: Sequence[Request]) -> dict[Request, Slot]:
        """Gives slots to as many of the requests as fit in memory. They come oldest first."""
        by_owner = {slot.owner: slot for slot in self.slots}
        held = [by_owner.get(request.number) for request in requests]
        assigned: dict[Request, Slot] = {}
        for index, request in enumerate(requests):
            if not held[index] and self._will_be_cached(request, assigned):
                continue
            slot = held[index] = held[index] or self._choose(request, held)
            needed = slot.state.nbytes(len(request.tokens))
            if needed > slot.nbytes and not self._make_room(slot, needed, index, held):
                break
            if slot.owner != request.number:
                self._reuse_prefix(slot, request)
            assigned[request] = slot
        return assigned

    def _will_be_cached(self, request: Request, older: dict[Request, Slot]) -> bool:
        """A request waits while an older one is still computing a long prefix that they share."""
        prefix = request.tokens[: request.first_wanted]
        for other, slot in older.items():
            shared = _common_length(prefix, other.tokens)
            if shared > max(_WORTH_SPLITTING, len(slot.tokens) + _WORTH_COPYING):
                return True
        return False

    def _idle(self, held: Sequence[Slot | None]) -> list[Slot]:
        """The one that has been idle longest comes first."""
        return sorted((slot for slot in self.slots if slot not in held), key=lambda slot: slot.last_used)

    def _choose(self, request: Request, held: Sequence[Slot | None]) -> Slot:
        """A slot that mostly holds another conversation is left to that one, unless it is the oldest."""
        idle, prefix = self._idle(held), request.tokens[: request.first_wanted]
        shared = {slot: slot.shared(prefix) for slot in idle}
        matching = [slot for slot in idle if 2 * shared[slot] + _WORTH_COPYING > len(slot.tokens)]
        return max(matching, key=lambda slot: (shared[slot], slot.nbytes), default=idle[0])

    def _make_room(self, slot: Slot, needed: int, index: int, held: Sequence[Slot | None]) -> bool:
        """Empties idle slots and then those of the youngest requests, whose prefill then starts again."""
        spare = self._capacity - needed - sum(each.nbytes for each in held[:index] if each)
        if spare < 0:
            return False
        younger = [each for each in held[index + 1 :] if each]
        others = self._idle(held) + younger[::-1]
        while sum(each.nbytes for each in others) > spare:
            others.pop(0).release()
        slot.nbytes = needed
        return True

    def _reuse_prefix(self, slot: Slot, request: Request) -> None:
        slot.owner = None
        prefix = request.tokens[: request.first_wanted]
        source = max(self.slots, key=lambda each: (each.restorable(prefix), each.shared(prefix)))
        if (length := source.shared(prefix)) > slot.shared(prefix) + _WORTH_COPYING:
            slot.copy_prefix(source, length)
        slot.rewind(prefix)
        slot.owner = request.number
