"""Reading missing experts from the disk while the others are computed, with no Python in between."""

from __future__ import annotations

from moeedge.backends.cpu import emit
from moeedge.backends.cpu.emit import I8, I64, VOID, Index, Pointer, Value, Variable, loop, select, when
from moeedge.backends.cpu.isa import Isa
from moeedge.backends.cpu.kernels.base import Batch, Dispatch, Kernel, Matrix
from moeedge.backends.cpu.kernels.project import GateUp
from moeedge.backends.cpu.kernels.route import Choices
from moeedge.backends.cpu.kernels.schedule import wait_while
from moeedge.backends.cpu.records import Record, integer, pointer, record
from moeedge.backends.experts.policy import ABSENT

# The states of an expert that has a slot. Each matrix that passes its check takes 1 off ARRIVED.
READY, ARRIVED, READING, FAILED = 0, 2, 3, 4
_EVENTS = 16  # The most finished reads that one system call collects.
_NEVER = (1 << 63) - 1


class PagedExpert(Record):
    """The first eight fields are Linux's `struct iocb`."""

    number = integer()
    key_and_flags = integer()
    operation_and_file = integer()
    address = integer()
    size = integer()
    file_offset = integer()
    reserved = integer()
    more_flags = integer()

    gate_up_size = integer()
    gate_up_checksum = integer()
    down_checksum = integer()
    first_slot = integer()  # The slots of its size are those from here to `stop_slot`.
    stop_slot = integer()


class ReadEvent(Record):
    """Linux's `struct io_event`."""

    number = integer()
    request = integer()
    result = integer()
    second_result = integer()


class PoolCounts(Record):
    clock = integer()  # It counts the layers that have run.
    queued = integer()
    late = integer()
    uses = integer()
    misses = integer()
    bytes_read = integer()


class PoolState(Record):
    """Its arrays have an entry for each expert of the model. The first three are those of `LfuPolicy`."""

    offsets = pointer(I64)
    frequency = pointer(I64)  # These are floats that are not negative, so their bits have the same order.
    holders = pointer(I64)
    experts = record(PagedExpert)
    states = pointer(I64)
    needed_at = pointer(I64)  # An expert stays while this is the clock's time.
    choices = pointer(I64)  # How often it has been chosen since Python last looked.
    queue = pointer(I64)  # The addresses of the reads to start.
    late = pointer(I64)  # The experts that this layer waits for.
    counts = record(PoolCounts)
    under_way = pointer(I64)
    memory = integer()
    # The rest are the context of the reads, which is 0 if there is none, and functions and system calls.
    context = pointer(I64)
    syscall = integer()
    submit_number = integer()
    collect_number = integer()
    checksum = integer()
    read_again = integer()
    yield_core = integer()

    def admit(self, isa: Isa, number: Value, scratch: Pointer) -> None:
        """Queues a read into the slot of the least used expert, unless all slots of that size are needed."""
        expert, holders, counts = self.experts.at(number), self.holders, self.counts
        frequency, needed_at, clock = self.frequency, self.needed_at, counts.clock
        least, best = Variable(_NEVER), Variable(0)
        for slot in loop(expert.stop_slot, start=expert.first_slot):
            cost = select(needed_at[holders[slot]].equals(clock), _NEVER, frequency[holders[slot]])
            best.value = select(cost < least.value, slot, best.value)
            least.value = emit.minimum(cost, least.value)
        with when(least.value < _NEVER):
            evicted = holders[best.value]
            self.wait_for(isa, evicted, scratch)  # A wrong guess may still be on its way to that slot.
            holders[best.value] = number
            self.offsets[number], self.offsets[evicted] = self.offsets[evicted], ABSENT
            expert.address = self.memory + self.offsets[number]
            self.states[number] = READING
            self.queue[counts.queued] = expert.words.address
            counts.queued += 1
            counts.bytes_read += expert.size

    def submit(self) -> None:
        queued, started = self.counts.queued, Variable(0)
        with when((queued > 0) & (self.context[0] > 0)):
            started.value = self._system_call(self.submit_number, queued, self.queue.address, 0)
            self.under_way.add_atomically(started.value)
        for at in loop(queued, start=started.value):
            refused = (self.queue[at] - self.experts.words.address) // (8 * len(PagedExpert.fields))
            self.states[refused] = FAILED
        self.counts.queued = 0

    def wait_for(self, isa: Isa, number: Value, scratch: Pointer) -> None:
        def is_reading() -> Value:
            with when((self.states + number).acquire().equals(READING)):
                self.collect(scratch)
            return (self.states + number).acquire().equals(READING)

        wait_while(isa, self.yield_core, is_reading)

    def collect(self, scratch: Pointer) -> None:
        """Notes the reads that have ended. It never sleeps, as another thread may collect what it wants."""
        events = ReadEvent(scratch.view(I64))
        count = self._system_call(self.collect_number, 0, _EVENTS, scratch.address)
        for index in loop(count):
            event = events.at(index)
            is_whole = event.result.equals(self.experts.at(event.number).size)
            (self.states + event.number).release(select(is_whole, ARRIVED, FAILED))
        self.under_way.add_atomically(0 - count)

    def _system_call(self, number: Value, *arguments: Index) -> Value:
        """Returns its count, or 0 if it failed."""
        return emit.maximum(Value(emit.call(self.syscall, I64, number, self.context[0], *arguments, 0)), 0)


