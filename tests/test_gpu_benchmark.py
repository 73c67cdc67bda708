"""The GPU benchmark's own logic, on a tiny shape with no GPU."""

import runpy
from pathlib import Path

import pytest
from interpreter import Interpreter

from moeedge.model.mixers import Attention
from moeedge.model.spec import Layer, Mlp, Router, Spec

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"


def tiny_shape(qk_norm):
    return Spec(
        50,
        32,
        64,
        1e-6,
        not qk_norm,
        (Layer(Attention(2, 1, 16, 0.25, 1e4, qk_norm), Mlp(3, 16, Router(1, True))),),
    )


def test_it_times_every_kernel(monkeypatch):
    gpu = runpy.run_path(str(BENCHMARKS / "gpu.py"))
    monkeypatch.setitem(gpu["seconds"].__globals__, "ROUNDS", 1)
    backend = gpu["random_backend"](tiny_shape(qk_norm=True), lambda manifest, plan: Interpreter(plan), 32)
    assert set(gpu["time_moeedge"](backend, 2, 1)) == {"prefill", "decode", "deep decode", "streams"}
    assert list(gpu["time_kernels"](backend, ["head", "draw"], 1, 0, 1)) == [
        "all",
        "prepare draft_head",
        "project draft_head",
        "shortlist",
        "rescore",
        "draw",
    ]


@pytest.mark.parametrize("qk_norm", [False, True])
def test_its_peer_has_the_same_shape(qk_norm):
    peer, spec = runpy.run_path(str(BENCHMARKS / "transformers_peer.py")), tiny_shape(qk_norm)
    model, weights = peer["make_model"](spec, "cpu"), spec.layer_weights(0) | spec.outer_weights()
    assert model.num_parameters() == sum(each.shape[0] * (*each.shape, 1)[1] for each in weights.values())
    assert [result["setting"] for result in peer["measure"](model, 8, 2)] == [
        "eager",
        "static cache, compiled",
    ]
