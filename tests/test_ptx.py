"""Each PTX instruction, and its twin, against one plain statement of what it does."""

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from triton_language import interpret_programs

from moeedge.backends.cuda.kernels import ptx

THREADS = 64


@triton.jit
def use_each(given, results):
    thread = tl.arange(0, 64)
    ptx.prefetch_line(given + thread)
    a, b = ptx.load_weights(given + 4 * thread), ptx.load_four(given + 256 + 4 * thread)
    c = ptx.load_four_parts(given + 512 + 4 * thread)
    ptx.release_to_host(results + 767, ptx.acquire_from_host(given))
    results += 4 * thread
    ptx.store_four(results, ptx.mma(a, (b[0], b[1]), c), thread >= 0)
    low, high = ptx.unpack_halves(b[2])
    halves = low.to(tl.int32, bitcast=True), high.to(tl.int32, bitcast=True)
    others = ptx.swap_lanes(a[0], 8), ptx.select_bits(0x0F0F0F0F, a[1], a[2])
    ptx.store_four(results + 256, halves + others, thread != 5)
    shared = ptx.allocate_shared(256)
    ptx.store_four_shared(shared + 16 * thread, a)
    tl.debug_barrier()
    ptx.exit_warps(thread >= 32)
    ptx.store_four(results + 512, ptx.load_four_shared(shared + 16 * (63 - thread)), thread < 32)


def places(shape, strides):
    """For each lane and value, its place in a matrix whose columns are in order. CUTLASS gives these."""
    return np.tensordot(strides[::-1], np.indices(shape[::-1]), 1).reshape(-1, 32).T


def product(a, b, c):
    matrices = np.empty(16 * 32, int), np.empty(8 * 32, int)
    matrices[0][places((4, 8, 4, 2, 2), (64, 1, 16, 8, 256))] = a.view(np.uint8)
    matrices[1][places((4, 8, 4, 2), (32, 1, 8, 128))] = b.view(np.int8)[:, :8]
    sums = matrices[1].reshape(32, 8).T @ matrices[0].reshape(32, 16)
    return sums.ravel()[places((4, 8, 2, 2), (32, 1, 16, 8))] + c


@pytest.mark.parametrize("on_gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_each_instruction_does_what_it_says(on_gpu):
    random = np.random.default_rng(0)
    a, b, c = given = random.integers(-(1 << 31), 1 << 31, (3, THREADS, 4), np.int32)
    halves = random.standard_normal((THREADS, 2)).astype(np.float16)
    b[:, 2:3], c[:] = halves.view(np.int32), c >> 2
    tensors = [torch.tensor(each, device="cuda" if on_gpu else "cpu") for each in (given, 0 * given)]
    if on_gpu:
        use_each[(1,)](*tensors, num_warps=2)
    else:
        values = {
            name: (x.data_ptr(), "int32") for name, x in zip(("given", "results"), tensors, strict=True)
        }
        interpret_programs(use_each, values, {}, (1, 1, 1), [(0, 0, 0)])

    expected = np.zeros_like(given)
    expected[0] = np.vstack([product(*warp) for warp in np.split(given, 2, axis=1)])
    expected[1, :, :2] = halves.astype(np.float32).view(np.int32)
    expected[1, :, 2] = a[np.arange(THREADS) ^ 8, 0]
    expected[1, :, 3] = a[:, 1] & 0x0F0F0F0F | a[:, 2] & ~0x0F0F0F0F
    expected[1, 5], expected[2, :32] = 0, a[:31:-1]
    expected[2, -1, -1] = a[0, 0]
    np.testing.assert_array_equal(tensors[1].cpu(), expected)