class RequestExperts(Kernel):
    """Gives each chosen expert a slot, and sorts them into those that are ready and those that are late."""

    batch = record(Batch)
    choices = record(Choices)
    held = pointer(I8)  # For each of the layer's experts, whether it is to be computed here.
    pool = record(PoolState)
    first = integer()  # The number of the layer's first expert.
    gate_ups = record(Matrix)
    downs = record(Matrix)
    ready = pointer(I8)
    late = pointer(I8)

    def run(self, isa: Isa, task: Value, scratch: Pointer) -> None:
        pool, counts = self.pool, self.pool.counts
        counts.clock, counts.late = counts.clock + 1, 0
        with when(pool.under_way.acquire() > 0):
            pool.collect(scratch)
        for matrix in self.choices.of_batch(self.batch):
            with when(self.held[matrix] > 0):
                pool.needed_at[self.first + matrix] = counts.clock
                pool.choices[self.first + matrix] += 1
        for matrix in loop(self.choices.matrix_count):
            number = self.first + matrix
            self.ready[matrix] = self.late[matrix] = 0
            with when(pool.needed_at[number].equals(counts.clock)):
                with when(pool.offsets[number].equals(ABSENT)):
                    pool.admit(isa, number, scratch)
                expert = pool.experts.at(number)
                self.gate_ups.at(matrix).words[0] = expert.address
                self.downs.at(matrix).words[0] = expert.address + expert.gate_up_size
                is_ready = pool.states[number].equals(READY)
                emit.select_pointer(is_ready, self.ready, self.late)[matrix] = 1
                pool.late[counts.late] = number
                counts.late += select(is_ready, 0, 1)
                counts.uses += 1
        counts.misses += counts.late


class ReadAhead(Kernel):
    """Queues a later layer's likeliest missing experts, until there is one read for each token.

    The reads that are under way count too, as a guess must not hold up a read that is needed.
    """

    batch = record(Batch)
    guesses = record(Choices)
    ranks = integer()
    held = pointer(I8)
    pool = record(PoolState)
    first = integer()

    def run(self, isa: Isa, task: Value, scratch: Pointer) -> None:
        pool, counts, batch = self.pool, self.pool.counts, self.batch
        most = select(pool.context[0] > 0, batch.count - pool.under_way.acquire(), 0)
        for rank in loop(self.ranks):
            for token in loop(batch.first + batch.count, start=batch.first):
                matrix = self.guesses.matrices[token * self.guesses.each + rank]
                number = self.first + matrix
                pool.needed_at[number] = counts.clock
                with when(
                    (self.held[matrix] > 0) & pool.offsets[number].equals(ABSENT) & (counts.queued < most)
                ):
                    pool.admit(isa, number, scratch)


class GateUpAndSubmit(GateUp):
    """Starting the reads takes as long as an expert does. So it is one more task, and the first."""

    pool = record(PoolState)

    def tasks(self, isa: Isa) -> Index:
        return super().tasks(isa) + 1

    def run(self, isa: Isa, task: Value, scratch: Pointer) -> None:
        with when(task.equals(0)):
            self.pool.submit()
        with when(task > 0):
            super().run(isa, task - 1, scratch)


class CheckArrivals(Kernel):
    """A task waits for a late expert, and checks one of its matrices."""

    pool = record(PoolState)

    def tasks(self, isa: Isa) -> Index:
        return 2 * self.pool.counts.late

    def run(self, isa: Isa, task: Value, scratch: Pointer) -> None:
        # The gate and up matrices are the larger, so they all come first.
        pool, is_down = self.pool, task >= self.pool.counts.late
        number = pool.late[task % pool.counts.late]
        expert, state = pool.experts.at(number), pool.states + number
        pool.wait_for(isa, number, scratch)
        with when(state.acquire() <= ARRIVED):
            start = select(is_down, expert.gate_up_size, 0)
            stop = select(is_down, expert.size, expert.gate_up_size)
            checksum = Value(emit.call(pool.checksum, I64, expert.address + start, stop - start))
            with when(checksum.equals(select(is_down, expert.down_checksum, expert.gate_up_checksum))):
                state.add_atomically(-1)


class ReadFailedAgain(Kernel):
    """Python reads what did not arrive whole. If that fails too, the late experts are left out."""

    pool = record(PoolState)
    dispatch = record(Dispatch)

    def run(self, isa: Isa, task: Value, scratch: Pointer) -> None:
        with when(self._count_failed() > 0):
            emit.call(self.pool.read_again, VOID)
            with when(self._count_failed() > 0):  # Python raises the error after the pass.
                self.dispatch.totals[0] = self.dispatch.totals[1] = 0

    def _count_failed(self) -> Value:
        failed = Variable(0)
        for index in loop(self.pool.counts.late):
            state = self.pool.states + self.pool.late[index]
            with when(state[0] > READY):
                state[0] = FAILED
                failed.value += 1
        return failed.value
