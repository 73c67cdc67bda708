"""Real cubins, compiled with no GPU: their machine code, and their launches through a stand-in driver."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import msgspec
import numpy as np
import parity
import pytest
import tiny
from conftest import ORIN
from interpreter import Interpreter

import moeedge
from moeedge import MoeEdgeError, bundling
from moeedge.backends import Draw, Segment
from moeedge.backends.cuda import driver
from moeedge.backends.cuda.plan import CUBINS, PLAN, Architecture, Plan, cubin_file
from moeedge.backends.cuda.state import CHUNK, STEP, TOKEN
from moeedge.backends.experts.budget import Allocation, MemoryLimits
from moeedge.backends.experts.policy import smallest_pool
from moeedge.backends.experts.usage import MemoryUse
from moeedge.cli.main import main
from moeedge.device import detect
from moeedge.device.target import find_target
from moeedge.measure.expected_speed import INSTRUCTIONS
from moeedge.measure.random_model import SHAPES, manifest_for
from moeedge.sources import open_stored
from moeedge.store.folder import Folder
from moeedge.store.pieces import page_aligned


def compiling(*words):
    """In a process of its own, as this one's Triton interprets."""
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    return subprocess.check_output([sys.executable, *map(str, words)], env=environment, text=True)


@pytest.fixture(scope="module")
def for_orin(made, tmp_path_factory):
    out = tmp_path_factory.mktemp("cubins") / "bundle"
    words = "build", made("quantised"), "--target", "orin", "-o", out
    compiling(Path(sys.executable).with_name("moeedge"), *words)
    return out


@pytest.fixture
def orin(plug_in, for_orin):
    """A stand-in driver that knows which Triton function each cubin was made from."""
    bundle, gpu = Folder(for_orin), plug_in(ORIN)
    plan = msgspec.json.decode(bundle.read(PLAN), type=Plan)
    cubins = msgspec.json.decode(bundle.read(CUBINS), type=dict[int, Architecture])[87].cubins
    gpu.driver.kernels = {
        bundle.read(cubin_file(87, key)): (plan.kernels[key], cubins[key]) for key in cubins
    }
    return gpu


