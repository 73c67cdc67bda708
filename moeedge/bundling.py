"""What goes into a bundle, for each target and back end."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from pathlib import Path

import msgspec

from moeedge.backends.engines.index import FOLDER, INDEX, Precision, read_index
from moeedge.backends.engines.trt_build import add_engines
from moeedge.backends.engines.trt_library import TensorRt
from moeedge.device import detect
from moeedge.device.target import Target
from moeedge.errors import MoeEdgeError, import_extra
from moeedge.model.text import TOKENIZER
from moeedge.store.folder import SELF_CHECK, Folder
from moeedge.store.output import Output, new_output
from moeedge.store.record import RECORD
from moeedge.store.trace import TRACE, Trace

logger = logging.getLogger(__name__)

# TensorRT needs one engine for each expert. More than this many take too long to build and to load.
MOST_ENGINES = 2048


def default_backends(source: Folder, target: Target) -> list[str]:
    if not target.engines:
        return ["cpu"]
    if source.manifest.kind == "bundle":
        if "cuda" not in _reusable(source, target):
            return ["tensorrt"]
    elif target.engines == "tensorrt":
        # Only the device itself can build these engines, and it can make their graphs from the cuda weights.
        return ["cuda"]
    experts = sum(layer.mlp.experts for layer in source.manifest.spec.layers)
    if experts <= MOST_ENGINES:
        return ["cuda", "tensorrt"]
    logger.warning(
        f"Leaving TensorRT out: it needs an engine for each of {experts:,} experts, which is slow to "
        "build and to load. --backend tensorrt builds them anyway."
    )
    return ["cuda"]


def build(
    source: Folder,
    out: Path,
    target: Target,
    backends: Sequence[str],
    precision: Precision | None = None,
    make_trace: Callable[[], Trace] | None = None,
) -> Folder:
    """Builds a bundle from a quantised model.

    To build engines, the source may also be a bundle that has FP16 graphs or the cuda back end's weights.
    """
    stored = source.manifest
    if stored.kind == "bundle" and not set(backends) <= _reusable(source, target):
        raise MoeEdgeError(f"{source.path} is a bundle. Give the quantised model that it was built from.")
    trt = check_backends(target, backends)
    with new_output(out, "bundle") as output:
        # Each back end has its own copy of the weights, and TensorRT's engines are one more.
        output.require_disk_space(source.size() // max(1, len(stored.backends)) * (len(backends) + bool(trt)))
        for name in (TOKENIZER, SELF_CHECK, *stored.files.keys() & {RECORD, TRACE}):
            output.write(name, source.read(name))
        if make_trace:
            output.write_tensors(TRACE, make_trace()._asdict())
        for backend in backends:
            if backend == "onnxruntime" and "tensorrt" in backends:
                continue  # These two back ends use the same graphs.
            _add_weights(source, output, target, backend, precision or ("fp16" if target.engines else "fp32"))
        if trt:
            add_engines(trt, output.so_far(stored), output)
        usable = tuple(backends)
        if "tensorrt" in usable and "onnxruntime" not in usable:
            usable += ("onnxruntime",)
        output.finish(msgspec.structs.replace(stored, kind="bundle", backends=usable, target=target))
    if "tensorrt" in backends and not trt:
        logger.info(
            f"Engines for '{target.name}' can be built only on that device, so the bundle holds graphs. "
            "Copy it there: the first `moeedge build` or `moeedge run` finishes it, and needs no torch."
        )
    return Folder(out)


def check_backends(target: Target, backends: Sequence[str]) -> TensorRt | None:
    """Refuses back ends that cannot be built. Returns TensorRT if engines can be built on this machine."""
    if not target.engines and {"cuda", "tensorrt"} & set(backends):
        raise MoeEdgeError(
            f"The target '{target.name}' has no GPU for {backends[0]}. Give one, such as --target rtx."
        )
    try:
        return _tensorrt_for(target) if "tensorrt" in backends else None
    except MoeEdgeError as error:
        raise MoeEdgeError(f"{error}\nOr build without TensorRT: --backend cuda") from None


def _reusable(bundle: Folder, target: Target) -> set[str]:
    """Returns the back ends that can be made for this target from the bundle alone."""
    stored = bundle.manifest
    found = set()
    if "cuda" in stored.backends or (INDEX in stored.files and read_index(bundle).precision == "fp16"):
        found |= {"tensorrt", "onnxruntime"}
    if "cuda" in stored.backends and set(target.sm) <= set(stored.target.sm):
        found.add("cuda")
    return found


def _add_weights(source: Folder, output: Output, target: Target, backend: str, precision: Precision) -> None:
    stored = source.manifest
    if backend in stored.backends or (backend == "tensorrt" and INDEX in stored.files):
        for name in stored.files:
            if name.startswith("cuda/" if backend == "cuda" else FOLDER):
                output.write(name, source.read(name))
    elif backend == "cpu":
        from moeedge.backends.cpu.build import build_cpu

        build_cpu(source, output)
    elif backend == "cuda":
        from moeedge.backends.cuda.build import build_cuda

        build_cuda(source, target.sm, output)
    else:
        unpack = stored.kind == "bundle"
        # A bundle is unpacked on its device, so the message names the device's extra and not `convert`.
        import_extra("onnx", (target.engines or "convert") if unpack else "convert", "Exporting to ONNX")
        from moeedge.backends.cuda.unpacking import UnpackedBundle
        from moeedge.backends.engines.export import export_graphs

        export_graphs(UnpackedBundle(source.path) if unpack else source, output, precision)


def _tensorrt_for(target: Target) -> TensorRt | None:
    """Returns None if the target's engines cannot be built on this machine."""
    if target.engines == "tensorrt-rtx":
        return TensorRt(target.engines, target.sm, None)
    gpu = detect.find_gpu()
    return TensorRt("tensorrt", (gpu.sm,), gpu.name) if gpu and gpu.sm in target.sm else None
