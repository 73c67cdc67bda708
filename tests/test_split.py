"""A GPU that holds some of the experts, with the CPU computing the rest.

Without a GPU, its half runs in Triton's interpreter. The CPU's half is always the real one.
"""

import re
import runpy
import threading
from pathlib import Path

import numpy as np
import parity
import pytest
import tiny
import twins
from interpreter import Interpreter, interpreted

import moeedge
from moeedge import MoeEdgeError
from moeedge.backends.cpu.worker import CpuWorker
from moeedge.backends.cuda import driver, split
from moeedge.backends.cuda.build import record_plan
from moeedge.backends.experts.budget import Allocation, MemoryLimits
from moeedge.backends.experts.files import LayerFiles
from moeedge.backends.experts.policy import ABSENT, LfuPolicy, smallest_pool
from moeedge.backends.experts.usage import MemoryUse
from moeedge.store.folder import Folder


@pytest.fixture
def small_gpu(monkeypatch):
    """Gives the GPU the least pool, and this share of the other experts."""

    def to(share):
        def fit_budget(needs, limits, free):
            least = smallest_pool(needs.experts)
            return Allocation(limits.context, least + int(share * (needs.all_experts - least)))

        monkeypatch.setattr(driver, "fit_budget", fit_budget)
        monkeypatch.setattr(driver, "memory_use", lambda memory: MemoryUse(0, 0, discrete=True))

    return to


@pytest.fixture
def open_split(small_gpu):
    def open_model(quantised, share=0.0, host_pages=False):
        small_gpu(share)
        source = Folder(quantised)
        plan, sizes = record_plan(source.manifest, 1), LayerFiles(source.manifest).sizes

        def open_worker(held):
            return CpuWorker(source, sizes, held, smallest_pool(sizes) if host_pages else None, 1)

        return tiny.on_backend(
            driver.open_plan(source, plan, Interpreter(plan), MemoryLimits(99), open_worker)
        )

    return open_model


@pytest.mark.parametrize(
    ("family", "host_pages"),
    [
        ("granitemoe", True),
        ("qwen3_moe", False),
        ("qwen3_next", False),
        ("gpt_oss", False),
        ("gemma4_text", False),
        ("nemotron_h", False),
    ],
)
def test_the_logits_are_the_resident_run_s(made, open_split, family, host_pages):
    quantised, ids = made("quantised", family), tiny.tokens(12)
    model = open_split(quantised, host_pages=host_pages)
    ours, resident = (parity.run(each, ids, decoded=2) for each in (model, interpreted(quantised)))
    traffic = model.scheduler.backend.traffic
    assert 0 < traffic.misses < traffic.uses and "experts on cpu" in model.backend
    np.testing.assert_array_equal(ours.routes, resident.routes)
    # The two sides round in another order, which now and then moves an INT8 input by one step.
    assert tiny.divergence(resident.logits, ours.logits).max() < 1e-3
    parity.assert_follows(quantised, ours)


def test_experts_change_places_and_two_runs_agree_to_the_bit(made, open_split):
    ids, results = tiny.tokens(9), []
    for _ in range(2):
        model = open_split(made("quantised"))
        placement = model.scheduler.backend._placement
        start = placement._offsets.copy()
        placement._policy.frequency[:] = start == ABSENT
        results.append([parity.run(model, ids, decoded=1) for _ in range(2)][-1])
        assert ((start == ABSENT) & (placement._offsets != ABSENT)).any() and placement.traffic.bytes_read
    np.testing.assert_array_equal(*(each.logits for each in results))
    parity.assert_follows(made("quantised"), results[0])


@pytest.mark.parametrize("copies_are_fast", [True, False])
def test_a_long_prompt_streams_experts_if_that_is_faster(made, open_split, monkeypatch, copies_are_fast):
    monkeypatch.setattr(split, "_LONG_PROMPT", 8)
    model = open_split(made("quantised"), share=0.5)
    backend, streamed = model.scheduler.backend, []
    placement, stream = backend._placement, backend._placement.stream
    placement._seconds_per_byte = 0.0 if copies_are_fast else 1.0

    def watched(*arguments):
        offsets, copies = stream(*arguments)
        streamed.extend(copies)
        return offsets, copies

    monkeypatch.setattr(placement, "stream", watched)
    parity.assert_follows(made("quantised"), parity.run(model, tiny.tokens(11), decoded=1))
    assert bool(streamed) == copies_are_fast


@pytest.mark.parametrize("fault", ["silent", "stuck", "raises"])
def test_a_dead_worker_is_an_error_and_the_next_step_works(made, open_split, monkeypatch, fault):
    model, ids, released = open_split(made("quantised")), tiny.tokens(2), threading.Event()
    expected = model.logits(ids)

    def serve(tokens):
        if fault == "raises":
            raise MoeEdgeError("A file is damaged.")
        released.wait(60 * (fault == "stuck"))

    with monkeypatch.context() as patch:
        patch.setattr(twins, "tick_seconds", 60 if fault == "raises" else 0.01)
        patch.setattr(split, "_LONGEST_STOP", 1)
        patch.setattr(model.scheduler.backend._worker, "serve", serve)
        with pytest.raises(MoeEdgeError, match="damaged" if fault == "raises" else "stopped waiting"):
            model.logits(ids)
    released.set()
    np.testing.assert_array_equal(model.logits(ids), expected)


def test_the_benchmark_times_a_split_model(made, open_split, monkeypatch):
    time_backend = runpy.run_path(str(Path(__file__).parents[1] / "benchmarks/gpu_split.py"))["time_backend"]
    monkeypatch.setitem(time_backend.__globals__, "_TOKENS", 1)
    backend = open_split(made("quantised")).scheduler.backend
    backend.chunk = 2
    assert re.fullmatch(r"decode [\d.]+ tokens/s with \d+% hits, prefill .*", time_backend(backend, 9))


@pytest.mark.parametrize("seed", range(10))
def test_swaps_keep_slots_apart_and_end_with_the_most_used(seed):
    random = np.random.default_rng(seed)
    sizes = [random.choice([10, 15], count).tolist() for count in (6, 0, 9, 4)]
    policy = LfuPolicy(sizes, random.random(19), smallest_pool(sizes) + 20)
    slots = set(zip(policy.offsets[policy.holders], np.take(policy.sizes, policy.holders), strict=True))
    policy.frequency[:] = random.permutation(19)
    for _ in range(19):
        policy.swap(most=3)
    held = policy.offsets != ABSENT
    assert set(zip(policy.offsets[held], np.compress(held, policy.sizes), strict=True)) == slots
    for size in (10, 15):
        alike = np.equal(policy.sizes, size)
        assert policy.frequency[alike & held].min() > policy.frequency[alike & ~held].max(initial=-1)


@pytest.mark.gpu
@pytest.mark.parametrize("share", [0, 0.5])
@pytest.mark.parametrize("family", ["granitemoe", "qwen3_next"])
def test_on_a_gpu(made, small_gpu, family, share):
    small_gpu(share)
    model = moeedge.load(made("quantised", family), "cuda")
    parity.assert_follows(made("quantised", family), parity.run(model, tiny.tokens(600), decoded=70))
    assert "experts on cpu" in model.backend and model.scheduler.backend.traffic.misses
