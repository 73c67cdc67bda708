"""Checking and timing each of a bundle's back ends on this device. It needs only what running them needs."""

from __future__ import annotations

import gc
import logging
from typing import Literal

import numpy as np
from msgspec import Struct

from moeedge.backends import Backend
from moeedge.backends.tracing import Floats
from moeedge.errors import MoeEdgeError
from moeedge.language_model import Model
from moeedge.loading import open_backend
from moeedge.measure.bench import runs_on_gpu
from moeedge.measure.doctor import Diagnosis, diagnose
from moeedge.measure.sensors import Sensors
from moeedge.measure.trial import Setup, Workload, measure_bandwidth, time_model
from moeedge.model.state import KvType
from moeedge.quant.corpus import default_prose
from moeedge.runtime.passes import check_and_remember, open_and_check
from moeedge.runtime.self_check import CheckFailed, same_logits
from moeedge.store.folder import Folder
from moeedge.store.trace import TRACE_TOKENS

logger = logging.getLogger(__name__)

_PROMPT, _ANSWER, _REPLAYED_STEPS = 512, 64, 32
_WITH_CUDA_GRAPHS = "cuda", "tensorrt"


class Finding(Struct):
    backend: str
    status: Literal["passed", "failed", "unavailable"] = "failed"
    problem: str | None = None
    description: str | None = None
    checked_tokens: int | None = None
    share_of_error_limit: float | None = None
    replay_equals_eager: bool | None = None
    prompt_tokens: int | None = None
    prefill_tokens_per_second: float | None = None
    decode_tokens_per_second: float | None = None
    bytes_per_second: float | None = None
    bandwidth: float | None = None


class Verification(Struct):
    machine: Diagnosis
    model: str
    target: str
    backends: list[Finding]


def verify(bundle: Folder, setups: list[Setup], context: int | None) -> Verification:
    machine = diagnose([setup.backend for setup in setups])
    findings = []
    for setup in setups:
        ability = machine.backends[setup.backend]
        finding = Finding(setup.backend)
        findings.append(finding)
        if not ability.usable:
            finding.status, finding.problem = "unavailable", ability.detail
            continue
        logger.info(f"Checking {setup.backend}.")
        try:
            _examine(bundle, setup, context, finding)
            finding.status = "passed"
        except MoeEdgeError as error:
            finding.problem = error.fault if isinstance(error, CheckFailed) else str(error)
        gc.collect()  # The GPU may not hold two at once.
    manifest = bundle.manifest
    # A local folder's path may be private, and this report is for others to read.
    model = manifest.origin.model if manifest.origin.revision else "a local checkpoint"
    recipe = f"{manifest.recipe.bits:g} bits, {manifest.recipe.method}"
    return Verification(machine, f"{model}, {recipe}", manifest.target.name, findings)


def _examine(bundle: Folder, setup: Setup, context: int | None, finding: Finding) -> None:
    """Fills in the finding as it goes, so that a failure keeps what came before it."""
    context = context or min(TRACE_TOKENS, bundle.manifest.spec.max_positions)

    def opener(kv_type: KvType | None) -> Backend:
        opened = open_backend(
            bundle, setup.backend, setup.threads, context, setup.memory, setup.eager, kv_type=kv_type
        )
        finding.description = opened.description
        return opened

    backend, check = open_and_check(bundle, opener, None, check_and_remember)
    finding.checked_tokens, finding.share_of_error_limit = check

    answer = min(_ANSWER, context // 2 - 1)
    workload = Workload(min(_PROMPT, context - 1), answer, depths=(0,))
    tokenizer = bundle.read_tokenizer()
    model = Model(backend, tokenizer, bundle.manifest.text)
    figures, _ = time_model(model, workload, default_prose(), Sensors(), seed=0)
    finding.prompt_tokens, finding.prefill_tokens_per_second = workload.prompt, figures["prefill"]
    finding.decode_tokens_per_second = figures["decode_at_0"]
    finding.bytes_per_second = figures["decode_at_0"] * figures["bytes_per_token"]

    replayed = _decode(model) if setup.backend in _WITH_CUDA_GRAPHS and not setup.eager else None
    del backend, model
    gc.collect()
    finding.bandwidth = measure_bandwidth(setup, runs_on_gpu(bundle, setup.backend))
    if replayed is not None:
        eager = open_backend(bundle, setup.backend, setup.threads, context, setup.memory, eager=True)
        finding.replay_equals_eager = same_logits(
            replayed, _decode(Model(eager, tokenizer, bundle.manifest.text))
        )
        if not finding.replay_equals_eager:
            raise MoeEdgeError(
                "Its CUDA graphs give other logits than its kernels do one by one. Use --eager."
            )


def _decode(model: Model) -> Floats:
    """Returns the logits of a run of decoded tokens, after a prompt that fills the rest of the context."""
    tokens = np.random.default_rng(0).integers(model.spec.vocab, size=model.context_length).tolist()
    prompt = len(tokens) - min(_REPLAYED_STEPS, len(tokens) // 2)
    model.scheduler.clear_cache()
    return np.concatenate(
        [model.score(tokens[: last + 1], last).logits for last in range(prompt, len(tokens))]
    )
