"""Recording the launches that go from the residual to a token."""

from __future__ import annotations

from collections.abc import Sequence

from moeedge.backends.cuda.layout import ROW_MULTIPLE
from moeedge.backends.cuda.plan import Launch
from moeedge.backends.cuda.products import Product, to_all
from moeedge.backends.cuda.state import SHIFTS, SHORTLIST_SHIFTS, Bound
from moeedge.backends.cuda.tape import Arguments, Rows, Tape, span
from moeedge.model.spec import FINAL_NORM
from moeedge.store.head import COARSE_HEAD
from moeedge.store.weights import round_up

_LOGIT_BLOCK, _RESCORE_BLOCK = 1024, 256


def logits(tape: Tape, x: Rows) -> Rows:
    """For the one row that the state names."""
    assert tape.decoding
    space, vocab = tape.space, tape.space.spec.vocab
    logits = Rows(space.logits, round_up(vocab, ROW_MULTIPLE), vocab)
    Product(x, [COARSE_HEAD], to_all(tape, 1), logits, normalise=True).record(tape)
    _narrow(tape, Bound.SHORTLIST, SHORTLIST_SHIFTS)
    programs = -(-vocab // _RESCORE_BLOCK)
    tape.launch(
        "rescore",
        [programs],
        table=space.weight(tape.space.spec.head, "int8"),
        source=x.place,
        gains=space.weight(FINAL_NORM, "float32"),
        seen=space.seen,
        WIDTH=x.width,
        SPAN=span(x.width),
        STRIDE=x.stride,
        EPS=tape.eps,
        BLOCK=_RESCORE_BLOCK,
        PROGRAM_SPAN=span(programs),
        **_over_logits(tape),
    )
    return logits


def sampling_programs(tape: Tape) -> dict[str, list[Launch]]:
    programs = {}
    for name, bound in (("top-k", Bound.TOP_K), ("top-p", Bound.TOP_P)):
        _narrow(tape, bound, SHIFTS)
        programs[name] = tape.take_launches()
    _draw(tape)
    return programs | {"draw": tape.take_launches()}


def _draw(tape: Tape) -> None:
    space, programs = tape.space, -(-tape.space.spec.vocab // _LOGIT_BLOCK)
    shape = {"BLOCK": _LOGIT_BLOCK, "PROGRAM_SPAN": span(programs)}
    tape.launch("draw", [programs], seen=space.seen, chosen=space.chosen, **shape, **_over_logits(tape))


def _narrow(tape: Tape, bound: Bound, shifts: Sequence[int]) -> None:
    programs = -(-tape.space.spec.vocab // _LOGIT_BLOCK)
    for shift in shifts:
        tape.launch(
            "narrow",
            [programs],
            shift=shift,
            BLOCK=_LOGIT_BLOCK,
            BOUND=bound.value,
            **_over_logits(tape),
        )


def _over_logits(tape: Tape) -> Arguments:
    space, vocab = tape.space, tape.space.spec.vocab
    return {
        "state": space.state,
        "logits": space.logits,
        "bounds": space.buffer("bounds", (len(Bound),), "int32"),
        "parts": space.buffer("logit parts", (-(-vocab // _LOGIT_BLOCK), 32)),
        "counters": space.counters,
        "VOCAB": vocab,
    }
