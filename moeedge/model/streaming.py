"""Reading a checkpoint's tensors from Hugging Face a layer at a time, without keeping its shards."""

from __future__ import annotations

import bisect
import re
import tempfile
import threading
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from moeedge.model import hub
from moeedge.model.layout import Remote
from moeedge.model.tensor_files import Location

_REQUEST_BYTES, _CONNECTIONS = 32 << 20, 4
_LAYER = re.compile(r"(?<!mtp\.)layers\.(\d+)\.")


class _Piece(NamedTuple):
    path: Path
    start: int
    stop: int
    layer: int | None


def _stored_layer(tensor: str) -> str | None:
    return found[0] if (found := _LAYER.search(tensor)) else None


class HubFiles:
    """It holds the layer in use and the next, and whatever belongs to no layer, in temporary files."""

    def __init__(self, remote: Remote) -> None:
        self._remote = remote
        self._pieces: list[_Piece] = []
        self._fetched: dict[_Piece, Future[IO[bytes]]] = {}
        self._layer: int | None = None
        self._lock = threading.Lock()
        self._connections = ThreadPoolExecutor(_CONNECTIONS, "moeedge-download")

    def size(self, path: Path) -> int:
        return hub.file_size(self._remote.name, path.name, self._remote.revision)

    def plan(self, tensors: Mapping[str, Location], used: Sequence[Iterable[str]]) -> None:
        """Joins a layer's neighbouring tensors, so that it takes few requests.

        `used` names some tensors of each layer, as a checkpoint may number its mixers and MLPs apart.
        """
        layers = {_stored_layer(name): layer for layer, names in enumerate(used) for name in names}
        runs: list[_Piece] = []
        for name, (path, _, _, start, stop) in sorted(tensors.items(), key=lambda x: (x[1].path, x[1].start)):
            layer = layers.get(_stored_layer(name))
            if runs and (runs[-1].path, runs[-1].stop, runs[-1].layer) == (path, start, layer):
                start = runs.pop().start
            runs.append(_Piece(path, start, stop, layer))
        self._layers = defaultdict(list)
        for run in runs:
            for start in range(run.start, run.stop, _REQUEST_BYTES):
                self._pieces.append(run._replace(start=start, stop=min(start + _REQUEST_BYTES, run.stop)))
                self._layers[run.layer].append(self._pieces[-1])

    def read(self, path: Path, start: int, stop: int) -> NDArray[np.uint8]:
        if not self._pieces:  # This is a header.
            return np.frombuffer(self._download(path, start, stop), np.uint8)
        data, at = np.empty(stop - start, np.uint8), start
        with self._lock:
            while at < stop:
                piece = self._pieces[bisect.bisect_right(self._pieces, (path, at), key=lambda x: x[:2]) - 1]
                self._move_to(piece.layer)
                file = self._start(piece).result()
                file.seek(at - piece.start)
                count = min(stop, piece.stop) - at
                data[at - start :][:count] = np.frombuffer(file.read(count), np.uint8)
                at += count
        return data

    def close(self) -> None:
        self._connections.shutdown(cancel_futures=True)
        for piece in list(self._fetched):
            self._drop(piece)

    def _move_to(self, layer: int | None) -> None:
        if layer is None or layer == self._layer:
            return
        self._layer = layer
        for piece in [each for each in self._fetched if each.layer not in (None, layer, layer + 1)]:
            self._drop(piece)
        for piece in [*self._layers[layer], *self._layers[layer + 1]]:
            self._start(piece)

    def _start(self, piece: _Piece) -> Future[IO[bytes]]:
        if piece not in self._fetched:
            self._fetched[piece] = self._connections.submit(self._fetch, piece)
        return self._fetched[piece]

    def _drop(self, piece: _Piece) -> None:
        future = self._fetched.pop(piece)
        if not future.cancel() and not future.exception():
            future.result().close()

    def _fetch(self, piece: _Piece) -> IO[bytes]:
        data = self._download(*piece[:3])
        # The system's temporary folder is often in memory, so this uses the one that downloads go to.
        file = tempfile.TemporaryFile(dir=piece.path.parent)  # noqa: SIM115 (`_drop` closes it.)
        file.write(data)
        return file

    def _download(self, path: Path, start: int, stop: int) -> bytes:
        return hub.read_range(self._remote.name, path.name, self._remote.revision, start, stop)
