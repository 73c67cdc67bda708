"""Compiling the kernels for an ISA. Machine code is cached for the user, and never put in a bundle."""

from __future__ import annotations

import contextlib
import importlib
import pkgutil
from functools import cache
from pathlib import Path

import llvmlite
import llvmlite.binding as llvm
import xxhash
from llvmlite import ir

from moeedge.backends.cpu import kernels
from moeedge.backends.cpu.emit import ADDRESS, F32, I64, VOID, Pointer, Value, as_value, builder, define
from moeedge.backends.cpu.isa import Isa
from moeedge.backends.cpu.kernels import schedule
from moeedge.backends.cpu.kernels.base import Kernel
from moeedge.store.cache import cache_folder, read_cached, write_cached

_PACKAGE = Path(__file__).parents[2]
# The kernels are built from these. They take constants, such as GROUP and CLASSES, from all but the first.
_SOURCES = "backends/cpu/**/*.py", "backends/experts/*.py", "model/*.py", "store/*.py"


def emit_kernels(isa: Isa) -> ir.Module:
    for source in pkgutil.iter_modules(kernels.__path__):  # Importing a kernel adds it to `Kernel.all`.
        importlib.import_module(f"{kernels.__name__}.{source.name}")
    module = ir.Module()
    for kernel in Kernel.all:
        with define(module, f"{kernel.__name__}.tasks", I64, [ADDRESS]) as function:
            builder().ret(as_value(kernel(Pointer(function.args[0], I64)).tasks(isa)).ir)
        with define(module, f"{kernel.__name__}.run", VOID, [ADDRESS, I64, ADDRESS]) as function:
            arguments, task, scratch = function.args
            kernel(Pointer(arguments, I64)).run(isa, Value(task), Pointer(scratch, F32))
    with define(module, "run_main", VOID, [ADDRESS, ADDRESS]) as function:
        queue, program = (Pointer(argument, I64) for argument in function.args)
        schedule.run_main(isa, schedule.WorkQueue(queue), schedule.StepList(program))
    with define(module, "run_worker", VOID, [ADDRESS, I64, I64]) as function:
        queue, thread, max_polls = function.args
        schedule.run_worker(isa, schedule.WorkQueue(Pointer(queue, I64)), Value(thread), Value(max_polls))
    return module


def target_machine(isa: Isa) -> llvm.TargetMachine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.initialize_native_asmparser()
    features = ",".join(f"+{feature}" for feature in isa.features)
    target = llvm.Target.from_triple(llvm.get_process_triple())
    return target.create_target_machine(features=features, opt=2, reloc="pic", codemodel="small", jit=True)


def optimise(module: ir.Module, machine: llvm.TargetMachine) -> llvm.ModuleRef:
    """The kernels are already vectorised and unrolled, so a few tidying passes are enough."""
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    parsed = llvm.parse_assembly(str(module))
    parsed.verify()
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.add_loop_rotate_pass()
    passes.run(parsed, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return parsed


class Library:
    """Machine code that is loaded in this process."""

    def __init__(self, isa: Isa, code: bytes) -> None:
        # llvmlite's memory manager keeps the code near its constants. LLVM's may put them over 2 GiB apart.
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target_machine(isa), use_lmm=True)
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        self._engine.finalize_object()

    def address(self, function: str) -> int:
        return int(self._engine.get_function_address(function))


@cache
def load_kernels(isa: Isa) -> Library:
    path = cache_folder() / "kernels" / f"{isa.name}-{_fingerprint()}.bin"
    code = read_cached(path)
    if code is None:
        machine = target_machine(isa)
        code = bytes(machine.emit_object(optimise(emit_kernels(isa), machine)))
        with contextlib.suppress(OSError):  # Without a cache that can be written, every start compiles.
            write_cached(path, code)
    return Library(isa, code)


def describe_platform() -> str:
    return f"{llvm.get_host_cpu_name()}, kernels {_fingerprint()}"


@cache
def _fingerprint() -> str:
    digest = xxhash.xxh3_64(f"{llvmlite.__version__} {llvm.get_process_triple()}".encode())
    for source in _SOURCES:
        for path in sorted(_PACKAGE.glob(source)):
            digest.update(path.read_bytes())
    return digest.hexdigest()
