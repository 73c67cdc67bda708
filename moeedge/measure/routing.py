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
from moeedge.model.spec import LayerNames, Mlp
from moeedge.progress import progress_bar
from moeedge.store.folder import Folder


class _Listener(Reference):
    heard: tuple[Tensor, Tensor] | None = None

    def route(self, x: Tensor, mlp: Mlp, names: LayerNames) -> Routing:
        routing = super().route(x, mlp, names)
        scores = self.router_scores(x, mlp, names)[0]
        self.heard = scores / scores.sum(1, keepdim=True), self.routes[-1]
        return routing


def measure_routers(quantised: Folder, sequences: list[list[int]]) -> list[RouterTest | None]:
    """For each layer, with one in memory at a time."""
    spec, tests = quantised.manifest.spec, list[RouterTest | None]()
    ops = _Listener(spec, dequantising(quantised.weight_reader()), sequences)
    residual = ops.embed()
    for index in progress_bar(range(len(spec.layers)), "Routing", unit="layer"):
        ops.heard = None
        residual = run_layer(ops, spec, index, residual)
        tests.append(summarise(*ops.heard, list(map(len, sequences))) if ops.heard else None)
    return tests


def summarise(chances: Tensor, chosen: Tensor, lengths: Sequence[int]) -> RouterTest:
    """From each token's chances [tokens, experts] and choices [tokens, top_k], and the windows' lengths."""
    experts, top_k = chances.shape[1], chosen.shape[1]
    used = torch.zeros_like(chances, dtype=torch.bool).scatter_(1, chosen, True)
    windows, counts = used.split(list(lengths)), used.sum(0)
    shares = counts.double() / chosen.numel()
    top_three = float(shares.sort().values[-3:].sum())
    most = min(1, 3 / top_k)  # A token cannot choose an expert twice.
    arrivals = sum(int((window[1:] & ~window[:-1]).sum()) for window in windows)
    overflowed = sum(
        int((window.sum(0) - math.ceil(CAPACITY_FACTOR * len(window) * top_k / experts)).clamp(min=0).sum())
        for window in windows
    )
    return RouterTest(
        tokens=counts.tolist(),
        top_three_share=top_three,
        # With few experts, even routing already gives the top three over half of the most.
        concentrated=top_three > CONCENTRATED_ABOVE * most and 3 / experts <= most / 2,
        utilisation=float((counts > 0).double().mean()),
        dead_experts=torch.where(counts == 0)[0].tolist(),
        load_balancing_loss=experts * float(shares @ chances.double().mean(0)),
        entropy=float(torch.special.entr(chances).sum(1).mean()),
        churn=arrivals / max(1, (len(chosen) - len(windows)) * top_k),
        overflow=overflowed / chosen.numel(),
    )
