"""Real weights, which take a download: `make test-real`."""

from functools import partial
from pathlib import Path
from types import SimpleNamespace

import msgspec
import numpy as np
import parity
import pytest
import tiny
import torch
import transformers
from faults import FAULTS, middle
from interpreter import Interpreter, interpreted
from stand_ins import ISAS, runnable
from test_cubins import compiling
from test_onnx import expert_errors

import moeedge
from moeedge import MoeEdgeError, stages
from moeedge.backends import Segment
from moeedge.backends.cpu.backend import CpuBackend
from moeedge.backends.cpu.worker import worker_for_gpu
from moeedge.backends.cuda import driver
from moeedge.backends.cuda.build import record_plan
from moeedge.backends.cuda.plan import PLAN, Plan
from moeedge.backends.experts.budget import Allocation, MemoryLimits
from moeedge.backends.experts.usage import MemoryUse
from moeedge.backends.reference.backend import dequantising
from moeedge.backends.reference.operations import Reference
from moeedge.backends.reference.rounding import RoundedReference
from moeedge.device import detect
from moeedge.device.target import find_target
from moeedge.language_model import Model
from moeedge.runtime.passes import open_and_check
from moeedge.runtime.self_check import check_bundle
from moeedge.store.folder import Folder

pytestmark = pytest.mark.real


@pytest.mark.parametrize("name", [tiny.GRANITE, "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_template_and_logits_match_transformers(name):
    messages = [{"role": "user", "content": tiny.TEXT}]
    ids = transformers.AutoTokenizer.from_pretrained(name).apply_chat_template(
        messages, add_generation_prompt=True
    )
    original = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).requires_grad_(
        False
    )
    expected = original(torch.tensor([ids["input_ids"]])).logits[0].numpy()
    del original
    ours = moeedge.load(name, backend="reference")
    np.testing.assert_allclose(ours.logits(ids["input_ids"]), expected, atol=1e-3)
    ours.scheduler.clear_cache()
    answer = ours.chat(messages, max_tokens=1)
    assert next(answer).id == expected[-1].argmax()
    assert answer.timing.prefill_tokens == len(expected)


@pytest.fixture(scope="module")
def healthy(on_cpu):
    """A run on other text than the trace's."""
    ids = on_cpu.read_tokenizer().encode((Path(__file__).parents[1] / "LICENSE").read_text()).ids[:600]
    return parity.run(tiny.on_backend(CpuBackend(on_cpu, MemoryLimits(600), None)), ids, decoded=32)


def test_every_expert_graph_of_granite(granite, tmp_path):
    export = tiny.build(granite.path, tmp_path / "export", "onnxruntime", "rtx")
    errors = list(expert_errors(granite.path, export))
    assert len(errors) == 768 and max(errors) < 3e-3


@pytest.mark.parametrize("isa", ISAS, ids=str)
def test_the_self_check_passes_every_instruction_set(on_cpu, isa):
    closest = check_bundle(on_cpu, CpuBackend(on_cpu, MemoryLimits(600), None, runnable(isa))).closest
    print(f"{isa}: {closest:.0%} of the limit")
    assert closest < 0.7


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_the_self_check_passes_onnx_runtime(granite, tmp_path, precision):
    export = stages.build(granite, tmp_path / "export", find_target("cpu"), ["onnxruntime"], precision)
    closest = check_bundle(export, moeedge.load(export.path).scheduler.backend).closest
    print(f"{precision}: {closest:.0%} of the limit")
    assert closest < 0.7


@pytest.mark.parametrize("fault", FAULTS)
def test_the_self_check_refuses_a_planted_fault(on_cpu, healthy, monkeypatch, fault):
    plant, blamed = FAULTS[fault]
    plant(monkeypatch, on_cpu.manifest.spec)
    backend = CpuBackend(on_cpu, MemoryLimits(600), None)
    kl = tiny.divergence(healthy.logits, parity.run(tiny.on_backend(backend), healthy.ids, decoded=32).logits)
    print(f"{fault}: KL {kl[:-32].mean():.4f} on a prompt, and {kl[-32:].mean():.4f} while decoding")
    with pytest.raises(MoeEdgeError, match="from the " + blamed.format(middle=middle(on_cpu.manifest.spec))):
        open_and_check(
            on_cpu, lambda kv: CpuBackend(on_cpu, MemoryLimits(600, kv_cache=kv), None), None, check_bundle
        )


def test_granite_answers_through_the_cuda_kernels(granite, tmp_path):
    """On a GPU if there is one. Triton's interpreter takes up to half an hour."""
    gpu, out = detect.find_gpu(), tmp_path / "bundle"
    target = ["--target", "orin"] if gpu is None or gpu.sm == 87 else ["--backend", "cuda"]
    compiling("-m", "moeedge", "build", granite.path, *target, "-o", out)
    bundle = Folder(out)
    assert bundle.size() <= 1.05 * granite.size()
    if gpu:
        model = moeedge.load(out)
    else:
        plan = msgspec.json.decode(bundle.read(PLAN), type=Plan)
        backend = driver.open_plan(bundle, plan, Interpreter(plan), MemoryLimits(64))
        model = Model(backend, bundle.read_tokenizer(), bundle.manifest.text)

    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Why is the sky blue?"},
    ]
    on_cpu = moeedge.load(out, "cpu", kv_cache="float16")
    answer = on_cpu.chat(messages, max_tokens=48 if gpu else 6)
    list(answer)
    ids, decoded = answer.tokens, len(answer.tokens) - answer.prompt_tokens
    ours, theirs = (parity.run(each, ids, decoded) for each in (model, on_cpu))
    # Inside the prompt's template, even cpu is up to KL 0.7 from the reference. So only the answer counts.
    free = tiny.divergence(theirs.logits, ours.logits)[-decoded - 1 :]
    print(f"{model.backend}, {len(free)} tokens: mean KL from cpu {free.mean():.5f}, worst {free.max():.5f}")
    assert free.mean() < 0.002
    # One near tie in a router can cost a token KL 0.1, so the worst is bounded on the kernels' own routes.
    ops = Reference(model.spec, dequantising(granite.weight_reader()), [ids])
    [expected], _ = parity.follow(ops, ours.routes)
    forced = tiny.divergence(expected, ours.logits)[-decoded - 1 :]
    print(f"Worst KL of the answer from the reference, on the same routes: {forced.max():.5f}")
    assert forced.max() < 0.005
    parity.assert_follows(granite, ours)
    exact = moeedge.load(granite.path, "reference").logits(ids)
    from_reference = tiny.divergence(exact, ours.logits)[-decoded - 1 :]
    assert len(from_reference) >= 5 and from_reference.mean() < 0.005


