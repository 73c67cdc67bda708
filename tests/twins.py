"""A plain twin of each instruction in kernels/ptx.py, written from NVIDIA's PTX manual.

A twin takes an array for each input, with a value for each thread, and gives a list of such arrays.
"""

import functools
import re
import time

import numpy as np
from triton.runtime.interpreter import _interpreter as native

_LANE = np.arange(32)
_GROUP, _MEMBER = _LANE[:, None, None] // 4, _LANE[:, None, None] % 4
_REGISTER, _BYTE = np.arange(4)[:, None], np.arange(4)
# For each lane, register and byte, its row and its column in the matrix.
_A = _GROUP + 8 * (_REGISTER % 2), 4 * _MEMBER + 16 * (_REGISTER // 2) + _BYTE
_B = 4 * _MEMBER + 16 * _REGISTER[:2] + _BYTE, _GROUP
_C = (_GROUP + 8 * (_REGISTER // 2))[..., 0], (2 * _MEMBER + _REGISTER % 2)[..., 0]

shared_memory = np.zeros(0, np.int32)
tick_seconds = 2.0


def mma(*registers):
    words = np.stack(registers, 1).reshape(-1, 32, 10)
    a, b = np.empty((len(words), 16, 32), np.float32), np.empty((len(words), 32, 8), np.float32)
    a[:, _A[0], _A[1]] = words[..., :4, None].view(np.uint8)
    b[:, _B[0], _B[1]] = words[..., 4:6, None].view(np.int8)
    sums = (a @ b).astype(np.int32)  # They are under 2 ** 24, so floats hold them exactly.
    return list((sums[:, _C[0], _C[1]] + words[..., 6:]).reshape(-1, 4).T)


def shuffle(x, distance):
    return [x[np.arange(len(x)) ^ distance]]


def lop3(a, b, c, *, table):
    result = np.zeros_like(a)
    for row in range(8):
        if table >> row & 1:
            result |= (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
    return [result]


def unpack_halves(word):
    return list(word[:, None].view(np.float16).astype(np.float32).T)


def _four_words(at):
    assert not (at % 16).any(), "a vector must be aligned"
    return at + np.arange(0, 16, 4, dtype=at.dtype)[:, None]


def load_global(at):
    words = _four_words(at)
    return list(
        native.load(words, np.ones(words.shape, bool), np.zeros(words.shape, np.int32), np.dtype(np.int32))
    )


def store_global(at, *values_and_mask):
    *values, mask = values_and_mask
    native.store(_four_words(at.view(np.uint64)), np.stack(values), np.tile(mask, (4, 1)))
    return [np.zeros(len(at), np.int32)]


def allocate_shared(*, count):
    global shared_memory
    shared_memory = np.full(count, -1, np.int32)  # These bits are NaN.
    return [np.zeros(1, np.int32)]


def load_shared(at):
    return list(shared_memory[_four_words(at) // 4])


def store_shared(at, *values):
    shared_memory[_four_words(at) // 4] = np.stack(values).view(np.int32)
    return [np.zeros(len(at), np.int32)]


def prefetch(at):
    native.load(at, np.ones(len(at), bool), np.zeros(len(at), np.int8), np.dtype(np.int8))
    return [np.zeros(len(at), np.int32)]


def exit_warps(idle):
    """The idle threads go on here, so `store_global` and Triton's own stores must find them masked."""
    assert (idle.reshape(-1, 32) == idle[::32, None]).all() and not idle[0]
    return [np.zeros(len(idle), np.int32)]


def acquire(at):
    time.sleep(0)  # The CPU's worker may need the interpreter's lock to start.
    return [native.load(at, np.ones(len(at), bool), np.zeros(len(at), np.int32), np.dtype(np.int32))]


def release(at, word):
    native.store(at, word, np.ones(len(at), bool))
    return [np.zeros(len(at), np.int32)]


def slow_clock():
    return [np.array([time.monotonic() // tick_seconds], np.int32)]


_TWINS = {
    r"ld\.acquire\.sys\.global\.b32 ": acquire,
    r"st\.release\.sys\.global\.b32 ": release,
    r"mov\.u32 \$0, %clock_hi;": slow_clock,
    r"@\$1 exit;": exit_warps,
    r"mma\.sync\.aligned\.m16n8k32\.row\.col\.s32\.u8\.s8\.s32 ": mma,
    r"shfl\.sync\.bfly\.b32 ": shuffle,
    r"lop3\.b32 .*(?P<table>0x\w\w);": lop3,
    r"\{ \.reg \.b16 .*cvt\.f32\.f16 ": unpack_halves,
    r"ld\.global\S*\.v4\.b32 ": load_global,
    r"@\$6 st\.global\.v4\.b32 ": store_global,
    r"\{ \.shared .*\[(?P<count>\d+)\]": allocate_shared,
    r"ld\.shared\.v4\.b32 ": load_shared,
    r"st\.shared\.v4\.b32 ": store_shared,
    r"prefetch\.global\.L2 ": prefetch,
}


@functools.cache
def find_twin(instruction):
    [(twin, found)] = [
        (twin, found) for name, twin in _TWINS.items() if (found := re.match(name, instruction))
    ]
    return functools.partial(twin, **{name: int(value, 0) for name, value in found.groupdict().items()})
