"""The CPU's end of the mailbox that it shares with a GPU. experts/mailbox.py describes it."""

from __future__ import annotations

from moeedge.backends.cpu import emit
from moeedge.backends.cpu.emit import I32, I64, Pointer, Value, loop, select
from moeedge.backends.cpu.isa import Isa
from moeedge.backends.cpu.kernels.base import Batch, Kernel
from moeedge.backends.cpu.kernels.route import Choices
from moeedge.backends.cpu.kernels.schedule import wait_while
from moeedge.backends.cpu.records import integer, pointer, record
from moeedge.backends.experts.mailbox import ANSWERED, REQUESTED, STOPPED


class Receive(Kernel):
    """Waits for a layer's request. It copies the choices, as a GPU that gives up overwrites them."""

    batch = record(Batch)
    signals = pointer(I32)
    number = integer()
    sent = pointer(I32)
    choices = record(Choices)
    tally = pointer(I64)  # For each of the layer's experts, how often it has been chosen.
    yield_core = integer()

    def run(self, isa: Isa, task: Value, scratch: Pointer) -> None:
        requested, choices = self.signals + REQUESTED, self.choices
        wait_while(isa, self.yield_core, lambda: requested.acquire().to(I64) < self.number)
        self.batch.count = select(requested.acquire().equals(STOPPED), 0, self.batch.count)
        for choice in loop(self.batch.count * choices.each):
            expert = emit.minimum(self.sent[choice].to(I64), choices.matrix_count - 1)
            choices.matrices[choice] = expert
            self.tally[expert] += 1


class SendReply(Kernel):
    signals = pointer(I32)
    number = integer()

    def run(self, isa: Isa, task: Value, scratch: Pointer) -> None:
        (self.signals + ANSWERED).release(self.number.to(I32))
