"""What goes into a bundle, for each target and back end."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from pathlib import Path

import msgspec

from moeedge.backends.cuda.plan import PLAN, VERSION, Plan
from moeedge.backends.engines.index import FOLDER, INDEX, Precision, read_index
from moeedge.backends.engines.trt_build import add_engines
from moeedge.backends.engines.trt_library import TensorRt
from moeedge.device import detect
from moeedge.device.target import Target
from moeedge.errors import MoeEdgeError, import_extra
from moeedge.model.text import TOKENIZER
from moeedge.progress import progress_bar
from moeedge.store.folder import SELF_CHECK, Folder
from moeedge.store.layout import WEIGHTS, file_layers
from moeedge.store.output import Output, new_output
from moeedge.store.record import RECORD
from moeedge.store.trace import TRACE, Trace
from moeedge.store.weights import round_up

logger = logging.getLogger(__name__)

# TensorRT needs one engine for each expert. More than this many take too long to build and to load.
MOST_ENGINES = 2048


def default_backends(source: Folder, target: Target) -> list[str]:
    if not target.engines:
        return ["cpu"]
    if "cuda" not in source.manifest.backends and (
        _has_graphs(source, "fp16") or not source.manifest.has_weights
    ):
        return ["tensorrt"]
    if target.engines == "tensorrt" and not _is_for(source, target):
        # Only the device itself can build these engines, and it can make their graphs from the weights.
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
    """Builds a bundle from a quantised model, or from another bundle. Shared files are linked."""
    stored = source.manifest
    precision = precision or ("fp16" if target.engines else "fp32")
    trt = check_backends(target, backends)
    with new_output(out, "bundle") as output:
        _add_weights(source, output)
        for name in stored.files.keys() & {RECORD, SELF_CHECK, TOKENIZER, TRACE}:
            output.link(source, name)
        if make_trace:
            output.write_tensors(TRACE, make_trace()._asdict())
        if "cpu" in backends:
            _prepare_cpu(source)
        if "cuda" in backends:
            _add_cuda(source, output, target)
        if {"onnxruntime", "tensorrt"} & set(backends):  # These two back ends use the same graphs.
            # The graphs hold a copy of the weights, and TensorRT's engines hold one more.
            output.require_disk_space(_weights_size(source) + _graphs_size(source) * (1 + bool(trt)))
            _add_graphs(source, output, target, precision)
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


def _is_for(source: Folder, target: Target) -> bool:
    """Whether the source already has the cuda back end's kernels for this target."""
    return "cuda" in source.manifest.backends and set(target.sm) <= set(source.manifest.target.sm)


def _can_be_faster(source: Folder, target: Target) -> bool:
    """Whether the source's kernels are of an older version, or have their grids chosen for another GPU."""
    plan = msgspec.json.decode(source.read(PLAN), type=Plan)
    return plan.version < VERSION or source.manifest.target.multiprocessors != target.multiprocessors


def _has_graphs(source: Folder, precision: Precision) -> bool:
    return INDEX in source.manifest.files and read_index(source).precision == precision


def _weights_size(source: Folder) -> int:
    return sum(entry.size for entry in source.manifest.weights.values())


def _graphs_size(source: Folder) -> int:
    """In a graph, a matrix is one INT4 product or two."""
    regions = source.manifest.all_regions().values()
    return sum(each._replace(bits=round_up(each.bits, 4), scale_bits=16).size for each in regions)


def _link_folder(source: Folder, output: Output, folder: str) -> None:
    for name in source.manifest.files:
        if name.startswith(folder):
            output.link(source, name)


def _add_weights(source: Folder, output: Output) -> None:
    if source.manifest.files:
        _link_folder(source, output, f"{WEIGHTS}/")
        return
    output.require_disk_space(_weights_size(source))  # This source makes its weights as they are read.
    for layer in progress_bar(file_layers(source.manifest.spec), "Packing", unit="file"):
        output.pack_weights(source.manifest, layer, source.weight_reader())
    for name in (SELF_CHECK, TOKENIZER):
        output.write(name, source.read(name))


def _prepare_cpu(source: Folder) -> None:
    """The CPU's kernels are never in a bundle. They are cached now, so that the first run need not wait."""
    from moeedge.backends.cpu.compiler import load_kernels
    from moeedge.backends.cpu.isa import choose_isa

    source.require_weights()
    load_kernels(choose_isa())


def _add_cuda(source: Folder, output: Output, target: Target) -> None:
    from moeedge.backends.cuda.build import add_kernels, record_plan

    if _is_for(source, target) and not (_can_be_faster(source, target) and find_spec("triton")):
        _link_folder(source, output, "cuda/")
    else:
        source.require_weights()
        add_kernels(record_plan(source.manifest, target.multiprocessors), target.sm, output)


def _add_graphs(source: Folder, output: Output, target: Target, precision: Precision) -> None:
    if _has_graphs(source, precision):
        _link_folder(source, output, FOLDER)
        return
    # A bundle is finished on its device, so the message names the device's extra and not `convert`.
    on_device = source.manifest.kind == "bundle" and target.engines
    import_extra("onnx", on_device or "convert", "Exporting to ONNX")
    from moeedge.backends.engines.export import export_graphs

    export_graphs(source, output, precision)


def _tensorrt_for(target: Target) -> TensorRt | None:
    """Returns None if the target's engines cannot be built on this machine."""
    if target.engines == "tensorrt-rtx":
        return TensorRt(target.engines, target.sm, None)
    gpu = detect.find_gpu()
    return TensorRt("tensorrt", (gpu.sm,), gpu.name) if gpu and gpu.sm in target.sm else None
