"""A folder of safetensors files, read one tensor at a time."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from moeedge.errors import MoeEdgeError
from moeedge.model.decoding import Decoded, Encoded, decode, find_encoded
from moeedge.model.schemes import Scheme
from moeedge.model.tensor_files import ByteSource, LocalFiles, Location, read_header

_FLOATS = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
_DTYPES = _FLOATS | {
    "F8_E4M3": torch.float8_e4m3fn,
    "I64": torch.int64,
    "I32": torch.int32,
    "U8": torch.uint8,
}
# A model that was saved without its head has no "model." before its names.
_BASE_MODEL_PREFIXES = "embed_tokens.", "embedding_norm.", "layers.", "norm."
# Some quantised checkpoints have scales for activations and the KV cache, which moeedge does not use.
_FOR_ACTIVATIONS = ".input_scale", ".input_zero_point", ".activation_scale", ".k_scale", ".v_scale"


class Shards:
    """Every header is checked on opening, so a bad shard is found before any work starts.

    The text model of a multimodal checkpoint gets the names of a text-only one.
    """

    def __init__(
        self,
        paths: Sequence[Path],
        skipped: tuple[str, ...] = (),
        scheme: Scheme | None = None,
        source: ByteSource | None = None,
    ) -> None:
        self._scheme, self._source = scheme, source or LocalFiles()
        self.locations: dict[str, Location] = {}
        for path in paths:
            for key, location in read_header(self._source, path).items():
                if not key.startswith(skipped) and not (scheme and key.endswith(_FOR_ACTIVATIONS)):
                    self._add(key, location)
        self.shapes = {name: each.shape for name, each in self.locations.items()}
        found = (
            find_encoded(scheme, self.shapes, lambda name: self.locations[name].dtype == "F8_E4M3")
            if scheme
            else ()
        )
        self.encoded: dict[str, Encoded] = {each.name: each for each in found}
        for each in self.encoded.values():
            for tensor in each.tensors:
                self.shapes.pop(tensor, None)
                self._check_type(tensor, _DTYPES)
        for name in self.shapes:
            self._check_type(name, _FLOATS)
        self.shapes |= {name: each.shape for name, each in self.encoded.items()}

    def read(self, name: str, index: int | None = None) -> Tensor:
        """Returns a float32 copy of the tensor, or of one slice along its first axis."""
        if name in self.encoded:
            codes, scales = self.decode(name, index)
            return _checked(name, codes * scales)
        return _checked(name, self._read(name, index).float())

    def decode(self, name: str, index: int | None = None) -> Decoded:
        encoded = self.encoded[name]
        assert self._scheme

        def read_part(end: str) -> Tensor | None:
            return self._read(encoded.stem + end, index) if encoded.stem + end in encoded.tensors else None

        try:
            decoded = decode(self._scheme, read_part)
            if {each.shape for each in decoded} != {encoded.shape[index is not None :]}:
                raise TypeError("its tensors differ in shape")
        except (RuntimeError, IndexError, TypeError) as error:
            raise MoeEdgeError(
                f"The tensor {name} does not fit the quantization_config ({error}). "
                "Check that config.json belongs to these weights."
            ) from None
        _checked(name, decoded.scales)
        return decoded

    def _read(self, name: str, index: int | None) -> Tensor:
        path, dtype, shape, start, stop = self.locations[name]
        if index is not None:
            size = (stop - start) // shape[0]
            shape, start, stop = shape[1:], start + index * size, start + (index + 1) * size
        data = self._source.read(path, start, stop)
        if len(data) < stop - start:
            raise MoeEdgeError(f"The shard {path} has been cut short. Download the model again.")
        return torch.from_numpy(data).view(_DTYPES[dtype]).view(shape)

    def _add(self, key: str, location: Location) -> None:
        name = re.sub(r"^(model\.language_model|backbone)\.", "model.", key)
        name = re.sub(r"^model\.embeddings?\.", "model.embed_tokens.", name)
        if name.startswith(_BASE_MODEL_PREFIXES):
            name = f"model.{name}"
        if name in self.locations:
            raise MoeEdgeError(f"The tensor {name} is in two shards. Download the model again.")
        self.locations[name] = location

    def _check_type(self, name: str, known: dict[str, torch.dtype]) -> None:
        if (dtype := self.locations[name].dtype) not in known:
            raise MoeEdgeError(
                f"The tensor {name} is {dtype}, so the checkpoint is already quantised. config.json does not "
                "say how. Use the original BF16, FP16 or FP32 model."
            )


def _checked(name: str, tensor: Tensor) -> Tensor:
    if not tensor.sum().isfinite():
        raise MoeEdgeError(f"The tensor {name} holds NaN or infinite values. Download the model again.")
    return tensor
