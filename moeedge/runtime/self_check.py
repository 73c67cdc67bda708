"""Proving that a bundle computes on this device what it computed where it was made."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from moeedge.backends import Backend, Draw, Observer, Routing, Segment, SegmentOutput
from moeedge.backends.state import SequenceState
from moeedge.backends.tracing import Comparison, Floats, Operation, operations
from moeedge.errors import MoeEdgeError
from moeedge.store.folder import SELF_CHECK, Folder
from moeedge.store.trace import TRACE, Trace, trace_shapes

# An error may be this many times what rounding caused in the trace. docs/self-check.md explains.
_MEAN_MARGIN, _WORST_MARGIN = 3.0, 6.0
_INT8_KV_FACTOR = 2.0  # The trace has FP16 attention. In INT8 it about doubles the rounding error.
_FLOOR = 1e-3  # The trace itself is stored in FP16.
_OPENING, _EARLY_STEPS, _LATE_STEPS = 12, 4, 12
_SCORED_ROWS = 4  # Only a chunk's last rows are scored, as no budget allows for the logits of all.
_SAME = 1e-3  # Two ways to launch the same kernels may differ by this share of the logits' spread.
_TOLERANCE_WITHOUT_TRACE = 0.35


class CheckFailed(MoeEdgeError):
    """A back end runs, but gives wrong results."""

    def __init__(self, fault: str, subject: str = "The self-check failed") -> None:
        super().__init__(
            f"{subject}: {fault}. Use another --backend, or for cpu set MOEEDGE_CPU_ISA=portable, "
            "and report the fault with the output of `moeedge verify`."
        )
        self.fault = fault

    def __reduce__(self) -> tuple[Any, ...]:
        return MoeEdgeError, self.args  # For `bench`, whose models run in other processes.


class Check(NamedTuple):
    tokens: int
    closest: float | None = None  # The largest error, as a share of its limit. None without a trace.


def check_bundle(bundle: Folder, backend: Backend) -> Check:
    """Raises CheckFailed, naming the first operation that went wrong."""
    state = backend.new_state()
    try:
        # A wrong kernel may give any values, and so may the rows that are not wanted.
        with np.errstate(all="ignore"):
            if TRACE not in bundle.manifest.files:
                return _check_logits_alone(bundle, backend, state)
            trace = _read_trace(bundle)
            tokens = trace.tokens[: backend.context].tolist()
            closest = _check_operations(backend, state, trace, tokens)
            _check_whole_steps(backend, state, tokens[: _OPENING + _EARLY_STEPS])
            return Check(len(tokens), closest)
    except CheckFailed as error:
        subject = f"{bundle.path} failed its self-check on {backend.description}"
        raise CheckFailed(error.fault, subject) from None
    finally:
        state.release()


def same_logits(first: Floats, second: Floats) -> bool:
    return bool(np.abs(first - second).max() <= _SAME * second.std())


def _read_trace(bundle: Folder) -> Trace:
    """The kernels trust the experts that they are given, so those must exist."""
    spec = bundle.manifest.spec
    trace = Trace(**bundle.read_tensors(TRACE))
    experts = [x.mlp.experts for x in spec.layers if x.mlp.router for _ in range(x.mlp.active)]
    limits = (trace.experts, experts), (trace.tokens, spec.vocab), (trace.top_tokens, spec.vocab)
    fits = [array.shape for array in trace] == trace_shapes(spec, len(trace.tokens)) and all(
        ids.min(initial=0) >= 0 and np.less(ids, np.array(limit)).all() for ids, limit in limits
    )
    if not fits:
        raise bundle.damaged(TRACE, "does not fit the model that the manifest describes")
    return trace


def _segments(state: SequenceState, tokens: list[int], chunk: int, wanted: int) -> Iterator[Segment]:
    """Yields a short prompt, a few single tokens, a long prompt in chunks, and more single tokens."""
    count = len(tokens)
    opening = min(_OPENING, count // 2)
    long_prompt = min(opening + _EARLY_STEPS, count)
    late = max(count - _LATE_STEPS, long_prompt)
    starts = {0, *range(opening, long_prompt), *range(long_prompt, late, chunk), *range(late, count), count}
    for start, stop in pairwise(sorted(starts)):
        yield Segment(state, start, tokens[start:stop], min(wanted, stop - start))


def _check_operations(backend: Backend, state: SequenceState, trace: Trace, tokens: list[int]) -> float:
    listed = list(operations(backend.spec))
    last_layer = len(backend.spec.layers) - 1
    errors: dict[str, list[list[NDArray[Any]]]] = {}
    for segment in _segments(state, tokens, backend.chunk, _SCORED_ROWS):
        comparison = Comparison(backend.spec, trace, segment.position, segment.position + len(segment.tokens))
        comparison.logits(backend.forward([segment], observer=comparison)[0].logits)
        # Prompts and single tokens take different kernels, so the errors of one must not dilute the other's.
        name = "decoding" if len(segment.tokens) == 1 else "reading a prompt"
        phase = errors.setdefault(name, [[] for _ in listed])
        for operation, found, own in zip(listed, comparison.errors, phase, strict=False):
            own.append(found[-segment.wanted :] if operation.layer == last_layer else found)
        if len(comparison.errors) != len(listed):
            raise CheckFailed(f"it ran {len(comparison.errors)} operations, and the model has {len(listed)}")
    rounding = trace.rounding * (_INT8_KV_FACTOR if backend.kv_dtype == "int8" else 1.0)
    return max(
        _judge(operation, phase, np.concatenate(found[number]), *rounding[number])
        for number, operation in enumerate(listed)
        for phase, found in errors.items()
    )


def _judge(operation: Operation, phase: str, errors: NDArray[Any], mean: float, worst: float) -> float:
    """Returns the error as a share of its limit, given the mean and the worst that rounding causes."""
    if not np.isfinite(errors).all():
        raise CheckFailed(
            f"values are not finite after {operation}, while {phase}. If the checkpoint's values are too "
            "large for FP16, only --backend reference can run it"
        )
    worst_limit = _WORST_MARGIN * max(worst, operation.least_error) + _FLOOR
    # Among few tokens, one that is sensitive can raise the mean by itself.
    mean_limit = _MEAN_MARGIN * mean + _FLOOR + worst_limit / len(errors)
    share, error, limit = max(
        (error / limit, error, limit)
        for error, limit in [(errors.max(), worst_limit), (errors.mean(), mean_limit)]
    )
    if share > 1:
        raise CheckFailed(
            f"the first wrong result is from {operation}, while {phase}, with an error of {error:.2g} "
            f"where rounding explains {limit:.2g} at most"
        )
    return float(share)


class _Passive:
    def residual(self, rows: Floats) -> None:
        pass

    def route(self, own: Routing) -> Routing:
        return own


def _check_whole_steps(backend: Backend, state: SequenceState, tokens: list[int]) -> None:
    """An observer makes a back end stop between operations. Real steps do not, and must give the same."""
    segments = list(_segments(state, tokens, backend.chunk, wanted=1))

    def run(observer: Observer | None = None, draw: Draw | None = None) -> list[SegmentOutput]:
        return [backend.forward([each._replace(draw=draw)], observer=observer)[0] for each in segments]

    passes = run(observer=_Passive()), run(), run(draw=Draw())
    for segment, observed, whole, drawn in zip(segments, *passes, strict=True):
        logits = observed.logits[0]
        if not same_logits(whole.logits[0], logits):
            raise CheckFailed(
                f"each operation is right alone, but a whole step at position {segment.position} is wrong"
            )
        if any(token < 0 or logits[token] < logits.max() - _SAME * logits.std() for token in drawn.tokens):
            raise CheckFailed("the logits are right, but sampling does not choose the likeliest token")


def _check_logits_alone(bundle: Folder, backend: Backend, state: SequenceState) -> Check:
    """A bundle with no trace has no routes to force, so a near tie may move a token's logits a long way."""
    stored = bundle.read_tensors(SELF_CHECK)
    tokens = stored["tokens"][: backend.context].tolist()
    agrees: dict[bool, list[bool]] = {}
    for segment in _segments(state, tokens, backend.chunk, len(tokens)):
        logits = backend.forward([segment])[0].logits
        expected = stored["logits"][segment.position : segment.position + len(logits)]
        close = (logits - expected).std(axis=1) <= _TOLERANCE_WITHOUT_TRACE * expected.std(axis=1)
        agrees.setdefault(segment.position == 0, []).extend(close)
    if any(np.mean(each) < 0.5 for each in agrees.values()):
        raise CheckFailed("its logits are wrong or not finite")
    return Check(len(tokens))
