"""Whether a model fits a device, and how fast it could decode there. It is worked out, not measured."""

from __future__ import annotations

import math

import psutil
from msgspec import Struct

from moeedge.backends.cpu.layout import LAYOUT as CPU_LAYOUT
from moeedge.backends.cuda.layout import LAYOUT as CUDA_LAYOUT
from moeedge.backends.packing import file_size
from moeedge.device.target import Target, known_targets
from moeedge.measure.random_model import manifest_for
from moeedge.model.spec import EMBEDDING, Spec
from moeedge.runtime.context import SAVED_STATES
from moeedge.store.manifest import Manifest
from moeedge.store.sizes import CHECK_TOKENS, DEFAULT_SPARE, model_size

_TOKENIZER_BYTES_PER_TOKEN = 45
# Beyond the weights and the cache: Python, buffers, and on a GPU the driver's context.
_CPU_WORKING_BYTES, _GPU_WORKING_BYTES = 200_000_000, 500_000_000


class Fit(Struct):
    target: str
    backend: str
    bundle_bytes: int
    needed_bytes: int
    available_bytes: int | None
    fits: bool | None
    remedy: str | None
    bytes_per_token: int
    projected_tokens_per_second: float | None
    projected_tokens_per_second_at_full_context: float | None


def count_parameters(spec: Spec) -> tuple[int, int]:
    """In all, and those that a token is multiplied by."""
    weights = spec.weights()
    total = sum(math.prod(weight.shape) for weight in weights.values())
    if not spec.tied_head:
        del weights[EMBEDDING]
    return total, round(sum(math.prod(weight.shape) * weight.share for weight in weights.values()))


class Planner:
    def __init__(self, model: Spec | Manifest, context: int) -> None:
        """A spec stands for what the default settings would make of it."""
        self._manifest = manifest_for(model, []) if isinstance(model, Spec) else model
        self.spec, self.context = self._manifest.spec, context
        # The budget for reads is nearly always spent, and that for size only in part.
        spare = DEFAULT_SPARE if isinstance(model, Spec) else 0.0
        self._size_growth, self._read_growth = 1 + 0.7 * spare, 1 + spare
        self._position_bytes = 2 * self.spec.cached_per_position
        self.cache_bytes = context * self._position_bytes

    def quantised_bytes(self) -> int:
        return int(
            model_size(self._manifest, _TOKENIZER_BYTES_PER_TOKEN * self.spec.vocab) * self._size_growth
        )

    def fit(self, target: Target) -> Fit:
        layout = CUDA_LAYOUT if target.sm else CPU_LAYOUT
        weights = int(sum(map(file_size, layout.files(self._manifest).values())) * self._size_growth)
        fixed = weights + (_GPU_WORKING_BYTES if target.sm else _CPU_WORKING_BYTES)
        fixed += 4 * self.spec.state_values * (1 + SAVED_STATES)
        needed, available = fixed + self.cache_bytes, _available(target)
        fits = None if available is None else needed <= available
        read = int(layout.bytes_per_token(self._manifest) * self._read_growth)
        bandwidth = target.bandwidth_gb_per_s
        return Fit(
            target=target.name,
            backend=layout.folder,
            bundle_bytes=weights + (_TOKENIZER_BYTES_PER_TOKEN + 4 * CHECK_TOKENS) * self.spec.vocab,
            needed_bytes=needed,
            available_bytes=available,
            fits=fits,
            remedy=self._remedy(fixed, available) if available and not fits else None,
            bytes_per_token=read,
            projected_tokens_per_second=bandwidth and bandwidth * 1e9 / (read + self.spec.past_bytes(0)),
            projected_tokens_per_second_at_full_context=bandwidth
            and bandwidth * 1e9 / (read + self.spec.past_bytes(self.context)),
        )

    def _remedy(self, fixed: int, available: int) -> str:
        longest = (available - fixed) // (self._position_bytes or 1) // 256 * 256
        if longest > 0:
            return f"Run it with --context {longest}."
        gpus = [(_available(target) or 0, name) for name, target in known_targets().items() if target.sm]
        roomy = [name for room, name in sorted(gpus) if room >= fixed + self.cache_bytes]
        return "Use a smaller model" + (
            f", or a device with more memory, such as {roomy[0]}." if roomy else "."
        )


def _available(target: Target) -> int | None:
    """A CPU target that states no memory is this machine."""
    if gibibytes := target.usable_gb or target.memory_gb:
        return int(gibibytes * 2**30)
    return None if target.sm else psutil.virtual_memory().total
