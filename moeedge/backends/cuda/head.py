"""Recording the launches that go from the residual to a token."""

from __future__ import annotations

from moeedge.backends.cuda.plan import Launch
from moeedge.backends.cuda.products import Product, to_all
from moeedge.backends.cuda.state import CLASS_BLOCK, SHIFTS, Bound
from moeedge.backends.cuda.tape import Arguments, Rows, Tape
from moeedge.backends.cuda.workspace import ROW_MULTIPLE
from moeedge.model.spec import FINAL_NORM
from moeedge.store.head import CLASSES, COARSE_HEAD
from moeedge.store.weights import round_up

_LOGIT_BLOCK = 1024  # The logits in a program of `narrow` or `draw`.
_RESCORE_BLOCK = 256  # The logits in a program of `rescore`.


def logits(tape: Tape, x: Rows) -> Rows:
    """Scores the one row of `x` that the state names."""
    assert tape.decoding
    space, vocab = tape.space, tape.space.spec.vocab
    logits = Rows(space.logits, round_up(vocab, ROW_MULTIPLE), vocab)
    Product(x, [COARSE_HEAD], to_all(tape, 1), logits, normalise=True).record(tape)
    tape.launch("shortlist", [CLASSES // CLASS_BLOCK], **_over_logits(tape))
    tape.launch(
        "rescore",
        [-(-vocab // _RESCORE_BLOCK)],
        state=space.state,
        table=space.weight(space.spec.head, "int8"),
        source=x,
        gains=space.weight(FINAL_NORM, "float32"),
        seen=space.seen,
        WIDTH=x.width,
        EPS=tape.eps,
        BLOCK=_RESCORE_BLOCK,
        **_over_logits(tape),
    )
    return logits


def sampling_programs(tape: Tape) -> dict[str, list[Launch]]:
    space = tape.space
    grid = [-(-space.spec.vocab // _LOGIT_BLOCK)]
    common: Arguments = _over_logits(tape) | {"state": space.state, "BLOCK": _LOGIT_BLOCK}
    programs = {}
    for name, bound in (("top-k", Bound.TOP_K), ("top-p", Bound.TOP_P)):
        for shift in SHIFTS:
            tape.launch("narrow", grid, shift=shift, BOUND=bound.value, **common)
        programs[name] = tape.take_launches()
    tape.launch("draw", grid, seen=space.seen, chosen=space.chosen, **common)
    return programs | {"draw": tape.take_launches()}


def _over_logits(tape: Tape) -> Arguments:
    space, vocab = tape.space, tape.space.spec.vocab
    return {
        "logits": space.logits,
        "bounds": space.buffer("bounds", (len(Bound),), "int32"),
        "parts": space.buffer("logit parts", (max(CLASSES, 32 * -(-vocab // _LOGIT_BLOCK)),)),
        "counters": space.counters,
        "VOCAB": vocab,
    }
