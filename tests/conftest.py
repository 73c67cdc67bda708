import functools
import os
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import tiny
from slow import is_slow

import moeedge
from moeedge import stages
from moeedge.backends.engines import trt_library
from moeedge.backends.engines.ort_runner import OrtRunner
from moeedge.cli.main import main, show_log
from moeedge.device import detect
from moeedge.device.target import find_target
from moeedge.store.folder import Folder

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Some tests import ONNX Runtime themselves.


ORIN = detect.Gpu("Orin", 87, 8 << 30, (12, 6), multiprocessors=8, integrated=True)
LAPTOP = detect.Gpu("GeForce RTX 4060 Laptop GPU", 89, 8 << 30, (13, 0))


def pytest_configure(config):
    show_log()
    # Triton reads this when it is imported, so one process can either interpret or compile kernels.
    os.environ["TRITON_INTERPRET"] = "0" if config.option.markexpr == "gpu" else "1"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in filter(is_slow, items):
        item.add_marker("slow")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["MOEEDGE_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ.pop("MOEEDGE_CPU_ISA", None)


@pytest.fixture(scope="session")
def calibration(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "calibration.txt"
    path.write_text(tiny.make_tokenizer().decode(tiny.tokens(1200, seed=9)) + tiny.TEXT * 3, encoding="utf-8")
    return path


@pytest.fixture(scope="session")
def made(tmp_path_factory, calibration):
    """`made(stage, family, bits)` returns the folder of a tiny model, which all tests share.

    The stages are "checkpoint", "quantised", "bundle", and the ONNX exports "fp16" and "fp32".
    """

    @functools.cache
    def make(stage, family="granitemoe", bits=4):
        out = tmp_path_factory.mktemp(stage) / family
        if stage == "checkpoint":
            return tiny.save(tiny.make_model(family), out)
        if stage == "quantised":
            # The matrices get several widths, so every back end is tested on a mix.
            limit = {"max_size": tiny.roomy_size(make("checkpoint", family))} if bits == 4 else {"bits": bits}
            return tiny.quantize(make("checkpoint", family), out, calibration=calibration, **limit).path
        if stage == "bundle":
            return tiny.build(make("quantised", family, bits), out)
        return tiny.build(make("quantised", family, bits), out, "onnxruntime", precision=stage)

    return make


@pytest.fixture
def copied(made, tmp_path):
    """Like `made`, but it returns a copy that the test may change."""
    return lambda stage, *rest: shutil.copytree(made(stage, *rest), tmp_path / stage)


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*words, status=0):
        capsys.readouterr()
        assert main([str(word) for word in words]) == status
        return capsys.readouterr()

    return run


@pytest.fixture
def model(made):
    return moeedge.load(made("bundle"), threads=2)


@pytest.fixture
def float_inputs(monkeypatch):
    """Stops ONNX Runtime from rounding the inputs of products to INT8, as it does by default on a CPU."""
    usual = OrtRunner.options

    def options(self):
        made = usual(self)
        made.add_session_config_entry("session.disable_quant_qdq", "1")
        return made

    monkeypatch.setattr(OrtRunner, "options", options)


@pytest.fixture
def plug_in(monkeypatch, tmp_path, made):
    """Makes this machine look like one with that GPU and library."""
    from fake_cuda import Driver
    from fake_tensorrt import make_tensorrt

    moeedge.load(made("fp32"))  # The stand-in shares ONNX Runtime's thread pool.
    monkeypatch.setenv("MOEEDGE_CACHE", str(tmp_path / "cache"))

    def plug(gpu, version="10.3.0"):
        driver = Driver()
        rtx = gpu is LAPTOP
        api = make_tensorrt(driver, version, rtx=rtx)
        monkeypatch.setitem(sys.modules, "cuda.bindings.driver", driver)
        monkeypatch.setitem(sys.modules, "tensorrt_rtx" if rtx else "tensorrt", api)
        monkeypatch.setattr(trt_library, "_loggers", {})
        monkeypatch.setattr(detect, "find_gpu", lambda: gpu)
        return SimpleNamespace(driver=driver, api=api, calls=driver.calls)

    return plug


@pytest.fixture(scope="session")
def overflowing(tmp_path_factory):
    """A quantised model whose values are too large for an FP16 cache."""
    folder, original = tmp_path_factory.mktemp("overflowing"), tiny.make_model("granitemoe")
    original.model.layers[0].self_attn.v_proj.weight.mul_(1e7)
    return tiny.quantize(tiny.save(original, folder / "original"), folder / "quantised", "rtn").path


@pytest.fixture
def voice(request):
    """A scripted model in one chat format. `chat_formats.voices` chooses which."""
    return request.param()


@pytest.fixture(scope="session")
def granite(tmp_path_factory):
    """With the default settings. MOEEDGE_TEST_GRANITE may name one that is already quantised."""
    given = os.environ.get("MOEEDGE_TEST_GRANITE")
    return (
        Folder(Path(given))
        if given
        else tiny.quantize(tiny.GRANITE, tmp_path_factory.mktemp("real") / "granite")
    )


@pytest.fixture(scope="session")
def on_cpu(granite, tmp_path_factory):
    return stages.build(granite, tmp_path_factory.mktemp("real") / "cpu", find_target("cpu"), ["cpu"])
