"""What lies outside the layers: the embedding, the head, and the logits that back ends must reproduce."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer
from torch import Tensor

from moeedge.backends.reference.backend import dequantising
from moeedge.backends.reference.operations import Reader, Reference
from moeedge.errors import MoeEdgeError
from moeedge.model.decoder import run_body
from moeedge.model.spec import EMBEDDING, FINAL_NORM
from moeedge.quant.matrices import Job, quantise_matrices, quantise_table
from moeedge.quant.statistics import Moments
from moeedge.quant.team import Team
from moeedge.store.folder import Folder
from moeedge.store.manifest import Manifest
from moeedge.store.sizes import CHECK_TOKENS
from moeedge.store.weights import DRAFT_HEAD, Stored

_CHECK_TEXT = "Rivers run to the sea, and 2 + 2 = 4."


def quantise_outer(manifest: Manifest, read: Reader, residual: Tensor, team: Team) -> dict[str, Stored]:
    spec, seen = manifest.spec, None
    if len(residual):
        seen = Moments.of_many(Reference(spec, read, []).normalise(residual, FINAL_NORM), team)
    outer: dict[str, Stored] = {name: quantise_table(read(name)) for name in {EMBEDDING, spec.head}}
    draft = quantise_matrices([Job(DRAFT_HEAD, read(spec.head), manifest.bits(DRAFT_HEAD), seen)], team)
    return outer | {DRAFT_HEAD: draft[DRAFT_HEAD].matrix, FINAL_NORM: read(FINAL_NORM).numpy(force=True)}


def self_check(stored: Folder, tokenizer: Tokenizer) -> dict[str, NDArray[Any]]:
    spec, read = stored.manifest.spec, dequantising(stored.weight_reader())
    tokens = (tokenizer.encode(_CHECK_TEXT).ids or [0])[: min(CHECK_TOKENS, spec.max_positions)]
    ops = Reference(spec, read, [tokens], two_step_head=True)
    logits = ops.logits(run_body(ops, spec))
    if not logits.isfinite().all():
        raise MoeEdgeError("The model's logits are not finite. Check the checkpoint.")
    return {"tokens": np.array(tokens, np.int32), "logits": logits.numpy()}
