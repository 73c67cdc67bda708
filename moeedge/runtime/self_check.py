"""Proving that a bundle computes on this device what it computed where it was made."""

from __future__ import annotations

from moeedge.errors import MoeEdgeError
from moeedge.runtime.context import Context
from moeedge.store.folder import SELF_CHECK, Folder

# INT8 inputs move logits by a few hundredths of their spread, and a broken kernel by about all of it.
_TOLERANCE = 0.35


def check_bundle(bundle: Folder, context: Context) -> None:
    stored, length = bundle.read_tensors(SELF_CHECK), context.backend.context
    expected = stored["logits"][:length]
    errors = (context.score(stored["tokens"][:length].tolist())[0] - expected).std(axis=1)
    # A near tie in a router can move one token a long way, so most of them must agree, and not all.
    if (errors <= _TOLERANCE * expected.std(axis=1)).mean() < 0.5:
        raise MoeEdgeError(
            f"{bundle.path} failed its self-check: {context.backend.description} gives wrong logits here. "
            "Build the bundle again. If that fails too, set MOEEDGE_CPU_ISA=portable and report it."
        )
