"""Running a list of kernels on many threads, without returning to Python in between.

The leader deals each kernel's tasks into one run per thread. A thread works through its own run, which
keeps its reads in order, and then takes from the others. So a slow or absent helper holds nobody up.
"""

from __future__ import annotations

from typing import Any

from llvmlite import ir

from moeedge.backends.cpu.emit import (
    ADDRESS,
    F32,
    I64,
    VOID,
    Index,
    Pointer,
    Type,
    Value,
    Variable,
    as_long_as,
    as_value,
    builder,
    constant,
    loop,
    select,
    when,
)
from moeedge.backends.cpu.isa import Isa
from moeedge.backends.cpu.records import Record, integer, pointer, record

# Words from one shared counter to the next: two cache lines, as processors fetch them in pairs.
SPACING = 16

# Steps whose arguments are prefetched. A program ends with this many blank ones.
STEPS_AHEAD = 3

# Some microseconds: longer than most waits when every thread has a core.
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
    # For each thread, a word with its next task in the low half and its end in the high half, and
    # then the address of the step. They share a cache line, as each line passed between cores is slow.
    runs = pointer(I64)
    scratch = pointer(F32)
    scratch_stride = integer()
    yield_core = integer()  # The address of the system's function for that.


def lead(isa: Isa, queue: WorkQueue, program: StepList) -> None:
    leader = constant(0)
    for index in loop(program.length):
        step = program.steps.at(index)
        tasks = Value(_call(step.count_tasks, I64, step.arguments.ir))
        with when(tasks.equals(1)):
            _run_task(queue, leader, step, constant(0))
        with when(tasks > 1):
            _publish(queue, step, tasks)
            _work(queue, leader)
            polls = Variable(0)
            with as_long_as(lambda: _load(queue.unfinished) > 0):
                polls.value += 1
                _wait(isa, queue, polls.value)


def assist(isa: Isa, queue: WorkQueue, thread: Value, patience: Value) -> None:
    """Returns after finding no work this many times in a row."""
    idle = Variable(0)
    with as_long_as(lambda: idle.value < patience):
        idle.value = select(_work(queue, thread) > 0, 0, idle.value + 1)
        _wait(isa, queue, idle.value)


def _wait(isa: Isa, queue: WorkQueue, polls: Value) -> None:
    """With more threads than free cores, the thread that holds up the rest may be waiting for this core."""
    isa.pause()
    with when((polls % _POLLS_BEFORE_YIELD).equals(_POLLS_BEFORE_YIELD - 1)):
        _call(queue.yield_core, VOID)


def _publish(queue: WorkQueue, step: Step, tasks: Value) -> None:
    queue.unfinished[0] = tasks
    for dealt in loop(queue.threads):
        thread = queue.threads - 1 - dealt  # The leader's last, or a helper would start on that.
        start, end = tasks * thread // queue.threads, tasks * (thread + 1) // queue.threads
        run = queue.runs + thread * SPACING
        run[1] = Value(builder().ptrtoint(step.words.ir, I64))
        store = ir.instructions.StoreAtomicInstr(
            builder().block, (end << 32 | start).ir, run.ir, "release", 8
        )
        builder()._insert(store)  # The builder's own method takes only typed pointers.


def _work(queue: WorkQueue, thread: Value) -> Value:
    """Runs tasks until none is left. Their step cannot end before they are reported."""
    finished, step, own = Variable(0), Variable(0), queue.runs + thread * SPACING

    def drain(run: Pointer, is_own: Value) -> None:
        # If a new step is dealt meanwhile, this thread goes back to its own run.
        with as_long_as(lambda: _has_task(_load(run)) & (is_own | _has_task(_load(own)).equals(0))):
            claim = _add(run, 1)
            with when(_has_task(claim)):
                step.value = run[1]
                _run_task(queue, thread, _step_at(step.value), claim & 0xFFFFFFFF)
                finished.value += 1

    for offset in loop(queue.threads):
        drain(queue.runs + (thread + offset) % queue.threads * SPACING, offset.equals(0))
    with when(finished.value > 0):
        _add(queue.unfinished, 0 - finished.value)
        # Weights have pushed everything else out of the caches. A kernel's records end with its own.
        for later in range(1, STEPS_AHEAD + 1):
            (_step_at(step.value).at(later).arguments + -32).prefetch(48)
    return finished.value


def _run_task(queue: WorkQueue, thread: Value, step: Step, task: Value) -> None:
    _call(step.run_task, VOID, step.arguments.ir, task.ir, (queue.scratch + thread * queue.scratch_stride).ir)


def _has_task(run: Value) -> Value:
    return run & 0xFFFFFFFF < run >> 32


def _step_at(address: Value) -> Step:
    return Step(Pointer(builder().inttoptr(address.ir, ADDRESS), I64))


def _call(address: Value, result: Type, *arguments: Any) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder().call(builder().inttoptr(address.ir, signature.as_pointer()), arguments)


def _load(word: Pointer) -> Value:
    return Value(builder().load_atomic(word.ir, "acquire", 8, typ=I64))


def _add(word: Pointer, amount: Index) -> Value:
    """Returns what was there before."""
    return Value(builder().atomic_rmw("add", word.ir, as_value(amount).ir, "acq_rel"))
