"""Which matrices get INT8: those that repay it best, under a budget for size and one for bytes per token."""

from __future__ import annotations

import math
from statistics import median
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from moeedge.backends.cpu.layout import LAYOUT
from moeedge.errors import MoeEdgeError
from moeedge.model.spec import LayerNames, Spec
from moeedge.quant.settings import QuantSettings
from moeedge.quant.survey import LayerSurvey
from moeedge.store.head import COARSE_HEAD
from moeedge.store.manifest import Manifest
from moeedge.store.sizes import DEFAULT_SPARE, model_size, stored_size

# A few experts write the huge activations that attention sinks rest on, and INT4 ruins them.
_SUPER_PEAK_RATIO = 20


class Upgrade(NamedTuple):
    """What taking a matrix from INT4 to INT8 gains in KL, and what it costs in bytes."""

    name: str
    gain: float
    size: int
    read: float  # A rarely used expert adds hardly any.


def super_experts(peaks: list[float]) -> list[int]:
    """Those whose largest output is far above that of the layer's typical expert."""
    typical = median([peak for peak in peaks if peak] or [0])
    return [expert for expert, peak in enumerate(peaks) if peak > _SUPER_PEAK_RATIO * typical]


def fixed_int8(spec: Spec, settings: QuantSettings) -> frozenset[str]:
    """The matrices that get INT8 whatever is measured."""
    roles = {name: weight.role for name, weight in spec.weights().items() if weight.role != "table"}
    if settings.bits == 8:
        return frozenset(name for name, role in roles.items() if role != "float") | {COARSE_HEAD}
    # Rates are few, and their errors compound. With no text to measure on, values are the best guess.
    wide = ("rates", "value") if settings.method == "rtn" else ("rates",)
    return frozenset(name for name, role in roles.items() if role in wide)


class Budget:
    """Sizes come in pairs: of the folder, and of the weights that a token reads in a CPU bundle."""

    def __init__(self, narrowest: Manifest, other_bytes: int, settings: QuantSettings) -> None:
        self._manifest, self._other_bytes = narrowest, other_bytes
        self._limits = settings.max_size, settings.max_read
        self._floor = np.array([model_size(narrowest, other_bytes), LAYOUT.bytes_per_token(narrowest)])
        self._room(self._floor, "in INT4")

    def largest_size(self) -> int:
        """Short of any super experts that the limit does not cover."""
        widest = replace(self._manifest, int8=fixed_int8(self._manifest.spec, QuantSettings(bits=8)))
        size = self._floor[0] + self._room(self._floor, "in INT4")[0]
        return int(min(size, model_size(widest, self._other_bytes)))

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
        spent = sum((np.array([u.size, u.read]) for u in upgrades if u.name in fixed), self._floor)
        size, read = self._room(spent, "with its super experts in INT8")
        if self._limits[1] is not None:  # The limit must hold for all the text, and the survey saw only part.
            read *= 0.99
        return frozenset(fixed | best_upgrades([u for u in upgrades if u.name not in fixed], size, read))

    def _room(self, spent: np.typing.NDArray[np.float64], how: str) -> list[float]:
        if self._limits == (None, None):
            return list(np.maximum(self._floor * (1 + DEFAULT_SPARE) - spent, 0))
        for option, limit, least in zip(("--max-size", "--max-read"), self._limits, spent, strict=True):
            if limit is not None and limit < least:
                enough = f"{math.ceil(least / 1e4) / 100:.2f}MB"
                raise MoeEdgeError(f"{option} is too small for this model {how}. Give at least {enough}.")
        return [
            math.inf if limit is None else limit - least
            for limit, least in zip(self._limits, spent, strict=True)
        ]


def best_upgrades(upgrades: list[Upgrade], size: float, read: float) -> set[str]:
    """Greedy by gain for the price, at the best of several exchange rates between the two budgets."""

    def fill(rate: float) -> list[Upgrade]:
        def worth(upgrade: Upgrade) -> float:
            price = rate * upgrade.size / (size + 1) + (1 - rate) * upgrade.read / (read + 1)
            return upgrade.gain / (price + 1e-30)

        chosen, size_left, read_left = [], size, read
        for upgrade in sorted(upgrades, key=worth, reverse=True):
            if upgrade.size <= size_left and upgrade.read <= read_left:
                chosen.append(upgrade)
                size_left, read_left = size_left - upgrade.size, read_left - upgrade.read
        return chosen

    best = max((fill(step / 32) for step in range(33)), key=lambda chosen: sum(u.gain for u in chosen))
    return {upgrade.name for upgrade in best}


def _upgrades(spec: Spec, index: int, layer: LayerSurvey) -> list[Upgrade]:
    names, weights = LayerNames(index), spec.layer_weights(index)
    shares = dict.fromkeys(weights, 1.0)
    for expert, share in enumerate(layer.traffic):
        shares[names.gate_up(expert)] = shares[names.down(expert)] = share
    return [
        Upgrade(
            name,
            gain,
            stored_size(weights[name], 8) - stored_size(weights[name], 4),
            (LAYOUT.measure(weights[name], 8)[2] - LAYOUT.measure(weights[name], 4)[2]) * shares[name],
        )
        for name, gain in layer.sensitivity.items()
    ]
