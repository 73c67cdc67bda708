"""Quantising one layer, while the original layer runs on the calibration text."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cache

import torch
from torch import Tensor
from torch.nn.functional import pad

from moeedge.backends.reference.operations import Reader, Reference, sort_by_expert
from moeedge.model.decoder import run_mixer
from moeedge.model.spec import LayerNames, Spec, bias_of
from moeedge.quant.corpus import SequenceBatch, cut_into_batches
from moeedge.quant.matrices import MatrixTask, quantise_matrices
from moeedge.quant.statistics import BATCH_TOKENS, Moments
from moeedge.quant.transform import awq_scale, column_energy
from moeedge.quant.workers import Tensors, Workers
from moeedge.store.manifest import Manifest
from moeedge.store.record import TOPPED_UP_BELOW
from moeedge.store.weights import to_tensors

ERROR = ".error"  # Ends the name of a result that is not a weight.

# A GPU rounds about this many weights of a kind at once. A CPU is quickest on one expert for each thread.
_GPU_VALUES = 1 << 25


class _Watcher(Reference):
    def __init__(self, spec: Spec, read: Reader, sequences: Sequence[Sequence[int]] = ()) -> None:
        super().__init__(spec, read, sequences)
        self.inputs: dict[str, Moments] = {}
        self._last: tuple[Tensor, Moments] | None = None

    def multiply(self, x: Tensor, matrix: str, gate: Tensor | None = None) -> Tensor:
        if not self._last or self._last[0] is not x:  # Query, key and value read the same.
            self._last = x, Moments.of(x, gate)
        self.inputs[matrix] = self._last[1]
        return super().multiply(x, matrix)


class LayerQuantiser:
    """It moves `residual` past the layer, in place. With no calibration text, that has no rows."""

    def __init__(
        self,
        manifest: Manifest,
        index: int,
        read: Reader,
        sequences: list[list[int]],
        residual: Tensor,
        workers: Workers,
    ) -> None:
        self._manifest, self._spec, self._index, self._read = manifest, manifest.spec, index, read
        self._sequences, self._residual, self._workers = sequences, residual, workers
        self._names, self._mlp = LayerNames(index), manifest.spec.layers[index].mlp
        self._weights = manifest.spec.layer_weights(index)

    def run(self, heads: Tensors) -> tuple[Tensors, list[int]]:
        """The layer's tensors with each matrix's error, and how many tokens each expert got."""
        floats = {name: self._read(name) for name, weight in self._weights.items() if weight.role == "float"}
        mixer = self._quantise_mixer(heads)
        experts, tokens = self._quantise_mlp()
        return floats | mixer | experts, tokens

    def _quantise_mixer(self, heads: Tensors) -> Tensors:
        names, read = self._spec.mixer_matrices(self._index), cache(self._read)
        list(self._workers.map_threads(read, names))

        def run(batch: SequenceBatch) -> dict[str, Moments]:
            ops = _Watcher(self._spec, read, batch.sequences)
            self._residual[batch.rows] = run_mixer(ops, self._spec, self._index, self._residual[batch.rows])
            return ops.inputs

        seen = _total(self._workers.map_threads(run, cut_into_batches(self._sequences, BATCH_TOKENS)))
        tasks = [
            [MatrixTask(name, read(name), self._manifest.bits(name), seen.get(name), heads=heads.get(name))]
            for name in names
        ]
        return {
            key: value for done in self._workers.map_ranks(self._round, tasks) for key, value in done.items()
        }

    def _quantise_mlp(self) -> tuple[Tensors, list[int]]:
        """Each expert is read, run and rounded in one go, so only a few are ever in memory."""
        ops, names, mlp = Reference(self._spec, self._read, []), self._names, self._mlp
        routing = ops.route(self._residual, mlp, names) if mlp.router else None
        tokens, gates = sort_by_expert(self._residual, routing, mlp)
        inputs = ops.normalise(self._residual, names.mlp_norm)
        shared = self._shared_scale(inputs) if self._manifest.recipe.method == "shared-awq" else None

        def run(experts: range) -> Tensors:
            tasks, outputs = [], {}
            for expert in experts:
                gate_up, down = names.gate_up(expert), names.down(expert)
                own = (gate_up, down, bias_of(gate_up), bias_of(down))
                weights = {name: self._read(name) for name in own if name in self._weights}
                output, seen = self._run_expert(expert, weights, inputs, tokens[expert], gates[expert])
                outputs[str(expert)] = output
                for name, scale in ((gate_up, shared), (down, None)):
                    tasks.append(
                        MatrixTask(name, weights[name], self._manifest.bits(name), seen.get(name), scale)
                    )
            return outputs | self._round(tasks)

        size = self._experts_at_once()
        runs = [range(mlp.experts)[at : at + size] for at in range(0, mlp.experts, size)]
        found: Tensors = {}
        for experts, done in zip(runs, self._workers.map_ranks(run, runs), strict=True):
            for expert in experts:
                self._residual.index_add_(0, tokens[expert], done.pop(str(expert)))
            found |= done
        return found, [len(own) for own in tokens]

    def _run_expert(
        self, expert: int, weights: Tensors, inputs: Tensor, tokens: Tensor, gates: Tensor
    ) -> tuple[Tensor, dict[str, Moments]]:
        """What it adds to its tokens, and the inputs of its matrices."""
        if not self._sequences:
            return inputs, {}
        # Too few tokens of its own are topped up with the layer's, whose outputs are then dropped.
        missing = max(0, min(TOPPED_UP_BELOW, len(inputs)) - len(tokens))
        borrowed = torch.arange(missing, device=inputs.device) * (len(inputs) // max(missing, 1))
        all_tokens = torch.cat([tokens, borrowed])
        all_gates = pad(gates, (0, 0, 0, missing), value=1 / self._mlp.active)
        output = inputs.new_empty(len(all_tokens), inputs.shape[1])

        def run(start: int) -> dict[str, Moments]:
            ops, rows = _Watcher(self._spec, weights.__getitem__), slice(start, start + BATCH_TOKENS)
            x, gate = inputs.index_select(0, all_tokens[rows]), all_gates[rows]
            torch.mul(ops.expert(x, gate, self._names, expert), gate, out=output[rows])
            return ops.inputs

        seen = _total(self._workers.map_threads(run, range(0, len(all_tokens), BATCH_TOKENS)))
        return output[: len(tokens)], seen

    def _shared_scale(self, inputs: Tensor) -> Tensor:
        names = [self._names.gate_up(expert) for expert in range(self._mlp.experts)]
        energy = torch.stack(
            list(self._workers.map_threads(lambda name: column_energy(self._read(name)), names))
        ).mean(0)
        return awq_scale(energy, Moments.of_many(inputs, self._workers).hessian(energy))

    def _experts_at_once(self) -> int:
        largest = max(self._weights[self._names.gate_up(0)].shape)
        return max(1, _GPU_VALUES // largest**2) if self._workers.on_gpu else 1

    def _round(self, tasks: list[MatrixTask]) -> Tensors:
        rounded = quantise_matrices(tasks, self._workers)
        stored = to_tensors({name: matrix for name, (matrix, _) in rounded.items()})
        errors = {name + ERROR: torch.tensor(error, device="cpu") for name, (_, error) in rounded.items()}
        return {name: torch.from_numpy(array) for name, array in stored.items()} | errors


def _total(parts: Iterable[dict[str, Moments]]) -> dict[str, Moments]:
    total: dict[str, Moments] = {}
    for part in parts:
        total = {name: total[name].plus(moments) for name, moments in part.items()} if total else part
    return total
