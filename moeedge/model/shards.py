"""A folder of safetensors files, read one tensor at a time."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import Struct
from safetensors import SafetensorError, safe_open

from moeedge.errors import MoeEdgeError
from moeedge.model.files import read_json

if TYPE_CHECKING:
    from torch import Tensor

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
_FLOATS = ("BF16", "F16", "F32")


class _Index(Struct):
    weight_map: dict[str, str]


class Shards:
    """Every header is checked on opening, so a bad shard is found before any work starts."""

    def __init__(self, folder: Path) -> None:
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._paths: dict[str, Path] = {}
        for name in _shard_names(folder):
            self._read_header(folder / name)

    def read(self, name: str, index: int | None = None) -> Tensor:
        """A float32 copy of the tensor, or of one slice along its first axis."""
        import torch

        # Mapping the file anew each time keeps pages that were read from piling up in memory.
        with safe_open(self._paths[name], "pt") as shard:
            stored: Tensor = shard.get_tensor(name) if index is None else shard.get_slice(name)[index]
            tensor = stored.to(torch.float32, copy=True)
        if not tensor.sum().isfinite():
            raise MoeEdgeError(f"The tensor {name} holds NaN or infinite values. Download the model again.")
        return tensor

    def _read_header(self, path: Path) -> None:
        if not path.is_file():
            raise MoeEdgeError(f"The shard {path} is missing. Download the model again.")
        try:
            with safe_open(path, "np") as shard:
                for name in shard.keys():  # noqa: SIM118 (not a dict)
                    stored = shard.get_slice(name)
                    self._add(name, path, stored.get_dtype(), tuple(stored.get_shape()))
        except SafetensorError as error:
            raise MoeEdgeError(
                f"The shard {path} is truncated or damaged ({error}). Download the model again."
            ) from None

    def _add(self, name: str, path: Path, dtype: str, shape: tuple[int, ...]) -> None:
        if dtype not in _FLOATS:
            raise MoeEdgeError(
                f"The tensor {name} is {dtype}, so the checkpoint is already quantised. "
                "Use the original BF16, FP16 or FP32 model."
            )
        if name in self._paths:
            raise MoeEdgeError(f"The tensor {name} is in two shards. Download the model again.")
        self._paths[name], self.shapes[name] = path, shape


def _shard_names(folder: Path) -> list[str]:
    if (folder / SINGLE).exists():
        return [SINGLE]
    if not (folder / INDEX).exists():
        raise MoeEdgeError(
            f"{folder} has neither {SINGLE} nor {INDEX}. moeedge reads only safetensors: "
            "download those files, or save the model again with transformers."
        )
    names = sorted(set(read_json(folder / INDEX, _Index).weight_map.values()))
    for name in names:
        if Path(name).name != name:
            raise MoeEdgeError(f"{folder / INDEX} names {name!r}, outside its folder. Fix the index.")
    return names
