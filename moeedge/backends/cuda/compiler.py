"""Compiling kernels for any SM, with no GPU."""

from __future__ import annotations

import re
import subprocess
import tempfile
from importlib import import_module
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import get_ptxas
from triton.compiler import ASTSource

from moeedge.backends.cuda.plan import Cubin, Kernel
from moeedge.errors import MoeEdgeError

SMS = (80, 86, 87, 89, 90, 110, 120)

_TYPES = {"float32": "*fp32", "float16": "*fp16", "int32": "*i32", "int8": "*i8", "scalar": "i32"}
_MODULES = "attention", "channels", "matmul", "matvec", "recurrence", "route", "sampling", "tables"
_MOST_SHARED_BYTES = 99 << 10  # This is the limit on SM 86, 89 and 120.


def find_function(kernel: Kernel) -> Any:
    modules = (vars(import_module(f"moeedge.backends.cuda.kernels.{name}")) for name in _MODULES)
    return next(module[kernel.function] for module in modules if kernel.function in module)


def compile_kernel(kernel: Kernel, sm: int) -> tuple[Cubin, bytes]:
    function = find_function(kernel)
    types, constants = dict(kernel.types), dict(kernel.constants)
    signature = {
        name: "constexpr" if name in constants else _TYPES[types[name]] for name in function.arg_names
    }
    aligned = {
        (at,): [["tt.divisibility", 16]] for at, kind in enumerate(signature.values()) if kind[0] == "*"
    }
    options = {"num_warps": constants.get("WARPS", 4), "num_stages": 2, "enable_fp_fusion": True}
    try:
        compiled = triton.compile(
            ASTSource(function, signature, constants, aligned), GPUTarget("cuda", sm, 32), options
        )
    except Exception as error:  # Triton's front end, its passes and ptxas each raise their own types.
        raise MoeEdgeError(
            f"Triton could not compile {kernel.function} for SM {sm}: {error}\nUpgrade Triton."
        ) from None
    image, metadata = compiled.asm["cubin"], compiled.metadata
    if metadata.shared > _MOST_SHARED_BYTES or metadata.global_scratch_size:
        raise MoeEdgeError(
            f"This model's {kernel.function} kernel is too large for SM {sm}. Use --backend tensorrt."
        )

    names: list[str | None] = [name for name in function.arg_names if name in types]
    sizes = _parameter_sizes(image)
    expected = [4 if types[str(name)] == "scalar" else 8 for name in names]
    # Triton appends pointers to scratch memory, which these kernels do not use.
    assert sizes == expected + [8] * (len(sizes) - len(names)), f"{kernel.function} takes {sizes}"
    parameters = tuple(zip(names + [None] * len(sizes), sizes, strict=False))
    overlaps = "griddepcontrol.wait" in compiled.asm["ptx"]
    return Cubin(metadata.name, 32 * metadata.num_warps, metadata.shared, parameters, overlaps), image


def inspect_cubin(image: bytes, option: str) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(image)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, option, file.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def assembler_major(sm: int) -> int:
    return int(get_ptxas(sm).version.split(".")[0])


def _parameter_sizes(image: bytes) -> list[int]:
    found = re.findall(
        r"Ordinal : 0x(\w+)\s+Offset\s+: 0x\w+\s+Size\s+: 0x(\w+)", inspect_cubin(image, "-elf")
    )
    return [size for _, size in sorted({(int(ordinal, 16), int(size, 16)) for ordinal, size in found})]
