"""Real cubins, compiled with no GPU: their machine code, and their launches through a stand-in driver."""

import json
import os
import subprocess
import sys
from pathlib import Path

import msgspec
import pytest
import tiny
from conftest import ORIN

import moeedge
from moeedge import MoeEdgeError, bundling
from moeedge.backends.cuda.plan import CUBINS, PLAN, Architecture, Plan, cubin_file
from moeedge.cli.main import main
from moeedge.device import detect
from moeedge.device.target import find_target
from moeedge.measure.random_model import SHAPES, manifest_for
from moeedge.store.folder import Folder


def compiling(*words):
    """In a process of its own, as this one's Triton interprets."""
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    return subprocess.check_output([sys.executable, *map(str, words)], env=environment, text=True)


@pytest.fixture(scope="module")
def for_orin(made, tmp_path_factory):
    out = tmp_path_factory.mktemp("cubins") / "bundle"
    compiling(
        Path(sys.executable).with_name("moeedge"), "build", made("quantised"), "--target", "orin", "-o", out
    )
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
    model, prompt = moeedge.load(for_orin, "cuda"), tiny.tokens(3)
    assert model.backend == "cuda (Orin, SM 87, CUDA graphs)"
    generation = model.generate(prompt, 4, ignore_eos=True)
    tokens = [next(generation), next(generation)]
    orin.calls.clear()
    ahead = generation.timing.decode_tokens  # A token that ends inside a character waits for the next.
    tokens += generation
    assert {name: count / (3 - ahead) for name, count in orin.calls.items()} == {
        "uploaded bytes": 44,
        "replay": 1,
        "download": 1,
        "wait": 1,
    }
    assert tokens == list(moeedge.load(made("quantised"), "reference").generate(prompt, 4, ignore_eos=True))


def test_the_first_run_picks_the_fastest_correct_back_end(orin, for_orin, capsys, monkeypatch):
    assert Folder(for_orin).manifest.backends[:2] == ("cuda", "tensorrt")
    rates = {"cuda": 50.0, "tensorrt": 90.0}
    monkeypatch.setattr("moeedge.runtime.fastest._decode_rate", lambda model: rates[model.backend.split()[0]])
    monkeypatch.setattr("moeedge.loading.check_bundle", lambda bundle, context: None)
    for first in (True, False):
        assert moeedge.load(for_orin).backend.startswith("tensorrt")
        assert ("cuda: 50.0 tokens/s" in capsys.readouterr().err) == first


def test_a_back_end_that_fails_its_check_is_named_and_passed_over(orin, for_orin, capsys):
    orin.driver.skipped = "route"
    assert moeedge.load(for_orin).backend.startswith("tensorrt")
    assert f"cuda: {for_orin} failed its self-check" in capsys.readouterr().err


def test_finishing_a_bundle_keeps_its_cubins(orin, for_orin, tmp_path):
    assert main(["build", str(for_orin), "-o", str(tmp_path / "finished")]) == 0
    assert set(Folder(tmp_path / "finished").manifest.files) > set(Folder(for_orin).manifest.files)


def test_a_bundle_is_not_reused_where_it_does_not_fit(orin, for_orin, made, tmp_path):
    for source, backend, target in [(for_orin, "cuda", "thor"), (made("fp32"), "tensorrt", "orin")]:
        with pytest.raises(MoeEdgeError, match="Give the quantised model"):
            tiny.build(source, tmp_path / "out", backend, target)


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
        manifest = msgspec.structs.replace(manifest_for(SHAPES[shape], []), kind="quantised model")
        return bundling.default_backends(Folder(tmp_path, manifest), find_target("orin"))

    assert chosen("granite") == ["cuda", "tensorrt"] and chosen("qwen3-30b-a3b") == ["cuda"]
    assert "6,144 experts" in capsys.readouterr().err


def test_orin_s_decode_loops_are_lean():
    kernels = json.loads(compiling(Path(__file__).parents[1] / "benchmarks" / "sass.py", "--json"))
    assert len(kernels) == 10
    for kernel in kernels:
        assert 2 < kernel["loop_instructions_per_weight"] <= 2.5
        assert kernel["weight_load_bytes"] == [16] and kernel["spilled_bytes"] == 0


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
    assert list(tmp_path.glob("cuda/sm87/recur-*" if family == "qwen3_next" else "cuda/sm87/attend-*"))
