"""Starting a kernel while the one before it still runs. NVIDIA calls this programmatic dependent launch.

It takes SM 90 or later. Elsewhere, and in the interpreter, these functions do nothing.
"""

from typing import Any

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

# The compiler passes `_semantic` to a builtin. The interpreter calls plain functions.
_builtin: Any = (lambda function: function) if triton.knobs.runtime.interpret else tl.core.builtin


def _overlaps(semantic: Any) -> bool:
    return semantic is not None and int(semantic.builder.options.arch.removeprefix("sm")) >= 90


@_builtin
def wait_for_previous_kernel(_semantic: Any = None) -> None:
    """Until this, a kernel may write nothing, and may read nothing that the previous kernel writes.

    It then lets the next kernel start. So at most two run at once, and all earlier ones have finished.
    """
    if _overlaps(_semantic):
        gdc_wait(_semantic=_semantic)
        gdc_launch_dependents(_semantic=_semantic)


@_builtin
def prefetch(pointers: tl.tensor, _semantic: Any = None) -> None:
    """Asks for these addresses to be brought into the L2 cache, and does not wait."""
    if _overlaps(_semantic):
        instruction = "prefetch.global.L2 [$1]; mov.b32 $0, 0;"
        tl.inline_asm_elementwise(instruction, "=r,l", [pointers], tl.int32, False, 1, _semantic=_semantic)
