"""Building engines. Each is cached by its graph's content and its stamp, so a stopped build resumes."""

from __future__ import annotations

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from moeedge.backends.engines.index import Index, checked_path, read_index
from moeedge.backends.engines.trt_library import Stamp, TensorRt
from moeedge.errors import MoeEdgeError
from moeedge.progress import progress_bar
from moeedge.store.cache import cache_folder, digest, read_cached, write_cached
from moeedge.store.folder import Folder
from moeedge.store.output import Output

logger = logging.getLogger(__name__)

STAMP = "tensorrt/stamp.json"
_BUILDER_SETTINGS = "no TF32"  # This is part of the cache's key, so change it whenever `_configure` changes.
_REMEDY = "Finished engines are kept for the next try. Free some memory, or use --backend onnxruntime."


def engine_file(graph: str) -> str:
    return f"tensorrt/{graph}.engine"


def add_engines(trt: TensorRt, graphs: Folder, output: Output) -> None:
    index = read_index(graphs)
    cache = EngineCache(trt, graphs, index)
    cache.fill()
    for graph in index.graphs:
        output.write(engine_file(graph), cache.read(graph))
    output.write(STAMP, msgspec.json.encode(trt.stamp))


def engine_reader(trt: TensorRt, bundle: Folder, index: Index) -> Callable[[str], bytes]:
    """Reads the bundle's own engines if they suit this machine, and otherwise builds ones that do."""
    stamp = msgspec.json.decode(bundle.read(STAMP), type=Stamp) if STAMP in bundle.manifest.files else None
    if stamp and stamp.serves(trt.stamp):
        return lambda graph: bundle.read(engine_file(graph))
    cache = EngineCache(trt, bundle, index)
    if cache.missing():
        state = f"has engines for {stamp}" if stamp else "has no engines yet"
        logger.info(f"{bundle.path} {state}. Building them for {trt.stamp}, in {cache.folder}")
        cache.fill()
    return cache.read


class EngineCache:
    def __init__(self, trt: TensorRt, bundle: Folder, index: Index) -> None:
        self._trt = trt
        self._bundle = bundle
        self._index = index
        self.folder = cache_folder() / "engines" / digest(trt.stamp)
        self._builder: Any = None
        self._timings: Any = None

    def missing(self) -> list[str]:
        return [graph for graph in self._index.graphs if not self._path(graph).exists()]

    def fill(self) -> None:
        missing = self.missing()
        total = len(self._index.graphs)
        done = total - len(missing)
        for graph in progress_bar(missing, "Building engines", total, initial=done, unit="engine"):
            self.read(graph)

    def read(self, graph: str) -> bytes:
        engine = read_cached(self._path(graph))
        if engine is None:
            engine = self._build(graph)
            write_cached(self._path(graph), engine)
        return engine

    def _path(self, graph: str) -> Path:
        contents = [self._bundle.manifest.files[name] for name in self._index.graphs[graph].files]
        return self.folder / digest([contents, self._index.axes, _BUILDER_SETTINGS])

    def _build(self, graph: str) -> bytes:
        trt, api = self._trt, self._trt.api
        entry = self._index.graphs[graph]
        builder = self._builder = self._builder or api.Builder(trt.logger)
        # Strong typing stops TensorRT from narrowing the float32 residual.
        network = builder.create_network(1 << int(api.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
        parser = api.OnnxParser(network, trt.logger)
        if not parser.parse_from_file(str(checked_path(self._bundle, entry))):
            errors = (parser.get_error(number).desc() for number in range(parser.num_errors))
            raise trt.failure(f"read the graph {graph}", "Check its version with `moeedge doctor`.", *errors)

        profile = builder.create_optimization_profile()
        for name, port in entry.inputs.items():
            ranges = [self._index.axes[axis] if isinstance(axis, str) else (axis,) * 3 for axis in port.shape]
            profile.set_shape(name, *zip(*ranges, strict=True))
        config = self._configure(builder.create_builder_config())
        config.add_optimization_profile(profile)
        engine = builder.build_serialized_network(network, config)
        if engine is None:
            raise trt.failure(f"build the graph {graph}", _REMEDY)
        return bytes(engine)

    def _configure(self, config: Any) -> Any:
        api = self._trt.api
        config.max_aux_streams = 0  # All engines share one scratch buffer, so all must stay on one stream.
        config.clear_flag(api.BuilderFlag.TF32)  # With TF32, routers and rotations lose 13 bits of float32.
        if not self._trt.is_rtx:
            # Experts are alike, so timing the first one's kernels serves for the rest.
            self._timings = self._timings or config.create_timing_cache(b"")
            config.set_timing_cache(self._timings, False)
            return config
        config.set_flag(api.BuilderFlag.REQUIRE_USER_ALLOCATION)  # CUDA graph capture needs this.
        config.num_compute_capabilities = len(self._trt.stamp.sm)
        for number, sm in enumerate(self._trt.stamp.sm):
            capability = getattr(api.ComputeCapability, f"SM{sm}", None)
            if capability is None:
                remedy = 'Set engines = "tensorrt" in the target.'
                raise MoeEdgeError(f"TensorRT-RTX does not build for SM {sm}. {remedy}")
            config.set_compute_capability(capability, number)
        return config
