"""The INT8 tables stay on the host, as a token needs only a few of their rows."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from moeedge.backends.engines.index import TABLES
from moeedge.model.names import EMBEDDING
from moeedge.model.spec import Spec
from moeedge.store.folder import Folder
from moeedge.store.head import shortlist
from moeedge.store.output import Output
from moeedge.store.packing import ReadStored
from moeedge.store.weights import GROUP, Table, pad_to, round_up


def write_tables(spec: Spec, read: ReadStored, output: Output) -> None:
    tensors = {
        f"{name}.{part}": np.ascontiguousarray(array)
        for name in {EMBEDDING, spec.head}
        for part, array in vars(read(name)).items()
    }
    output.write_tensors(TABLES, tensors)


class Tables:
    def __init__(self, bundle: Folder) -> None:
        self._spec = bundle.manifest.spec
        self.rescored_rows = bundle.manifest.rescored_rows
        tensors = bundle.read_tensors(TABLES)
        self._embedding, self._head = (
            Table(tensors[f"{name}.codes"], tensors[f"{name}.scales"])
            for name in (EMBEDDING, self._spec.head)
        )

    def embed(self, tokens: Sequence[int]) -> NDArray[np.float32]:
        scales = self._embedding.scales[tokens, None] * np.float32(self._spec.embedding_scale)
        rows = self._embedding.codes[tokens, :] * scales
        return pad_to(rows, len(tokens), round_up(self._spec.hidden, GROUP))

    def rescore(self, logits: NDArray[np.float32], inputs: NDArray[np.float32]) -> None:
        for row, best, x in zip(
            logits, shortlist(logits, self.rescored_rows), inputs[:, : self._spec.hidden], strict=True
        ):
            # `@` would start BLAS threads, which spin on the cores that the engine needs.
            products = np.einsum("rh,h->r", self._head.codes[best].astype(np.float32), x)
            row[best] = products * self._head.scales[best]
        if cap := self._spec.logit_cap:
            np.multiply(np.tanh(logits / cap), cap, out=logits)
