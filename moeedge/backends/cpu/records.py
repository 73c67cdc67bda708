"""Structures that Python fills in and kernels read. Every field is eight bytes."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Generic, TypeAlias, TypeVar

import numpy as np
from numpy.typing import DTypeLike, NDArray

from moeedge.backends.cpu.emit import ADDRESS, CACHE_LINE, F32, I32, I64, Index, Pointer, Type, Value, builder

T = TypeVar("T")
R = TypeVar("R", bound="Record")
Packed: TypeAlias = NDArray[np.int64]
Content: TypeAlias = int | float | NDArray[Any]


class Record:
    fields: ClassVar[tuple[str, ...]] = ()

    def __init__(self, words: Pointer) -> None:
        self.words = words

    def at(self: R, index: Index) -> R:
        """Returns the record at this index, in an array that starts with this record."""
        return type(self)(self.words + index * len(self.fields))

    @classmethod
    def zeros(cls, count: int) -> NDArray[np.void]:
        """Returns an array of these records, whose fields Python can read and write by name."""
        return np.zeros(count, [(name, np.int64) for name in cls.fields])


class Field(Generic[T]):
    def __init__(self, read: Callable[[Pointer], T]) -> None:
        self._read = read

    def __set_name__(self, owner: type[Record], name: str) -> None:
        self._index = len(owner.fields)
        owner.fields = (*owner.fields, name)

    def __get__(self, record: Record, owner: type) -> T:
        return self._read(record.words + self._index)

    def __set__(self: Field[Value], record: Record, value: Index) -> None:
        record.words[self._index] = value


def integer() -> Field[Value]:
    return Field(lambda word: word[0])


def real() -> Field[Value]:
    return Field(lambda word: word[0].to(I32).view(F32))


def pointer(element: Type) -> Field[Pointer]:
    return Field(lambda word: _follow(word, element))


def record(kind: type[R]) -> Field[R]:
    return Field(lambda word: kind(_follow(word, I64)))


def _follow(word: Pointer, element: Type) -> Pointer:
    return Pointer(builder().load(word.ir, typ=ADDRESS), element)


def aligned_zeros(shape: int | tuple[int, ...], dtype: DTypeLike, align: int = CACHE_LINE) -> NDArray[Any]:
    """A large array takes up memory only where it has been touched."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    raw = np.zeros(size + align, np.uint8)
    start = -raw.ctypes.data % align
    return raw[start : start + size].view(dtype).reshape(shape)


class Arena:
    """Packs records, and keeps alive everything that they point to.

    Records lie one after another, in the order that a program reads them, so they can be prefetched.
    """

    _BLOCK_WORDS = 1 << 15

    def __init__(self) -> None:
        self._kept: list[NDArray[Any]] = []
        self._free: Packed = np.empty(0, np.int64)

    def pack(self, kind: type[Record], **contents: Content) -> Packed:
        return self.pack_array(kind, [contents])

    def pack_array(self, kind: type[Record], records: Sequence[Mapping[str, Content]]) -> Packed:
        words = [self._word(each[name]) for each in records for name in kind.fields]
        if len(words) > len(self._free):
            self._free = np.empty(max(len(words), self._BLOCK_WORDS), np.int64)
            self._kept.append(self._free)
        packed, self._free = self._free[: len(words)], self._free[len(words) :]
        packed[:] = words
        return packed

    def _word(self, content: Content) -> int:
        if isinstance(content, np.ndarray):
            self._kept.append(content)
            return content.ctypes.data
        return int(np.float32(content).view(np.int32)) if isinstance(content, float) else content
