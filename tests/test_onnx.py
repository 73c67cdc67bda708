"""The export, against ONNX's checker, and the dispatcher on ONNX Runtime."""

import json
import os
import subprocess
import sys
import weakref
from collections import Counter
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import parity
import pytest
import tiny
import torch
from conftest import LAPTOP

import moeedge
from moeedge import MoeEdgeError
from moeedge.backends.engines import graph
from moeedge.backends.engines.index import expert_name, read_index, trunk_name
from moeedge.backends.engines.ort_runner import OrtRunner
from moeedge.backends.engines.positions import capacity_for
from moeedge.backends.reference.backend import dequantising
from moeedge.backends.reference.operations import Reference
from moeedge.bundling import build
from moeedge.cli.main import main
from moeedge.device.target import find_target
from moeedge.measure.random_model import RandomModel
from moeedge.model.decoder import run_body
from moeedge.model.mixers import Attention
from moeedge.model.names import LayerNames
from moeedge.model.spec import Layer, Mlp, Spec
from moeedge.store.folder import Folder
from moeedge.store.weights import GROUP, pad_to, round_up

PRECISIONS = ["fp32", "fp16"]


def runner_for(export):
    return OrtRunner(Folder(export), read_index(Folder(export)), None)


def expert_errors(quantised, export):
    """Each expert graph's relative error, once it has passed the checker."""
    model, runner = Folder(quantised), runner_for(export)
    spec, options = model.manifest.spec, runner.options()
    # The graph as written, with no INT8 inputs.
    options.add_session_config_entry("session.disable_quant_qdq", "1")
    reference = Reference(spec, dequantising(model.weight_reader()), [])
    x = torch.randn(3, spec.hidden, generator=torch.Generator().manual_seed(0))
    for number, layer in enumerate(spec.layers):
        for expert in range(layer.mlp.experts):
            name = expert_name(number, expert)
            onnx.checker.check_model(export / "onnx" / f"{name}.onnx", full_check=True)
            [y] = runner.open(name, options).run(
                None, {"x": pad_to(x.numpy(), 3, round_up(spec.hidden, GROUP))}
            )
            expected = pad_to(reference.expert(x, None, LayerNames(number), expert).numpy(), *y.shape)
            yield np.linalg.norm(y - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("family", tiny.COVERING)
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("fp16", 3e-3)])
@pytest.mark.parametrize("bits", [4, 8])
def test_every_expert_matches_the_reference(made, family, precision, tolerance, bits):
    errors = list(expert_errors(made("quantised", family, bits), made(precision, family, bits)))
    assert len(errors) == len(list(made(precision, family, bits).glob("onnx/*/expert-*.onnx")))
    assert max(errors) < tolerance


@pytest.mark.parametrize("family", tiny.COVERING)
def test_graphs_are_standard_and_in_tensorrt_s_form(made, family):
    for path in made("fp16", family).rglob("*.onnx"):
        onnx.checker.check_model(path, full_check=True)
        model = onnx.load(path)
        assert [(each.domain, each.version) for each in model.opset_import] == [("", 21)]
        constants = {tensor.name: tensor for tensor in model.graph.initializer}
        for node in model.graph.node:
            if node.op_type == "DequantizeLinear":
                codes, scales = (constants[name] for name in node.input)  # No zero point.
                assert len(codes.dims) == 2 and (onnx.numpy_helper.to_array(scales) > 0).all()
                # TensorRT fuses only blocks of INT4.
                assert codes.data_type == onnx.TensorProto.INT4 and len(scales.dims) == 2
                assert [each.op_type for each in model.graph.node if node.output[0] in each.input] == [
                    "MatMul"
                ]


@pytest.mark.parametrize("family", tiny.COVERING)
@pytest.mark.parametrize("precision", PRECISIONS)
def test_the_dispatcher_follows_the_reference(made, family, precision):
    ids, model = tiny.tokens(600), moeedge.load(made(precision, family))
    # The second passes a point where the cache grows.
    for length, decoded in [(600, 0), (270, 20)]:
        parity.assert_follows(made("quantised", family), parity.run(model, ids[:length], decoded))


@pytest.mark.parametrize("family", tiny.COVERING)
def test_without_int8_inputs_the_graphs_are_exact(made, family, float_inputs):
    """So all the error that the test above allows is rounding, even DeltaNet's, which is the largest."""
    ran = parity.run(moeedge.load(made("fp32", family)), tiny.tokens(300), decoded=8)
    parity.assert_follows(made("quantised", family), ran, within=3e-4)


def test_each_layer_has_its_own_rope(tmp_path, float_inputs):
    mixers = Attention(4, 2, 16, 0.5, 1e4), Attention(4, 2, 16, 0.5, 30.0, pass_through_dim=4)
    model = RandomModel(Spec(95, 64, 64, 1e-6, True, tuple(Layer(mixer, Mlp(1, 64)) for mixer in mixers)))
    export = build(model, tmp_path / "export", find_target("cpu"), ["onnxruntime"]).path
    ops = Reference(model.manifest.spec, dequantising(model.weight_reader()), [list(range(40))])
    expected = ops.logits(run_body(ops, ops.spec))
    np.testing.assert_allclose(moeedge.load(export).logits(range(40)), expected, atol=1e-3)


