"""A folder of safetensors files, read one tensor at a time."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from moeedge.errors import MoeEdgeError

_FLOATS = ("BF16", "F16", "F32")
# A model that was saved without its head has no "model." before its names.
_BASE_MODEL_PREFIXES = "embed_tokens.", "embedding_norm.", "layers.", "norm."
_BLOCKS, _SCALES = "_blocks", "_scales"


class Shards:
    """Every header is checked on opening, so a bad shard is found before any work starts.

    The text model of a multimodal checkpoint gets the names of a text-only one. MXFP4 is read as floats.
    """

    def __init__(self, paths: Sequence[Path], skipped: tuple[str, ...] = ()) -> None:
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._locations: dict[str, tuple[Path, str]] = {}
        for path in paths:
            self._read_header(path, skipped)
        for name in [name.removesuffix(_BLOCKS) for name in self.shapes if name.endswith(_BLOCKS)]:
            blocks, scales = self.shapes[name + _BLOCKS], self.shapes.get(name + _SCALES, ())
            if len(scales) == 3 and blocks == (*scales, 16) and name not in self.shapes:
                del self.shapes[name + _BLOCKS], self.shapes[name + _SCALES]
                self.shapes[name] = scales[0], 32 * scales[2], scales[1]

    def read(self, name: str, index: int | None = None) -> Tensor:
        """Returns a float32 copy of the tensor, or of one slice along its first axis."""
        if name in self._locations:
            tensor = self._read(name, index, torch.float32)
        else:
            tensor = _from_mxfp4(
                *(self._read(name + part, index, torch.int32) for part in (_BLOCKS, _SCALES))
            )
        if not tensor.sum().isfinite():
            raise MoeEdgeError(f"The tensor {name} holds NaN or infinite values. Download the model again.")
        return tensor

    def _read(self, name: str, index: int | None, dtype: torch.dtype) -> Tensor:
        # Mapping the file anew each time keeps pages that were read from piling up in memory.
        path, key = self._locations[name]
        with safe_open(path, "pt") as shard:
            stored: Tensor = shard.get_tensor(key) if index is None else shard.get_slice(key)[index]
            return stored.to(dtype, copy=True)

    def _read_header(self, path: Path, skipped: tuple[str, ...]) -> None:
        if not path.is_file():
            raise MoeEdgeError(f"The shard {path} is missing. Download the model again.")
        try:
            with safe_open(path, "np") as shard:
                for key in shard.keys():  # noqa: SIM118 (not a dict)
                    if not key.startswith(skipped):
                        stored = shard.get_slice(key)
                        self._add(key, path, stored.get_dtype(), tuple(stored.get_shape()))
        except SafetensorError as error:
            raise MoeEdgeError(
                f"The shard {path} is truncated or damaged ({error}). Download the model again."
            ) from None

    def _add(self, key: str, path: Path, dtype: str, shape: tuple[int, ...]) -> None:
        if dtype not in (("U8",) if key.endswith((_BLOCKS, _SCALES)) else _FLOATS):
            raise MoeEdgeError(
                f"The tensor {key} is {dtype}, so the checkpoint is already quantised. "
                "Use the original BF16, FP16 or FP32 model."
            )
        name = key.replace("model.language_model.", "model.")
        if name.startswith(_BASE_MODEL_PREFIXES):
            name = f"model.{name}"
        if name in self._locations:
            raise MoeEdgeError(f"The tensor {name} is in two shards. Download the model again.")
        self._locations[name] = path, key
        self.shapes[name] = shape


def _from_mxfp4(blocks: Tensor, exponents: Tensor) -> Tensor:
    """Decodes MXFP4. A block of 32 inputs shares an exponent. A byte holds two values, low nibble first."""
    sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], device=blocks.device)
    values = torch.cat([sizes, -sizes])[torch.stack([blocks & 15, blocks >> 4], -1).flatten(-2)]
    return (values * torch.exp2(exponents - 127.0)[..., None]).flatten(-2).mT
