"""`moeedge.plan`"""

from __future__ import annotations

import logging
from numbers import Real

from msgspec import Struct

from moeedge.arguments import AnyPath, as_path
from moeedge.backends.experts.budget import MemoryLimits
from moeedge.device.target import find_target, known_targets
from moeedge.errors import explaining_os_errors
from moeedge.loading import choose_context
from moeedge.measure.plan import Fit, Planner, count_parameters
from moeedge.model.architecture import read_config, read_spec
from moeedge.runtime.settings import check_range, parse_size
from moeedge.sources import find_config, open_stored

logger = logging.getLogger(__name__)


class Projection(Struct):
    parameters: int
    active_parameters: int
    quantised_bytes: int
    context: int
    cache_bytes: int
    targets: list[Fit]


@explaining_os_errors()
def plan(
    model: AnyPath,
    *,
    target: AnyPath | None = None,
    context: int | None = None,
    memory: str | int | None = None,
    refill: float | None = None,
) -> Projection:
    """Works out from the config alone whether a model fits a target, or each known one, and its top speed.

    `memory` lowers what the device offers. `refill` is how fast missing experts arrive, in GB/s.
    """
    name = as_path("model", model)
    budget = None if memory is None else parse_size(memory)
    if refill is not None:
        check_range("refill", refill, Real, 0.001, 10_000)
    targets = known_targets().values() if target is None else [find_target(as_path("target", target))]
    stored = open_stored(name)
    spec = stored.manifest.spec if stored else read_spec(read_config(find_config(name)))
    request = MemoryLimits(choose_context(spec.max_positions, context), context is None, budget)
    planner = Planner(stored.manifest if stored else spec, request)
    fits = [planner.fit(each, refill) for each in targets]
    if smaller := [fit.target for fit in fits if budget and fit.available_bytes != budget]:
        logger.warning(
            f"--memory is more than {', '.join(smaller)} can give, so the device's own memory is used there."
        )
    total, active = count_parameters(spec)
    return Projection(total, active, planner.quantised_bytes(), request.context, planner.cache_bytes, fits)
