"""Choosing each matrix's width, under one budget for size and another for the bytes read per token."""

from __future__ import annotations

import math
from collections import defaultdict
from itertools import pairwise
from statistics import fmean, median
from typing import NamedTuple

import numpy as np

from moeedge.errors import MoeEdgeError
from moeedge.model.names import LayerNames
from moeedge.model.spec import Spec
from moeedge.quant.settings import LEAST_TRUNK_BITS, QuantSettings
from moeedge.quant.survey import Survey
from moeedge.store.head import COARSE_HEAD
from moeedge.store.layout import stored_matrices
from moeedge.store.manifest import Manifest
from moeedge.store.sizes import bytes_per_token, matrix_shares, model_size
from moeedge.store.weights import WIDTHS

# A matrix's squared error at each width, as a multiple of that at 4 bits. Measured on Granite's experts.
RELATIVE_ERROR = {2: 12.6, 3: 3.68, 4: 1.0, 5: 0.248, 6: 0.063, 8: 0.004}
# An expert's sensitivity is mixed with this share of its layer's mean. An expert that is idle on the surveyed
# text may be busy on other text, and would otherwise get too few bits.
_HEDGE = 0.5
# A few experts write the huge activations that attention sinks depend on, and a narrow width ruins them.
_SUPER_PEAK_RATIO = 20
# From this size on, a coarse head of 2 bits saves more bytes than its longer shortlist costs.
_LARGE_VOCAB = 16384


class Upgrade(NamedTuple):
    """What taking a matrix up to the next width gains in KL, and what it costs in bytes."""

    name: str
    bits: int
    gain: float
    size: int  # Bytes added to the folder.
    read: float  # Bytes added to an average token's reads. For a rarely used expert, this is small.


def super_experts(peaks: list[float]) -> list[int]:
    """Returns the experts whose largest output is far above that of the layer's median expert."""
    typical = median([peak for peak in peaks if peak] or [0])
    return [expert for expert, peak in enumerate(peaks) if peak > _SUPER_PEAK_RATIO * typical]


def narrowest_widths(spec: Spec, settings: QuantSettings) -> dict[str, int]:
    """Returns the fewest bits that each matrix may have. Without calibration, these are the widths."""
    surveyed = settings.method != "rtn" and (settings.average_bits < 8 or settings.limited)
    bits = WIDTHS[0] if surveyed else int(settings.average_bits)
    # DeltaNet's projection for beta and decay (the role "rates") is small, and its errors grow from token to
    # token. Without calibration text, the value projection is the best guess at the most sensitive matrix.
    wide = ("rates", "value") if settings.method == "rtn" else ("rates",)
    widths = {}
    for name, weight in stored_matrices(spec).items():
        is_large_head = name == COARSE_HEAD and spec.vocab >= _LARGE_VOCAB and surveyed
        may_be_narrow = weight.role in ("gate_up", "down") or is_large_head
        widths[name] = 8 if weight.role in wide else bits if may_be_narrow else max(bits, LEAST_TRUNK_BITS)
    return widths


class Budget:
    """The two limits on the widths. Each amount here is a pair: the folder's size, and a token's reads."""

    def __init__(self, manifest: Manifest, other_bytes: int, settings: QuantSettings) -> None:
        """Refuses a limit that even the narrowest widths would exceed."""
        self._manifest = manifest
        self._other_bytes = other_bytes
        self._given = {"--max-size": settings.max_size, "--max-read": settings.max_read}
        self.narrowest = narrowest_widths(manifest.spec, settings)
        self._check(self._amounts(self.narrowest), "at the fewest bits")
        given = [limit or math.inf for limit in self._given.values()]
        self._limits = np.minimum(self._amounts_at(settings.average_bits), given)

    def largest_size(self) -> int:
        """Returns the most that the folder may take. With no limit given, super experts can add to it."""
        return int(max(self._limits[0], self._amounts(self.narrowest)[0]))

    def choose_widths(self, found: Survey) -> dict[str, int]:
        least = dict(self.narrowest)
        for index, layer in enumerate(found.layers):
            for expert in super_experts(layer.peaks):
                least[LayerNames(index).gate_up(expert)] = least[LayerNames(index).down(expert)] = 8
        self._check(spent := self._amounts(least), "with its super experts at 8 bits")
        upgrades = _upgrades(self._manifest.with_widths(least), found)
        size, read = np.maximum(self._limits - spent, 0)
        if self._limits[1] >= self._amounts_at(8)[1]:  # Then there is no limit, and so no need for a margin.
            read = math.inf
        # The limit on reads must hold for all the text, and the survey saw only part.
        read *= 1 - (found.tokens + 1) ** -0.5
        while True:
            widths = least | best_upgrades(upgrades, size, read)
            # The padding between weights is known only now.
            if (excess := self._amounts(widths)[0] - max(self._limits[0], spent[0])) <= 0:
                return widths
            size = max(size - excess, 0)

    def _amounts(self, widths: dict[str, int]) -> np.typing.NDArray[np.float64]:
        manifest = self._manifest.with_widths(widths)
        return np.array([model_size(manifest, self._other_bytes), bytes_per_token(manifest)], np.float64)

    def _amounts_at(self, bits: float) -> np.typing.NDArray[np.float64]:
        """Returns what the model would take if every matrix had this many bits.

        The reads allow for matrices that must be wider. Otherwise they would leave the experts no bits.
        """

        def uniform(width: int) -> np.typing.NDArray[np.float64]:
            size = self._amounts(dict.fromkeys(self.narrowest, width))[0]
            widths = {name: max(width, least) for name, least in self.narrowest.items()}
            return np.array([size, self._amounts(widths)[1]])

        narrow, wide = next(pair for pair in pairwise(WIDTHS) if bits <= pair[1])
        low, high = uniform(narrow), uniform(wide)
        return low + (high - low) * (bits - narrow) / (wide - narrow)

    def _check(self, needed: np.typing.NDArray[np.float64], widths: str) -> None:
        for (option, limit), least in zip(self._given.items(), needed, strict=True):
            if limit is not None and limit < least:
                enough = f"{math.ceil(least / 1e4) / 100:.2f}MB"
                raise MoeEdgeError(f"{option} is too small for this model {widths}. Give at least {enough}.")


