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
from moeedge.runtime.settings import BUNDLE_BACKENDS
from moeedge.sources import open_stored
from moeedge.store.output import check_output

logger = logging.getLogger(__name__)


class Bundle(Written):
    target: str
    backends: tuple[str, ...]
    engines: int
    engine_bytes: int


class Export(Written):
    graphs: int
    index: str


@explaining_os_errors()
def build(
    model: AnyPath,
    out: AnyPath | None = None,
    *,
    target: AnyPath | None = None,
    backend: str | Sequence[str] | None = None,
) -> Bundle:
    """Makes a quantised model ready for a device. A checkpoint is first quantised in the cache.

    `target` is a name such as "orin", or a .toml file, and is this machine by default.
    `backend` is one name or several, and is the target's own by default.
    Given only a GPU bundle, it adds TensorRT's engines to that bundle where it lies.
    """
    name = as_path("model", model)
    asked = list(dict.fromkeys(one_of("backend", each, BUNDLE_BACKENDS) for each in as_list(backend or ())))
    source = open_stored(name)
    if target is not None:
        device = find_target(as_path("target", target))
    elif source and {"cuda", "tensorrt"} & set(source.manifest.backends):
        device = source.manifest.target
        if out is None and not asked:  # Naming a back end would drop the bundle's others.
            out = source.path
    else:
        device = detect_target()
        logger.info(f"Building for this machine, which is the target '{device.name}'.")
    path = output_path(out, name, Path(device.name).name)
    check_output(path, "bundle")
    if not source:  # Quantising comes first, and must not be what a missing library wastes.
        bundling.check_backends(device, asked or ["tensorrt"] * (device.engines == "tensorrt-rtx"))
        source = stages.as_quantised(name)

    request = MemoryLimits(choose_context(source.manifest.spec.max_positions, None), may_shorten=True)
    fit = Planner(source.manifest, request).fit(device)
    if fit.remedy:
        logger.warning(f"This model may not fit. {fit.verdict()}")
    bundle = stages.build(source, path, device, asked or bundling.default_backends(source, device))
    engines = [entry.size for file, entry in bundle.manifest.files.items() if file.endswith(".engine")]
    return Bundle(str(path), bundle.size(), device.name, bundle.manifest.backends, len(engines), sum(engines))


@explaining_os_errors()
def export(model: AnyPath, out: AnyPath | None = None, *, precision: str = "fp16") -> Export:
    """Writes ONNX graphs: the trunk cut at each router, and one graph for each expert.

    `precision` is that of the products and the KV cache: "fp16" for a GPU, or "fp32" for a CPU.
    """
    name = as_path("model", model)
    chosen: Precision = one_of("precision", precision, get_args(Precision))
    path = output_path(out, name, "onnx")
    check_output(path, "bundle")
    folder = stages.build(stages.as_quantised(name), path, Target("any"), ["onnxruntime"], chosen)
    return Export(str(path), folder.size(), len(read_index(folder).graphs), str(path / INDEX))
