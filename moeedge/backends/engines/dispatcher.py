"""Running an export: a trunk, then only the experts that it chose, then the next trunk."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from moeedge.backends import Observer, Routing
from moeedge.backends.engines.cache import Cache
from moeedge.backends.engines.index import GROUPER, HEAD_CHUNK, TOKENS, Index, expert_name, trunk_name
from moeedge.backends.engines.paging import expert_pool
from moeedge.backends.engines.tables import Tables
from moeedge.backends.experts.budget import Allocation
from moeedge.device.memory import Memory, Tensor
from moeedge.store.folder import Folder
from moeedge.store.head import RESCORED_ROWS
from moeedge.store.weights import GROUP, round_up

Launch = Callable[[], None]
_FLOAT, _INT = np.dtype(np.float32), np.dtype(np.int32)


class Runner(Protocol):
    description: str
    platform: str
    graph_bytes: int  # What a loaded graph takes besides its weights.

    @property
    def memory(self) -> Memory: ...

    def prepare(self, graph: str, tensors: Mapping[str, Tensor], *, reused: bool) -> Launch:
        """Binds every input and output. Unless it is `reused`, the result is called once, at once."""

    def load(self, graph: str) -> None:
        """Otherwise that happens on its first use."""

    def unload(self, graph: str) -> None: ...


class Dispatcher:
    """Activations stay in the runner's memory. The host reads only each layer's choices.

    While decoding, every expert writes its own row of `results`, and the next trunk gathers by the
    choices. So no address depends on the routing, and each launch is prepared once and replayed.
    """

    observer: Observer | None = None

    def __init__(self, bundle: Folder, index: Index, runner: Runner, shares: Allocation) -> None:
        self.spec, self.context, self.description = bundle.manifest.spec, shares.context, runner.description
        self._index, self._runner, self._memory, self._tables = index, runner, runner.memory, Tables(bundle)
        spec, most = self.spec, {axis: sizes[-1] for axis, sizes in index.axes.items()}
        self.chunk, self.platform = most[TOKENS], runner.platform
        hidden = round_up(spec.hidden, GROUP)
        choices = (self.chunk, max(layer.mlp.active for layer in spec.layers))
        allocate = self._memory.allocate
        # A trunk may not write what it reads, so these alternate from layer to layer.
        self._residuals = [allocate((self.chunk, hidden), _FLOAT) for _ in range(2)]
        self._gates = [allocate(choices, _FLOAT) for _ in range(2)]
        self._choices = [allocate(choices, _INT) for _ in range(2)]
        self._normalised, self._order = allocate((self.chunk, hidden), _FLOAT), allocate(choices, _INT)
        self._grouped, self._results = (allocate((most["results"], hidden), _FLOAT) for _ in range(2))
        self._rows, self._head_inputs = allocate((HEAD_CHUNK,), _INT), allocate((HEAD_CHUNK, hidden), _FLOAT)
        self._logits = allocate((HEAD_CHUNK, spec.vocab), _FLOAT)
        self._cache = Cache(self._memory, spec, index)
        self._trunk_launches: dict[int, Launch] = {}
        self._expert_launches: dict[tuple[int, int], Launch] = {}
        self.pool = (
            None
            if shares.pool is None
            else expert_pool(bundle, index, runner, self._expert_launches, shares.pool)
        )
        self._routes: list[NDArray[np.int32]] = []
        self._count, self._wanted, self._overflowed = 0, 0, False

    def read(self, tokens: Sequence[int], position: int, wanted: int) -> None:
        memory, count = self._memory, len(tokens)
        memory.enter()
        self._count, self._wanted, self._routes = count, wanted, []
        capacity = Cache.capacity_for(position + count)
        if capacity != self._cache.capacity or self._overflowed:  # A mask does not hide a NaN.
            self._cache.resize(capacity, kept=position)
            self._trunk_launches.clear()  # Only now, as resizing has waited for them to finish.
            self._overflowed = False
        memory.upload(self._residuals[0], self._tables.embed(tokens))
        self._cache.place(position, count)
        if self.observer:
            self._show_residual(self.observer, {"residual": self._residuals[0].rows(count)})
        for number, layer in enumerate(self.spec.layers):
            self._run_trunk(number, partial(self._layer_tensors, number))
            self._cache.update(number)
            if self.observer:
                self._show_trunk(self.observer, number)
            choices = None
            if layer.mlp.router:
                choices = memory.download(self._choices[number % 2].shaped(count, layer.mlp.active))
                self._routes.append(choices[:, : layer.mlp.router.top_k])
            if wanted or number + 1 < len(self.spec.layers):
                self._run_experts(number, choices)
            if self.observer:
                self._show_residual(self.observer, self._carried(number + 1))

    def logits(self) -> NDArray[np.float32]:
        memory, last, parts = self._memory, len(self.spec.layers), []
        memory.enter()
        for start in range(self._count - self._wanted, self._count, HEAD_CHUNK):
            rows = memory.upload(self._rows, np.arange(start, min(start + HEAD_CHUNK, self._count)))
            logits, inputs = self._logits.rows(*rows.shape), self._head_inputs.rows(*rows.shape)
            self._run_trunk(last, {"rows": rows, "logits": logits, "head_inputs": inputs}.copy)
            parts.append(memory.download(logits))
            self._tables.rescore(parts[-1], memory.download(inputs))
            self._overflowed |= not np.isfinite(parts[-1]).all()
        return np.concatenate(parts)

    def routes(self) -> list[NDArray[np.int32]]:
        return [choices[self._count - self._wanted :] for choices in self._routes]

    def bytes_per_token(self, position: int) -> int:
        spec, graphs = self.spec, self._index.graphs
        total = sum(graphs[trunk_name(number)].weight_bytes for number in range(len(spec.layers) + 1))
        for number, layer in enumerate(spec.layers):
            experts = sum(graphs[expert_name(number, each)].weight_bytes for each in range(layer.mlp.experts))
            total += experts * layer.mlp.active // layer.mlp.experts
        past = spec.past_bytes(0) + Cache.capacity_for(position + 1) * spec.cached_per_position * (
            2 if self._index.precision == "fp16" else 4
        )
        return total + past + RESCORED_ROWS * spec.hidden

    def save_state(self) -> list[NDArray[Any]]:
        self._memory.enter()
        return self._cache.save_state()

    def restore_state(self, state: list[NDArray[Any]]) -> None:
        self._memory.enter()
        self._cache.restore_state(state)

    def _show_trunk(self, observer: Observer, number: int) -> None:
        outputs = self._layer_tensors(number)
        self._show_residual(observer, {"residual": outputs["next_residual"]})
        if "choices" in outputs:
            tensors = outputs["choices"], outputs["next_gates"]
            given = observer.route(Routing(*map(self._memory.download, tensors)))
            for tensor, array in zip(tensors, given, strict=True):
                self._memory.upload(tensor, array)

    def _show_residual(self, observer: Observer, carried: Mapping[str, Tensor]) -> None:
        """The next trunk adds the experts' results and does not give their sum, so it is repeated here."""
        arrays = {name: self._memory.download(tensor) for name, tensor in carried.items()}
        added = arrays.get("results", 0)
        if "slots" in arrays:
            added = np.einsum("tk,tkh->th", arrays["gates"], arrays["results"][arrays["slots"]])
        observer.residual((arrays["residual"] + added)[:, : self.spec.hidden])

    def _run_trunk(self, number: int, own_tensors: Callable[[], dict[str, Tensor]]) -> None:
        decoding = self._count == 1
        launch = self._trunk_launches.get(number) if decoding else None
        if launch is None:
            launch = self._runner.prepare(
                trunk_name(number), self._carried(number) | own_tensors(), reused=decoding
            )
            if decoding:
                self._trunk_launches[number] = launch
        launch()

    def _carried(self, number: int) -> dict[str, Tensor]:
        """What a trunk reads of the layer before it."""
        count, tensors = self._count, {"residual": self._residuals[number % 2].rows(self._count)}
        if not number:
            return tensors
        mlp, before = self.spec.layers[number - 1].mlp, (number - 1) % 2
        if not mlp.router:
            return tensors | {"results": self._results.rows(count)}
        return tensors | {
            "results": self._results.rows(mlp.experts if count == 1 else count * mlp.active),
            "slots": self._choices[before].shaped(count, mlp.active),
            "gates": self._gates[before].shaped(count, mlp.active),
        }

    def _layer_tensors(self, number: int) -> dict[str, Tensor]:
        count = self._count
        mlp = self.spec.layers[number].mlp
        graph = self._index.graphs[trunk_name(number)]
        offered = self._cache.tensors(number)
        tensors = {name: offered[name] for name in offered if name in graph.inputs or name in graph.outputs}
        tensors["next_residual"] = self._residuals[(number + 1) % 2].rows(count)
        tensors["normalised"] = self._normalised.rows(count)
        if mlp.router:
            tensors["choices"] = self._choices[number % 2].shaped(count, mlp.active)
            tensors["next_gates"] = self._gates[number % 2].shaped(count, mlp.active)
        return tensors

    def _run_experts(self, layer: int, choices: NDArray[np.int32] | None) -> None:
        rows = self._normalised.rows(self._count)
        if self.pool and choices is not None:
            self.pool.fetch(layer, choices)
        if self._count == 1:
            for expert in [0] if choices is None else choices[0].tolist():
                if (layer, expert) not in self._expert_launches:
                    self._expert_launches[layer, expert] = self._prepare_expert(layer, expert, rows, expert)
                self._expert_launches[layer, expert]()
        elif choices is None:
            self._prepare_expert(layer, 0, rows, 0)()
        else:
            order = choices.argsort(axis=None, kind="stable")
            tokens = self._memory.upload(self._order, order // choices.shape[1])
            grouped = self._grouped.rows(len(order))
            self._runner.prepare(GROUPER, {"x": rows, "order": tokens, "y": grouped}, reused=False)()
            # From here on, a choice is known by its row in `results`.
            self._memory.upload(self._choices[layer % 2], order.argsort())
            found = np.unique(choices.ravel()[order], return_index=True, return_counts=True)
            for expert, start, count in zip(*(each.tolist() for each in found), strict=True):
                self._prepare_expert(layer, expert, grouped.rows(count, start), start)()

    def _prepare_expert(self, layer: int, expert: int, x: Tensor, first_result: int) -> Launch:
        tensors = {"x": x, "y": self._results.rows(x.shape[0], first_result)}
        return self._runner.prepare(expert_name(layer, expert), tensors, reused=self._count == 1)
