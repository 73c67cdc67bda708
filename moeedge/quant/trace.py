"""Recording the trace that every back end must then reproduce."""

from __future__ import annotations

import numpy as np
import torch
from tokenizers import Tokenizer

from moeedge.backends import Observer, Routing
from moeedge.backends.reference.backend import dequantising
from moeedge.backends.reference.operations import Reference
from moeedge.backends.reference.rounding import RoundedReference
from moeedge.backends.tracing import Comparison, Floats, sketch, summarise_logits
from moeedge.errors import MoeEdgeError
from moeedge.model.decoder import run_body
from moeedge.model.text import encode_start
from moeedge.quant.corpus import default_prose
from moeedge.store.folder import Folder
from moeedge.store.trace import TOP_LOGITS, TRACE_TOKENS, Trace


class _Recording:
    """An observer that keeps a sketch of each residual, and each router's choices."""

    def __init__(self, tokens: int) -> None:
        self.sketches: list[Floats] = []
        self.routings = [Routing(np.zeros((tokens, 0), np.int16), np.zeros((tokens, 0), np.float32))]

    def residual(self, rows: Floats) -> None:
        self.sketches.append(sketch(rows))

    def route(self, own: Routing) -> Routing:
        # The pass continues with gates rounded to FP16, because a back end will be given the stored ones.
        self.routings.append(own._replace(gates=own.gates.astype(np.float16).astype(np.float32)))
        return self.routings[-1]


def record_trace(model: Folder, tokenizer: Tokenizer) -> Trace:
    spec = model.manifest.spec
    read = model.weight_reader()
    count = min(TRACE_TOKENS, spec.max_positions)
    tokens = np.resize(encode_start(tokenizer, default_prose(), count) or [0], count).astype(np.int32)

    recording = _Recording(count)
    logits = _run(
        Reference(spec, dequantising(read), [tokens.tolist()], rescored_rows=model.manifest.rescored_rows),
        recording,
    )
    if not np.isfinite(logits).all():
        raise MoeEdgeError("The model's logits are not finite. Check the checkpoint.")
    top_tokens = torch.from_numpy(logits).topk(min(TOP_LOGITS, spec.vocab)).indices.int().numpy()
    experts, gates = map(np.hstack, zip(*recording.routings, strict=True))
    trace = Trace(
        tokens,
        np.array(recording.sketches, np.float16),
        experts.astype(np.int16),
        gates.astype(np.float16),
        top_tokens,
        summarise_logits(logits, top_tokens),
        rounding=np.zeros(0, np.float32),
    )

    comparison = Comparison(spec, trace, 0, count)
    comparison.logits(_run(RoundedReference(spec, read, [tokens.tolist()]), comparison))
    rounding = np.array([(errors.mean(), errors.max()) for errors in comparison.errors], np.float32)
    return trace._replace(rounding=rounding)


def _run(ops: Reference, observer: Observer) -> Floats:
    ops.observer = observer
    with torch.device("cpu"):
        return ops.logits(run_body(ops, ops.spec)).numpy()
