"""Recording the launches that go from the residual to a token."""

from __future__ import annotations

from moeedge.backends.cuda.plan import Launch, Per
from moeedge.backends.cuda.products import Bank, project
from moeedge.backends.cuda.state import BLOCK_ROWS, CLASS_BLOCK, MOST_SCORED, SHIFTS, Bound
from moeedge.backends.cuda.tape import Arguments, Rows, Tape
from moeedge.model.names import FINAL_NORM
from moeedge.store.head import CLASSES, COARSE_HEAD, rescored_rows
from moeedge.store.weights import round_up

_LOGIT_BLOCK = 1024  # The logits in a program of `narrow` or `draw`.
_RESCORE_BLOCK = 256  # The logits in a program of `rescore`.
_ROWS = Per(counted="scored")


def logits(tape: Tape, x: Rows) -> Rows:
    """Scores the rows of `x` that the step names."""
    space, vocab = tape.space, tape.space.spec.vocab
    logits = Rows(space.logits, round_up(vocab, BLOCK_ROWS), vocab)
    bank = Bank(tape, "head", [COARSE_HEAD])
    bank.prepare(x, norm=True, rows=_ROWS, SCORED=True)
    project(tape, bank, logits.place, logits.stride, scored=True)
    count = rescored_rows(space.regions[COARSE_HEAD].bits)
    tape.launch("shortlist", [CLASSES // CLASS_BLOCK, _ROWS], COUNT=count, **_over_logits(tape))
    tape.launch(
        "rescore",
        [-(-vocab // _RESCORE_BLOCK), _ROWS],
        table=space.weight(space.spec.head, "int8"),
        source=x,
        gains=space.weight(FINAL_NORM, "float32"),
        seen=space.seen,
        WIDTH=x.width,
        EPS=tape.eps,
        BLOCK=_RESCORE_BLOCK,
        CAP=space.spec.logit_cap and float(space.spec.logit_cap),
        **_over_logits(tape),
    )
    return logits


def sampling_programs(tape: Tape) -> dict[str, list[Launch]]:
    space = tape.space
    grid = -(-space.spec.vocab // _LOGIT_BLOCK), _ROWS
    common: Arguments = _over_logits(tape) | {"BLOCK": _LOGIT_BLOCK}
    programs = {}
    for name, bound in (("top-k", Bound.TOP_K), ("top-p", Bound.TOP_P)):
        for shift in SHIFTS:
            tape.launch("narrow", grid, shift=shift, BOUND=bound.value, **common)
        programs[name] = tape.take_launches()
    tape.launch("draw", grid, seen=space.seen, chosen=space.chosen, **common)
    return programs | {"draw": tape.take_launches()}


def _over_logits(tape: Tape) -> Arguments:
    space, vocab = tape.space, tape.space.spec.vocab
    parts = max(CLASSES, 32 * -(-vocab // _LOGIT_BLOCK))
    return {
        "step": space.step,
        "logits": Rows(space.logits, round_up(vocab, BLOCK_ROWS), vocab),
        "bounds": space.buffer("bounds", (MOST_SCORED, len(Bound)), "int32"),
        "parts": Rows(space.buffer("logit parts", (MOST_SCORED, parts)), parts, parts),
        "counters": space.counters,
        "VOCAB": vocab,
    }
