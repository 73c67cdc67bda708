"""Ctrl-C between any two statements of the runtime leaves the model usable, and never gives a wrong token."""

import itertools
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import tiny

import moeedge
from moeedge import MoeEdgeError

PACKAGE = str(Path(moeedge.__file__).parent)
PROMPTS = [tiny.tokens(40), tiny.tokens(40)[:30] + tiny.tokens(9, 1), tiny.tokens(3, 2)]


def interrupt_at(statement, work):
    """Returns whether the work got as far as that statement."""
    counter = itertools.count()

    def trace(frame, event, _):
        if not frame.f_code.co_filename.startswith(PACKAGE):
            return None
        # A `with` line is traced again as its block exits, where Python does not check for signals.
        leaving_with = Path(frame.f_code.co_filename).name == "scheduler.py" and frame.f_lineno in WITH_LINES
        if event == "line" and not leaving_with and next(counter) == statement:
            raise KeyboardInterrupt
        return trace

    sys.settrace(trace)
    try:
        work()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(None)
    return False


WITH_LINES = {
    number
    for number, line in enumerate(Path(PACKAGE, "runtime/scheduler.py").read_text().splitlines(), 1)
    if line.lstrip().startswith("with ")
}


@pytest.mark.parametrize(
    ("family", "backend", "sequences", "stride"),
    [
        ("qwen3_next", "cpu", 2, 1),
        ("granitemoe", "cpu", 2, 3),
        ("qwen3_next", "cpu", None, 7),
        ("lfm2_moe", "onnxruntime", 2, 101),
    ],
)
def test_an_interrupt_at_any_statement(made, family, backend, sequences, stride):
    model = moeedge.load(made("quantised", family), backend, context=64, sequences=sequences)

    def start():
        return [model.generate(prompt, 2, ignore_eos=True) for prompt in PROMPTS]

    def finish(answer):
        list(answer)
        return answer.tokens

    expected, lost = [finish(answer) for answer in start()], 0
    for statement in itertools.count(0, stride):
        model.scheduler.clear_cache()
        answers = start()
        if not interrupt_at(statement, lambda answers=answers: list(map(list, answers))):
            break
        for answer, tokens in zip(answers, expected, strict=True):
            try:
                assert finish(answer) == tokens
            except MoeEdgeError as error:  # Only the answer that was taking a token may be lost.
                assert "interrupt" in str(error)
                lost += 1
        assert sum(answer.error is not None for answer in answers) <= 1
    assert statement > 500 and lost < statement / stride / 3
    with ThreadPoolExecutor(1) as other_thread:  # No lock may have been left held.
        assert other_thread.submit(lambda: list(map(finish, start()))).result(60) == expected
