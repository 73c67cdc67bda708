"""What a little noise in each product would cost, token by token.

To second order, an error d in a product's output costs E[(g . d)^2] / 2 in KL, where g is the gradient of a
random probe whose covariance is the logits' Fisher information.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import normalize

from moeedge.backends.reference.operations import Reference, Routing, sort_by_expert
from moeedge.model.decoder import run_layer
from moeedge.model.spec import Attention, LayerNames, Mlp, Spec
from moeedge.quant.corpus import SequenceBatch
from moeedge.quant.transform import column_energy
from moeedge.quant.workers import Tensors

# The variance of INT4's error over that of a weight.
INT4_NOISE = 0.0085
# The real cost over that of such noise, as measured on Granite with text that calibration had not seen.
# Compensation lowers it. Errors that add up over a sequence's tokens, as a value's do, raise it.
REAL_COST = {"query": 0.12, "key": 0.08, "value": 1.1, "output": 0.7, "gate_up": 0.86, "down": 1.0}


Spread = tuple[Tensor, Tensor]


def noise_spread(weight: Tensor) -> Spread:
    """How rounding noise lies over the inputs, which scaling evens out, and over the outputs."""
    columns = column_energy(weight)
    return columns / columns.mean(), torch.linalg.vector_norm(weight, dim=1).square() / weight.shape[1]


def probe_head(ops: Reference, x: Tensor, seed: int) -> Tensor:
    """The probe's gradient at the last residual."""
    logits = ops.logits(x.requires_grad_())
    chances, seeded = logits.detach().softmax(1), torch.Generator().manual_seed(seed)
    signs = torch.randint(2, logits.shape, generator=seeded, dtype=torch.int8, device="cpu") * 2 - 1
    probe = chances.sqrt() * signs.to(x.device)
    probe -= chances * probe.sum(1, keepdim=True)
    return torch.autograd.grad(logits, x, probe)[0]


class LayerProbe(Reference):
    def __init__(
        self, spec: Spec, index: int, weights: Tensors, spreads: dict[str, Spread], batch: SequenceBatch
    ) -> None:
        super().__init__(spec, weights.__getitem__, batch.sequences)
        self._index, self._spreads, self._weights = index, spreads, spec.layer_weights(index)
        self._tokens: Tensor | slice = slice(None)  # Those that the current product is for.

    def run(self, x: Tensor, gradient: Tensor) -> Tensors:
        """Takes the gradient back to `x`. Also gives "costs" [tokens, matrices], "used" [tokens, experts],
        each expert's "peaks", and the Hessians of the heads under the query's and the key's names."""
        experts = self.spec.layers[self._index].mlp.experts
        costs, used = x.new_zeros(len(x), len(self._spreads)), x.new_zeros(len(x), experts)
        self._found = {"costs": costs, "used": used, "peaks": x.new_zeros(experts)}
        self._costs = dict(zip(self._spreads, costs.T, strict=True))
        output = run_layer(self, self.spec, self._index, x.requires_grad_())
        (earlier,) = torch.autograd.grad(output, x, gradient)
        return self._found | {"gradient": earlier}

    def add_experts(self, x: Tensor, routing: Routing | None, mlp: Mlp, names: LayerNames) -> Tensor:
        self._tokens_of = sort_by_expert(x, routing, mlp)[0]
        return super().add_experts(x, routing, mlp, names)

    def expert(self, x: Tensor, gate: Tensor, names: LayerNames, expert: int) -> Tensor:
        self._tokens = self._tokens_of[expert]
        output = super().expert(x, gate, names, expert)
        self._found["used"][self._tokens, expert] = 1
        self._found["peaks"][expert] = output.detach().abs().max()
        return output

    def multiply(self, x: Tensor, matrix: str, gate: Tensor | None = None) -> Tensor:
        (columns, rows), role, tokens = self._spreads[matrix], self._weights[matrix].role, self._tokens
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
