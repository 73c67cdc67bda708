"""Overlapping one kernel with the next.

From SM 90 on, a kernel can start while the previous one still runs. NVIDIA calls this programmatic
dependent launch. On older GPUs, and in the interpreter, waiting does nothing.
"""

from typing import Any

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from moeedge.backends.cuda.kernels.ptx import prefetch_line

_LINE_BYTES = tl.constexpr(128)  # The size of a line in the L2 cache.
# The compiler passes `_semantic` to a builtin. The interpreter calls plain functions.
_builtin: Any = (lambda function: function) if triton.knobs.runtime.interpret else tl.core.builtin


@_builtin
def overlaps(_semantic: Any = None) -> tl.constexpr:
    return tl.constexpr(bool(_semantic) and int(_semantic.builder.options.arch.removeprefix("sm")) >= 90)


@triton.jit
def wait_for_previous_kernel() -> None:
    """Before this call, a kernel must not write anything, or read anything that the previous kernel writes.

    The call then lets the next kernel start. So at most two kernels run at once.
    """
    if overlaps():
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def prefetch(start: tl.tensor, count: tl.tensor) -> None:
    """Asks the L2 cache to fetch up to 16 KiB of `count` values, and does not wait for them."""
    LINE: tl.constexpr = 8 * _LINE_BYTES // start.dtype.element_ty.primitive_bitwidth
    prefetch_line(start + tl.minimum(LINE * tl.arange(0, 128), count - 1))
