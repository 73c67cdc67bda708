"""Whether a model fits a device, and how fast it could decode there. It is worked out, not measured."""

from __future__ import annotations

import math
from functools import cached_property, partial

import numpy as np
import psutil
from msgspec import Struct

from moeedge.backends.cpu.needs import cpu_needs
from moeedge.backends.cpu.packed_state import DEFAULT_KV_TYPE, PackedState
from moeedge.backends.experts.budget import (
    MemoryLimits,
    MemoryNeeds,
    divide_memory,
    least_memory,
)
from moeedge.backends.experts.files import LayerFiles
from moeedge.device.limits import default_threads
from moeedge.device.target import Target, known_targets
from moeedge.measure.expected_speed import Host, TokenWork, power_modes, token_seconds
from moeedge.measure.placements import DISK_GB_PER_S, PCIE_GB_PER_S, Placements, PlacementSpeed, is_discrete
from moeedge.measure.random_model import manifest_for
from moeedge.model.names import EMBEDDING
from moeedge.model.spec import Spec
from moeedge.model.state import PAGE, States, bytes_per_position, bytes_read, model_states
from moeedge.quant.settings import DEFAULT_BITS, LEAST_TRUNK_BITS
from moeedge.store.layout import is_matrix
from moeedge.store.manifest import Manifest
from moeedge.store.sizes import average_bits, bytes_per_token, model_size

_TOKENIZER_BYTES_PER_TOKEN = 45
_PYTHON_BYTES = 170_000_000  # This includes its libraries and a tokenizer.
_GPU_WORKING_BYTES = 500_000_000  # Buffers, and the driver's context.
# The fewest bits to suggest. A few matrices must be wider than 2, so an average of 2 cannot be reached.
FEWEST_BITS = 2.1


class BestSize(Struct):
    """What `quantize --target` would make: the default size if that fits, and else the largest that does."""

    bits: float
    bytes: int
    projected_tokens_per_second: float | None


