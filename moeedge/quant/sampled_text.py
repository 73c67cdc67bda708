"""Topping the calibration text up with text that the model samples, so that every expert sees enough."""

from __future__ import annotations

import logging
import math

import torch
from torch import Tensor

from moeedge.backends import Backend, Segment
from moeedge.backends.cpu.backend import CpuBackend
from moeedge.backends.experts.budget import MemoryLimits
from moeedge.backends.experts.files import LayerFiles
from moeedge.backends.experts.usage import host_memory_use
from moeedge.model.state import model_states, sequence_bytes
from moeedge.progress import progress_bar
from moeedge.quant.corpus import Corpus
from moeedge.quant.quick_copy import QuickCopy
from moeedge.quant.workers import Tensors
from moeedge.store.folder import Folder

logger = logging.getLogger(__name__)

_LENGTH, _PROMPT_TOKENS = 256, 4
# The sequences' states may take as much as one layer does in float32, and the experts twice that.
_LEAST_MEMORY = 800 << 20
_MOST_SEQUENCES = 256


def sample_text(copy: QuickCopy, corpus: Corpus, tokens: int) -> Tensors:
    """All ranks share the rounding of the copy. The leader then runs it, and gets the "tokens"."""
    return {"tokens": _continue_text(copy.folder, corpus.sequences, tokens)} if copy.folder else {}


def _continue_text(model: Folder, sequences: list[list[int]], tokens: int) -> Tensor:
    """Returns sequences with at least this many tokens in all, as rows.

    Each continues a few tokens from somewhere in `sequences`, so they are of about the same kinds of text.
    """
    spec = model.manifest.spec
    length = min(_LENGTH, spec.max_positions)
    layer_bytes = 4 * max(
        sum(math.prod(weight.shape) for weight in spec.layer_weights(index).values())
        for index in range(len(spec.layers))
    )
    memory = max(layer_bytes, _LEAST_MEMORY)
    files = LayerFiles(model.manifest)
    cap = None
    if sum(map(sum, files.sizes)) > 2 * memory:
        cap = host_memory_use().taken + sum(files.trunk_sizes.values()) + 2 * memory
    backend = CpuBackend(model, MemoryLimits(length, memory=cap), None)
    at_once = min(max(1, memory // sequence_bytes(model_states(spec), length)), _MOST_SEQUENCES)

    text = torch.tensor([token for sequence in sequences for token in sequence], device="cpu")
    starts = text.unfold(0, min(_PROMPT_TOKENS, length - 1), 1)
    count = -(-tokens // length)
    prompts = starts[torch.arange(count, device="cpu") * len(starts) // count]
    rows = torch.cat([prompts, prompts.new_zeros(count, length - prompts.shape[1])], 1)
    random = torch.Generator().manual_seed(0)
    with progress_bar(description="Sampling text", total=rows.numel(), unit="token") as bar:
        for batch in rows.tensor_split(-(-count // at_once)):
            states = [backend.new_state() for _ in batch]
            for position in range(length - 1):
                segments = [
                    Segment(state, position, [token], wanted=int(position + 1 >= prompts.shape[1]))
                    for state, token in zip(states, batch[:, position].tolist(), strict=True)
                ]
                logits = _forward(backend, segments)
                if not logits.isfinite().all():
                    logger.warning("This model overflows, so it cannot add to the calibration text.")
                    return rows[:0]
                if len(logits):
                    batch[:, position + 1] = _draw(logits, random)
                bar.update(len(batch))
            bar.update(len(batch))
    return rows


def _forward(backend: Backend, segments: list[Segment]) -> Tensor:
    return torch.cat([torch.from_numpy(output.logits) for output in backend.forward(segments)])


def _draw(logits: Tensor, random: torch.Generator) -> Tensor:
    """`torch.multinomial` would take a random number for each logit, which is slow."""
    totals = logits.softmax(1).cumsum(1)
    points = torch.rand(len(logits), 1, generator=random, device="cpu") * totals[:, -1:]
    return torch.searchsorted(totals, points)[:, 0]
