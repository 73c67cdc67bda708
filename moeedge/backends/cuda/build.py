"""Adding the GPU back end's plan and kernels to a bundle."""

from __future__ import annotations

from typing import get_args

import msgspec

from moeedge.backends.cuda.head import sampling_programs
from moeedge.backends.cuda.plan import CUBINS, PLAN, Architecture, Cubin, Plan, cubin_file
from moeedge.backends.cuda.recorder import Recorder
from moeedge.backends.cuda.tape import Program, Tape
from moeedge.backends.cuda.workspace import Workspace
from moeedge.errors import MoeEdgeError, import_extra
from moeedge.model.decoder import run_body, run_mtp
from moeedge.progress import progress_bar
from moeedge.store.manifest import Manifest
from moeedge.store.output import Output

_USUAL_MULTIPROCESSORS = 16


def record_plan(manifest: Manifest, multiprocessors: int | None = None) -> Plan:
    """The grids are chosen to fill this many multiprocessors. They also run on any other number."""
    space = Workspace(manifest)
    multiprocessors = multiprocessors or _USUAL_MULTIPROCESSORS
    programs = {}
    for name in get_args(Program):
        tape = Tape(space, name, multiprocessors)
        results = {"head": run_body(Recorder(tape), manifest.spec)}
        programs[name] = tape.take_launches()
        if manifest.spec.mtp:
            results["mtp head"] = run_mtp(Recorder(tape), manifest.spec, results["head"])
            programs[f"mtp {name}"] = tape.take_launches()
        if name != "decode" and any(layer.mlp.router for layer in manifest.spec.layers):
            tape = Tape(space, name, multiprocessors, split=True)
            run_body(Recorder(tape), manifest.spec)
            programs[f"split {name}"] = tape.take_launches()
    tape = Tape(space, "batch", multiprocessors)
    for name, rows in results.items():
        Recorder(tape).logits(rows)
        programs[name] = tape.take_launches()
    return space.plan(programs | sampling_programs(tape))


def launches_per_token(manifest: Manifest) -> tuple[int, int]:
    """Returns the number with every expert on the GPU, and the number with only some."""
    programs = record_plan(manifest).programs
    head = len(programs["head"]) + len(programs["draw"])
    return len(programs["decode"]) + head, len(programs["batch"]) + head


def add_kernels(plan: Plan, sms: tuple[int, ...], output: Output) -> None:
    import_extra("triton", "convert", "Compiling the cuda back end, which takes Linux,")
    from moeedge.backends.cuda.compiler import SMS, assembler_major, compile_kernel

    if unknown := set(sms) - set(SMS):
        raise MoeEdgeError(f"The cuda back end has no kernels for SM {min(unknown)}. Use --backend tensorrt.")
    architectures = {}
    for sm in sms:
        cubins: dict[str, Cubin] = {}
        for key, kernel in progress_bar(plan.kernels.items(), f"Compiling for SM {sm}", unit="kernel"):
            cubins[key], image = compile_kernel(kernel, sm)
            output.write(cubin_file(sm, key), image)
        architectures[sm] = Architecture(assembler_major(sm), cubins)
    output.write(CUBINS, msgspec.json.encode(architectures))
    output.write(PLAN, msgspec.json.encode(plan))
