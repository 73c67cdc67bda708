"""Topping calibration up with the model's own text."""

import json

import pytest
import tiny
import torch
from msgspec.structs import replace

from moeedge.bundling import build
from moeedge.device.target import find_target
from moeedge.measure.random_model import SHAPES, RandomModel
from moeedge.model.mixers import Attention
from moeedge.model.spec import Layer, Mlp, Router, Spec
from moeedge.quant import sampled_text
from moeedge.quant.costs import missing_tokens
from moeedge.quant.layer import LayerQuantiser
from moeedge.quant.settings import QuantSettings
from moeedge.store.folder import Folder


@pytest.mark.parametrize(
    ("mlp", "settings", "total"),
    [
        (Mlp(32, 512, Router(8, True)), {}, 32768),
        (Mlp(128, 512, Router(8, True)), {}, 131072),
        (Mlp(257, 512, Router(8, True, shared=1)), {}, 131072),
        (Mlp(257, 512, Router(8, True, shared=1)), {"expert_tokens": 8192}, 262144),
        (Mlp(32, 512, Router(8, True)), {"effort": "high"}, 65536),
        (Mlp(32, 512, Router(8, True)), {"expert_tokens": 0}, 18000),
        (Mlp(1, 512), {}, 18000),
    ],
)
def test_the_text_grows_with_the_experts(mlp, settings, total):
    spec = replace(SHAPES["granite"], layers=(replace(SHAPES["granite"].layers[0], mlp=mlp),))
    assert 18000 + missing_tokens(spec, QuantSettings(**settings), 18000) == total


def test_experts_get_the_tokens_asked_for_and_a_stopped_run_keeps_them(
    made, calibration, tmp_path, monkeypatch
):
    def quantize(name):
        return tiny.quantize(made("checkpoint"), tmp_path / name, calibration=calibration, expert_tokens=1500)

    whole, run = quantize("whole"), LayerQuantiser.run
    for mlp in whole.manifest.recipe.mlps:
        assert 1500 <= sum(mlp.tokens) / len(mlp.tokens) < 1700
    assert json.loads(whole.read("calibration.json"))["sources"][-1][0] == "sampled by the model"

    def stop_when_calibrated(self, heads):
        if heads:
            raise KeyboardInterrupt
        return run(self, heads)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(LayerQuantiser, "run", stop_when_calibrated)
        quantize("stopped")
    assert not list(tmp_path.rglob("sampler"))
    monkeypatch.setattr(sampled_text, "CpuBackend", None)
    assert tiny.contents(quantize("stopped").path) == tiny.contents(whole.path)


def test_the_text_is_as_likely_as_transformers_expects_of_its_own_samples(made):
    original, prompts = tiny.make_model("granitemoe"), [tiny.tokens(200)]
    rows = sampled_text._continue_text(Folder(made("quantised", "granitemoe", 8)), prompts, 4000)
    chances = original(rows).logits[:, 3:-1].log_softmax(2)
    surprise = -chances.gather(2, rows[:, 4:, None]).mean()
    entropy = -(chances.exp() * chances).sum(2).mean()
    assert float(surprise) == pytest.approx(float(entropy), abs=0.1) and -chances.mean() > entropy + 0.5


def test_a_large_model_samples_the_same_text_from_an_expert_cache(tmp_path, monkeypatch, capsys):
    layer = Layer(Attention(2, 1, 64, 0.1, 1e4), Mlp(24, 256, Router(2, True)))
    spec = Spec(95, 256, 16, 1e-6, True, (layer,) * 20)
    model, prompts = build(RandomModel(spec), tmp_path / "out", find_target("cpu"), ["cpu"]), [[*range(90)]]
    resident = sampled_text._continue_text(model, prompts, 100)
    assert "of the experts" not in capsys.readouterr().err
    monkeypatch.setattr(sampled_text, "_LEAST_MEMORY", 0)
    monkeypatch.setattr("moeedge.backends.experts.budget.return_freed_memory", lambda **_: None)
    assert torch.equal(sampled_text._continue_text(model, prompts, 100), resident)
    assert "% of the experts" in capsys.readouterr().err


def test_a_model_that_overflows_samples_nothing_and_says_so(overflowing, capsys, monkeypatch):
    monkeypatch.setattr("moeedge.backends.cpu.backend.DEFAULT_KV_TYPE", "float16")  # INT8 holds these values.
    assert not len(sampled_text._continue_text(Folder(overflowing), [tiny.tokens(200)], 500))
    assert "cannot add to the calibration text" in capsys.readouterr().err
