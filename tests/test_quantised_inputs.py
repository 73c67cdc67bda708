"""Checkpoints that are already quantised. make_quantised_checkpoints.py had the real libraries write them."""

import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import onnx
import parity
import pytest
import tiny
import torch
from conftest import ORIN
from interpreter import interpreted
from make_quantised_checkpoints import checksum
from safetensors.torch import load_file, save_file

import moeedge
from moeedge import MoeEdgeError
from moeedge.model.checkpoint import Checkpoint
from moeedge.store.folder import Folder
from moeedge.store.head import COARSE_HEAD
from moeedge.store.layout import stored_matrices

EXACT = {"gptq": 4, "compressed": 4, "gptq-asymmetric": 5, "awq": 5}
ROUNDED_AGAIN = {"gptq-reordered": 5, "compressed-asymmetric-32": 5, "fp8": 4.2, "compressed-fp8": 4.2}


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("written")
    with tarfile.open(Path(__file__).with_name("quantised_checkpoints.tar.xz")) as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.fixture(scope="module")
def imported(written):
    return Path(moeedge.quantize(written / "gptq", written / "imported"))


@pytest.mark.parametrize("name", EXACT | ROUNDED_AGAIN)
def test_every_matrix_reads_as_its_own_library_decodes_it(written, name):
    shards = Checkpoint(written / name)._shards
    expected = json.loads((written / name / "expected.json").read_text())
    assert {tensor: checksum(shards.read(tensor)) for tensor in shards.encoded} == expected and len(
        expected
    ) >= 7


@pytest.mark.parametrize("name", EXACT)
def test_integer_codes_come_through_bit_for_bit(written, tmp_path, name):
    result = moeedge.quantize(written / name, tmp_path / "out")
    assert (result.method, result.calibration_tokens, result.rounding_error) == ("imported", 0, 0)
    folder, checkpoint = Folder(tmp_path / "out"), Checkpoint(written / name)
    for matrix in stored_matrices(checkpoint.spec).keys() - {COARSE_HEAD}:
        stored, (codes, scales) = folder.weight_reader()(matrix), checkpoint.read_codes(matrix)[0]
        assert 4 <= stored.bits <= EXACT[name] and np.array_equal(stored.codes, codes)
        ratios = np.unique(stored.scales / scales.numpy()[:, ::64])
        assert len(ratios) == 1 and np.frexp(ratios[0])[0] == 0.5
    assert parity.quantisation_error(written / name, folder.path, tiny.tokens(50)).max() < 1e-3


@pytest.mark.parametrize("backend", ["cpu", "cuda", "onnxruntime", "tensorrt"])
def test_every_back_end_runs_the_imported_codes(imported, plug_in, float_inputs, backend):
    if backend == "tensorrt":
        plug_in(ORIN)
    options = {"kv_cache": "float16"} if backend == "cpu" else {}
    model = interpreted(imported) if backend == "cuda" else moeedge.load(imported, backend, **options)
    within = {"onnxruntime": 2e-3, "tensorrt": 0.03}.get(backend)
    parity.assert_follows(imported, parity.run(model, tiny.tokens(12), decoded=2), within=within)


def test_an_onnx_graph_holds_the_checkpoint_s_own_codes(written, imported, tmp_path):
    graph = onnx.load(
        Path(moeedge.export(imported, tmp_path / "onnx")) / "onnx/layer-000/expert-001.onnx"
    ).graph
    held = [onnx.numpy_helper.to_array(x).astype(int).T for x in graph.initializer if x.data_type == x.INT4]
    names = "layers.0.experts.1.gate_up", "layers.0.experts.1.down"
    for ours, name in zip(held, names, strict=True):
        np.testing.assert_array_equal(ours, Checkpoint(written / "gptq").read_codes(name)[0].codes)


@pytest.mark.parametrize("name", ROUNDED_AGAIN)
def test_the_rest_are_rounded_again_and_the_cost_is_given(written, tmp_path, calibration, name):
    result = moeedge.quantize(written / name, tmp_path / "out", calibration=calibration)
    assert result.bits == ROUNDED_AGAIN[name] and 0 < result.rounding_error < 2 ** (1 - result.bits)


def test_a_setting_asks_for_a_new_rounding(written, tmp_path):
    assert moeedge.quantize(written / "gptq", tmp_path / "out", "rtn", bits=3).method == "rtn"


def test_odd_scales_and_unquantised_matrices_are_kept_or_named(written, tmp_path, capsys):
    folder = shutil.copytree(written / "gptq", tmp_path / "changed")
    original, tensors = Checkpoint(folder)._shards, load_file(folder / "model.safetensors")
    plain, negative = (f"model.layers.0.self_attn.{letter}_proj" for letter in "kq")
    tensors = {name: x for name, x in tensors.items() if not name.startswith(plain)}
    tensors |= {
        f"{plain}.weight": original.read(f"{plain}.weight").contiguous(),
        f"{plain}.bias": torch.zeros(64),
    }
    tensors[f"{negative}.scales"][0, ::2] *= -1
    tensors[f"{negative}.scales"][0, 1] = 0
    save_file(tensors, folder / "model.safetensors")
    result = moeedge.quantize(folder, tmp_path / "out")
    assert (result.widths[5], result.widths[8]) == (1, 1) and "1 of 10 matrices" in capsys.readouterr().err
    assert (Folder(tmp_path / "out").weight_reader()("layers.0.query").scales > 0).all()
    assert parity.quantisation_error(folder, tmp_path / "out", tiny.tokens(50)).max() < 1e-3


@pytest.mark.parametrize(
    ("name", "change"),
    [("awq", {"group_size": 32}), ("gptq", {"bits": 8}), ("fp8", {"quant_method": "gptq", "bits": 4})],
)
def test_a_config_that_does_not_fit_its_tensors_is_refused(written, tmp_path, name, change):
    folder = shutil.copytree(written / name, tmp_path / "changed")
    section = json.loads((folder / "config.json").read_text())["quantization_config"]
    tiny.edit_json(folder / "config.json", quantization_config=section | change)
    with pytest.raises(MoeEdgeError, match=r"config\.json"):
        moeedge.quantize(folder, tmp_path / "out", "rtn")
