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


class Step(Record):
    count_tasks = integer()  # The addresses of a kernel's two functions.
    run_task = integer()
    arguments = pointer(I64)


class Program(Record):
    steps = record(Step)
    length = integer()


class Team(Record):
    threads = integer()
    current = pointer(I64)  # The address of the step being run.
    unfinished = pointer(I64)
    runs = pointer(I64)  # For each thread, its next task in the low half and its end in the high half.
    scratch = pointer(F32)
    scratch_stride = integer()


def lead(isa: Isa, team: Team, program: Program) -> None:
    for index in loop(program.length):
        step = program.steps.at(index)
        tasks = Value(_call(step.count_tasks, I64, step.arguments.ir))
        with when(tasks.equals(1)):
            _run_task(team, step, constant(0), constant(0))
        with when(tasks > 1):
            team.current[0], team.unfinished[0] = Value(builder().ptrtoint(step.words.ir, I64)), tasks
            for dealt in loop(team.threads):
                thread = team.threads - 1 - dealt
                start, end = tasks * thread // team.threads, tasks * (thread + 1) // team.threads
                builder().atomic_rmw(
                    "xchg", (team.runs + thread * SPACING).ir, (end << 32 | start).ir, "release"
                )
            _work(team, constant(0))
            with as_long_as(lambda: _load(team.unfinished) > 0):
                isa.pause()


def assist(isa: Isa, team: Team, thread: Value, patience: Value) -> None:
    """Returns after finding no work this many times in a row."""
    idle = Variable(0)
    with as_long_as(lambda: idle.value < patience):
        idle.value = select(_work(team, thread) > 0, 0, idle.value + 1)
        isa.pause()


def _work(team: Team, thread: Value) -> Value:
    """Runs tasks until none is left. The step cannot end before they are reported, so it stays current."""
    finished = Variable(0)
    for offset in loop(team.threads):
        run = team.runs + (thread + offset) % team.threads * SPACING
        # Another thread's run may only be raided once this thread's own is known to be over.
        with as_long_as(lambda run=run: _has_task(_load(run)) & (offset.equals(0) | _is_over(team, thread))):  # type: ignore[misc]
            claim = _add(run, 1)
            with when(_has_task(claim)):
                step = Step(Pointer(builder().load(team.current.ir, typ=ADDRESS), I64))
                _run_task(team, step, claim & 0xFFFFFFFF, thread)
                finished.value += 1
    with when(finished.value > 0):
        _add(team.unfinished, 0 - finished.value)
    return finished.value


def _is_over(team: Team, thread: Value) -> Value:
    return _has_task(_load(team.runs + thread * SPACING)).equals(0)


def _has_task(run: Value) -> Value:
    return run & 0xFFFFFFFF < run >> 32


def _run_task(team: Team, step: Step, task: Value, thread: Value) -> None:
    _call(step.run_task, VOID, step.arguments.ir, task.ir, (team.scratch + thread * team.scratch_stride).ir)


def _call(address: Value, result: Type, *arguments: Any) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder().call(builder().inttoptr(address.ir, signature.as_pointer()), arguments)


def _load(word: Pointer) -> Value:
    return Value(builder().load_atomic(word.ir, "acquire", 8, typ=I64))


def _add(word: Pointer, amount: Index) -> Value:
    """Returns what was there before."""
    return Value(builder().atomic_rmw("add", word.ir, as_value(amount).ir, "acq_rel"))