def test_onnx_runtime_fuses_the_weights_and_never_copies_the_cache(made, tmp_path):
    runner = runner_for(made("fp32"))
    # Python 3.10's newest fuses INT4 but not INT8, which the value projection is.
    old = tuple(map(int, onnxruntime.__version__.split(".")[:2])) < (1, 25)
    for name, products, unfused in [
        (expert_name(0, 0), 2, 0),
        (trunk_name(1), 4, old),
        (trunk_name(2), 1, 0),
    ]:
        options = runner.options()
        options.optimized_model_filepath = str(tmp_path / "optimised.onnx")
        runner.open(name, options)
        nodes = onnx.load(options.optimized_model_filepath).graph.node
        kinds = Counter(node.op_type for node in nodes)
        assert (kinds["MatMulNBits"], kinds["DequantizeLinear"]) == (products - unfused, unfused)
        assert {node.op_type for node in nodes if {"keys", "values"} & set(node.input)} <= {
            "MatMul",
            "FusedMatMul",
        }


def test_the_cache_grows_in_proportion():
    capacities = [capacity_for(length) for length in range(1, 16385)]
    assert all(
        length <= capacity <= max(length + 127, length * 1.25)
        for length, capacity in enumerate(capacities, 1)
    )
    assert len(set(capacities)) <= 24 and capacities[-1] == 16384 and capacities == sorted(capacities)


def test_large_graphs_use_external_data(made, tmp_path, monkeypatch):
    monkeypatch.setattr(graph, "EXTERNAL_ABOVE", 1000)
    export, ids = tiny.build(made("quantised"), tmp_path / "export", "onnxruntime"), tiny.tokens(9)
    trunk = export / "onnx" / "trunk-000.onnx"
    assert trunk.stat().st_size < trunk.with_suffix(".onnx.data").stat().st_size
    onnx.checker.check_model(trunk, full_check=True)
    np.testing.assert_array_equal(moeedge.load(export).logits(ids), moeedge.load(made("fp32")).logits(ids))
    trunk.with_suffix(".onnx.data").write_bytes(bytes(trunk.with_suffix(".onnx.data").stat().st_size))
    with pytest.raises(MoeEdgeError, match=r"trunk-000\.onnx\.data does not match"):
        moeedge.load(export)


def test_graphs_are_written_one_at_a_time(made, tmp_path, monkeypatch):
    alive, most, serialise = weakref.WeakSet(), [], graph.Graph.serialise

    def watched(self):
        alive.add(self)
        most.append(len(alive))
        return serialise(self)

    monkeypatch.setattr(graph.Graph, "serialise", watched)
    tiny.build(made("quantised"), tmp_path / "export", "onnxruntime")
    assert max(most) == 2  # A trunk, and one of its experts.


def test_an_expert_may_pass_the_range_of_fp16(tmp_path):
    original = tiny.make_model("qwen3_moe")
    original.model.layers[0].mlp.experts.gate_up_proj.mul_(2000)
    tiny.quantize(tiny.save(original, tmp_path / "original"), tmp_path / "quantised", "rtn")
    export = tiny.build(tmp_path / "quantised", tmp_path / "export", "onnxruntime", precision="fp16")
    assert all(error < 0.01 for error in expert_errors(tmp_path / "quantised", export))


def test_the_commands(made, tmp_path, capsys):
    assert main(["export", str(made("quantised")), "-o", str(tmp_path / "out"), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["graphs"] == len(list(tmp_path.rglob("*.onnx"))) == 16
    assert (
        main(["run", str(made("quantised")), "--backend", "onnxruntime", "-p", "Hi", "--max-tokens", "3"])
        == 0
    )
    assert "onnxruntime" in capsys.readouterr().err.splitlines()[-1]
    assert (
        main(["run", str(made("bundle")), "--backend", "onnxruntime", "-p", "Hi", "--max-tokens", "3"]) == 0
    )
    assert "onnxruntime" in capsys.readouterr().err.splitlines()[-1]


def test_on_a_gpu_inputs_are_bound_again_for_each_run(plug_in, made, monkeypatch):
    """A stand-in for CUDA's provider, which copies the input of a CPU operator when it is bound."""
    plug_in(LAPTOP)
    bound, providers = [], []
    binding = SimpleNamespace(bind_input=lambda name, *_: bound.append(name), bind_output=lambda *_: None)

    def session(path, options, given, enable_fallback):
        providers.extend(given)
        return SimpleNamespace(
            get_providers=lambda: [given[0][0]],
            io_binding=lambda: binding,
            run_with_iobinding=lambda *_: None,
        )

    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    monkeypatch.setattr(onnxruntime, "InferenceSession", session)
    runner = runner_for(made("fp16"))
    rows = runner.memory.allocate((1, 128), np.dtype(np.float32))
    launch = runner.prepare(expert_name(0, 0), {"x": rows, "y": rows}, reused=True)
    launch()
    launch()
    assert bound == ["x", "x"] and providers[0][1]["use_tf32"] == "0"


def test_onnx_runtime_leaves_no_telemetry_id(made, tmp_path):
    environment = {
        "HOME": str(tmp_path),
        "XDG_CACHE_HOME": str(tmp_path),
        "MOEEDGE_CACHE": os.environ["MOEEDGE_CACHE"],
    }
    script = f"import moeedge; moeedge.load({str(made('fp32'))!r})"
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)
    assert not list(tmp_path.iterdir())


@pytest.mark.gpu
def test_onnx_runtime_on_the_gpu(made):
    if "CUDAExecutionProvider" not in pytest.importorskip("onnxruntime").get_available_providers():
        pytest.skip("onnxruntime-gpu is not installed")
    ids, model = tiny.tokens(300), moeedge.load(made("fp16"))
    assert "CPU" not in model.backend
    parity.assert_follows(made("quantised"), parity.run(model, ids, decoded=20), within=0.03)
