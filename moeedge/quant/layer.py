"""Quantising one layer, while the original layer runs on the calibration text."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cache

import torch
from torch import Tensor
from torch.nn.functional import pad

from moeedge.backends.reference.operations import Reader, Reference, Routing, sort_by_expert
from moeedge.model.decoder import run_mixer, run_mlp
from moeedge.model.names import LayerNames, bias_of
from moeedge.model.spec import Mlp, Spec
from moeedge.quant.corpus import SequenceBatch, cut_into_batches
from moeedge.quant.matrices import MatrixTask, quantise_matrices
from moeedge.quant.statistics import BATCH_TOKENS, SecondMoment
from moeedge.quant.transform import awq_scale, column_energy
from moeedge.quant.workers import Tensors, Workers
from moeedge.store.manifest import Manifest
from moeedge.store.packing import pack_weight
from moeedge.store.record import TOPPED_UP_BELOW
from moeedge.store.weights import Matrix, Stored

ERROR_SUFFIX = ".error"  # It marks a result that is a matrix's error, and not bytes to store.

# A GPU rounds about this many weights of one shape at once. A CPU is fastest with one expert per thread.
_GPU_VALUES = 1 << 25


class _InputObserver(Reference):
    """Runs the original weights, and records the second moment of each matrix's inputs."""

    def __init__(self, spec: Spec, read: Reader, sequences: Sequence[Sequence[int]] = ()) -> None:
        super().__init__(spec, read, sequences)
        self.inputs: dict[str, SecondMoment] = {}
        self._last: tuple[Tensor, SecondMoment] | None = None

    def multiply(self, x: Tensor, matrix: str, gate: Tensor | None = None) -> Tensor:
        if not self._last or self._last[0] is not x:  # Query, key and value share one input.
            self._last = x, SecondMoment.of(x, gate)
        self.inputs[matrix] = self._last[1]
        return super().multiply(x, matrix)


