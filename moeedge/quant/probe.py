"""Estimating the KL that rounding noise in each matrix product would add, for each token.

To second order, an error d in a product's output costs E[(g . d)^2] / 2 in KL, where g is the gradient of a
random probe whose covariance is the logits' Fisher information.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import normalize

from moeedge.backends.reference.operations import Reference, Routing, sort_by_expert
from moeedge.model.decoder import run_layer
from moeedge.model.mixers import Attention
from moeedge.model.names import FINAL_NORM, LayerNames
from moeedge.model.spec import Mlp, Spec
from moeedge.quant.corpus import SequenceBatch
from moeedge.quant.transform import column_energy
from moeedge.quant.workers import Tensors
from moeedge.store.head import RESCORED_ROWS

# The variance of INT4's rounding error, divided by the variance of the weights.
INT4_NOISE = 0.0085
# The real KL divided by the KL of such noise, as measured on Granite with text that calibration had not seen.
# GPTQ's compensation lowers the ratio. Errors that add up over a sequence, as those of values do, raise it.
REAL_COST = {
    "query": 0.12,
    "key": 0.08,
    "value": 1.1,
    "output": 0.7,
    "gate_up": 0.86,
    "down": 1.0,
    "head": 0.04,
}


NoiseProfile = tuple[Tensor, Tensor]


def noise_profile(weight: Tensor) -> NoiseProfile:
    """Returns how a matrix's rounding noise is distributed over its inputs, and over its outputs."""
    columns = column_energy(weight)
    return columns / columns.mean(), torch.linalg.vector_norm(weight, dim=1).square() / weight.shape[1]


def probe_head(ops: Reference, x: Tensor, profile: NoiseProfile, seed: int) -> Tensors:
    """Draws a random probe for the logits of `x`, the last layer's output. Returns these tensors:

    - "gradient": the probe's gradient at `x`.
    - "costs": for each token, the KL that the coarse head's noise would add, outside the shortlist.
    """
    logits = ops.logits(x.requires_grad_())
    probabilities = logits.detach().softmax(1)
    seeded = torch.Generator().manual_seed(seed)
    signs = torch.randint(2, logits.shape, generator=seeded, dtype=torch.int8, device="cpu") * 2 - 1
    probe = probabilities.sqrt() * signs.to(x.device)
    probe -= probabilities * probe.sum(1, keepdim=True)
    columns, rows = profile
    noise = (ops.normalise(x.detach(), FINAL_NORM) * ops.spec.logit_scale).square() @ columns
    shortlist = probabilities.topk(min(RESCORED_ROWS, len(rows)), sorted=False).indices
    costs = noise * (probabilities.scatter(1, shortlist, 0) @ rows) * (INT4_NOISE * REAL_COST["head"] / 2)
    return {"gradient": torch.autograd.grad(logits, x, probe)[0], "costs": costs}


class LayerProbe(Reference):
    """Runs one layer forward and backward, and measures each matrix product on the way back."""

    def __init__(
        self,
        spec: Spec,
        index: int,
        weights: Tensors,
        profiles: dict[str, NoiseProfile],
        batch: SequenceBatch,
    ) -> None:
        super().__init__(spec, weights.__getitem__, batch.sequences)
        self._index = index
        self._profiles = profiles
        self._weights = spec.layer_weights(index)
        self._tokens: Tensor | slice = slice(None)  # The tokens that the current product works on.

    def run(self, x: Tensor, gradient: Tensor) -> Tensors:
        """Takes the layer's input and the gradient at its output. Returns these tensors:

        - "gradient": the gradient at `x`.
        - "costs": [tokens, matrices], the KL that each matrix's noise would add.
        - "used": [tokens, experts], which is 1 where a token reached an expert.
        - "peaks": each expert's largest output.
        - The Hessians of each head's outputs, under the names of the query and key projections.
        """
        experts = self.spec.layers[self._index].mlp.experts
        costs = x.new_zeros(len(x), len(self._profiles))
        self._found = {"costs": costs, "used": x.new_zeros(len(x), experts), "peaks": x.new_zeros(experts)}
        self._costs = dict(zip(self._profiles, costs.T, strict=True))
        output = run_layer(self, self.spec, self._index, x.requires_grad_())
        (earlier,) = torch.autograd.grad(output, x, gradient)
        return self._found | {"gradient": earlier}

    def add_experts(
        self, residual: Tensor | None, x: Tensor, routing: Routing | None, mlp: Mlp, names: LayerNames
    ) -> Tensor:
        self._tokens_of = sort_by_expert(x, routing, mlp)[0]
        return super().add_experts(residual, x, routing, mlp, names)

    def expert(self, x: Tensor, gate: Tensor, names: LayerNames, expert: int) -> Tensor:
        self._tokens = self._tokens_of[expert]
        output = super().expert(x, gate, names, expert)
        if not names.is_dense:
            self._found["used"][self._tokens, expert] = 1
            self._found["peaks"][expert] = output.detach().abs().max()
        return output

    def multiply(self, x: Tensor, matrix: str, gate: Tensor | None = None) -> Tensor:
        columns, rows = self._profiles[matrix]
        role = self._weights[matrix].role
        tokens = self._tokens  # The hook runs later, when `self._tokens` has changed.
        noise = x.detach().square() @ columns * (INT4_NOISE * REAL_COST.get(role, 1) / 2)

        def observe(gradient: Tensor) -> None:
            self._costs[matrix][tokens] = noise * (gradient.square() @ rows)
            mixer = self.spec.layers[self._index].mixer
            if isinstance(mixer, Attention) and role in ("query", "key"):
                heads = normalize(gradient, eps=1e-20).unflatten(1, (-1, mixer.head_dim)).transpose(0, 1)
                self._found[matrix] = heads.mT @ heads

        product = super().multiply(x, matrix)
        product.register_hook(observe)
        return product
