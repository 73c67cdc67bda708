"""Adding the GPU back end's plan and kernels to a bundle."""

from __future__ import annotations

import msgspec

from moeedge.backends.cuda.head import sampling_programs
from moeedge.backends.cuda.plan import CUBINS, PLAN, Architecture, Cubin, Plan, cubin_file
from moeedge.backends.cuda.recorder import Recorder
from moeedge.backends.cuda.tape import Tape
from moeedge.backends.cuda.workspace import CHUNK, Workspace
from moeedge.errors import MoeEdgeError, import_extra
from moeedge.model.decoder import run_body
from moeedge.progress import progress_bar
from moeedge.store.manifest import Manifest
from moeedge.store.output import Output
from moeedge.store.sizes import bytes_per_token


def record_plan(manifest: Manifest, sms: tuple[int, ...] = ()) -> Plan:
    space = Workspace(manifest)
    programs = {}
    for name in ("prefill", "decode"):
        tape = Tape(space, decoding=name == "decode", sms=sms)
        residual = run_body(Recorder(tape), manifest.spec)
        programs[name] = tape.take_launches()
    Recorder(tape).logits(residual)
    programs["head"] = tape.take_launches()
    programs |= sampling_programs(tape)
    weight_bytes = bytes_per_token(manifest)
    return Plan(CHUNK, weight_bytes, space.buffers, space.kernels, programs, list(space.routes.items()))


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
