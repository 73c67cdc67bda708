import functools
import os
import shutil

import pytest
import tiny

import moeedge
from moeedge import stages

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Some tests import ONNX Runtime themselves.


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
    """made(stage, family, bits): a tiny model's folder, which tests share. "fp16" and "fp32" are exports."""

    @functools.cache
    def make(stage, family="granitemoe", bits=4):
        out = tmp_path_factory.mktemp(stage) / family
        if stage == "checkpoint":
            return tiny.save(tiny.make_model(family), out)
        if stage == "quantised":
            return stages.quantize(
                str(make("checkpoint", family)), out, bits=bits, calibration=calibration
            ).path
        if stage == "bundle":
            return tiny.build(make("quantised", family, bits), out)
        return tiny.build(make("quantised", family, bits), out, "onnxruntime", precision=stage)

    return make


@pytest.fixture
def copied(made, tmp_path):
    """The same, as a copy that the test may spoil."""
    return lambda stage, *rest: shutil.copytree(made(stage, *rest), tmp_path / stage)


@pytest.fixture
def model(made):
    return moeedge.load(made("bundle"), threads=2)
