"""Choosing the matrices that get INT8, under one budget for size and another for the bytes read per token."""

from __future__ import annotations

import math
from statistics import median
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from moeedge.errors import MoeEdgeError
from moeedge.model.spec import LayerNames, Spec
from moeedge.quant.settings import QuantSettings
from moeedge.quant.survey import LayerSurvey
from moeedge.store.head import COARSE_HEAD
from moeedge.store.manifest import Manifest
from moeedge.store.sizes import DEFAULT_SPARE, model_size, read_per_token, read_size, stored_size

# A few experts write the huge activations that attention sinks depend on, and INT4 ruins them.
_SUPER_PEAK_RATIO = 20


class Upgrade(NamedTuple):
    """What taking a matrix from INT4 to INT8 gains in KL, and what it costs in bytes."""

    name: str
    gain: float
    size: int  # Bytes added to the folder.
    read: float  # Bytes added to an average token's reads. For a rarely used expert, this is small.


def super_experts(peaks: list[float]) -> list[int]:
    """Returns the experts whose largest output is far above that of the layer's median expert."""
    typical = median([peak for peak in peaks if peak] or [0])
    return [expert for expert, peak in enumerate(peaks) if peak > _SUPER_PEAK_RATIO * typical]


def fixed_int8(spec: Spec, settings: QuantSettings) -> frozenset[str]:
    """Returns the matrices that get INT8 whatever calibration measures."""
    roles = {name: weight.role for name, weight in spec.weights().items() if weight.role != "table"}
    if settings.bits == 8:
        return frozenset(name for name, role in roles.items() if role != "float") | {COARSE_HEAD}
    # DeltaNet's projection for beta and decay (the role "rates") is small, and its errors grow from token to
    # token. Without calibration text, the value projection is the best guess at the most sensitive matrix.
    wide = ("rates", "value") if settings.method == "rtn" else ("rates",)
    return frozenset(name for name, role in roles.items() if role in wide)


class Budget:
    """The two limits on INT8. Each amount here is a pair: the folder's size, and the bytes read per token."""

    def __init__(self, narrowest: Manifest, other_bytes: int, settings: QuantSettings) -> None:
        """Refuses a limit that even `narrowest`, the model with the fewest INT8 matrices, would exceed."""
        self._manifest = narrowest
        self._other_bytes = other_bytes
        self._limits = settings.max_size, settings.max_read
        self._minimum = np.array([model_size(narrowest, other_bytes), read_per_token(narrowest)])
        self._spare_size, _ = self._remaining(self._minimum, "in INT4")

    def largest_size(self) -> int:
        """Returns the most that the folder may take. With no limit given, super experts can add to it."""
        widest = replace(self._manifest, int8=fixed_int8(self._manifest.spec, QuantSettings(bits=8)))
        return int(min(self._minimum[0] + self._spare_size, model_size(widest, self._other_bytes)))

    def choose_int8(self, surveys: list[LayerSurvey]) -> frozenset[str]:
        fixed = set(self._manifest.int8)
        for index, layer in enumerate(surveys):
            for expert in super_experts(layer.peaks):
                fixed |= {LayerNames(index).gate_up(expert), LayerNames(index).down(expert)}
        upgrades = [
            upgrade
            for index, layer in enumerate(surveys)
            for upgrade in _upgrades(self._manifest.spec, index, layer)
            if upgrade.name not in self._manifest.int8
        ]
        spent = sum((np.array([u.size, u.read]) for u in upgrades if u.name in fixed), self._minimum)
        size, read = self._remaining(spent, "with its super experts in INT8")
        if self._limits[1] is not None:  # The limit must hold for all the text, and the survey saw only part.
            read *= 0.99
        return frozenset(fixed | best_upgrades([u for u in upgrades if u.name not in fixed], size, read))

    def _remaining(self, spent: np.typing.NDArray[np.float64], widths: str) -> list[float]:
        """Returns what is left of each budget. `widths` describes the model in the error for a low limit."""
        if self._limits == (None, None):
            return list(np.maximum(self._minimum * (1 + DEFAULT_SPARE) - spent, 0))
        remaining = []
        for option, limit, needed in zip(("--max-size", "--max-read"), self._limits, spent, strict=True):
            if limit is not None and limit < needed:
                enough = f"{math.ceil(needed / 1e4) / 100:.2f}MB"
                raise MoeEdgeError(f"{option} is too small for this model {widths}. Give at least {enough}.")
            remaining.append(math.inf if limit is None else limit - needed)
        return remaining


def best_upgrades(upgrades: list[Upgrade], size: float, read: float) -> set[str]:
    """Picks upgrades greedily, by gain for their price, until the budgets `size` and `read` are spent.

    A price is a weighted sum of the two costs. Several weightings are tried, and the best result is kept.
    """

    def fill(rate: float) -> list[Upgrade]:
        def worth(upgrade: Upgrade) -> float:
            price = rate * upgrade.size / (size + 1) + (1 - rate) * upgrade.read / (read + 1)
            return upgrade.gain / (price + 1e-30)

        chosen = []
        size_left, read_left = size, read
        for upgrade in sorted(upgrades, key=worth, reverse=True):
            if upgrade.size <= size_left and upgrade.read <= read_left:
                chosen.append(upgrade)
                size_left, read_left = size_left - upgrade.size, read_left - upgrade.read
        return chosen

    best = max((fill(step / 32) for step in range(33)), key=lambda chosen: sum(u.gain for u in chosen))
    return {upgrade.name for upgrade in best}


def _upgrades(spec: Spec, index: int, layer: LayerSurvey) -> list[Upgrade]:
    names = LayerNames(index)
    weights = spec.layer_weights(index)
    shares = dict.fromkeys(weights, 1.0)
    for expert, share in enumerate(layer.traffic):
        shares[names.gate_up(expert)] = shares[names.down(expert)] = share
    return [
        Upgrade(
            name,
            gain,
            stored_size(weights[name], 8) - stored_size(weights[name], 4),
            (read_size(weights[name], 8) - read_size(weights[name], 4)) * shares[name],
        )
        for name, gain in layer.sensitivity.items()
    ]
