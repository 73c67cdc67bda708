"""Tensors at fixed addresses, and the host's version of the memory that holds them."""

from __future__ import annotations

import ctypes
import math
from functools import lru_cache
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

ALIGNMENT = 256  # What TensorRT asks of every address.


class Tensor(NamedTuple):
    address: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def shaped(self, *shape: int) -> Tensor:
        """The start of this buffer, in another shape."""
        smaller = Tensor(self.address, shape, self.dtype)
        assert smaller.nbytes <= self.nbytes
        return smaller

    def rows(self, count: int, start: int = 0) -> Tensor:
        assert start + count <= self.shape[0]
        return Tensor(
            self.address + start * self.nbytes // self.shape[0], (count, *self.shape[1:]), self.dtype
        )


class Memory(Protocol):
    """Operations take effect in order, but only `wait`, `download` and `free` wait for the earlier ones."""

    def enter(self) -> None:
        """Readies the calling thread to use it."""

    def wait(self) -> None: ...

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Tensor:
        """Filled with zeros."""

    def free(self, tensor: Tensor) -> None: ...

    def upload(self, tensor: Tensor, array: NDArray[Any]) -> Tensor:
        """Into the start of the tensor. Returns that part."""

    def download(self, tensor: Tensor) -> NDArray[Any]: ...

    def copy(self, target: Tensor, source: Tensor) -> None: ...

    def copy_positions(self, target: Tensor, start: int, source: Tensor, count: int) -> None:
        """target[:, start : start + count] = source[:, :count], for [heads, positions, channels]."""


class HostMemory:
    def __init__(self) -> None:
        self._arrays: dict[int, NDArray[np.uint8]] = {}

    def enter(self) -> None:
        pass

    def wait(self) -> None:
        pass

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Tensor:
        array = np.zeros(Tensor(0, shape, dtype).nbytes + ALIGNMENT, np.uint8)
        address = array.ctypes.data + -array.ctypes.data % ALIGNMENT
        self._arrays[address] = array
        return Tensor(address, shape, dtype)

    def free(self, tensor: Tensor) -> None:
        del self._arrays[tensor.address]

    def upload(self, tensor: Tensor, array: NDArray[Any]) -> Tensor:
        part = tensor.shaped(*array.shape)
        host_view(part)[...] = array
        return part

    def download(self, tensor: Tensor) -> NDArray[Any]:
        return host_view(tensor).copy()

    def copy(self, target: Tensor, source: Tensor) -> None:
        host_view(target)[...] = host_view(source)

    def copy_positions(self, target: Tensor, start: int, source: Tensor, count: int) -> None:
        host_view(target)[:, start : start + count] = host_view(source)[:, :count]


@lru_cache(maxsize=1024)  # Decoding asks for the same few, again and again.
def host_view(tensor: Tensor) -> NDArray[Any]:
    data = (ctypes.c_byte * tensor.nbytes).from_address(tensor.address)
    return np.ndarray(tensor.shape, tensor.dtype, memoryview(data))