def best_upgrades(upgrades: list[Upgrade], size: float, read: float) -> dict[str, int]:
    """Takes upgrades greedily, by gain for their price, until the budgets `size` and `read` are spent.

    A price is a weighted sum of the two costs. Several weightings are tried, and the best result is kept.
    A matrix's upgrades must be listed from the narrowest, and each must gain less for a byte than the last.
    """
    table = np.array([(each.gain, each.size, each.read) for each in upgrades]).reshape(-1, 3)
    gains, costs, limits = table[:, 0], table[:, 1:], np.array([size, read])

    def ranked(rate: float) -> np.typing.NDArray[np.intp]:
        prices = costs @ ([rate, 1 - rate] / (limits + 1))
        return np.argsort(-gains / (prices + 1e-30), kind="stable")

    def gain_before_a_limit(order: np.typing.NDArray[np.intp]) -> float:
        return float(gains[order] @ (costs[order].cumsum(0) <= limits).all(1))

    widths: dict[str, int] = {}
    stopped = set()
    for index in max((ranked(step / 128) for step in range(1, 128)), key=gain_before_a_limit):
        upgrade = upgrades[index]
        if upgrade.name in stopped or upgrade.size > size or upgrade.read > read:
            stopped.add(upgrade.name)
        else:
            widths[upgrade.name] = upgrade.bits
            size, read = size - upgrade.size, read - upgrade.read
    return widths


def _upgrades(narrowest: Manifest, found: Survey) -> list[Upgrade]:
    regions = narrowest.all_regions()
    shares = matrix_shares([layer.traffic for layer in found.layers])
    upgrades = []
    for name, sensitivity in _hedged(narrowest, found).items():
        region = regions[name]
        errors = {bits: error for bits, error in RELATIVE_ERROR.items() if bits >= region.bits}
        if name == COARSE_HEAD and region.bits == 2:  # Its longer shortlist makes up for a third bit.
            errors[2] = errors.pop(3)
        for narrow, wide in pairwise(errors):
            gain = sensitivity * (errors[narrow] - errors[wide])
            size = region.rows * region.columns * (wide - narrow) // 8
            upgrades.append(Upgrade(name, wide, gain, size, size * shares.get(name, 1)))
    return upgrades


def _hedged(narrowest: Manifest, found: Survey) -> dict[str, float]:
    """Returns the sensitivity of each matrix that can be wider. So super experts do not raise the means."""
    alike = defaultdict(dict[str, float], head={COARSE_HEAD: found.head_sensitivity})
    for index, layer in enumerate(found.layers):
        weights = narrowest.spec.layer_weights(index)
        for name, sensitivity in layer.sensitivity.items():
            if narrowest.bits(name) < WIDTHS[-1]:
                alike[f"{index} {weights[name].role}" if weights[name].share < 1 else name][name] = (
                    sensitivity
                )
    hedged: dict[str, float] = {}
    for matrices in alike.values():
        mean = fmean(matrices.values())
        hedged |= {name: (1 - _HEDGE) * own + _HEDGE * mean for name, own in matrices.items()}
    return hedged
