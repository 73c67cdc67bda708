"""Loading and unloading experts' engines within a budget. Their memory can only be estimated."""

from __future__ import annotations

from moeedge.backends.engines.dispatcher import Launch, Runner
from moeedge.backends.engines.index import TABLES, TOKENS, GraphEntry, Index, expert_name, trunk_name
from moeedge.backends.experts.budget import MemoryNeeds, starting_policy
from moeedge.backends.experts.pool import ExpertPool
from moeedge.model.spec import Spec
from moeedge.model.state import bytes_per_position, model_states, recurrent_bytes
from moeedge.store.folder import Folder

# A loaded graph takes this many times its weights, and a little for itself.
_GROWTH, GRAPH_BYTES = 2.5, 256 << 10


def engine_needs(bundle: Folder, index: Index, runner: Runner, taken: int) -> MemoryNeeds:
    spec, chunk = bundle.manifest.spec, index.axes[TOKENS][-1]
    sizes = _expert_sizes(spec, index, runner)
    trunks = sum(_loaded_size(graph, runner) for graph in index.graphs.values()) - sum(map(sum, sizes))
    # The head is unpacked as it loads, and the tables are copied.
    passing = 4 * index.graphs[trunk_name(len(spec.layers))].weight_bytes + 2 * bundle.entry(TABLES).size
    states = model_states(spec, index.kv_dtype)
    buffers = 4 * (4 * index.axes["results"][-1] * spec.hidden + chunk * spec.vocab) + recurrent_bytes(states)
    unused_capacity = bytes_per_position(states) // 4
    scores = 16 * chunk * max((mixer.heads for mixer in spec.attentions), default=0)
    needs = MemoryNeeds.of(taken + trunks + passing + buffers, unused_capacity + scores, states, sizes)
    return needs._replace(lazy_cache=True)


def expert_pool(
    bundle: Folder, index: Index, runner: Runner, launches: dict[tuple[int, int], Launch], pool_bytes: int
) -> ExpertPool:
    loaded: dict[int, tuple[int, int]] = {}

    def swap(layer: int, expert: int, offset: int) -> None:
        if offset in loaded:
            launches.pop(loaded[offset], None)
            runner.unload(expert_name(*loaded.pop(offset)))
        loaded[offset] = layer, expert
        runner.load(expert_name(layer, expert))

    policy = starting_policy(bundle.manifest, _expert_sizes(bundle.manifest.spec, index, runner), pool_bytes)
    return ExpertPool(policy, swap)


def _expert_sizes(spec: Spec, index: Index, runner: Runner) -> list[list[int]]:
    return [
        [_loaded_size(index.graphs[expert_name(number, each)], runner) for each in range(layer.mlp.experts)]
        if layer.mlp.router
        else []
        for number, layer in enumerate(spec.layers)
    ]


def _loaded_size(graph: GraphEntry, runner: Runner) -> int:
    return int(_GROWTH * graph.weight_bytes) + runner.graph_bytes
