"""The self-check and `moeedge verify`: they pass what is healthy, and name each planted fault."""

import json
import subprocess
import sys

import parity
import pytest
import tiny
from faults import FAULTS, middle
from interpreter import interpreted
from stand_ins import ISAS

import moeedge
from moeedge import MoeEdgeError
from moeedge.backends.cpu.backend import CpuBackend
from moeedge.backends.cpu.isa import runs_here
from moeedge.backends.experts.budget import MemoryLimits
from moeedge.runtime import passes
from moeedge.runtime.self_check import check_bundle
from moeedge.store.folder import Folder
from moeedge.store.trace import TRACE, TRACE_TOKENS, trace_size


@pytest.fixture
def checks(made, tmp_path, monkeypatch):
    """The context of each check that is run, starting from a cache that remembers none."""
    made("bundle")
    monkeypatch.setenv("MOEEDGE_CACHE", str(tmp_path / "cache"))
    ran = []
    monkeypatch.setattr(
        passes, "check_bundle", lambda *given: ran.append(given[1].context) or check_bundle(*given)
    )
    return ran


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_healthy_back_ends_pass(made, family):
    bundle = Folder(made("bundle", family))
    for isa in filter(runs_here, ISAS):
        assert check_bundle(bundle, CpuBackend(bundle, MemoryLimits(700), 2, isa)).tokens == TRACE_TOKENS
    for precision in ("fp32", "fp16"):
        export = made(precision, family)
        assert check_bundle(Folder(export), moeedge.load(export).scheduler.backend).tokens == TRACE_TOKENS
    assert bundle.entry(TRACE).size <= trace_size(bundle.manifest.spec)


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_next"])
def test_the_cuda_kernels_pass_in_the_interpreter(made, family):
    backend = interpreted(made("quantised", family), context=4).scheduler.backend
    assert check_bundle(Folder(made("quantised", family)), backend).closest < 0.2


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_refused_by_name_and_fails_the_parity_tests(made, checks, monkeypatch, fault):
    bundle, (plant, blamed) = Folder(made("bundle")), FAULTS[fault]
    plant(monkeypatch, bundle.manifest.spec)
    with pytest.raises(MoeEdgeError, match="from the " + blamed.format(middle=middle(bundle.manifest.spec))):
        moeedge.load(bundle.path)
    ran = parity.run(tiny.on_backend(CpuBackend(bundle, MemoryLimits(700), 2)), tiny.tokens(600), decoded=8)
    with pytest.raises(AssertionError):
        parity.assert_follows(made("quantised"), ran)


@pytest.mark.parametrize("family", tiny.COVERING)
@pytest.mark.parametrize("token", [100, -1])
def test_one_wrong_token_fails_the_parity_tests(made, family, token):
    ran = parity.run(moeedge.load(made("bundle", family)), tiny.tokens(300), decoded=2)
    ran.logits[token] = ran.logits[token - 1]
    with pytest.raises(AssertionError):
        parity.assert_follows(made("quantised", family), ran)


def test_a_pass_is_remembered_until_something_changes(made, copied, checks, monkeypatch):
    for context in (20, 20, 10, None, None, 600):
        moeedge.load(made("bundle"), context=context)
    moeedge.load(copied("bundle"))
    assert checks == [20, 700]
    for change in (
        lambda: monkeypatch.setenv("MOEEDGE_CPU_ISA", "portable"),
        lambda: monkeypatch.setattr(passes, "VERSION", "99"),
        lambda: monkeypatch.setattr("moeedge.backends.cpu.backend.describe_platform", lambda: "another"),
    ):
        checks.clear()
        change()
        moeedge.load(made("bundle"))
        assert checks == [700]


def test_verify_checks_again_names_the_fault_and_withdraws_the_pass(made, checks, command, monkeypatch):
    moeedge.load(made("bundle"))
    FAULTS["one layer's experts skipped"][0](monkeypatch, Folder(made("bundle")).manifest.spec)
    report = command("verify", made("bundle"), status=1).out
    assert "FAILED" in report and "experts of layer 1, while reading a prompt" in report
    with pytest.raises(MoeEdgeError, match="self-check"):
        moeedge.load(made("bundle"))


def test_verify_needs_no_converter_and_keeps_local_paths_out(made):
    script = (
        "import sys; sys.modules.update(torch=None, triton=None, onnx=None);"
        "from moeedge.cli.main import main; sys.exit(main(sys.argv[1:]))"
    )
    said = subprocess.check_output(
        [sys.executable, "-c", script, "verify", made("bundle"), "--json"], text=True
    )
    [found] = json.loads(said)["backends"]
    assert (found["status"], found["checked_tokens"]) == ("passed", TRACE_TOKENS)
    assert found["bytes_per_second"] > 0 and found["bandwidth"] > 0
    assert str(made("checkpoint")) not in said


@pytest.mark.gpu
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_verify_passes_on_the_gpu(made, command, family):
    [found] = json.loads(command("verify", made("quantised", family), "--backend", "cuda", "--json").out)[
        "backends"
    ]
    assert (found["status"], found["checked_tokens"], found["replay_equals_eager"]) == (
        "passed",
        TRACE_TOKENS,
        True,
    )
