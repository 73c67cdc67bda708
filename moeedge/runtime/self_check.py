"""Proving that a bundle computes on this device what it computed where it was made."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from moeedge.backends import Backend, Draw, Drawing, Routing
from moeedge.backends.tracing import Comparison, Floats, Operation, operations
from moeedge.errors import MoeEdgeError
from moeedge.store.folder import SELF_CHECK, Folder
from moeedge.store.trace import TRACE, Trace, trace_shapes

# An error may be this many times what rounding caused in the trace. docs/self-check.md explains.
_MEAN_MARGIN, _WORST_MARGIN = 3.0, 6.0
_FLOOR = 1e-3  # The trace itself is stored in FP16.
_OPENING, _EARLY_STEPS, _LATE_STEPS = 12, 4, 12
_SCORED_ROWS = 4  # At the end of each chunk. More would take memory that no budget allows for.
_SAME = 1e-3  # Of the logits' spread, for two ways to launch the same kernels.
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
    """Raises CheckFailed, naming the first operation that went wrong. It overwrites the back end's cache."""
    try:
        with np.errstate(
            all="ignore"
        ):  # A wrong kernel may give anything, and so may rows that are not wanted.
            if TRACE not in bundle.manifest.files:
                return _check_logits_alone(bundle, backend)
            trace = _read_trace(bundle)
            tokens = trace.tokens[: backend.context].tolist()
            closest = _check_operations(backend, trace, tokens)
            _check_whole_steps(backend, tokens[: _OPENING + _EARLY_STEPS])
            return Check(len(tokens), closest)
    except CheckFailed as error:
        raise CheckFailed(
            error.fault, f"{bundle.path} failed its self-check on {backend.description}"
        ) from None
    finally:
        backend.observer = None


def same_logits(first: Floats, second: Floats) -> bool:
    return bool(np.abs(first - second).max() <= _SAME * second.std())


def _read_trace(bundle: Folder) -> Trace:
    """The kernels trust the experts that they are given, so those must exist."""
    spec, trace = bundle.manifest.spec, Trace(**bundle.read_tensors(TRACE))
    experts = [x.mlp.experts for x in spec.layers if x.mlp.router for _ in range(x.mlp.active)]
    limits = (trace.experts, experts), (trace.tokens, spec.vocab), (trace.top_tokens, spec.vocab)
    fits = [array.shape for array in trace] == trace_shapes(spec, len(trace.tokens)) and all(
        ids.min(initial=0) >= 0 and np.less(ids, np.array(limit)).all() for ids, limit in limits
    )
    if not fits:
        raise bundle.damaged(TRACE, "does not fit the model that the manifest describes")
    return trace


def _segments(count: int, chunk: int) -> Iterator[tuple[int, int]]:
    """A short prompt, a few single tokens, a long prompt in chunks, and more single tokens."""
    opening = min(_OPENING, count // 2)
    long_prompt = min(opening + _EARLY_STEPS, count)
    late = max(count - _LATE_STEPS, long_prompt)
    starts = {0, *range(opening, long_prompt), *range(long_prompt, late, chunk), *range(late, count)}
    return pairwise([*sorted(starts), count])


def _check_operations(backend: Backend, trace: Trace, tokens: list[int]) -> float:
    listed, last_layer = list(operations(backend.spec)), len(backend.spec.layers) - 1
    errors: dict[str, list[list[NDArray[Any]]]] = {}
    for start, stop in _segments(len(tokens), backend.chunk):
        wanted = min(_SCORED_ROWS, stop - start)
        backend.observer = comparison = Comparison(backend.spec, trace, start, stop)
        backend.read(tokens[start:stop], start, wanted)
        comparison.logits(backend.logits())
        # Prompts and single tokens take different kernels, so the errors of one must not dilute the other's.
        phase = errors.setdefault(
            "decoding" if stop - start == 1 else "reading a prompt", [[] for _ in listed]
        )
        for operation, found, own in zip(listed, comparison.errors, phase, strict=False):
            own.append(found[-wanted:] if operation.layer == last_layer else found)
        if len(comparison.errors) != len(listed):
            raise CheckFailed(f"it ran {len(comparison.errors)} operations, and the model has {len(listed)}")
    return max(
        _judge(operation, phase, np.concatenate(found[number]), *trace.rounding[number])
        for number, operation in enumerate(listed)
        for phase, found in errors.items()
    )


def _judge(operation: Operation, phase: str, errors: NDArray[Any], mean: float, worst: float) -> float:
    """The error as a share of its limit, given the mean and the worst that rounding causes."""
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


def _check_whole_steps(backend: Backend, tokens: list[int]) -> None:
    """An observer makes a back end stop between operations. Real steps do not, and must give the same."""
    segments, expected = list(_segments(len(tokens), backend.chunk)), []
    backend.observer = _Passive()
    for start, stop in segments:
        backend.read(tokens[start:stop], start, 1)
        expected.append(backend.logits()[0])
    backend.observer = None
    for (start, stop), logits in zip(segments, expected, strict=True):
        drawn: int | None = int(logits.argmax())
        if isinstance(backend, Drawing):
            drawn = backend.read_and_draw(tokens[start:stop], start, Draw())
        else:
            backend.read(tokens[start:stop], start, 1)
        if not same_logits(backend.logits()[0], logits):
            raise CheckFailed(f"each operation is right alone, but a whole step at position {start} is wrong")
        if drawn is None or logits[drawn] < logits.max() - _SAME * logits.std():
            raise CheckFailed("the logits are right, but sampling does not choose the likeliest token")


def _check_logits_alone(bundle: Folder, backend: Backend) -> Check:
    """All that a bundle with no trace allows. Without its routes, a near tie may move a token a long way."""
    stored = bundle.read_tensors(SELF_CHECK)
    tokens = stored["tokens"][: backend.context].tolist()
    agrees: dict[bool, list[bool]] = {}
    for start, stop in _segments(len(tokens), backend.chunk) if tokens else ():
        backend.read(tokens[start:stop], start, stop - start)
        logits, expected = backend.logits(), stored["logits"][start:stop]
        close = (logits - expected).std(axis=1) <= _TOLERANCE_WITHOUT_TRACE * expected.std(axis=1)
        agrees.setdefault(start == 0, []).extend(close)
    if any(np.mean(each) < 0.5 for each in agrees.values()):
        raise CheckFailed("its logits are wrong or not finite")
    return Check(len(tokens))
