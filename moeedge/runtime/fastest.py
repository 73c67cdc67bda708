"""Choosing among a bundle's GPU back ends, once for each device."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Callable, Sequence

from moeedge.device import detect
from moeedge.errors import MoeEdgeError, say
from moeedge.runtime.model import Model
from moeedge.store.cache import cache_folder, digest, read_cached, write_cached
from moeedge.store.folder import Folder

_TIMED_TOKENS = 32


def open_fastest(bundle: Folder, backends: Sequence[str], open_checked: Callable[[str], Model]) -> Model:
    gpu = detect.require_gpu(backends[0], "build for --target cpu")
    path = cache_folder() / "choices" / digest([bundle.manifest.files, gpu])
    if (remembered := (read_cached(path) or b"").decode()) in backends:
        return open_checked(remembered)

    say(f"This is the first run on {gpu.name}, so each back end is checked and timed. --backend skips this.")
    rates = {}
    for backend in backends:
        try:
            rates[backend] = _decode_rate(open_checked(backend))
            say(f"{backend}: {rates[backend]:,.1f} tokens/s")
        except MoeEdgeError as error:
            say(f"{backend}: {error}")
        gc.collect()  # The GPU may not hold two at once.
    if not rates:
        raise MoeEdgeError(f"No back end of {bundle.path} works here. The reasons are above.")
    best = max(rates, key=rates.__getitem__)
    say(f"Using {best} from now on. To compare them again, delete {path}")
    with contextlib.suppress(OSError):
        write_cached(path, best.encode())
    return open_checked(best)


def _decode_rate(model: Model) -> float:
    for _ in range(2):  # The first pass loads engines and captures graphs.
        generation = model.generate([0], _TIMED_TOKENS, ignore_eos=True)
        list(generation)
    return generation.timing.decode_tokens / (generation.timing.decode_seconds or 1)
