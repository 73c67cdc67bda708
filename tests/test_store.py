"""Outputs appear whole or not at all, and damage is noticed."""

import signal
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import parity
import pytest
import tiny

import moeedge
from moeedge import MoeEdgeError, stages
from moeedge.cli.main import main
from moeedge.store.folder import Folder
from moeedge.store.output import new_output
from moeedge.store.trace import TRACE


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_an_interrupted_quantize_leaves_the_old_output(made, copied, tmp_path, how):
    out = copied("quantised")
    before, command = tiny.contents(out), ["quantize", str(made("checkpoint")), "--rtn", "-o", str(out)]
    script = (
        "import os, signal, sys; from moeedge.cli.main import main; from moeedge.store.output import Output;"
        "signal.signal(signal.SIGINT, signal.default_int_handler);"
        f"Output.finish = lambda *_: os.kill(os.getpid(), {int(how)}); sys.exit(main({command}))"
    )
    finished = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (
        finished.returncode == (-how if how == signal.SIGKILL else 130) and "Traceback" not in finished.stderr
    )
    assert tiny.contents(out) == before
    assert list(tmp_path.rglob("moeedge.json")) == [out / "moeedge.json"]

    assert tiny.quantize(made("checkpoint"), out, "rtn").manifest.recipe.method == "rtn"
    assert list(tmp_path.iterdir()) == [out]


def test_nothing_of_the_user_s_is_replaced(made, copied):
    checkpoint, quantised = copied("checkpoint"), copied("quantised")
    with pytest.raises(MoeEdgeError, match="did not write"):
        tiny.quantize(checkpoint, checkpoint, "rtn")
    with pytest.raises(MoeEdgeError, match="holds a quantised model"):
        tiny.build(quantised, quantised)
    (quantised / "notes.txt").write_text("mine")
    with pytest.raises(MoeEdgeError, match=r"notes\.txt"):
        tiny.quantize(checkpoint, quantised, "rtn")


def test_two_commands_cannot_write_one_output(made, tmp_path):
    with pytest.raises(MoeEdgeError, match="Another moeedge command"), new_output(tmp_path / "out", "bundle"):
        tiny.build(made("quantised"), tmp_path / "out")


@pytest.mark.parametrize("name", ["cpu/layer-001.bin", "tokenizer.json", "trace.safetensors"])
@pytest.mark.parametrize("damage", ["delete", "truncate", "flip"])
def test_a_damaged_bundle_names_the_file(copied, name, damage, tmp_path, monkeypatch):
    monkeypatch.setenv(
        "MOEEDGE_CACHE", str(tmp_path / "cache")
    )  # The trace is read only until it has passed.
    bundle = copied("bundle")
    data = (bundle / name).read_bytes()
    (bundle / name).unlink()
    if damage != "delete":
        (bundle / name).write_bytes(data[:-1] + (bytes([data[-1] ^ 1]) if damage == "flip" else b""))
    with pytest.raises(MoeEdgeError, match=name):
        moeedge.load(bundle)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"version": 99}, "Upgrade"),
        ({"int8": []}, "does not fit"),
        ({"spec": 3}, "spec"),
        *(
            ({"files": {name: {"size": 1, "xxh3": ""}}}, "within the folder")
            for name in ["../x", "/x", "a/../../x", "C:x"]
        ),
    ],
)
def test_a_manifest_that_cannot_be_trusted_is_refused(copied, change, named):
    bundle = copied("bundle")
    tiny.edit_json(bundle / "moeedge.json", checksum=None, **change)
    with pytest.raises(MoeEdgeError, match=named):
        moeedge.load(bundle)


def test_missing_stages_are_made_once_and_again_when_the_source_changes(made, copied, capsys):
    quantised = copied("quantised")
    first = stages.as_bundle(str(quantised))
    assert "no bundle of" in capsys.readouterr().err
    assert stages.as_bundle(str(quantised)).path == first.path
    assert "cached" in capsys.readouterr().err
    tiny.quantize(made("checkpoint"), quantised, "rtn")
    assert stages.as_bundle(str(quantised)).manifest.recipe.method == "rtn"
    assert not first.path.exists()


@pytest.mark.parametrize(
    "release", sorted(Path(__file__).parent.glob("released/*.tar.xz")), ids=lambda p: p.name
)
def test_what_a_release_stored_still_opens(release, tmp_path):
    with tarfile.open(release) as archive:
        archive.extractall(tmp_path, filter="data")
    check = Folder(tmp_path / "quantised").read_tensors("self-check.safetensors")
    ids, quantised = check["tokens"].tolist(), tmp_path / "quantised"
    np.testing.assert_allclose(moeedge.load(quantised, "reference").logits(ids), check["logits"], atol=1e-4)
    for name in ("quantised", "cpu", "onnx"):
        parity.assert_follows(quantised, parity.run(moeedge.load(tmp_path / name), ids, decoded=2))
        assert main(["report", str(tmp_path / name), "-o", str(tmp_path / "report.html")]) == 0
    assert TRACE in stages.as_bundle(str(quantised)).manifest.files
    if (tmp_path / "orin").exists():  # Its kernels need a GPU, but its weights can be read anywhere.
        model = moeedge.load(tmp_path / "orin", "onnxruntime")
        parity.assert_follows(quantised, parity.run(model, ids, decoded=2))