class LayerQuantiser(Reference):
    """Quantises a layer, and updates `residual` in place from the layer's input to its output.

    Without calibration text, `residual` has no rows.
    """

    def __init__(
        self,
        manifest: Manifest,
        index: int,
        read: Reader,
        sequences: list[list[int]],
        residual: Tensor,
        workers: Workers,
    ) -> None:
        super().__init__(manifest.spec, read, sequences)
        self._manifest = manifest
        self._index = index
        self._batches = cut_into_batches(sequences, BATCH_TOKENS)
        self._residual = residual
        self._workers = workers
        self._results: Tensors = {}
        self._expert_tokens: list[int] = []
        self._weights = manifest.spec.layer_weights(index)
        self._regions = manifest.regions(index)

    def run(self, head_hessians: Tensors) -> tuple[Tensors, list[int]]:
        """Returns each weight's bytes and each matrix's error, and the number of tokens for each expert."""
        floats = {
            name: self._pack(name) for name, each in self._regions.items() if each.weight.role == "float"
        }
        mixer = self._quantise_mixer(head_hessians)
        self._residual.copy_(run_mlp(self, self.spec, self._index, self._residual))
        return floats | mixer | self._results, self._expert_tokens

    def _quantise_mixer(self, head_hessians: Tensors) -> Tensors:
        names = self.spec.mixer_matrices(self._index)
        read = cache(self.read)
        list(self._workers.map_threads(read, names))  # Fill the cache now, or each thread would read them.

        def run(batch: SequenceBatch) -> dict[str, SecondMoment]:
            ops = _InputObserver(self.spec, read, batch.sequences)
            self._residual[batch.rows] = run_mixer(ops, self.spec, self._index, self._residual[batch.rows])
            return ops.inputs

        seen = _sum_moments(self._workers.map_threads(run, self._batches))
        tasks = [
            [
                MatrixTask(
                    name, read(name), self._manifest.bits(name), seen.get(name), None, head_hessians.get(name)
                )
            ]
            for name in names
        ]
        return {
            key: value for done in self._workers.map_ranks(self._round, tasks) for key, value in done.items()
        }

    def add_experts(
        self, residual: Tensor | None, x: Tensor, routing: Routing | None, mlp: Mlp, names: LayerNames
    ) -> Tensor:
        """Each expert is read, run and rounded in one go, so only a few are ever in memory."""
        tokens, gates = sort_by_expert(x, routing, mlp)
        inputs = self.normalise(x, names.mlp_norm)
        total = torch.zeros_like(x) if residual is None else residual
        is_shared = self._manifest.recipe.method == "shared-awq"
        shared = self._shared_scale(inputs, mlp, names) if is_shared else None

        def run(experts: range) -> Tensors:
            tasks = []
            outputs = {}
            for expert in experts:
                gate_up, down = names.gate_up(expert), names.down(expert)
                own = (gate_up, down, bias_of(gate_up), bias_of(down))
                weights = {name: self.read(name) for name in own if name in self._weights}
                output, seen = self._run_expert(names, expert, weights, inputs, tokens[expert], gates[expert])
                outputs[str(expert)] = output
                for name, scale in ((gate_up, shared), (down, None)):
                    tasks.append(
                        MatrixTask(name, weights[name], self._manifest.bits(name), seen.get(name), scale)
                    )
            return outputs | self._round(tasks)

        size = self._experts_at_once(names)
        chunks = [range(mlp.experts)[at : at + size] for at in range(0, mlp.experts, size)]
        for experts, result in zip(chunks, self._workers.map_ranks(run, chunks), strict=True):
            for expert in experts:
                total.index_add_(0, tokens[expert], result.pop(str(expert)))
            self._results |= result
        if not names.is_dense:
            self._expert_tokens = list(map(len, tokens))
        return total

    def _run_expert(
        self, names: LayerNames, expert: int, weights: Tensors, inputs: Tensor, tokens: Tensor, gates: Tensor
    ) -> tuple[Tensor, dict[str, SecondMoment]]:
        """Returns the expert's gated output, and the second moments of its matrices' inputs."""
        if not self._sequences:
            return inputs, {}
        # An expert with too few tokens borrows some from the whole layer. Their outputs are dropped below.
        missing = max(0, min(TOPPED_UP_BELOW, len(inputs)) - len(tokens))
        borrowed = torch.arange(missing, device=inputs.device) * (len(inputs) // max(missing, 1))
        all_tokens = torch.cat([tokens, borrowed])
        all_gates = pad(gates, (0, 0, 0, missing), value=1 / self.spec.layers[self._index].mlp.active)
        output = inputs.new_empty(len(all_tokens), inputs.shape[1])

        def run(start: int) -> dict[str, SecondMoment]:
            ops = _InputObserver(self.spec, weights.__getitem__)
            rows = slice(start, start + BATCH_TOKENS)
            x, gate = inputs.index_select(0, all_tokens[rows]), all_gates[rows]
            torch.mul(ops.expert(x, gate, names, expert), gate, out=output[rows])
            return ops.inputs

        seen = _sum_moments(self._workers.map_threads(run, range(0, len(all_tokens), BATCH_TOKENS)))
        return output[: len(tokens)], seen

    def _shared_scale(self, inputs: Tensor, mlp: Mlp, names: LayerNames) -> Tensor:
        """Returns one AWQ scale for the gate and up projections of all the layer's experts."""
        matrices = list(map(names.gate_up, range(mlp.experts)))
        energies = self._workers.map_threads(lambda name: column_energy(self.read(name)), matrices)
        energy = torch.stack(list(energies)).mean(0)
        return awq_scale(energy, SecondMoment.of_batches(inputs, self._workers).hessian(energy))

    def _experts_at_once(self, names: LayerNames) -> int:
        largest = max(self._weights[names.gate_up(0)].shape)
        return max(1, _GPU_VALUES // largest**2) if self._workers.on_gpu else 1

    def _round(self, tasks: list[MatrixTask]) -> Tensors:
        results = {}
        for name, (matrix, error) in quantise_matrices(
            tasks, self._manifest.scale_bits, self._workers
        ).items():
            results[name] = self._pack(name, matrix)
            results[name + ERROR_SUFFIX] = torch.tensor(error, device="cpu")
        return results

    def _pack(self, name: str, matrix: Matrix | None = None) -> Tensor:
        def read(wanted: str) -> Stored:
            return matrix if matrix and wanted == name else self.read(wanted).numpy(force=True)

        return torch.from_numpy(pack_weight(self.spec, name, self._regions[name], read))


def _sum_moments(parts: Iterable[dict[str, SecondMoment]]) -> dict[str, SecondMoment]:
    total: dict[str, SecondMoment] = {}
    for part in parts:
        total = {name: total[name].plus(moments) for name, moments in part.items()} if total else part
    return total
