"""Reading the weights of format 1, which had one layout for quantised models and one for each back end."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from moeedge.model.names import Weight, bias_of, layer_of
from moeedge.store.folder import Folder
from moeedge.store.layout import Region, WeightEntry, is_matrix, place_in_file, weights_file
from moeedge.store.packing import Bytes, Cursor, ReadStored, input_scale_of, unfolding, unpack_weight
from moeedge.store.planes import PANEL, STEPS, STREAMS, to_planes
from moeedge.store.weights import GROUP, Matrix, Stored, Table, round_up


def weight_reader(folder: Folder) -> ReadStored | None:
    """`folder` has the old files and the new manifest. Returns None if only ONNX graphs hold the weights."""
    files = folder.manifest.files
    if "weights/outer.safetensors" in files:
        return _tensor_reader(folder)
    for backend in ("cpu", "cuda"):
        if weights_file(None, backend) in files:
            return _bundle_reader(folder, backend)
    return None


def place_bundle_file(backend: str, regions: dict[str, Region]) -> dict[str, WeightEntry]:
    old = {name: _old_region(backend, region) for name, region in regions.items()}
    sizes = {name: (region.bits, _size(backend, region)) for name, region in old.items()}
    return place_in_file({name: region.weight for name, region in old.items()}, sizes)


def _tensor_reader(folder: Folder) -> ReadStored:
    tensors_in = lru_cache(maxsize=1)(folder.read_tensors)

    def read(name: str) -> Stored:
        file = weights_file(layer_of(name)).replace(".bin", ".safetensors")
        tensors = tensors_in(file)
        if name in tensors:
            return tensors[name]
        if f"{name}.codes" not in tensors:
            raise folder.damaged(file, f"lacks {name}")
        codes, scales = tensors[f"{name}.codes"], tensors[f"{name}.scales"]
        if (input_scale := tensors.get(f"{name}.input_scale")) is None:
            return Table(codes, scales)
        if (8 if codes.dtype == np.int8 else 4) != folder.manifest.bits(name):
            raise folder.damaged(file, "does not fit the model that the manifest describes")
        if codes.dtype == np.int8:
            return Matrix(8, codes, scales.repeat(codes.shape[1] // GROUP, axis=1), input_scale)
        nibbles = np.stack([codes & 15, codes >> 4], axis=2).reshape(len(codes), -1).view(np.int8)
        return Matrix(4, (nibbles ^ 8) - 8, scales, input_scale)

    return read


def _bundle_reader(folder: Folder, backend: str) -> ReadStored:
    spec = folder.manifest.spec
    unpack = _unpack_cpu if backend == "cpu" else _unpack_cuda

    @lru_cache(maxsize=1)
    def weights_of(layer: int | None) -> dict[str, Stored]:
        regions = folder.manifest.regions(layer)
        entries = place_bundle_file(backend, regions)
        data = np.empty(sum(entry.size for entry in entries.values()), np.uint8)
        folder.read_into(weights_file(layer, backend), data)
        weights: dict[str, Stored] = {}
        for name, region in regions.items():
            weights |= unpack(name, _old_region(backend, region), data[entries[name].offset :])
        return weights

    return unfolding(spec, lambda name: weights_of(layer_of(name))[name])


def _old_region(backend: str, region: Region) -> Region:
    weight = region.weight
    if weight.role == "float" and len(weight.shape) == 2:
        region = region._replace(bits=16)
    if backend == "cpu":
        return region
    if not is_matrix(weight):
        return region._replace(
            rows=weight.shape[0] if len(weight.shape) == 2 else 1, columns=weight.shape[-1]
        )
    rows = round_up(weight.shape[0], 256 if weight.role == "gate_up" else 128)
    return region._replace(rows=rows, columns=round_up(weight.shape[1], 256))


def _size(backend: str, region: Region) -> int:
    if backend == "cuda" and region.weight.role == "table":
        return region.size + 4 * (-region.rows % 16)
    if backend == "cuda" and region.bits == 8:  # Each of the two planes had its own scales.
        return region.size + 2 * region.rows * region.columns // GROUP
    return region.size


def _unpack_cpu(name: str, region: Region, data: Bytes) -> dict[str, Stored]:
    """This layout was today's, except that INT8 codes were whole bytes, with a word for each row."""
    if is_matrix(region.weight) and region.bits == 8:
        data = data[: region.size].copy()
        words = data[4 * region.columns :][: region.rows * region.columns].view(np.uint32)
        blocks = words.reshape(STREAMS, -1, region.columns // GROUP, STEPS // STREAMS, PANEL)
        unsigned = blocks.transpose(1, 4, 2, 3, 0).reshape(region.rows, -1).view(np.uint8)
        words[:] = to_planes((unsigned ^ 128).view(np.int8), 8).reshape(-1)
    return unpack_weight(name, region, data)


def _unpack_cuda(name: str, region: Region, data: Bytes) -> dict[str, Stored]:
    take, weight = Cursor(data).take, region.weight
    if weight.role == "float":
        return {name: take(np.float16 if region.bits == 16 else np.float32, *weight.shape).astype(np.float32)}
    if weight.role == "table":
        scales = take(np.float32, round_up(region.rows, 16))[: region.rows]
        return {name: Table(take(np.int8, *weight.shape), scales)}

    planes, groups = region.bits // 4, -(-weight.shape[1] // GROUP)
    input_scale = input_scale_of(take(np.float32, region.columns)[: weight.shape[1]])
    # Nibble j of a group's word i was input 8j + i. INT8 had a plane of high nibbles, and one of low ones.
    pairs = take(np.uint8, planes, region.rows, region.columns // GROUP, 8, 4).swapaxes(3, 4)
    nibbles = np.stack([pairs & 15, pairs >> 4], axis=4).reshape(planes, region.rows, region.columns)
    unsigned = nibbles[0] if planes == 1 else nibbles[0] << 4 | nibbles[1]
    codes = (unsigned - np.uint8(1 << region.bits - 1)).view(np.int8)[:, : groups * GROUP]
    scales = take(np.float16, planes, region.rows, region.columns // GROUP)[-1, :, :groups]
    matrix = Matrix(region.bits, _unpadded(codes, weight), _unpadded(scales, weight), input_scale)
    if weight.biased:
        return {name: matrix, bias_of(name): _unpadded(take(np.float32, region.rows), weight)}
    return {name: matrix}


def _unpadded(rows: NDArray[Any], weight: Weight) -> NDArray[Any]:
    parts = 2 if weight.role == "gate_up" else 1
    return np.concatenate([part[: weight.shape[0] // parts] for part in np.split(rows, parts)])
