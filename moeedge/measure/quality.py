"""How closely a quantised model follows the original."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from msgspec import Struct
from msgspec.structs import replace
from torch import Tensor

from moeedge.backends.reference.operations import Reader, Reference
from moeedge.errors import MoeEdgeError
from moeedge.language_model import Model
from moeedge.model.decoder import run_layer
from moeedge.model.spec import Spec
from moeedge.model.text import encode_start
from moeedge.progress import progress_bar

WINDOW = 512
_SHORTEST = 16
# The original's weights are read once for this many windows.
_WINDOWS_AT_ONCE = 12


class Original(NamedTuple):
    """A checkpoint; or a quantised model, which shows what a back end alone changes."""

    name: str
    spec: Spec
    read: Reader
    rescored_rows: int = 0


class Truth(NamedTuple):
    """What the original makes of the scored part of a window."""

    logits: Tensor
    routes: list[Tensor]


class Quality(Struct):
    backend: str
    windows: int
    scored_tokens: int
    kl: float  # The mean of KL(original, quantised), in nats.
    top1_agreement: float
    routing_agreement: float | None  # The share of the original's expert choices that are kept.
    perplexity: float
    original_perplexity: float


def read_windows(model: Model, text: str, count: int) -> list[list[int]]:
    """Up to `count` whole windows, or one short one if that is all there is."""
    return cut_windows(model, encode_start(model.tokenizer, text, count * min(WINDOW, model.context_length)))


def cut_windows(model: Model, tokens: list[int]) -> list[list[int]]:
    size = min(WINDOW, model.context_length)
    if len(tokens) < _SHORTEST:
        raise MoeEdgeError(
            f"The text holds {len(tokens)} tokens. Give at least {_SHORTEST}, and better 6,144."
        )
    return [tokens[start : start + size] for start in range(0, len(tokens) - size + 1, size)] or [tokens]


def evaluate(model: Model, original: Original, windows: list[list[int]]) -> Quality:
    if replace(original.spec, mtp=None) != replace(model.spec, mtp=None):
        raise MoeEdgeError(f"{original.name} is not the model that was quantised. Name that with --original.")
    return compare(model, windows, run_original(original, windows))


def compare(model: Model, windows: list[list[int]], truths: Iterable[Truth]) -> Quality:
    first = _first_scored(windows)
    scores, kept = [], []
    for window, (true_logits, true_routes) in zip(windows, truths, strict=True):
        scored = model.score(window[:-1], first)
        truth, guess = true_logits.log_softmax(1), torch.from_numpy(scored.logits).log_softmax(1)
        following = torch.tensor(window[first + 1 :])[:, None]
        divergence = (truth.exp() * (truth - guess)).sum(1)
        agrees = truth.argmax(1) == guess.argmax(1)
        losses = (-each.gather(1, following)[:, 0] for each in (guess, truth))
        scores.append(torch.stack([divergence, agrees, *losses], dim=1).double())
        for ours, theirs in zip(scored.routes, true_routes, strict=bool(true_routes)):
            kept.append((ours[:, :, None] == theirs.numpy()[:, None, :]).any(2).mean())
    means = torch.cat(scores).mean(0)
    return Quality(
        backend=model.backend,
        windows=len(windows),
        scored_tokens=sum(map(len, scores)),
        kl=float(means[0]),
        top1_agreement=float(means[1]),
        routing_agreement=float(np.mean(kept)) if kept else None,
        perplexity=float(means[2].exp()),
        original_perplexity=float(means[3].exp()),
    )


def _first_scored(windows: list[list[int]]) -> int:
    """Only the second half of each window is scored, so that every prediction has some context."""
    return len(windows[0]) // 2


def run_original(original: Original, windows: list[list[int]]) -> Iterator[Truth]:
    """Runs the original model, with one layer in memory at a time."""
    spec = original.spec
    first = _first_scored(windows)
    batches = [
        windows[start : start + _WINDOWS_AT_ONCE] for start in range(0, len(windows), _WINDOWS_AT_ONCE)
    ]
    with progress_bar(
        description="Evaluating", total=len(batches) * len(spec.layers), unit="layer"
    ) as progress:
        for batch in batches:
            ops = Reference(spec, original.read, batch)
            residual = ops.embed()
            for index in range(len(spec.layers)):
                residual = run_layer(ops, spec, index, residual)
                progress.update()
            head = Reference(spec, cache(original.read), [], rescored_rows=original.rescored_rows)
            size = len(batch[0])
            for start in range(0, len(residual), size):
                scored = slice(start + first, start + size - 1)
                yield Truth(head.logits(residual[scored]), [experts[scored] for experts in ops.routes])
