"""What a report measures on the user's own text."""

from __future__ import annotations

import numpy as np

from moeedge.backends.experts.budget import MemoryLimits
from moeedge.device.target import Target
from moeedge.language_model import Model
from moeedge.measure import quality
from moeedge.measure.plan import Planner
from moeedge.measure.replay import CONTEXT, Routes, cache_sizes
from moeedge.measure.report import OnText
from moeedge.measure.routing import measure_routers
from moeedge.store.folder import Folder

_REPLAYED_TOKENS = 2048


def measure_on_text(
    stored: Folder,
    model: Model,
    sequences: list[list[int]],
    original: quality.Original | None,
    target: Target,
) -> OnText:
    manifest = stored.manifest
    result = OnText(sum(map(len, sequences)), target.name)
    if original:
        tokens = [token for sequence in sequences for token in sequence]
        scores = quality.evaluate(model, original, quality.cut_windows(model, tokens))
        result.kl, result.top1_agreement = scores.kl, scores.top1_agreement
    if any(layer.mlp.router for layer in manifest.spec.layers):
        result.router_tests = measure_routers(stored, sequences)
        needs = Planner(manifest, MemoryLimits(CONTEXT)).needs(target)
        result.cache_sizes = cache_sizes(manifest, _routes(model, sequences), target, needs)
    return result


def _routes(model: Model, sequences: list[list[int]]) -> Routes:
    """Shared experts are added, as they take room in the cache too."""
    scored, left = [], _REPLAYED_TOKENS
    for sequence in sequences:
        if left > 0:
            scored.append(model.score(sequence[: model.context_length]).routes)
            left -= len(sequence)
    routed = [(number, layer.mlp) for number, layer in enumerate(model.spec.layers) if layer.mlp.router]
    routes = {}
    for (layer, mlp), parts in zip(routed, zip(*scored, strict=True), strict=True):
        chosen = np.concatenate(parts)
        routes[layer] = np.hstack([chosen, np.tile(np.arange(mlp.routed, mlp.experts), (len(chosen), 1))])
    return routes
