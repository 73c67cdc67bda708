"""Running an export: a trunk, then only the experts that it chose, then the next trunk."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from moeedge.backends import Observer, Segment, SegmentOutput
from moeedge.backends.engines.index import GROUPER, HEAD_CHUNK, TOKENS, Index, expert_name, trunk_name
from moeedge.backends.engines.positions import StatePorts, capacity_for
from moeedge.backends.engines.tables import Tables
from moeedge.backends.recorded import Cut, RecordedBackend
from moeedge.backends.state import SequenceState
from moeedge.device.memory import Memory, Tensor
from moeedge.model.state import bytes_per_position, model_states, recurrent_bytes
from moeedge.store.folder import Folder
from moeedge.store.weights import GROUP, round_up

Launch = Callable[[], None]
_FLOAT, _INT = np.dtype(np.float32), np.dtype(np.int32)


class Runner(Protocol):
    description: str
    platform: str
    graph_bytes: int  # The memory that a loaded graph takes besides its weights.

    @property
    def memory(self) -> Memory: ...

    def prepare(self, graph: str, tensors: Mapping[str, Tensor], *, reused: bool) -> Launch:
        """Binds every input and output. Unless it is `reused`, the result is called once, at once."""

    def load(self, graph: str) -> None:
        """Loads the graph now. Otherwise that happens on its first use."""

    def unload(self, graph: str) -> None: ...


class Dispatcher(RecordedBackend):
    """Activations stay in the runner's memory. The host reads only each layer's choices.

    While decoding, every expert writes its own row of `results`, and the next trunk gathers by the
    choices. So no address depends on the routing, and each launch is prepared once and replayed.
    """

    guesses_routes = False  # A router is part of its trunk's graph, and cannot run early.

    def __init__(self, bundle: Folder, index: Index, runner: Runner, context: int) -> None:
        self.spec = spec = bundle.manifest.spec
        self.context = context
        self.chunk = index.axes[TOKENS][-1]
        self.description = runner.description
        self.platform = runner.platform
        self.memory = runner.memory
        self.expert_launches: dict[tuple[int, int], Launch] = {}
        self._runner = runner
        self._index = index
        self._tables = Tables(bundle)
        self._states = model_states(spec, index.kv_dtype)
        self._state_ports = StatePorts(self.memory, spec, index)

        allocate = self.memory.allocate
        hidden = round_up(spec.hidden, GROUP)
        choices = (self.chunk, max(layer.mlp.active for layer in spec.layers))
        # A trunk may not write what it reads, so these three alternate from layer to layer.
        self._residuals = [allocate((self.chunk, hidden), _FLOAT) for _ in range(2)]
        self._gates = [allocate(choices, _FLOAT) for _ in range(2)]
        self._chosen = [allocate(choices, _INT) for _ in range(2)]
        self._normalised = allocate((self.chunk, hidden), _FLOAT)
        self._layer_output = allocate((self.chunk, hidden), _FLOAT)
        self._order = allocate(choices, _INT)
        self._grouped = allocate((index.axes["results"][-1], hidden), _FLOAT)
        self._results = allocate(self._grouped.shape, _FLOAT)
        self._head_rows = allocate((HEAD_CHUNK,), _INT)
        self._head_inputs = allocate((HEAD_CHUNK, hidden), _FLOAT)
        self._logits = allocate((HEAD_CHUNK, spec.vocab), _FLOAT)

        # A pass is the embedding, and then each layer's trunk and its experts.
        self._cuts = [Cut(1)]
        for number, layer in enumerate(spec.layers):
            after_trunk = 2 + 2 * number
            router = [Cut(after_trunk, number)] if layer.mlp.router else []
            self._cuts += [Cut(after_trunk)] * layer.has_mixer + router
            self._cuts += [Cut(after_trunk + 1)] * bool(layer.mlp.experts)

    def new_state(self) -> SequenceState:
        return SequenceState(self.memory, self._states, capacity_for)

    def bytes_per_token(self, position: int) -> int:
        spec, graphs = self.spec, self._index.graphs
        total = sum(graphs[trunk_name(number)].weight_bytes for number in range(len(spec.layers) + 1))
        for number, layer in enumerate(spec.layers):
            experts = sum(graphs[expert_name(number, each)].weight_bytes for each in range(layer.mlp.experts))
            total += experts * layer.mlp.active // (layer.mlp.experts or 1)
        state = capacity_for(position + 1) * bytes_per_position(self._states) + recurrent_bytes(self._states)
        return total + state + self._tables.rescored_rows * spec.hidden

    def _forward_one(self, segment: Segment, routes: bool, observer: Observer | None) -> SegmentOutput:
        self._segment = segment
        self._count = len(segment.tokens)
        self._routes: list[NDArray[np.integer]] = []
        calls: list[Launch] = [self._embed]  # If it kept these, only the garbage collector could free it.
        for number in range(len(self.spec.layers)):
            calls += [partial(self._run_layer_trunk, number), partial(self._run_experts, number)]
        self._run(self._stages(calls, self._cuts, _in_turn, observer is not None), observer)
        return SegmentOutput(self._run_head(), self._routes)

    def _embed(self) -> None:
        self.memory.upload(self._residuals[0], self._tables.embed(self._segment.tokens))
        self._state_ports.place(self._segment)

    def _run_layer_trunk(self, number: int) -> None:
        self._run_trunk(number, partial(self._layer_tensors, number))
        self._state_ports.update(number, self._segment)

    def _run_head(self) -> NDArray[np.float32]:
        parts = [np.empty((0, self.spec.vocab), np.float32)]
        for start in range(self._count - self._segment.wanted, self._count, HEAD_CHUNK):
            logits, inputs = self._run_last_trunk(np.arange(start, min(start + HEAD_CHUNK, self._count)))
            parts.append(self.memory.download(logits))
            self._tables.rescore(parts[-1], self.memory.download(inputs))
        return np.concatenate(parts)

    def _run_last_trunk(self, rows: NDArray[np.int64]) -> tuple[Tensor, Tensor]:
        logits, inputs = self._logits.rows(len(rows)), self._head_inputs.rows(len(rows))
        tensors = {"rows": self.memory.upload(self._head_rows, rows), "logits": logits, "head_inputs": inputs}
        self._run_trunk(len(self.spec.layers), tensors.copy)
        return logits, inputs

    def _run_trunk(self, number: int, own_tensors: Callable[[], dict[str, Tensor]]) -> None:
        decoding = self._count == 1
        launches = self._segment.state.bound if decoding else {}
        if number not in launches:
            tensors = self._carried(number) | own_tensors()
            launches[number] = self._runner.prepare(trunk_name(number), tensors, reused=decoding)
        launches[number]()

    def _residual(self, cut: Cut) -> NDArray[np.float32]:
        number, after_trunk = divmod(cut.end - 1, 2)
        if after_trunk:
            return self.memory.download(self._residuals[(number + 1) % 2].rows(self._count))
        if number and self.spec.layers[number - 1].post_norms:  # The next trunk ends this layer.
            if number < len(self.spec.layers):
                self._run_trunk(number, partial(self._layer_tensors, number))
            else:
                self._run_last_trunk(np.arange(1))
            return self.memory.download(self._layer_output.rows(self._count))
        # The next trunk adds the experts' results and does not give their sum, so that is repeated here.
        arrays = {name: self.memory.download(tensor) for name, tensor in self._carried(number).items()}
        added = arrays.get("results", 0)
        if "slots" in arrays:
            added = np.einsum("tk,tkh->th", arrays["gates"], arrays["results"][arrays["slots"]])
        return np.asarray(arrays["residual"] + added)

    def _routing(self, layer: int) -> tuple[Tensor, Tensor]:
        shape = self._count, self.spec.layers[layer].mlp.active
        return self._chosen[layer % 2].shaped(*shape), self._gates[layer % 2].shaped(*shape)

    def _point_to_experts(self, layer: int, offsets: NDArray[np.int64]) -> None:
        """There is nothing to do, as an expert is a graph, which is found by its name."""

    def _carried(self, number: int) -> dict[str, Tensor]:
        """Returns what a trunk needs to end the layer before it."""
        count = self._count
        tensors = {"residual": self._residuals[number % 2].rows(count)}
        if not number:
            return tensors
        mlp = self.spec.layers[number - 1].mlp
        if self.spec.layers[number - 1].post_norms:
            tensors["layer_output"] = self._layer_output.rows(count)
        if not mlp.router:
            return tensors | ({"results": self._results.rows(count)} if mlp.experts else {})
        tensors["slots"], tensors["gates"] = self._routing(number - 1)
        return tensors | {"results": self._results.rows(mlp.experts if count == 1 else count * mlp.active)}

    def _layer_tensors(self, number: int) -> dict[str, Tensor]:
        graph = self._index.graphs[trunk_name(number)]
        offered = self._state_ports.tensors(number, self._segment)
        tensors = {name: offered[name] for name in offered if name in graph.inputs or name in graph.outputs}
        tensors["next_residual"] = self._residuals[(number + 1) % 2].rows(self._count)
        if self.spec.layers[number].mlp.experts:
            tensors["normalised"] = self._normalised.rows(self._count)
        if self.spec.layers[number].mlp.router:
            tensors["choices"], tensors["next_gates"] = self._routing(number)
        return tensors

    def _run_experts(self, layer: int) -> None:
        mlp = self.spec.layers[layer].mlp
        if not mlp.experts:
            return
        rows = self._normalised.rows(self._count)
        choices = self._choices(layer) if mlp.router else None
        if choices is not None:
            self._routes.append(choices[self._count - self._segment.wanted :, : mlp.top_k])
        if not self._segment.wanted and layer + 1 == len(self.spec.layers):
            return  # Only the head would read the results.
        if self._count == 1:
            for expert in [0] if choices is None else choices[0].tolist():
                if (layer, expert) not in self.expert_launches:
                    self.expert_launches[layer, expert] = self._prepare_expert(layer, expert, rows, expert)
                self.expert_launches[layer, expert]()
        elif choices is None:
            self._prepare_expert(layer, 0, rows, 0)()
        else:
            order = choices.argsort(axis=None, kind="stable")
            tokens = self.memory.upload(self._order, order // choices.shape[1])
            grouped = self._grouped.rows(len(order))
            self._runner.prepare(GROUPER, {"x": rows, "order": tokens, "y": grouped}, reused=False)()
            # From here on, a choice is known by its row in `results`.
            self.memory.upload(self._chosen[layer % 2], order.argsort())
            found = np.unique(choices.ravel()[order], return_index=True, return_counts=True)
            for expert, start, count in zip(*(each.tolist() for each in found), strict=True):
                self._prepare_expert(layer, expert, grouped.rows(count, start), start)()

    def _prepare_expert(self, layer: int, expert: int, x: Tensor, first_result: int) -> Launch:
        tensors = {"x": x, "y": self._results.rows(x.shape[0], first_result)}
        return self._runner.prepare(expert_name(layer, expert), tensors, reused=self._count == 1)


def _in_turn(calls: Sequence[Launch]) -> Launch:
    def run() -> None:
        for call in calls:
            call()

    return run
