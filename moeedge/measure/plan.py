"""Whether a model fits a device, and how fast it could decode there. It is worked out, not measured."""

from __future__ import annotations

import math
from functools import cache

import numpy as np
import psutil
from msgspec import Struct

from moeedge.backends.cpu.layout import LAYOUT as CPU_LAYOUT
from moeedge.backends.cpu.needs import cpu_needs
from moeedge.backends.cuda.layout import LAYOUT as CUDA_LAYOUT
from moeedge.backends.experts.budget import (
    MemoryLimits,
    MemoryNeeds,
    divide_memory,
    least_memory,
    starting_policy,
)
from moeedge.backends.experts.files import LayerFiles
from moeedge.backends.experts.policy import ABSENT
from moeedge.backends.packing import Layout
from moeedge.device.limits import default_threads
from moeedge.device.target import Target, known_targets
from moeedge.measure.random_model import manifest_for
from moeedge.model.spec import EMBEDDING, Spec
from moeedge.model.state import PAGE, bytes_per_position, bytes_read, model_states
from moeedge.store.manifest import Manifest
from moeedge.store.sizes import DEFAULT_SPARE, check_size, model_size

_TOKENIZER_BYTES_PER_TOKEN = 45
_PYTHON_BYTES = 170_000_000  # This includes its libraries and a tokenizer.
_GPU_WORKING_BYTES = 500_000_000  # Buffers, and the driver's context.
_DISK_GB_PER_S, _PCIE_GB_PER_S = 2.0, 10.0  # Assumed: a modest NVMe drive, and eight lanes of PCIe 4.


class Paged(Struct):
    """How the model would run under a budget that does not hold every expert."""

    memory_bytes: int
    context: int
    resident_share: float
    hit_rate: float
    fetched_per_token: int
    refill_gb_per_s: float
    projected_tokens_per_second: float


class Fit(Struct):
    target: str
    backend: str
    bundle_bytes: int
    needed_bytes: int
    least_bytes: int
    available_bytes: int | None
    fits: bool | None
    remedy: str | None
    bytes_per_token: int
    projected_tokens_per_second: float | None
    projected_tokens_per_second_at_full_context: float | None
    paged: Paged | None

    def verdict(self) -> str:
        needs = f"It needs about {self.needed_bytes / 1e6:,.0f} MB"
        if self.available_bytes is None:
            return f"{needs}. Add memory_gb to the target to see whether that fits."
        available = f"{self.available_bytes / 1e6:,.0f} MB"
        return f"{needs} of the {available} on '{self.target}'. {self.remedy or ''}".strip()


def count_parameters(spec: Spec) -> tuple[int, int]:
    """Returns the total, and the number that are active for one token."""
    weights = spec.weights()
    total = sum(math.prod(weight.shape) for weight in weights.values())
    if not spec.tied_head:
        del weights[EMBEDDING]
    return total, round(sum(math.prod(weight.shape) * weight.share for weight in weights.values()))


