"""Turning the tensors of an already quantised matrix into its values."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from moeedge.model.schemes import Scheme

Shapes = Mapping[str, tuple[int, ...]]
ReadPart = Callable[[str], Tensor | None]  # It takes the end of a tensor's name.

# For each method: the ends of the names of a matrix's tensors. The first has the codes.
_PARTS = {
    "gptq": (".qweight", ".scales", ".qzeros", ".g_idx"),
    "awq": (".qweight", ".scales", ".qzeros"),
    "compressed-tensors": (
        ".weight_packed",
        ".weight_scale",
        ".weight_shape",
        ".weight_zero_point",
        ".weight_g_idx",
    ),
    "mxfp4": ("_blocks", "_scales"),
    "fp8": ("", "_scale_inv", "_scale"),
}
_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # For each of eight outputs, its nibble in the word.


class Encoded(NamedTuple):
    name: str  # That of the float tensor that it stands for.
    shape: tuple[int, ...]
    stem: str
    tensors: list[str]


class Decoded(NamedTuple):
    """The values are the codes times the scales. Both have the matrix's shape."""

    codes: Tensor
    scales: Tensor


def find_encoded(scheme: Scheme, shapes: Shapes, is_fp8: Callable[[str], bool]) -> Iterator[Encoded]:
    """A matrix whose tensors do not fit together is not found, and so is later refused as missing."""
    first, *others = _PARTS[scheme.method]
    for tensor, stored in shapes.items():
        stem = tensor.removesuffix(first)
        found = {end: shapes[stem + end] for end in others if stem + end in shapes}
        scales = next(iter(found.values()), None)
        if not tensor.endswith(first) or len(stored) < 2 or scales is None:
            continue
        name, each = f"{stem}.weight", 32 // scheme.bits
        match scheme.method:
            case "gptq":
                shape: tuple[int, ...] = stored[1], stored[0] * each
            case "awq":
                shape = stored[1] * each, stored[0]
            case "compressed-tensors":
                shape = stored[0], stored[1] * each
            case "mxfp4" if len(scales) == 3 and stored == (*scales, 16):
                name, shape = stem, (scales[0], 32 * scales[2], scales[1])
            case "fp8" if is_fp8(tensor):
                name, shape = stem, stored
            case _:
                continue
        yield Encoded(name, shape, stem, [tensor, *(stem + end for end in found)])


def decode(scheme: Scheme, read: ReadPart) -> Decoded:
    """Raises RuntimeError, IndexError or TypeError if the tensors do not fit the scheme."""
    stored, *rest = map(read, _PARTS[scheme.method])
    assert stored is not None
    if scheme.method == "fp8":
        return _from_fp8(scheme, stored, next(each for each in rest if each is not None))
    scales = rest[0]
    if scales is None:
        raise TypeError("it has no scales")
    if scheme.method == "mxfp4":
        return _from_mxfp4(stored.int(), scales.int())
    bits, middle = scheme.bits, 1 << scheme.bits - 1
    if scheme.method == "compressed-tensors":
        _, _, packed_zeros, groups = rest
        codes = _unpack(stored, bits)
        zeros = None if packed_zeros is None else _unpack(packed_zeros.T, bits).T[: len(codes)]
    else:
        _, packed_zeros, groups = [*rest, None][:3]
        if packed_zeros is None:
            raise TypeError("it has no zero points")
        scales = scales.T
        if scheme.method == "awq":
            codes, zeros = (_unpack(each, bits, _AWQ_ORDER).T for each in (stored, packed_zeros))
        else:  # The ones were taken from whole words, so they are given back in the same way.
            ones = sum(1 << place for place in range(0, 32, bits)) * scheme.zeros_less_one
            codes, zeros = _unpack(stored.T, bits), _unpack(packed_zeros + ones, bits).T
    if groups is None:
        groups = torch.arange(codes.shape[1]) // (scheme.group if scheme.group > 0 else codes.shape[1])
    codes = codes.float().sub_(middle if zeros is None else zeros.float().index_select(1, groups))
    return Decoded(codes, scales.float().index_select(1, groups))


def _unpack(words: Tensor, bits: int, order: list[int] | None = None) -> Tensor:
    """Unpacks each row's words, from their low bits on."""
    codes = words.contiguous().view(torch.uint8)
    if bits == 4:
        codes = torch.stack([codes & 15, codes >> 4], -1).flatten(1)
    return codes.unflatten(1, (-1, 8))[:, :, order].flatten(1) if order else codes


def _from_fp8(scheme: Scheme, codes: Tensor, scales: Tensor) -> Decoded:
    """A scale is for a block, a row or the whole matrix."""
    scales = scales.float()
    if scheme.block:
        for axis, size in zip((-2, -1), scheme.block, strict=True):
            scales = scales.index_select(axis, torch.arange(codes.shape[axis]) // size)
    return Decoded(codes.float(), (scales[:, None] if scales.ndim == 1 else scales).expand(codes.shape))


def _from_mxfp4(blocks: Tensor, exponents: Tensor) -> Decoded:
    """A block of 32 inputs shares an exponent. A byte holds two values, low nibble first."""
    sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], device=blocks.device)
    values = torch.cat([sizes, -sizes])[torch.stack([blocks & 15, blocks >> 4], -1).flatten(-2)]
    scales = torch.exp2(exponents - 127.0)[..., None].expand(values.shape)
    return Decoded(values.flatten(-2).mT, scales.flatten(-2).mT)
