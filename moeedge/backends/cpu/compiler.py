"""Compiling the kernels for an ISA. Machine code is cached for the user, and never put in a bundle."""

from __future__ import annotations

import contextlib
from functools import cache
from pathlib import Path

import llvmlite
import llvmlite.binding as llvm
import xxhash
from llvmlite import ir

from moeedge.backends.cpu.emit import ADDRESS, F32, I64, VOID, Pointer, Value, as_value, builder, define
from moeedge.backends.cpu.isa import Isa
from moeedge.backends.cpu.kernels import (  # noqa: F401
    attention,
    channels,
    inputs,
    project,
    recurrence,
    route,
    schedule,
    stream,
    tables,
)
from moeedge.backends.cpu.kernels.base import Kernel
from moeedge.store.cache import cache_folder, read_cached, write_cached

_PACKAGE = Path(__file__).parents[2]


def emit_kernels(isa: Isa) -> ir.Module:
    module = ir.Module()
    for kernel in Kernel.all:
        with define(module, f"{kernel.__name__}.tasks", I64, [ADDRESS]) as function:
            builder().ret(as_value(kernel(Pointer(function.args[0], I64)).tasks(isa)).ir)
        with define(module, f"{kernel.__name__}.run", VOID, [ADDRESS, I64, ADDRESS]) as function:
            arguments, task, scratch = function.args
            kernel(Pointer(arguments, I64)).run(isa, Value(task), Pointer(scratch, F32))
    with define(module, "lead", VOID, [ADDRESS, ADDRESS]) as function:
        queue, program = (Pointer(argument, I64) for argument in function.args)
        schedule.lead(isa, schedule.WorkQueue(queue), schedule.StepList(program))
    with define(module, "assist", VOID, [ADDRESS, I64, I64]) as function:
        queue, thread, patience = function.args
        schedule.assist(isa, schedule.WorkQueue(Pointer(queue, I64)), Value(thread), Value(patience))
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
    """Machine code in this process."""

    def __init__(self, isa: Isa, code: bytes) -> None:
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target_machine(isa))
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        self._engine.finalize_object()

    def address(self, function: str) -> int:
        return int(self._engine.get_function_address(function))


def compile_module(isa: Isa, module: ir.Module) -> bytes:
    machine = target_machine(isa)
    return bytes(machine.emit_object(optimise(module, machine)))


@cache
def load_kernels(isa: Isa) -> Library:
    path = cache_folder() / "kernels" / f"{isa.name}-{_fingerprint()}.bin"
    code = read_cached(path)
    if code is None:
        code = compile_module(isa, emit_kernels(isa))
        with contextlib.suppress(OSError):  # Without a cache that can be written, every start compiles.
            write_cached(path, code)
    return Library(isa, code)


def describe_platform() -> str:
    return f"{llvm.get_host_cpu_name()}, kernels {_fingerprint()}"


@cache
def _fingerprint() -> str:
    digest = xxhash.xxh3_64(f"{llvmlite.__version__} {llvm.get_process_triple()} {Kernel.all}".encode())
    for source in ("backends/cpu/**/*.py", "model/spec.py", "store/weights.py"):
        for path in sorted(_PACKAGE.glob(source)):
            digest.update(path.read_bytes())
    return digest.hexdigest()
