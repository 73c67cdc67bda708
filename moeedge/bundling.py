"""What goes into a bundle, for each target and back end."""

from __future__ import annotations

from pathlib import Path

import msgspec

from moeedge.backends.engines.index import FOLDER, INDEX, Precision
from moeedge.device import detect
from moeedge.device.target import Target
from moeedge.errors import MoeEdgeError, import_extra, say
from moeedge.model.text import TOKENIZER
from moeedge.store.folder import SELF_CHECK, Folder
from moeedge.store.output import Output, new_output


def default_backend(target: Target) -> str:
    return "tensorrt" if target.engines else "cpu"


def build(
    source: Folder, out: Path, target: Target, backend: str, precision: Precision | None = None
) -> Folder:
    """From a quantised model, or for the back ends that run graphs, also from a bundle that has them."""
    if source.manifest.kind == "bundle" and (backend == "cpu" or INDEX not in source.manifest.files):
        raise MoeEdgeError(f"{source.path} is a bundle. Give the quantised model that it was built from.")
    backends = ("tensorrt", "onnxruntime") if backend == "tensorrt" else (backend,)
    with new_output(out, "bundle") as output:
        for name in (TOKENIZER, SELF_CHECK):
            output.write(name, source.read(name))
        if backend == "cpu":
            from moeedge.backends.cpu.build import build_cpu

            build_cpu(source, output)
        elif backend == "onnxruntime":
            _add_graphs(source, output, precision or ("fp16" if target.engines else "fp32"))
        else:
            _add_tensorrt(source, output, target)
        output.finish(
            msgspec.structs.replace(source.manifest, kind="bundle", backends=backends, target=target)
        )
    return Folder(out)


def _add_graphs(source: Folder, output: Output, precision: Precision) -> None:
    if source.manifest.kind == "bundle":
        for name in source.manifest.files:
            if name.startswith(FOLDER):
                output.write(name, source.read(name))
        return
    import_extra("onnx", "convert", "Exporting to ONNX")
    from moeedge.backends.engines.export import export_graphs

    export_graphs(source, output, precision)


def _add_tensorrt(source: Folder, output: Output, target: Target) -> None:
    from moeedge.backends.engines.trt_build import add_engines
    from moeedge.backends.engines.trt_library import TensorRt

    if not target.engines:
        raise MoeEdgeError(
            f"The target '{target.name}' has no GPU for TensorRT. Give one, such as --target rtx."
        )
    trt = None
    if target.engines == "tensorrt-rtx":
        trt = TensorRt(target.engines, target.sm, None)
    elif (gpu := detect.find_gpu()) and gpu.sm in target.sm:
        trt = TensorRt(target.engines, (gpu.sm,), gpu.name)
    _add_graphs(source, output, "fp16")
    if trt:
        add_engines(trt, output.so_far(source.manifest), output)
    else:
        say(
            f"Engines for '{target.name}' can be built only on that device, so this holds their graphs. "
            "Copy it there: the first `moeedge build` or `moeedge run` finishes it, and needs no torch."
        )
