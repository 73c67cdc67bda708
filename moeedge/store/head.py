"""The two-pass head of a quantised model.

A narrow coarse head scores every token, and the INT8 table then scores a shortlist of the best again.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from moeedge.model.names import Weight
from moeedge.model.spec import Spec
from moeedge.store.weights import pad_to, round_up

COARSE_HEAD = "draft_head"  # The name under which it is stored.
RESCORED_ROWS, CLASSES = 256, 2048


def coarse_head_weight(spec: Spec) -> dict[str, Weight]:
    return {COARSE_HEAD: Weight("output", (spec.vocab, spec.hidden))}


def rescored_rows(coarse_bits: int) -> int:
    """With four times the shortlist, a head of 2 bits is as accurate as one of 3."""
    return 4 * RESCORED_ROWS if coarse_bits == 2 else RESCORED_ROWS


def shortlist(coarse_logits: NDArray[np.float32], count: int) -> NDArray[np.bool_]:
    """Marks the tokens to score again, in each row of logits. Every back end follows this rule.

    A token's class is its id modulo CLASSES, and the threshold is the `count`-th largest of the classes'
    maxima. So the best `count` tokens always pass, not many others do, and no kernel needs a sort.
    """
    rows, vocab = coarse_logits.shape
    padded = pad_to(coarse_logits, rows, round_up(vocab, CLASSES), value=-np.inf)
    maxima = padded.reshape(rows, padded.shape[1] // CLASSES, CLASSES).max(axis=1)
    return np.asarray(coarse_logits >= np.partition(maxima, -count)[:, -count, None])
