"""`moeedge.build` and `moeedge.export`"""

from __future__ import annotations

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import get_args

from moeedge import bundling, stages
from moeedge.api.outputs import Written, output_path
from moeedge.arguments import AnyPath, as_list, as_path, one_of
from moeedge.backends.engines.index import INDEX, Precision, read_index
from moeedge.backends.experts.budget import MemoryLimits
from moeedge.device.detect import detect_target
from moeedge.device.target import Target, find_target
from moeedge.errors import explaining_os_errors
from moeedge.loading import choose_context
from moeedge.measure.plan import Planner
from moeedge.published import Downloaded, every_backend
from moeedge.runtime.settings import BUNDLE_BACKENDS
from moeedge.sources import open_stored
from moeedge.store.output import check_output

logger = logging.getLogger(__name__)


class Bundle(Written):
    """The result of `build`.

    Attributes:
        target: The name of the device that the bundle is for.
        backends: The back ends that can run the bundle.
        engines: The number of TensorRT engines in the bundle.
        engine_bytes: The total size of those engines.
    """

    target: str
    backends: tuple[str, ...]
    engines: int
    engine_bytes: int


class Export(Written):
    """The result of `export`.

    Attributes:
        graphs: The number of ONNX graphs.
        index: The path of the file that lists the graphs.
    """

    graphs: int
    index: str


@explaining_os_errors()
def build(
    model: AnyPath,
    out: AnyPath | None = None,
    *,
    target: AnyPath | None = None,
    backend: str | Sequence[str] | None = None,
    trust_kernels: bool = False,
) -> Bundle:
    """Builds a bundle, which is a quantised model made ready for a device.

    Args:
        model: A quantised model, or a checkpoint, which is first quantised in the cache. It can also be an
            FP16 export or a GPU bundle, from which TensorRT engines are built.
        out: The folder to write. The default is NAME-TARGET in the current folder. If a GPU bundle is the
            only argument, the engines are added to that bundle.
        target: The device, as a name such as "orin" or as a .toml file. The default is this machine, or a
            GPU bundle's own target.
        backend: One or more of "cpu", "cuda", "onnxruntime" and "tensorrt". The default depends on the
            target.
        trust_kernels: Whether the machine code in a downloaded bundle may be taken over.

    Returns:
        A summary that can also be used as the bundle's path.

    Raises:
        MoeEdgeError: If an argument is wrong, a library is missing, or a file cannot be read or written.
    """
    name = as_path("model", model)
    asked = list(dict.fromkeys(one_of("backend", each, BUNDLE_BACKENDS) for each in as_list(backend or ())))
    source = open_stored(name, every_backend if trust_kernels else None)
    if target is not None:
        device = find_target(as_path("target", target))
    elif source and {"cuda", "tensorrt"} & set(source.manifest.backends):
        device = source.manifest.target
        # With `backend`, writing in place would drop the other back ends.
        if out is None and not asked and not isinstance(source, Downloaded):
            out = source.path
    else:
        device = detect_target()
        logger.info(f"Building for this machine, which is the target '{device.name}'.")
    path = output_path(out, name, Path(device.name).name)
    check_output(path, "bundle")
    if not source:
        # Quantising can take hours, so a missing library must be found before it starts.
        needed_by_default = ["tensorrt"] if device.engines == "tensorrt-rtx" else []
        bundling.check_backends(device, asked or needed_by_default)
        source = stages.as_quantised(name)

    limits = MemoryLimits(choose_context(source.manifest.spec.max_positions, None), may_shorten=True)
    fit = Planner(source.manifest, limits).fit(device)
    if fit.remedy:
        logger.warning(f"This model may not fit. {fit.verdict()}")
    bundle = stages.build(source, path, device, asked or bundling.default_backends(source, device))
    engines = [entry.size for file, entry in bundle.manifest.files.items() if file.endswith(".engine")]
    return Bundle(str(path), bundle.size(), device.name, bundle.manifest.backends, len(engines), sum(engines))


@explaining_os_errors()
def export(model: AnyPath, out: AnyPath | None = None, *, precision: str = "fp16") -> Export:
    """Exports a model as ONNX graphs. The model is cut at each router, and each expert gets its own graph.

    Args:
        model: A quantised model, or a checkpoint, which is first quantised in the cache.
        out: The folder to write. The default is NAME-onnx in the current folder.
        precision: The precision of matrix products and the KV cache: "fp16" for a GPU, or "fp32" for a CPU.

    Returns:
        A summary that can also be used as the folder's path. The folder is a bundle for "onnxruntime".

    Raises:
        MoeEdgeError: If an argument is wrong, a library is missing, or a file cannot be read or written.
    """
    name = as_path("model", model)
    chosen: Precision = one_of("precision", precision, get_args(Precision))
    path = output_path(out, name, "onnx")
    check_output(path, "bundle")
    folder = stages.build(stages.as_quantised(name), path, Target("any"), ["onnxruntime"], chosen)
    return Export(str(path), folder.size(), len(read_index(folder).graphs), str(path / INDEX))
