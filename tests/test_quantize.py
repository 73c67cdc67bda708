"""The quantiser's recipe, and the faults that it must not have."""

import json
import weakref

import numpy as np
import pytest
import tiny
import torch

import moeedge
from moeedge import MoeEdgeError, stages
from moeedge.backends.reference.operations import Reference
from moeedge.model.checkpoint import Checkpoint
from moeedge.model.decoder import run_body
from moeedge.model.spec import LayerNames
from moeedge.model.text import read_text_settings
from moeedge.quant import corpus
from moeedge.quant.calibrate import Calibration
from moeedge.quant.matrices import Job, choose_input_scale, quantise_matrices
from moeedge.quant.transform import column_energy, rotate, transform_weight
from moeedge.store.folder import Folder
from moeedge.store.weights import Matrix, dequantise, from_tensors, to_tensors


def correlated_inputs(width, count=2000):
    """With a few loud channels, as real activations have."""
    x = torch.randn(count, width // 3) @ torch.randn(width // 3, width) + torch.randn(count, width)
    return x * torch.randn(width).mul(1.2).exp()


@pytest.mark.parametrize("seed", range(4))
def test_calibration_and_width_each_cut_the_error(seed):
    torch.manual_seed(seed)
    outputs, inputs = torch.randint(20, 260, (2,)).tolist()
    weight, x = torch.randn(outputs, inputs), correlated_inputs(inputs)
    seen, unseen = x[:1500], x[1500:]
    jobs = [
        Job("nearest", weight, 4, None),
        Job("calibrated", weight, 4, lambda: seen.T @ seen),
        Job("wide", weight, 8, None),
    ]
    errors = {
        name: float(
            (unseen @ (torch.tensor(matrix.dequantise()) - weight).T).norm() / (unseen @ weight.T).norm()
        )
        for name, matrix in quantise_matrices(jobs).items()
    }
    assert errors["nearest"] < 0.13
    assert errors["calibrated"] < 0.5 * errors["nearest"]
    assert errors["wide"] < 0.01


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("inputs", [1, 63, 64, 65, 200])
def test_a_matrix_of_any_width_survives_storage(bits, inputs):
    torch.manual_seed(inputs)
    weight = torch.randn(7, inputs) * 1e-4
    weight[0] = 0
    matrix = quantise_matrices([Job("m", weight, bits, None)])["m"]
    back = from_tensors(to_tensors({"m": matrix}), "m")
    assert back.bits == bits and (back.scales > 0).all()
    np.testing.assert_array_equal(back.codes, matrix.codes)
    assert np.linalg.norm(back.dequantise() - weight.numpy()) < 0.15 * weight.norm()


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_without_rounding_the_transforms_change_nothing(made, family):
    checkpoint, ids = Checkpoint(made("checkpoint", family)), tiny.tokens(200)
    calibration = Calibration(checkpoint.spec, checkpoint.read, [ids])
    seen = [calibration.observe_layer(index, checkpoint.read) for index in range(len(checkpoint.spec.layers))]

    class Transformed(Reference):
        def multiply(self, x, matrix, gate=None):
            weight = self.read(matrix)
            scale = choose_input_scale(column_energy(weight), seen[int(matrix.split(".")[1])].hessian(matrix))
            return rotate(x / scale) @ transform_weight(weight, scale).T

    plain, transformed = (kind(checkpoint.spec, checkpoint.read, [ids]) for kind in (Reference, Transformed))
    torch.testing.assert_close(
        *(ops.logits(run_body(ops, ops.spec)) for ops in (plain, transformed)), atol=1e-4, rtol=0
    )
    torch.testing.assert_close(plain.routes, transformed.routes)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_the_quantised_model_follows_the_original(made, family):
    ids = tiny.tokens(100)
    original, int4, int8 = (
        moeedge.load(made(*which), backend="reference").logits(ids)
        for which in [("checkpoint", family), ("quantised", family, 4), ("quantised", family, 8)]
    )
    assert 20 * tiny.divergence(original, int8).median() < tiny.divergence(original, int4).median() < 0.1


def test_routers_and_norms_stay_float(made):
    read, original = (
        Folder(made("quantised", "qwen3_moe")).weight_reader(),
        Checkpoint(made("checkpoint", "qwen3_moe")),
    )
    names = LayerNames(0)
    for name in (names.router, names.bank_norm, names.query_norm):
        np.testing.assert_array_equal(read(name), original.read(name))
    assert isinstance(read(names.gate_up(0)), Matrix)


def test_scales_are_per_expert_unless_shared(made, calibration, tmp_path):
    shared = stages.quantize(
        str(made("checkpoint")), tmp_path / "shared", "shared-awq", calibration=calibration
    )
    for folder, distinct in [(Folder(made("quantised")), 6), (shared, 1)]:
        read = folder.weight_reader()
        assert (
            len({read(LayerNames(0).gate_up(expert)).input_scale.tobytes() for expert in range(6)})
            == distinct
        )


def test_starved_and_super_experts_are_handled_and_reported(tmp_path, calibration):
    original = tiny.make_model("qwen3_moe")
    original.model.embed_tokens.weight[:, 0] = (
        30  # Every token has this channel, so a router can shun an expert.
    )
    mlp = original.model.layers[0].mlp
    mlp.gate.weight[:, 0] = torch.tensor([0, 0, 0, -50, 0])
    mlp.experts.down_proj[1] *= 500
    folder = stages.quantize(
        str(tiny.save(original, tmp_path / "in")), tmp_path / "out", calibration=calibration
    )
    report, read, names = folder.manifest.recipe.banks[0], folder.weight_reader(), LayerNames(0)
    assert report.tokens[3] == 0 and 3 in report.starved_experts and report.super_experts == [1]
    assert [read(names.down(expert)).bits for expert in range(5)] == [4, 8, 4, 4, 4]
    starved = mlp.experts.down_proj[3].numpy()
    assert np.linalg.norm(dequantise(read(names.down(3))) - starved) < 0.5 * np.linalg.norm(starved)
    assert all(np.isfinite(dequantise(read(name))).all() for name in folder.manifest.spec.layer_weights(0))


def test_a_weight_that_is_not_finite_is_named(tmp_path):
    original = tiny.make_model("llama")
    original.model.layers[1].mlp.up_proj.weight[3, 4] = float("nan")
    with pytest.raises(MoeEdgeError, match=r"layers\.1\.mlp\.up_proj"):
        stages.quantize(str(tiny.save(original, tmp_path / "in")), tmp_path / "out", "rtn")
    assert [path.name for path in tmp_path.iterdir()] == ["in"]


def test_only_one_layer_is_in_memory(made, calibration, tmp_path, monkeypatch):
    alive, most, read = weakref.WeakKeyDictionary(), [], Checkpoint.read

    def watched(self, name):
        weight = read(self, name)
        if name.endswith("gate_up"):
            alive[weight.untyped_storage()] = name.split(".")[1]
            most.append(len(set(alive.values())))
        return weight

    monkeypatch.setattr(Checkpoint, "read", watched)
    stages.quantize(str(made("checkpoint", "qwen3_moe")), tmp_path / "out", calibration=calibration)
    assert max(most) == 1


def test_every_calibration_token_is_used_and_counted(made, tmp_path):
    texts = [tiny.TEXT * 9, "Short.", tiny.TEXT]
    path = tmp_path / "Mine.JSONL"
    path.write_bytes(("\ufeff" + "\r\n\r\n".join(json.dumps({"text": text}) for text in texts)).encode())
    recipe = stages.quantize(str(made("checkpoint")), tmp_path / "out", calibration=path).manifest.recipe
    assert recipe.calibration_tokens == sum(len(tiny.make_tokenizer().encode(text).ids) for text in texts)
    assert sum(recipe.banks[0].tokens) == 3 * recipe.calibration_tokens


@pytest.mark.parametrize(
    ("name", "content", "named"),
    [
        ("a.txt", b"Too short.", "at least 128"),
        ("a.txt", "UTF-16".encode("utf-16"), "UTF-8"),
        ("a.jsonl", b'{"text": "x"}\n{"text": ', "Line 2"),
        ("a.jsonl", b'{"prompt": "x"}', "either 'text' or 'messages'"),
    ],
)
def test_a_bad_calibration_file_is_explained(made, tmp_path, name, content, named):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(MoeEdgeError, match=named):
        stages.quantize(str(made("checkpoint")), tmp_path / "out", calibration=tmp_path / name)


def test_the_default_set_has_every_kind_of_text(made):
    tokenizer = tiny.make_tokenizer()
    sequences = corpus.read_sequences(
        corpus.default_files(), tokenizer, read_text_settings(made("checkpoint"), tokenizer)
    )
    text = "".join(tokenizer.decode_batch(sequences, skip_special_tokens=False))
    assert all(mark in text for mark in ["<|turn|>assistant", "def ", "\\int", "的", "の", "ß"])