def test_a_token_is_one_graph_launch(orin, for_orin, made, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    model, prompt = moeedge.load(for_orin, context=8), tiny.tokens(3)
    assert model.backend == "cuda (Orin, SM 87, CUDA graphs)"
    generation = model.generate(prompt, 4, ignore_eos=True)
    tokens = [next(generation), next(generation)]
    orin.calls.clear()
    ahead = generation.timing.decode_tokens  # A token that ends inside a character waits for the next.
    tokens += generation
    assert {name: count / (3 - ahead) for name, count in orin.calls.items()} == {
        "uploaded bytes": STEP.itemsize - (CHUNK - 1) * TOKEN.itemsize,
        "replay": 1,
        "download": 1,
        "wait": 1,
    }
    assert tokens == list(moeedge.load(made("quantised"), "reference").generate(prompt, 4, ignore_eos=True))


def test_a_small_discrete_gpu_leaves_experts_to_the_cpu_and_a_token_is_still_one_graph(
    orin, for_orin, monkeypatch
):
    monkeypatch.setattr(driver, "memory_use", lambda memory: MemoryUse(0, 0, discrete=True))
    monkeypatch.setattr(driver, "fit_budget", lambda needs, *_: Allocation(8, smallest_pool(needs.experts)))
    monkeypatch.setattr("moeedge.backends.cuda.placement.SWAP_EVERY", 99)  # The stand-in has one stream.
    model = moeedge.load(for_orin, threads=1, context=8)
    backend = model.scheduler.backend
    assert "with experts on cpu" in model.backend and len(orin.driver.pinned) == 2
    orin.calls.clear()
    backend.forward([Segment(backend.new_state(), 0, [1], 1, Draw())])
    assert (orin.calls["replay"], orin.calls["download"]) == (1, 1) and backend.traffic.misses


def test_a_batch_with_a_prompt_is_one_graph_launch_too(orin, for_orin):
    backend = moeedge.load(for_orin, context=8).scheduler.backend
    states = [backend.new_state() for _ in range(3)]
    for captures, order in enumerate((states, states[::-1])):
        orin.calls.clear()
        backend.forward(
            [Segment(*each, 1, Draw()) for each in zip(order, [0] * 3, ([1], [2, 3], [4]), strict=True)]
        )
        assert (orin.calls["replay"], orin.calls["download"], orin.calls["capture"]) == (1, 1, 1 - captures)


@pytest.fixture
def finished(orin, for_orin, tmp_path):
    """With engines, as `moeedge build` leaves it on the device."""
    bundle = shutil.copytree(for_orin, tmp_path / "finished")
    assert main(["build", str(bundle)]) == 0
    return bundle


def test_an_orin_s_bundle_holds_the_weights_once_and_the_device_makes_the_rest(
    orin, for_orin, finished, made
):
    small, whole = Folder(for_orin).manifest, Folder(finished).manifest
    assert small.backends == ("cuda",) and not any(name.startswith("onnx/") for name in small.files)
    assert whole.backends == ("cuda", "tensorrt", "onnxruntime") and set(whole.files) > set(small.files)
    for bundle in (for_orin, finished):
        ran = parity.run(moeedge.load(bundle, "tensorrt"), tiny.tokens(40), decoded=4)
        parity.assert_follows(made("quantised"), ran, within=0.03)


def test_run_starts_on_cuda_and_a_failure_is_named_and_not_remembered(orin, finished, capsys):
    orin.driver.skipped = "choose"
    assert moeedge.load(finished, context=4).backend.startswith("tensorrt")
    assert re.search("cuda.*failed its self-check.*router's choices of layer 0", capsys.readouterr().err)
    orin.driver.skipped = None
    orin.calls.clear()
    assert moeedge.load(finished, context=4).backend.startswith("cuda") and not orin.calls["load"]


def test_verify_checks_every_back_end_and_compares_replay_with_eager(orin, finished, command, monkeypatch):
    monkeypatch.setattr("moeedge.measure.verify.measure_bandwidth", lambda *_: 1e11)
    found = json.loads(command("verify", finished, "--context", 4, "--json").out)["backends"]
    assert [(each["backend"], each["status"], each["replay_equals_eager"]) for each in found] == [
        ("cuda", "passed", True),
        ("tensorrt", "passed", True),
        ("onnxruntime", "passed", None),
    ]


def test_a_graph_that_differs_from_its_kernels_fails_the_check(orin, for_orin, monkeypatch):
    """Only the graph of a whole token is spoiled. The head has a shorter one of its own."""
    instantiate = orin.driver.cuGraphInstantiate
    monkeypatch.setattr(
        orin.driver, "cuGraphInstantiate", lambda graph, flags: instantiate(graph[len(graph) > 10 :], flags)
    )
    with pytest.raises(MoeEdgeError, match="right alone, but a whole step"):
        moeedge.load(for_orin, context=4)


def test_any_bundle_can_be_built_for_another_target(orin, for_orin, made, tmp_path):
    compiling("-m", "moeedge", "build", made("fp32"), "--target", "orin", "-o", tmp_path / "orin")
    assert tiny.contents(tmp_path / "orin") == tiny.contents(for_orin)
    assert tiny.contents(tiny.build(for_orin, tmp_path / "cpu")) == tiny.contents(made("bundle"))
    assert moeedge.load(for_orin, "cpu").backend.startswith("cpu")


def test_a_released_bundle_s_own_kernels_find_their_own_weights(tmp_path, monkeypatch):
    """The kernels are those of format 1, which cannot run here. So this follows the bytes that they get."""
    monkeypatch.setitem(sys.modules, "triton", None)
    bundle = open_stored(str(tiny.released("0.4.0", tmp_path) / "orin"))
    plan = msgspec.json.decode(bundle.read(PLAN), type=Plan)
    for name in bundle.manifest.files:
        assert not name.startswith("cuda/s") or bundle.read(name) == (bundle.path / name).read_bytes()
    monkeypatch.setattr(driver, "memory_use", lambda memory: MemoryUse(0, 0, discrete=True))
    monkeypatch.setattr(driver, "fit_budget", lambda needs, *_: Allocation(64, smallest_pool(needs.experts)))
    pager = driver.open_plan(bundle, plan, Interpreter(plan), MemoryLimits(64))._slots
    stored = (bundle.path / "cuda/layer-001.bin").read_bytes()
    gate_ups, downs = (
        4 * np.frombuffer(plan.buffers[f"layers.1.experts.0.{kind} bank"].data, np.int32)[::3]
        for kind in ("gate_up", "down")
    )
    assert pager.read_trunk("cuda/layer-001.bin").tobytes() == stored[: gate_ups[0]]
    assert (pager._down_offsets[1] == downs - gate_ups).all()
    assert pager._pieces[1].read(2, page_aligned(1 << 20)).tobytes() == stored[gate_ups[1] : gate_ups[2]]


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"sm": 89}, "SM 87, and Orin is SM 89"),
        ({"driver_cuda": (11, 4)}, "CUDA 12.*Update"),
        ({}, "OUT_OF_MEMORY"),
    ],
)
def test_a_device_that_cannot_run_the_bundle_is_told_why(orin, for_orin, monkeypatch, change, named):
    orin.driver.limit = 1 << 20
    monkeypatch.setattr(detect, "find_gpu", lambda: ORIN._replace(**change))
    with pytest.raises(MoeEdgeError, match=named):
        moeedge.load(for_orin, "cuda")


def test_tensorrt_is_left_out_for_thousands_of_experts(capsys, tmp_path):
    def chosen(shape):
        manifest = manifest_for(SHAPES[shape])
        return bundling.default_backends(Folder(tmp_path, manifest), find_target("rtx"))

    assert chosen("granite") == ["cuda", "tensorrt"] and chosen("qwen3-30b-a3b") == ["cuda"]
    assert "6,144 experts" in capsys.readouterr().err


def test_orin_s_machine_code_is_lean():
    """Granite's is the shape with the most overhead. benchmarks/sass.py also takes the others."""
    script = Path(__file__).parents[1] / "benchmarks" / "sass.py"
    found = json.loads(compiling(script, "--shape", "granite", "--bits", 4))
    assert 1 < found["instructions_per_weight"] <= INSTRUCTIONS[4] <= 1.3
    assert found["resident_prefill_programs"] >= 3 and found["spilled_bytes"] == 0


@pytest.mark.parametrize("family", ["qwen3_next", "gpt_oss"])
def test_the_other_operations_compile(made, tmp_path, family):
    compiling(
        "-m",
        "moeedge",
        "build",
        made("quantised", family),
        "--target",
        "orin",
        "--backend",
        "cuda",
        "-o",
        tmp_path,
    )
    assert list(tmp_path.glob("cuda/sm87/scan-*" if family == "qwen3_next" else "cuda/sm87/attend-*"))
