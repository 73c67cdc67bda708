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
from moeedge.backends.cuda.state import TILE
from moeedge.errors import MoeEdgeError

SMS = (80, 86, 87, 89, 90, 110, 120)

_TYPES = {
    "float32": "*fp32",
    "float16": "*fp16",
    "int32": "*i32",
    "int64": "*i64",
    "int8": "*i8",
    "scalar": "i32",
}
_MODULES = (
    "attention",
    "channels",
    "inputs",
    "mailbox",
    "products",
    "recurrence",
    "rope",
    "route",
    "sampling",
    "tables",
)
# Registers for each thread. With the first number, three programs of four warps fit on a multiprocessor.
_THREE_PROGRAMS, _MOST_REGISTERS = 168, 255
_PROMPT_KERNELS = "attend_prompt", "solve_chunks", "scan_chunks"
_MOST_SHARED_BYTES = 99 << 10  # This is the limit on SM 86, 89 and 120.


def find_function(kernel: Kernel) -> Any:
    modules = (vars(import_module(f"moeedge.backends.cuda.kernels.{name}")) for name in _MODULES)
    return next(module[kernel.function] for module in modules if kernel.function in module)


def compile_kernel(kernel: Kernel, sm: int) -> tuple[Cubin, bytes]:
    function = find_function(kernel)
    types = dict(kernel.types)
    left_out = {each.name: each.default for each in function.params if each.name not in types}
    constants: dict[str, Any] = left_out | dict(kernel.constants)
    signature = {
        name: "constexpr" if name in constants else _TYPES[types[name]] for name in function.arg_names
    }
    aligned = {
        (at,): [["tt.divisibility", 16]] for at, kind in enumerate(signature.values()) if kind[0] == "*"
    }
    options = {"num_warps": constants.get("WARPS", 4), "num_stages": 2, "enable_fp_fusion": False}
    is_large = constants.get("TOKENS", 0) > TILE or kernel.function in _PROMPT_KERNELS
    for registers in (_THREE_PROGRAMS if is_large else None, _MOST_REGISTERS):
        try:
            source = ASTSource(function, signature, constants, aligned)
            compiled = triton.compile(source, GPUTarget("cuda", sm, 32), options | {"maxnreg": registers})
        except Exception as error:  # Triton's front end, its passes and ptxas each raise their own types.
            raise MoeEdgeError(
                f"Triton could not compile {kernel.function} for SM {sm}: {error}\nUpgrade Triton."
            ) from None
        image, metadata = compiled.asm["cubin"], compiled.metadata
        if not resources(image)["STACK"]:  # Otherwise it has spilled registers to memory.
            break
    if metadata.shared + resources(image)["SHARED"] > _MOST_SHARED_BYTES or metadata.global_scratch_size:
        raise MoeEdgeError(
            f"This model's {kernel.function} kernel is too large for SM {sm}. Use --backend tensorrt."
        )
    if not _one_value_per_thread(compiled.asm["ttgir"], metadata.num_warps):
        raise MoeEdgeError(
            f"Triton {triton.__version__} lays {kernel.function}'s values out in a way that would give wrong "
            "results. Use another version of Triton, and report this."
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


def resources(image: bytes) -> dict[str, int]:
    return {name: int(size) for name, size in re.findall(r"(\w+):(\d+)", inspect_cubin(image, "-res-usage"))}


def assembler_major(sm: int) -> int:
    return int(get_ptxas(sm).version.split(".")[0])


def _one_value_per_thread(ir: str, warps: int) -> bool:
    """Inline PTX works between lanes, so value n of its operands must be in thread n, and in no other."""
    layout = (
        f"#ttg.blocked<{{sizePerThread = [1], threadsPerWarp = [32], warpsPerCTA = [{warps}], order = [0]}}>"
    )
    names = re.findall(rf"(#\w+) = {re.escape(layout)}", ir)
    calls = re.findall(r'elementwise_inline_asm "(?:mma|shfl|\S+ exit|st\.shared).*', ir)
    found = {tensor for call in calls for tensor in re.findall(r"tensor<(\d+)x[^#]*(#\w+)", call)}
    return found <= {(str(32 * warps), name) for name in names}


def _parameter_sizes(image: bytes) -> list[int]:
    found = re.findall(
        r"Ordinal : 0x(\w+)\s+Offset\s+: 0x\w+\s+Size\s+: 0x(\w+)", inspect_cubin(image, "-elf")
    )
    return [size for _, size in sorted({(int(ordinal, 16), int(size, 16)) for ordinal, size in found})]
