"""The quantiser's recipe, and the faults that it must not have."""

import weakref

import numpy as np
import parity
import pytest
import tiny
import torch

from moeedge import MoeEdgeError
from moeedge.backends.reference.operations import Reference
from moeedge.model.checkpoint import Checkpoint
from moeedge.model.decoder import run_body
from moeedge.model.names import LayerNames
from moeedge.quant.allocate import RELATIVE_ERROR
from moeedge.quant.matrices import MatrixTask, quantise_matrices
from moeedge.quant.probe import INT4_NOISE
from moeedge.quant.statistics import SecondMoment
from moeedge.quant.transform import awq_scale, column_energy, rotate, transform_weight
from moeedge.quant.workers import Workers
from moeedge.store.folder import Folder
from moeedge.store.weights import SCALE_SHIFT, WIDTHS, Matrix, code_range, dequantise

ALONE = Workers(torch.device("cpu"), None, 0, 1)


def output_error(matrix, weight, x):
    return float((x @ (torch.tensor(matrix.dequantise()) - weight).T).norm() / (x @ weight.T).norm())


def correlated_inputs(width, count=2000):
    """Returns inputs with a few outlier channels, as real activations have."""
    x = torch.randn(count, width // 3) @ torch.randn(width // 3, width) + torch.randn(count, width)
    return x * torch.randn(width).mul(1.2).exp()


@pytest.mark.parametrize("seed", range(4))
def test_calibration_and_width_each_cut_the_error(seed):
    torch.manual_seed(seed)
    outputs, inputs = torch.randint(20, 260, (2,)).tolist()
    weight, x = torch.randn(outputs, inputs), correlated_inputs(inputs)
    seen, unseen = x[:1500], x[1500:]
    jobs = [
        MatrixTask("nearest", weight, 4, None),
        MatrixTask("calibrated", weight, 4, SecondMoment.of(seen)),
        MatrixTask("wide", weight, 8, None),
    ]
    rounded = quantise_matrices(jobs, 8, ALONE)
    errors = {name: output_error(matrix, weight, unseen) for name, (matrix, _) in rounded.items()}
    assert errors["nearest"] < 0.13
    assert errors["calibrated"] < 0.5 * errors["nearest"]
    assert errors["wide"] < 0.01
    assert errors["calibrated"] < rounded["calibrated"].error < errors["nearest"]  # It allows for new text.


@pytest.mark.parametrize("width", [34, 64])
def test_a_key_s_error_avoids_the_directions_that_queries_take(width):
    torch.manual_seed(0)
    weight, queries = torch.randn(3 * width, 128), torch.randn(3, 500, 4) @ torch.randn(3, 4, width)
    plain = MatrixTask("plain", weight, 4, SecondMoment.of(torch.randn(2000, 128)))
    jobs = [plain, plain._replace(name="aware", head_hessians=queries.mT @ queries + 100 * torch.eye(width))]
    blind, aware = (
        (queries @ (torch.tensor(matrix.dequantise()) - weight).unflatten(0, (3, width))).norm()
        for matrix, _ in quantise_matrices(jobs, 8, ALONE).values()
    )
    assert aware < 0.7 * blind


def test_a_few_tokens_do_no_harm():
    torch.manual_seed(0)
    weight, x = torch.randn(128, 256), torch.randn(2000, 256)
    jobs = [
        MatrixTask("nearest", weight, 4, None),
        MatrixTask("calibrated", weight, 4, SecondMoment.of(x[:64])),
    ]
    nearest, calibrated = (
        output_error(m, weight, x[64:]) for m, _ in quantise_matrices(jobs, 8, ALONE).values()
    )
    assert calibrated < nearest


def test_matrices_are_rounded_alike_alone_and_in_a_batch():
    torch.manual_seed(0)
    jobs = [
        MatrixTask(str(n), torch.randn(40, 200), 4, SecondMoment.of(correlated_inputs(200))) for n in range(3)
    ]
    together = quantise_matrices(jobs, 8, ALONE)
    for job in jobs:
        alone = quantise_matrices([job], 8, ALONE)[job.name]
        assert (alone.matrix.codes == together[job.name].matrix.codes).mean() > 0.95


@pytest.mark.parametrize("bits", WIDTHS)
@pytest.mark.parametrize("inputs", [1, 63, 64, 65, 200])
@pytest.mark.parametrize("calibrated", [False, True])
def test_codes_and_scales_are_those_that_can_be_stored(bits, inputs, calibrated):
    torch.manual_seed(inputs)
    weight = torch.randn(7, inputs) * 1e-4
    weight[0] = 0
    seen = SecondMoment.of(torch.randn(3000, inputs)) if calibrated else None
    matrix = quantise_matrices([MatrixTask("m", weight, bits, seen)], 8, ALONE)["m"].matrix
    stored = matrix.scales.view(np.uint16)
    assert (stored % (1 << SCALE_SHIFT) == 0).all() and 0 < stored.min() <= stored.max() < 256 << SCALE_SHIFT
    assert np.isin(matrix.codes, code_range(bits)).all()
    assert np.linalg.norm(matrix.dequantise() - weight.numpy()) < 0.15 * 2 ** (4 - bits) * weight.norm()


def test_each_width_has_the_error_that_the_allocation_assumes():
    torch.manual_seed(0)
    weight, seen = torch.randn(256, 256), SecondMoment.of(torch.randn(4000, 256))
    rounded = quantise_matrices([MatrixTask(str(bits), weight, bits, seen) for bits in WIDTHS], 8, ALONE)
    errors = {
        bits: np.square(rounded[str(bits)].matrix.dequantise() - weight.numpy()).mean() for bits in WIDTHS
    }
    assert errors[4] < 1.1 * INT4_NOISE
    assert {bits: error / errors[4] for bits, error in errors.items()} == pytest.approx(
        RELATIVE_ERROR, rel=0.15
    )


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_without_rounding_the_transforms_change_nothing(made, family):
    checkpoint, ids = Checkpoint(made("checkpoint", family)), tiny.tokens(200)

    class Plain(Reference):
        """Products are in float64 here, as DeltaNet would magnify float32's own rounding past the bound."""

        def multiply(self, x, matrix, gate=None):
            return (x.double() @ self.read(matrix).double().T).float()

    class Transformed(Reference):
        def multiply(self, x, matrix, gate=None):
            weight = self.read(matrix)
            energy = column_energy(weight)
            scale = awq_scale(energy, SecondMoment.of(x, gate).hessian(energy))
            return (rotate(x.double() / scale) @ transform_weight(weight.double(), scale).T).float()

    plain, transformed = (kind(checkpoint.spec, checkpoint.read, [ids]) for kind in (Plain, Transformed))
    torch.testing.assert_close(
        *(ops.logits(run_body(ops, ops.spec)) for ops in (plain, transformed)), atol=1e-4, rtol=0
    )
    torch.testing.assert_close(plain.routes, transformed.routes)


@pytest.mark.parametrize("family", tiny.COVERING)
def test_the_quantised_model_follows_the_original(made, family, calibration, tmp_path):
    ids = tiny.tokens(100)
    default = tiny.quantize(made("checkpoint", family), tmp_path, calibration=calibration)
    models = default.path, made("quantised", family, 4), made("quantised", family, 8)
    int4, mixed, int8 = (parity.quantisation_error(made("checkpoint", family), each, ids) for each in models)
    assert int8.mean() < mixed.mean() < 0.7 * int4.mean() and 10 * int8.mean() < int4.mean() < 0.15
    assert int8.max() < int4.mean() and int4.max() < 10 * int4.mean()


def test_routers_and_norms_stay_float(made):
    read = Folder(made("quantised", "qwen3_moe")).weight_reader()
    original = Checkpoint(made("checkpoint", "qwen3_moe"))
    names = LayerNames(0)
    np.testing.assert_array_equal(read(names.query_norm), original.read(names.query_norm))
    routers = (np.asarray(each(names.router) * each(names.mlp_norm)) for each in (read, original.read))
    np.testing.assert_allclose(*routers, rtol=2**-22, atol=2**-24)  # It is stored as the sum of two FP16s.
    assert isinstance(read(names.gate_up(0)), Matrix)


def test_scales_are_per_expert_unless_shared(made, calibration, tmp_path):
    shared = tiny.quantize(made("checkpoint"), tmp_path / "shared", "shared-awq", calibration=calibration)
    for folder, distinct in [(Folder(made("quantised")), 6), (shared, 1)]:
        read = folder.weight_reader()
        assert (
            len({read(LayerNames(0).gate_up(expert)).input_scale.tobytes() for expert in range(6)})
            == distinct
        )


def test_starved_and_super_experts_are_handled_and_reported(tmp_path, calibration):
    original = tiny.make_model("qwen3_moe", num_experts_per_tok=4)  # So all the other experts get tokens.
    original.model.embed_tokens.weight[:, 0] = (
        30  # Every token has this channel, so a router can shun an expert.
    )
    mlp = original.model.layers[0].mlp
    mlp.gate.weight[:, 0] = torch.tensor([0, 0, 0, -50, 0])
    mlp.experts.down_proj[1] *= 500
    folder = tiny.quantize(tiny.save(original, tmp_path / "in"), tmp_path / "out", calibration=calibration)
    report = folder.manifest.recipe.mlps[0]
    read = folder.weight_reader()
    names = LayerNames(0)
    assert report.tokens[3] == 0 and 3 in report.starved_experts and report.super_experts == [1]
    assert read(names.gate_up(1)).bits == read(names.down(1)).bits == 8 and read(names.down(3)).bits == 4
    starved = mlp.experts.down_proj[3].numpy()
    assert np.linalg.norm(dequantise(read(names.down(3))) - starved) < 0.5 * np.linalg.norm(starved)
    assert all(np.isfinite(dequantise(read(name))).all() for name in folder.manifest.spec.layer_weights(0))


def test_a_weight_that_is_not_finite_is_named(tmp_path):
    original = tiny.make_model("llama")
    original.model.layers[1].mlp.up_proj.weight[3, 4] = float("nan")
    with pytest.raises(MoeEdgeError, match=r"layers\.1\.mlp\.up_proj"):
        tiny.quantize(tiny.save(original, tmp_path / "in"), tmp_path / "out", "rtn")
    assert [path.name for path in tmp_path.iterdir()] == ["in"]


def test_only_one_layer_is_in_memory(made, calibration, tmp_path, monkeypatch):
    alive = weakref.WeakKeyDictionary()
    most = []
    read = Checkpoint.read

    def watched(self, name):
        weight = read(self, name)
        if name.endswith("gate_up"):
            alive[weight.untyped_storage()] = name.split(".")[1]
            most.append(len(set(alive.values())))
        return weight

    monkeypatch.setattr(Checkpoint, "read", watched)
    tiny.quantize(made("checkpoint", "qwen3_moe"), tmp_path / "out", calibration=calibration)
    assert max(most) == 1