class Planner:
    def __init__(self, model: Spec | Manifest, limits: MemoryLimits) -> None:
        """A spec stands for what the default settings would make of it."""
        self._manifest = manifest_for(model, []) if isinstance(model, Spec) else model
        self.spec = self._manifest.spec
        self._states = model_states(self.spec)
        self._limits = limits
        # The quantiser nearly always spends its budget for reads, and only part of that for size.
        spare = DEFAULT_SPARE if isinstance(model, Spec) else 0.0
        self._size_growth, self._read_growth = 1 + 0.7 * spare, 1 + spare
        self.cache_bytes = limits.context * bytes_per_position(self._states)
        self._on = cache(self._on_layout)

    def quantised_bytes(self) -> int:
        return int(
            model_size(self._manifest, _TOKENIZER_BYTES_PER_TOKEN * self.spec.vocab) * self._size_growth
        )

    def fit(self, target: Target, refill_gb_per_s: float | None = None) -> Fit:
        layout = CUDA_LAYOUT if target.sm else CPU_LAYOUT
        context = self._limits.context
        weights, read, needs = self._on(layout)
        needed = needs.fixed + needs.all_experts + needs.cache(context)
        least = least_memory(needs, self._limits)
        caps = (_available(target), self._limits.memory)
        available = min((cap for cap in caps if cap is not None), default=None)
        fits = None if available is None else needed <= available
        bandwidth = target.bandwidth_gb_per_s
        ceiling = bandwidth and bandwidth * 1e9 / (read + bytes_read(self._states, 0))
        refill = refill_gb_per_s or (_PCIE_GB_PER_S if target.engines == "tensorrt-rtx" else _DISK_GB_PER_S)
        paged = (
            self._paged(needs, available, refill, ceiling)
            if available and least <= available < needed
            else None
        )
        return Fit(
            target=target.name,
            backend=layout.folder,
            bundle_bytes=weights + _TOKENIZER_BYTES_PER_TOKEN * self.spec.vocab + check_size(self.spec),
            needed_bytes=needed,
            least_bytes=least,
            available_bytes=available,
            fits=fits,
            remedy=self._remedy(needs, available, paged) if available and not fits else None,
            bytes_per_token=read,
            projected_tokens_per_second=ceiling,
            projected_tokens_per_second_at_full_context=bandwidth
            and bandwidth * 1e9 / (read + bytes_read(self._states, context)),
            paged=paged,
        )

    def _on_layout(self, layout: Layout) -> tuple[int, int, MemoryNeeds]:
        """Returns the weights' size, what a token reads of them, and the memory needed."""
        files = LayerFiles(layout, self._manifest)
        weights = sum(cuts[-1] for cuts in files.cuts.values())
        growth = int(weights * (self._size_growth - 1))
        if layout is CPU_LAYOUT:
            needs = cpu_needs(files, _PYTHON_BYTES + growth, default_threads())
        else:
            needs = files.needs(_GPU_WORKING_BYTES + growth, self._states)
        return weights + growth, int(layout.bytes_per_token(self._manifest) * self._read_growth), needs

    def _paged(self, needs: MemoryNeeds, memory: int, refill: float, ceiling: float | None) -> Paged | None:
        """Assumes a pool of calibration's most used experts. The real policy usually does better."""
        allocation = divide_memory(needs, self._limits, memory)
        if allocation.pool is None:
            return None
        policy = starting_policy(self._manifest, needs.experts, allocation.pool)
        uses = np.concatenate(self._manifest.expert_shares())
        missed = uses * (policy.offsets == ABSENT)
        fetched = int(missed @ policy.sizes)
        speed = min(refill * 1e9 / (fetched or 1), ceiling or math.inf)
        hit_rate = float(1 - missed.sum() / uses.sum())
        return Paged(
            memory, allocation.context, policy.pool / needs.all_experts, hit_rate, fetched, refill, speed
        )

    def _remedy(self, needs: MemoryNeeds, available: int, paged: Paged | None) -> str:
        resident = needs.fixed + needs.all_experts
        if (longest := (available - resident) // (needs.cache(1) or 1) * PAGE) > 0:
            return f"Run it with --context {longest}."
        gpus = [(_available(target) or 0, name) for name, target in known_targets().items() if target.sm]
        roomy = [name for room, name in sorted(gpus) if room >= resident + self.cache_bytes]
        speed = f"{paged.projected_tokens_per_second:,.0f}" if paged else ""
        start = f"It runs from an expert cache, at about {speed} tokens/s. Or use" if paged else "Use"
        return f"{start} a smaller model" + (f", or a larger device, such as {roomy[0]}." if roomy else ".")


def _available(target: Target) -> int | None:
    """A CPU target that states no memory is this machine."""
    if gibibytes := target.usable_gb or target.memory_gb:
        return int(gibibytes * 2**30)
    return None if target.sm else psutil.virtual_memory().total
