"""Features of the GPU that Triton's language and its interpreter lack.

From SM 90 on, a kernel can start while the previous one still runs. NVIDIA calls this programmatic
dependent launch. On older GPUs, and in the interpreter, waiting and prefetching do nothing.
"""

from typing import Any

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
_MOST_STATIC_FLOATS = tl.constexpr((48 << 10) // 4)  # A kernel can declare 48 KiB of shared memory.
_LINE_BYTES = tl.constexpr(128)  # The size of a line in the L2 cache.
# The compiler passes `_semantic` to a builtin. The interpreter calls plain functions.
_builtin: Any = (lambda function: function) if _INTERPRETED else tl.core.builtin


@_builtin
def _overlaps(_semantic: Any = None) -> tl.constexpr:
    return tl.constexpr(bool(_semantic) and int(_semantic.builder.options.arch.removeprefix("sm")) >= 90)


@triton.jit
def wait_for_previous_kernel() -> None:
    """Before this call, a kernel must not write anything, or read anything that the previous kernel writes.

    The call then lets the next kernel start. So at most two kernels run at once.
    """
    if _overlaps():
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def prefetch(start: tl.tensor, count: tl.tensor) -> None:
    """Asks the L2 cache to fetch `count` values, and does not wait for them."""
    if _overlaps():
        LINE: tl.constexpr = 8 * _LINE_BYTES // start.dtype.element_ty.primitive_bitwidth
        for first in range(0, count, 128 * LINE):
            lines = start + tl.minimum(first + LINE * tl.arange(0, 128), count - 1)
            tl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [lines], tl.int32, False, 1)


@triton.constexpr_function
def _declaration(count: int) -> str:
    return f"{{ .shared .align 16 .f32 staging[{count}]; mov.u32 $0, staging; }}"


@triton.jit
def allocate_shared(COUNT: tl.constexpr, fallback: tl.tensor) -> tl.tensor:
    """Gives the address of COUNT floats in shared memory, or else the pointer `fallback`.

    Many programs may share the fallback, if they all store the same values there.
    """
    if _INTERPRETED or COUNT > _MOST_STATIC_FLOATS:
        return fallback
    else:
        return tl.inline_asm_elementwise(_declaration(COUNT), "=r", [], tl.int32, False, 1)


@triton.jit
def store_shared(start: tl.tensor, at: tl.tensor, x: tl.tensor) -> None:
    if start.dtype.is_ptr():
        tl.store(start + at, x)
    else:
        STORE: tl.constexpr = "st.shared.f32 [$1], $2;"
        tl.inline_asm_elementwise(STORE, "=r,r,f", [start + 4 * at, x], tl.int32, False, 1)


@triton.jit
def load_four_shared(start: tl.tensor, at: tl.tensor, OFFSET: tl.constexpr) -> tl.tuple:
    if start.dtype.is_ptr():
        first = start + at + OFFSET
        a, b, c, d = tl.load(first), tl.load(first + 1), tl.load(first + 2), tl.load(first + 3)
    else:
        LOAD: tl.constexpr = "ld.shared.v4.f32 {$0, $1, $2, $3}, [$4];"
        address = start + 4 * at + 4 * OFFSET
        a, b, c, d = tl.inline_asm_elementwise(LOAD, "=f,=f,=f,=f,r", [address], (tl.float32,) * 4, False, 1)
    return a, b, c, d