class Paged(Struct):
    """How the model would run under a budget that does not hold every expert."""

    memory_bytes: int
    context: int
    resident_share: float
    hit_rate: float
    fetched_per_token: int
    refill_gb_per_s: float
    projected_tokens_per_second: float
    placements: list[PlacementSpeed]  # `run` takes the first.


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
    # The speeds to expect in the fastest power mode. With `paged`, they count its fetches.
    projected_tokens_per_second: float | None
    projected_tokens_per_second_at_full_context: float | None
    projected_tokens_per_second_by_power_mode: dict[str, float]
    ceiling_tokens_per_second: float | None  # The full bandwidth, divided by the bytes.
    paged: Paged | None
    best: BestSize | None  # None if no size fits, or if the target's memory is unknown.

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
        self.spec = model if isinstance(model, Spec) else model.spec
        self._manifest = self._default if isinstance(model, Spec) else model
        self._states = model_states(self.spec)
        self._cpu_states = model_states(self.spec, DEFAULT_KV_TYPE)
        self._limits = limits
        self.quantised_bytes = self._size_of(self._manifest)
        self._read = bytes_per_token(self._manifest)
        files = LayerFiles(self._manifest)
        self._cpu_needs = cpu_needs(
            files,
            PackedState(self.spec, DEFAULT_KV_TYPE, limits.context).states,
            _PYTHON_BYTES,
            default_threads(),
        )
        self._gpu_needs = files.needs(_GPU_WORKING_BYTES, self._states)

    def cache_bytes(self, target: Target | None) -> int:
        """With no target, it is for a GPU."""
        return self._limits.context * bytes_per_position(self._states_on(target))

    def most_bits(self, target: Target) -> float | None:
        """Returns the largest average width that fits, which may be over 8. None means unknown memory."""
        if (available := self._available(target)) is None:
            return None
        needs = self.needs(target)
        spare = available - needs.fixed - needs.all_experts - needs.cache(self._limits.context)
        bits, size, _ = self._baseline
        return math.floor(100 * (bits + (self.quantised_bytes + spare - size) / self._per_bit[0])) / 100

    def fit(self, target: Target, refill: float | None = None, host: Host | None = None) -> Fit:
        context, read, needs = self._limits.context, self._read, self.needs(target)
        needed = needs.fixed + needs.all_experts + needs.cache(context)
        least = least_memory(needs, self._limits)
        available = self._available(target)
        fits = None if available is None else needed <= available
        bandwidth = target.bandwidth_gb_per_s
        must_page = bool(available and least <= available < needed)
        page = partial(self._paged, memory=available or 0, refill=refill, host=host or Host())
        paged = page(target, 0) if must_page else None

        def speed(device: Target, position: int = 0) -> float | None:
            if paged and (there := page(device, position)):
                return there.projected_tokens_per_second
            return self._speed(device, read, position) if not available or least <= available else None

        by_mode = {name: found for name, device in power_modes(target).items() if (found := speed(device))}
        best = self._best_size(target)
        return Fit(
            target=target.name,
            backend="cuda" if target.sm else "cpu",
            bundle_bytes=self.quantised_bytes,
            needed_bytes=needed,
            least_bytes=least,
            available_bytes=available,
            fits=fits,
            remedy=self._remedy(target, available, paged, best) if available and not fits else None,
            bytes_per_token=read,
            projected_tokens_per_second=speed(target),
            projected_tokens_per_second_at_full_context=speed(target, paged.context if paged else context),
            projected_tokens_per_second_by_power_mode=by_mode,
            ceiling_tokens_per_second=bandwidth and bandwidth * 1e9 / (read + bytes_read(self._states, 0)),
            paged=paged,
            best=best,
        )

    @cached_property
    def _default(self) -> Manifest:
        return manifest_for(self.spec, DEFAULT_BITS)

    @cached_property
    def _baseline(self) -> tuple[float, int, int]:
        """The default model's average width, its size, and what a token reads of it."""
        return average_bits(self._default), self._size_of(self._default), bytes_per_token(self._default)

    @cached_property
    def _per_bit(self) -> tuple[float, float, float]:
        """What one more bit adds to the size, to a token's reads, and to its reads outside the MLPs."""
        matrices = [
            x for x in self._manifest.all_regions().values() if is_matrix(x.weight) and x.weight.share
        ]
        sizes = np.array([region.rows * region.columns / 8 for region in matrices])
        shares = [region.weight.share for region in matrices]
        in_trunk = [region.weight.role not in ("gate_up", "down") for region in matrices]
        return float(sizes.sum()), float(sizes @ shares), float(sizes @ in_trunk)

    @cached_property
    def _work(self) -> TokenWork:
        return TokenWork.of(self._manifest)

    def _speed(self, target: Target, read: float, position: int = 0) -> float | None:
        if not target.bandwidth_gb_per_s:
            return None
        return 1 / token_seconds(target, self._work, read + bytes_read(self._states_on(target), position))

    def _size_of(self, manifest: Manifest) -> int:
        return model_size(manifest, _TOKENIZER_BYTES_PER_TOKEN * self.spec.vocab)

    def _states_on(self, target: Target | None) -> States:
        return self._states if target is None or target.sm else self._cpu_states

    def needs(self, target: Target) -> MemoryNeeds:
        return self._gpu_needs if target.sm else self._cpu_needs

    def _available(self, target: Target) -> int | None:
        room = _device_memory(target)
        caps = (None if room is None else max(1, room - self._limits.reserved), self._limits.memory)
        return min((cap for cap in caps if cap is not None), default=None)

    def _best_size(self, target: Target) -> BestSize | None:
        if (most := self.most_bits(target)) is None or most < FEWEST_BITS:
            return None
        bits = min(most, DEFAULT_BITS)
        usual_bits, *usual = self._baseline
        size, read = np.array(usual) + np.array(self._per_bit[:2]) * (bits - usual_bits)
        read += self._per_bit[2] * max(0, LEAST_TRUNK_BITS - bits)
        return BestSize(bits, int(size), self._speed(target, float(read)))

    def _paged(
        self, target: Target, position: int, memory: int, refill: float | None, host: Host
    ) -> Paged | None:
        context, pool, _ = divide_memory(self.needs(target), self._limits, memory)
        if pool is None:
            return None
        placements = Placements(self._manifest, self._work, self._cpu_needs, context)
        read = self._read + bytes_read(self._states_on(target), position)
        speeds = placements.compare(target, memory, pool, read, host, refill)
        refill = refill or (PCIE_GB_PER_S if is_discrete(target) else DISK_GB_PER_S)
        chosen = speeds[0].projected_tokens_per_second
        return Paged(memory, context, *placements.misses(pool), refill, chosen, speeds)

    def _remedy(self, target: Target, available: int, paged: Paged | None, best: BestSize | None) -> str:
        needs = self.needs(target)
        resident = needs.fixed + needs.all_experts
        if (longest := (available - resident) // (needs.cache(1) or 1) * PAGE) > 0:
            return f"Run it with --context {longest}."
        same_kind = (each for each in known_targets().values() if each.sm and each.engines == target.engines)
        gpus = [(_device_memory(each) or 0, each.name) for each in same_kind]
        roomy = [name for room, name in sorted(gpus) if room >= resident + self.cache_bytes(target)]
        speed = f"{paged.projected_tokens_per_second:,.0f}" if paged else ""
        way = "with the CPU's help" if is_discrete(target) else "from an expert cache"
        start = f"It runs {way}, at about {speed} tokens/s. Or use" if paged else "Use"
        if best:
            return f"{start} {best.bits:g} bits, with quantize --target {target.name}."
        return f"{start} a smaller model" + (f", or a larger device, such as {roomy[0]}." if roomy else ".")


def _device_memory(target: Target) -> int | None:
    """A CPU target that states no memory is this machine."""
    if gibibytes := target.usable_gb or target.memory_gb:
        return int(gibibytes * 2**30)
    return None if target.sm else psutil.virtual_memory().total
