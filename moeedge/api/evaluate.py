"""`moeedge.evaluate`"""

from __future__ import annotations

from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING

from moeedge import stages
from moeedge.arguments import AnyPath, as_path
from moeedge.errors import MoeEdgeError, explaining_os_errors, require_torch
from moeedge.loading import load
from moeedge.quant.documents import read_prose
from moeedge.runtime.settings import check_range
from moeedge.sources import find_checkpoint, is_at_hand, open_stored
from moeedge.store.manifest import Origin

if TYPE_CHECKING:
    from moeedge.measure.quality import Original, Quality


@explaining_os_errors()
def evaluate(
    model: AnyPath,
    text: AnyPath,
    *,
    windows: int = 12,
    original: AnyPath | None = None,
    backend: str | None = None,
    threads: int | None = None,
    eager: bool = False,
    kv_cache: str | None = None,
) -> Quality:
    """Measures how closely a quantised model follows its original. This needs the `convert` extra.

    Args:
        model: A bundle, a quantised model or a checkpoint. What is missing is made in the cache.
        text: The file of text to score. Use text that calibration did not see.
        windows: The number of 512-token windows to take from the start of the text. The second half of
            each window is scored.
        original: The model to compare with, which runs in float32. The default is the checkpoint that was
            quantised. Give a quantised model to see the error of the back end alone.
        backend: The back end that runs `model`, as for `load`.
        threads: The number of threads. The default is one for each core.
        eager: If true, a GPU back end runs without CUDA graphs.
        kv_cache: How keys and values are stored, as for `load`.

    Returns:
        The scores: `kl`, `top1_agreement`, `routing_agreement`, `perplexity` and `original_perplexity`.
        They come with the `backend`, `windows` and `scored_tokens` that were used.

    Raises:
        MoeEdgeError: If an argument is wrong, or the original is missing or is a different model.
    """
    require_torch("Running the original model")
    from moeedge.measure import quality

    name = as_path("model", model)
    check_range("windows", windows, Integral, 1, 4096)
    prose = read_prose(Path(as_path("text", text)))
    stored = stages.as_stored(name)
    origin = stored.manifest.origin if original is None else Origin(as_path("original", original))
    if original is None and not (origin.revision or is_at_hand(origin)):
        raise MoeEdgeError(f"The original model is no longer at {origin.model}. Name it with --original.")
    reference = open_original(origin)
    with load(stored.path, backend, threads, eager=eager, kv_cache=kv_cache) as loaded:
        return quality.evaluate(loaded, reference, quality.read_windows(loaded, prose, windows))


def open_original(origin: Origin) -> Original:
    from moeedge.backends.reference.backend import dequantising
    from moeedge.measure.quality import Original
    from moeedge.model.checkpoint import Checkpoint

    if not origin.revision and open_stored(origin.model):
        folder = stages.as_quantised(origin.model)
        return Original(
            origin.model,
            folder.manifest.spec,
            dequantising(folder.weight_reader()),
            rescored_rows=folder.manifest.rescored_rows,
        )
    checkpoint = Checkpoint(find_checkpoint(origin.model, origin.revision, origin.adapter)[0])
    return Original(origin.model, checkpoint.spec, checkpoint.read)
