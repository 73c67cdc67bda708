"""Writing a quantised model's ONNX graphs, one at a time."""

from __future__ import annotations

import msgspec

from moeedge.backends.engines import index
from moeedge.backends.engines.graph import Graph
from moeedge.backends.engines.index import GraphEntry, Index, Precision
from moeedge.backends.engines.recorder import Recorder
from moeedge.backends.engines.tables import write_tables
from moeedge.model.decoder import run_body
from moeedge.model.mixers import Recurrence
from moeedge.model.spec import Spec
from moeedge.progress import progress_bar
from moeedge.store.folder import Folder
from moeedge.store.output import Output


def export_graphs(model: Folder, output: Output, precision: Precision) -> None:
    spec = model.manifest.spec
    read = model.weight_reader()
    graphs: dict[str, GraphEntry] = {}
    routed = any(layer.mlp.router for layer in spec.layers)
    total = sum(1 + layer.mlp.experts for layer in spec.layers) + 1 + routed
    with progress_bar(description="Exporting", total=total, unit="graph") as bar:

        def save(graph: Graph) -> None:
            graphs[graph.name], contents = graph.serialise()
            for name, content in zip(graphs[graph.name].files, contents, strict=True):
                output.write(name, content)
            bar.update()

        recorder = Recorder(spec, read, {"fp16": "float16", "fp32": "float32"}[precision], save)
        recorder.logits(run_body(recorder, spec))
        if routed:
            save(recorder.grouper())
    write_tables(spec, read, output)
    output.write(index.INDEX, msgspec.json.encode(Index(precision, _axes(spec), graphs)))


def _axes(spec: Spec) -> dict[str, tuple[int, int, int]]:
    """Returns each axis's least, usual and largest size. Engines are tuned for the usual one: decoding."""
    chunk = index.DELTA_CHUNK if any(isinstance(x.mixer, Recurrence) for x in spec.layers) else index.CHUNK
    experts = max(layer.mlp.experts for layer in spec.layers)
    active = max(layer.mlp.active for layer in spec.layers)
    return {
        index.TOKENS: (1, 1, chunk),
        **{index.queries_axis(x): (x.gqa_group, x.gqa_group, x.gqa_group * chunk) for x in spec.attentions},
        index.CAPACITY: (index.MIN_CAPACITY, 8 * index.MIN_CAPACITY, index.MAX_CAPACITY),
        "results": (1, experts, max(experts, active * chunk)),
        "wanted": (1, 1, index.HEAD_CHUNK),
    }
