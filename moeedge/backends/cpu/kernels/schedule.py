"""Running a list of kernels on many threads, without returning to Python in between.

The main thread divides each kernel's tasks into one range per thread. A thread works through its own range,
which keeps its reads in order, and then steals tasks from the others. So a slow worker delays no other.
"""

from __future__ import annotations

from collections.abc import Callable

from moeedge.backends.cpu import emit
from moeedge.backends.cpu.emit import F32, I64, VOID, Pointer, Value, Variable, builder, loop, when
from moeedge.backends.cpu.isa import Isa
from moeedge.backends.cpu.records import Record, integer, pointer, record

# Shared counters are this many words apart. That is two cache lines, as processors fetch them in pairs.
SPACING = 16
# The arguments of this many steps are prefetched, so a program ends with this many blank steps.
STEPS_AHEAD = 3
# These take a few microseconds, which is longer than most waits when every thread has a core.
_POLLS_BEFORE_YIELD = 256


class Step(Record):
    count_tasks = integer()  # The addresses of a kernel's two functions.
    run_task = integer()
    arguments = pointer(I64)


class StepList(Record):
    steps = record(Step)
    length = integer()


class WorkQueue(Record):
    threads = integer()
    unfinished = pointer(I64)
    # Each thread has two words. The first has its next task in the low half and its range's end in the high
    # half. The second is the step's address. They share a cache line, as passing lines between cores is slow.
    ranges = pointer(I64)
    running = pointer(I64)  # It is 1 while the main thread is in a program.
    scratch = pointer(F32)
    scratch_stride = integer()
    yield_core = integer()  # The address of the system's function that gives up the core.


def run_main(isa: Isa, queue: WorkQueue, program: StepList) -> None:
    main = emit.constant(0)
    queue.running.release(1)
    for index in loop(program.length):
        step = program.steps.at(index)
        tasks = Value(emit.call(step.count_tasks, I64, step.arguments))
        with when(tasks.equals(1)):
            _run_task(queue, main, step, emit.constant(0))
        with when(tasks > 1):
            _publish(queue, step, tasks)
            _work(queue, main)
            wait_while(isa, queue.yield_core, lambda: queue.unfinished.acquire() > 0)
    queue.running.release(0)


def run_worker(isa: Isa, queue: WorkQueue, thread: Value, max_polls: Value) -> None:
    """Returns after finding no work `max_polls` times in a row, but not while a program may have more."""
    idle = Variable(0)
    with emit.while_loop(lambda: (idle.value < max_polls) | (queue.running.acquire() > 0)):
        idle.value = emit.select(_work(queue, thread) > 0, 0, idle.value + 1)
        _pause(isa, queue.yield_core, idle.value)


def wait_while(isa: Isa, yield_core: Value, condition: Callable[[], Value]) -> None:
    polls = Variable(0)
    with emit.while_loop(condition):
        polls.value += 1
        _pause(isa, yield_core, polls.value)


def _pause(isa: Isa, yield_core: Value, polls: Value) -> None:
    """With more threads than free cores, the thread that holds up the rest may be waiting for this core."""
    isa.pause()
    with when((polls % _POLLS_BEFORE_YIELD).equals(_POLLS_BEFORE_YIELD - 1)):
        emit.call(yield_core, VOID)


def _publish(queue: WorkQueue, step: Step, tasks: Value) -> None:
    queue.unfinished[0] = tasks
    for index in loop(queue.threads):
        thread = queue.threads - 1 - index  # The main thread's range is last, or a worker would steal it.
        start, end = tasks * thread // queue.threads, tasks * (thread + 1) // queue.threads
        words = queue.ranges + thread * SPACING
        words[1] = step.words.address
        words.release(end << 32 | start)


def _work(queue: WorkQueue, thread: Value) -> Value:
    """Runs tasks until none is left, and returns their count. A step ends only once all are reported."""
    finished = Variable(0)
    step = Variable(0)
    own = queue.ranges + thread * SPACING

    def drain(words: Pointer, is_own: Value) -> None:
        # If a new step is published meanwhile, this thread goes back to its own range.
        with emit.while_loop(lambda: _has_task(words) & (is_own | _has_task(own).equals(0))):
            claim = words.add_atomically(1)
            with when(_is_task(claim)):
                step.value = words[1]
                _run_task(queue, thread, _step_at(step.value), claim & 0xFFFFFFFF)
                finished.value += 1

    for offset in loop(queue.threads):
        drain(queue.ranges + (thread + offset) % queue.threads * SPACING, offset.equals(0))
    with when(finished.value > 0):
        queue.unfinished.add_atomically(0 - finished.value)
        # The weights have pushed the records out of the caches. A kernel's other records precede its own.
        for later in range(1, STEPS_AHEAD + 1):
            (_step_at(step.value).at(later).arguments + -32).prefetch(48)
    return finished.value


def _run_task(queue: WorkQueue, thread: Value, step: Step, task: Value) -> None:
    emit.call(step.run_task, VOID, step.arguments, task, queue.scratch + thread * queue.scratch_stride)


def _has_task(words: Pointer) -> Value:
    return _is_task(words.acquire())


def _is_task(bounds: Value) -> Value:
    return bounds & 0xFFFFFFFF < bounds >> 32


def _step_at(address: Value) -> Step:
    return Step(Pointer(builder().inttoptr(address.ir, emit.ADDRESS), I64))
