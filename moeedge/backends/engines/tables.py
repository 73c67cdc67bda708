"""The INT8 tables stay on the host, as a token needs only a few of their rows."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from moeedge.backends.engines.index import TABLES
from moeedge.model.spec import EMBEDDING
from moeedge.store.folder import Folder
from moeedge.store.head import shortlist
from moeedge.store.weights import GROUP, Table, from_tensors, pad_to, round_up


class Tables:
    def __init__(self, bundle: Folder) -> None:
        self._spec = bundle.manifest.spec
        tensors = bundle.read_tensors(TABLES)
        embedding, head = from_tensors(tensors, EMBEDDING), from_tensors(tensors, self._spec.head)
        assert isinstance(embedding, Table) and isinstance(head, Table)
        self._embedding, self._head = embedding, head

    def embed(self, tokens: Sequence[int]) -> NDArray[np.float32]:
        scales = self._embedding.scales[tokens, None] * np.float32(self._spec.embedding_scale)
        rows = self._embedding.codes[tokens, :] * scales
        return pad_to(rows, len(tokens), round_up(self._spec.hidden, GROUP))

    def rescore(self, logits: NDArray[np.float32], inputs: NDArray[np.float32]) -> None:
        for row, best, x in zip(logits, shortlist(logits), inputs[:, : self._spec.hidden], strict=True):
            # `@` would start BLAS threads, which spin on the cores that the engine needs.
            products = np.einsum("rh,h->r", self._head.codes[best].astype(np.float32), x)
            row[best] = products * self._head.scales[best]
