"""How the routers of a quantised model behave on some text."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from moeedge.backends.reference.backend import dequantising
from moeedge.backends.reference.operations import Reference, Routing
from moeedge.measure.report import CAPACITY_FACTOR, CONCENTRATED_ABOVE, RouterTest
from moeedge.model.decoder import run_layer
from moeedge.model.names import LayerNames
from moeedge.model.spec import Mlp
from moeedge.progress import progress_bar
from moeedge.store.folder import Folder


class _RouterRecorder(Reference):
    """Keeps the latest router's probabilities and choices."""

    recorded: tuple[Tensor, Tensor] | None = None

    def route(self, x: Tensor, mlp: Mlp, names: LayerNames) -> Routing:
        routing = super().route(x, mlp, names)
        scores = self.router_scores(x, mlp, names)[0]
        self.recorded = scores / scores.sum(1, keepdim=True), self.routes[-1]
        return routing


def measure_routers(quantised: Folder, sequences: list[list[int]]) -> list[RouterTest | None]:
    """Returns a result for each layer, or None for a dense one. Only one layer is in memory at a time."""
    spec = quantised.manifest.spec
    tests: list[RouterTest | None] = []
    ops = _RouterRecorder(spec, dequantising(quantised.weight_reader()), sequences)
    residual = ops.embed()
    for index in progress_bar(range(len(spec.layers)), "Routing", unit="layer"):
        ops.recorded = None
        residual = run_layer(ops, spec, index, residual)
        tests.append(summarise(*ops.recorded, list(map(len, sequences))) if ops.recorded else None)
    return tests


def summarise(probabilities: Tensor, chosen: Tensor, lengths: Sequence[int]) -> RouterTest:
    """`probabilities` is [tokens, experts], `chosen` is [tokens, top_k], and `lengths` has one per window."""
    experts, top_k = probabilities.shape[1], chosen.shape[1]
    used = torch.zeros_like(probabilities, dtype=torch.bool).scatter_(1, chosen, True)
    windows = used.split(list(lengths))
    counts = used.sum(0)
    shares = counts.double() / chosen.numel()
    top_three = float(shares.sort().values[-3:].sum())
    max_top_three = min(1, 3 / top_k)  # A token cannot choose an expert twice.
    newly_chosen = sum(int((window[1:] & ~window[:-1]).sum()) for window in windows)
    overflowed = sum(
        int((window.sum(0) - math.ceil(CAPACITY_FACTOR * len(window) * top_k / experts)).clamp(min=0).sum())
        for window in windows
    )
    return RouterTest(
        tokens=counts.tolist(),
        top_three_share=top_three,
        # With few experts, even routing already gives the top three over half of their maximum.
        concentrated=top_three > CONCENTRATED_ABOVE * max_top_three and 3 / experts <= max_top_three / 2,
        utilisation=float((counts > 0).double().mean()),
        dead_experts=torch.where(counts == 0)[0].tolist(),
        load_balancing_loss=experts * float(shares @ probabilities.double().mean(0)),
        entropy=float(torch.special.entr(probabilities).sum(1).mean()),
        churn=newly_chosen / max(1, (len(chosen) - len(windows)) * top_k),
        overflow=overflowed / chosen.numel(),
    )
