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
    I8,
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
from moeedge.backends.cpu.records import CACHE_LINE, Record, integer, pointer, record

# Words from one shared counter to the next: two cache lines, as processors fetch them in pairs.
SPACING = 16

# Steps whose arguments are prefetched. A program ends with this many blank ones.
STEPS_AHEAD = 3

_LINES_PER_POLL = 16
_MOST_READ_AHEAD = 1 << 18


class Step(Record):
    count_tasks = integer()  # The addresses of a kernel's two functions.
    run_task = integer()
    arguments = pointer(I64)
    upcoming = integer()  # The address of the next weights that every token reads.
    upcoming_bytes = integer()


class Program(Record):
    steps = record(Step)
    length = integer()


class Team(Record):
    threads = integer()
    unfinished = pointer(I64)
    # For each thread, a word with its next task in the low half and its end in the high half, and
    # then the address of the step. They share a cache line, as each line passed between cores is slow.
    runs = pointer(I64)
    scratch = pointer(F32)
    scratch_stride = integer()


class _Worker:
    def __init__(self, isa: Isa, team: Team, thread: Value) -> None:
        self._isa, self._team, self._thread = isa, team, thread
        self._upcoming, self._fetched, self._fetch_end = Variable(0), Variable(0), Variable(0)

    def run_task(self, step: Step, task: Value) -> None:
        scratch = self._team.scratch + self._thread * self._team.scratch_stride
        _call(step.run_task, VOID, step.arguments.ir, task.ir, scratch.ir)

    def work(self) -> Value:
        """Runs tasks until none is left. The step cannot end before they are reported."""
        team, finished, last_step = self._team, Variable(0), Variable(0)
        for offset in loop(team.threads):
            self._drain(offset, finished, last_step)
        with when(finished.value > 0):
            _add(team.unfinished, 0 - finished.value)
            step = Step(_at(last_step.value, I64))
            self._look_ahead(step)
            for later in range(1, STEPS_AHEAD + 1):
                _prefetch_arguments(step.at(later))
        return finished.value

    def wait(self) -> None:
        """Memory would be idle too, so a waiting thread fetches its share of the next weights."""
        with when(self._fetched.value < self._fetch_end.value):
            for line in range(_LINES_PER_POLL):
                (_at(self._fetched.value, I8) + line * CACHE_LINE).prefetch()
            self._fetched.value += _LINES_PER_POLL * CACHE_LINE
        self._isa.pause()

    def _drain(self, offset: Value, finished: Variable, last_step: Variable) -> None:
        own, run = self._run(self._thread), self._run((self._thread + offset) % self._team.threads)
        # If a new step is dealt meanwhile, this thread goes back to its own run.
        with as_long_as(lambda: _has_task(_load(run)) & (offset.equals(0) | _has_task(_load(own)).equals(0))):
            claim = _add(run, 1)
            with when(_has_task(claim)):
                last_step.value = run[1]
                self.run_task(Step(_at(last_step.value, I64)), claim & 0xFFFFFFFF)
                finished.value += 1

    def _look_ahead(self, step: Step) -> None:
        with when(step.upcoming.equals(self._upcoming.value).equals(0)):
            share = step.upcoming_bytes // self._team.threads
            self._upcoming.value, self._fetched.value = step.upcoming, step.upcoming + self._thread * share
            self._fetch_end.value = self._fetched.value + select(
                share < _MOST_READ_AHEAD, share, _MOST_READ_AHEAD
            )

    def _run(self, thread: Value) -> Pointer:
        return self._team.runs + thread * SPACING


def lead(isa: Isa, team: Team, program: Program) -> None:
    worker = _Worker(isa, team, constant(0))
    for index in loop(program.length):
        step = program.steps.at(index)
        tasks = Value(_call(step.count_tasks, I64, step.arguments.ir))
        with when(tasks.equals(1)):
            worker.run_task(step, constant(0))
        with when(tasks > 1):
            _deal(team, step, tasks)
            worker.work()
            with as_long_as(lambda: _load(team.unfinished) > 0):
                worker.wait()


def assist(isa: Isa, team: Team, thread: Value, patience: Value) -> None:
    """Returns after finding no work this many times in a row."""
    worker, idle = _Worker(isa, team, thread), Variable(0)
    with as_long_as(lambda: idle.value < patience):
        idle.value = select(worker.work() > 0, 0, idle.value + 1)
        worker.wait()


def _deal(team: Team, step: Step, tasks: Value) -> None:
    team.unfinished[0] = tasks
    for dealt in loop(team.threads):
        thread = team.threads - 1 - dealt  # The leader's last, or a helper would start on that.
        start, end = tasks * thread // team.threads, tasks * (thread + 1) // team.threads
        run = team.runs + thread * SPACING
        run[1] = Value(builder().ptrtoint(step.words.ir, I64))
        store = ir.instructions.StoreAtomicInstr(
            builder().block, (end << 32 | start).ir, run.ir, "release", 8
        )
        builder()._insert(store)  # The builder's own method takes only typed pointers.


def _prefetch_arguments(step: Step) -> None:
    """They end with the kernel's own record, and the records that it points to lie just before."""
    for line in range(-4, 2):
        (step.arguments.view(I8) + line * CACHE_LINE).prefetch()


def _has_task(run: Value) -> Value:
    return run & 0xFFFFFFFF < run >> 32


def _at(address: Value, element: Type) -> Pointer:
    return Pointer(builder().inttoptr(address.ir, ADDRESS), element)


def _call(address: Value, result: Type, *arguments: Any) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder().call(builder().inttoptr(address.ir, signature.as_pointer()), arguments)


def _load(word: Pointer) -> Value:
    return Value(builder().load_atomic(word.ir, "acquire", 8, typ=I64))


def _add(word: Pointer, amount: Index) -> Value:
    """Returns what was there before."""
    return Value(builder().atomic_rmw("add", word.ir, as_value(amount).ir, "acq_rel"))
