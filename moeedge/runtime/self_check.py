"""Proving that a bundle computes on this device what it computed where it was made."""

from __future__ import annotations

import numpy as np

from moeedge.errors import MoeEdgeError
from moeedge.runtime.context import Context
from moeedge.runtime.sampling import Sampler
from moeedge.runtime.settings import Settings
from moeedge.store.folder import SELF_CHECK, Folder

# INT8 inputs move logits by a few hundredths of their spread, and a broken kernel by about all of it.
_TOLERANCE = 0.35


def check_bundle(bundle: Folder, context: Context) -> None:
    """Half of the tokens are read as a prompt and half one by one, as the two take different paths."""
    stored, length = bundle.read_tensors(SELF_CHECK), context.backend.context
    tokens, expected = stored["tokens"][:length].tolist(), stored["logits"][:length]
    if not tokens:  # A generated model, whose logits mean nothing.
        return
    half = -(-len(tokens) // 2)
    prompt = context.score(tokens[:half])[0]
    steps = [context.next_logits(tokens[:end]) for end in range(half + 1, len(tokens) + 1)]
    agrees = (np.vstack([prompt, *steps]) - expected).std(axis=1) <= _TOLERANCE * expected.std(axis=1)
    # A near tie in a router can move one token a long way, so not all of them need agree.
    computes = all(2 * part.sum() >= len(part) for part in (agrees[:half], agrees[half:]))
    drawn = context.next_token(tokens, Sampler(Settings(), tokens, expected.shape[1]))
    last = steps[-1] if steps else prompt[-1]
    if not computes or last[drawn] < last.max() - _TOLERANCE * last.std():
        raise MoeEdgeError(
            f"{bundle.path} failed its self-check: {context.backend.description} gives wrong logits here. "
            "Use another --backend, or for cpu set MOEEDGE_CPU_ISA=portable, and report the fault."
        )