def test_granite_gives_the_resident_run_s_logits_with_half_its_experts_on_the_cpu(granite, monkeypatch):
    """The GPU's half runs in Triton's interpreter, which takes about half an hour."""
    resident, plan = interpreted(granite.path, 64), record_plan(granite.manifest, 1)
    monkeypatch.setattr(driver, "memory_use", lambda memory: MemoryUse(0, 0, discrete=True))
    monkeypatch.setattr(driver, "fit_budget", lambda needs, *_: Allocation(64, needs.all_experts // 2))
    worker = partial(worker_for_gpu, granite, 1)
    split = tiny.on_backend(driver.open_plan(granite, plan, Interpreter(plan), MemoryLimits(64), worker))
    ids, routings = resident.encode("The sky is blue because"), []

    def logits(model, route):
        backend, observer = model.scheduler.backend, SimpleNamespace(residual=id, route=route)
        return backend.forward([Segment(backend.new_state(), 0, ids, len(ids))], observer=observer)[0].logits

    # One near tie in a router can cost a token KL 0.1, so every run takes the resident run's experts.
    theirs = logits(resident, lambda own: routings.append(own) or own)
    given, routes = iter(routings), [each.experts for each in routings]
    ours = logits(split, lambda own: next(given))
    spec, read = granite.manifest.spec, granite.weight_reader()
    [exact], _ = parity.follow(Reference(spec, dequantising(read), [ids]), routes)
    [rounded], _ = parity.follow(RoundedReference(spec, read, [ids]), routes)
    kl, rounding = tiny.divergence(theirs, ours), tiny.divergence(exact, rounded)
    traffic = split.scheduler.backend.traffic
    print(f"Hits {traffic.hit_rate:.0%}. KL from the resident run {kl}, and of INT8 inputs {rounding}")
    # Each run rounds its own inputs, so the two may be twice as far apart as one is from exact inputs.
    assert traffic.misses and kl.mean() < min(0.002, 2 * rounding.mean())
    parity.assert_follows(granite, parity.Run(ids, ours, routes))
    parity.assert_follows(granite, parity.run(split, ids, decoded=2))  # Its own routes, and decoding.
