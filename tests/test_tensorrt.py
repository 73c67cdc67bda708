"""The tensorrt back end: on stand-ins, and with `make test-gpu` on a real GPU."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import parity
import pytest
import tiny
from conftest import LAPTOP, ORIN

import moeedge
from moeedge import MoeEdgeError
from moeedge.cli.main import main
from moeedge.device import detect
from moeedge.store.folder import Folder


@pytest.fixture(params=["orin stand-in", "rtx stand-in", pytest.param("real", marks=pytest.mark.gpu)])
def on_gpu(request, made):
    if request.param != "real":
        request.getfixturevalue("plug_in")(ORIN if "orin" in request.param else LAPTOP)
    else:
        pytest.importorskip(detect.detect_target().engines.replace("-", "_"))
    return lambda family="granitemoe", bits=4, **options: moeedge.load(
        made("quantised", family, bits), "tensorrt", **options
    )


def stepwise(model, ids, start):
    return np.stack([tiny.next_logits(model, ids[:end]) for end in range(start + 1, len(ids) + 1)])


@pytest.mark.parametrize(("family", "bits"), [*((family, 4) for family in tiny.COVERING), ("granitemoe", 8)])
def test_prompts_and_decoding_follow_the_reference(on_gpu, made, family, bits):
    ids, model = tiny.tokens(300), on_gpu(family, bits)
    # The second passes a point where the cache grows, and the third goes back to a new prompt.
    for length, decoded in [(300, 0), (265, 20), (12, 12)]:
        ran = parity.run(model, ids[:length], decoded)
        parity.assert_follows(made("quantised", family, bits), ran, within=0.03)


def test_replay_equals_eager(on_gpu):
    ids, graphs, eager = tiny.tokens(30), on_gpu(), on_gpu(eager=True)
    assert "CUDA graphs" in graphs.backend and "eager" in eager.backend
    np.testing.assert_allclose(stepwise(graphs, ids, 5), stepwise(eager, ids, 5), atol=1e-3)


def test_another_thread_may_use_the_model(on_gpu):
    model, ids = on_gpu(), tiny.tokens(9)
    with ThreadPoolExecutor(1) as pool:
        np.testing.assert_allclose(pool.submit(model.logits, ids).result(), model.logits(ids), atol=1e-3)


def test_a_token_costs_one_replay_for_each_engine_and_one_read_for_each_layer(plug_in, made):
    calls, ids = plug_in(ORIN).calls, tiny.tokens(60)
    model = moeedge.load(made("quantised"), "tensorrt")
    stepwise(model, ids[:59], 10)
    calls.clear()
    tiny.next_logits(model, ids)
    layers, active, new_cache_bytes = (
        2,
        3,
        sum(4 * each.kv_heads * each.head_dim for each in model.spec.attentions),
    )
    assert calls["replay"] == layers * (1 + active) + 1 and calls["enqueue"] == calls["capture"] == 0
    assert calls["download"] == layers + 2 and calls["copied bytes"] == new_cache_bytes


def test_engines_load_on_first_use_and_everything_is_freed(plug_in, made):
    gpu = plug_in(ORIN)
    model = moeedge.load(made("quantised"), "tensorrt", context=2)
    assert gpu.calls["load"] < gpu.calls["build"] == 16
    del model
    assert not gpu.driver.blocks and not gpu.driver.graphs


def test_a_bundle_for_orin_is_finished_on_the_device(plug_in, made, tmp_path, capsys, monkeypatch):
    bundle = tmp_path / "bundle"
    monkeypatch.setattr(detect, "find_gpu", lambda: None)
    assert (
        main(
            ["build", str(made("quantised")), "--target", "orin", "--backend", "tensorrt", "-o", str(bundle)]
        )
        == 0
    )
    assert "only on that device" in capsys.readouterr().err and not list(bundle.rglob("*.engine"))
    with pytest.raises(MoeEdgeError, match="needs an NVIDIA GPU"):
        moeedge.load(bundle)

    calls = plug_in(ORIN).calls
    monkeypatch.setitem(sys.modules, "onnx", None)
    assert moeedge.load(bundle).backend == "tensorrt 10.3.0 (Orin, CUDA graphs)"
    assert "no engines yet" in capsys.readouterr().err
    assert main(["build", str(bundle), "--json"]) == 0
    assert (
        json.loads(capsys.readouterr().out)["engines"]
        == len(list(bundle.rglob("*.engine")))
        == calls["build"]
        == 16
    )


def test_a_stale_engine_is_rebuilt_and_never_loaded(plug_in, made, tmp_path, capsys):
    plug_in(ORIN)
    bundle = tiny.build(made("quantised"), tmp_path / "bundle", "tensorrt", "orin")
    calls = plug_in(ORIN, "10.16.1").calls
    for _ in range(2):
        assert "10.16.1" in moeedge.load(bundle).backend
    assert calls["build"] == 16 and capsys.readouterr().err.count("has engines for tensorrt 10.3.0") == 1


def test_a_failed_build_names_the_graph_and_resumes(plug_in, made, tmp_path):
    gpu = plug_in(LAPTOP)
    gpu.api.failing_graph = "layer-001/expert-002"
    with pytest.raises(MoeEdgeError, match="layer-001/expert-002: Error Code 10: no tactic fits"):
        tiny.build(made("quantised"), tmp_path / "bundle", "tensorrt", "rtx")
    assert not (tmp_path / "bundle").exists()
    gpu.api.failing_graph = None
    bundle = tiny.build(made("quantised"), tmp_path / "bundle", "tensorrt", "rtx")
    moeedge.load(bundle)
    assert gpu.calls["build"] == 16 and Folder(bundle).manifest.target.sm == (86, 89, 120)


def test_a_wrong_replay_fails_the_self_check(plug_in, made, monkeypatch):
    driver = plug_in(ORIN).driver
    monkeypatch.setattr(driver, "cuGraphLaunch", lambda graph, stream: driver.submit(stream, lambda: None))
    with pytest.raises(MoeEdgeError, match="self-check"):
        moeedge.load(made("quantised"), "tensorrt")


def test_a_full_gpu_and_an_old_library_are_explained(plug_in, made):
    plug_in(ORIN).driver.limit = 1 << 20
    with pytest.raises(MoeEdgeError, match=r"OUT_OF_MEMORY.*smaller"):
        moeedge.load(made("quantised"), "tensorrt")
    plug_in(ORIN, "8.6.2")
    with pytest.raises(MoeEdgeError, match=r"8\.6\.2 is too old"):
        moeedge.load(made("quantised"), "tensorrt")
