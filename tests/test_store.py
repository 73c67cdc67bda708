"""Outputs appear whole or not at all, and damage is noticed."""

import errno
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import tiny

import moeedge
from moeedge import MoeEdgeError, stages
from moeedge.store.folder import Folder
from moeedge.store.output import new_output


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


@pytest.mark.parametrize("name", ["weights/layer-001.bin", "tokenizer.json", "trace.safetensors"])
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
        ({"weights": {}}, "does not fit"),
        ({"scale_bits": 16}, "does not fit"),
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
    first = stages.as_bundle(str(quantised), "onnxruntime")
    assert "no bundle of" in capsys.readouterr().err
    assert stages.as_bundle(str(quantised), "onnxruntime").path == first.path
    assert "cached" in capsys.readouterr().err
    tiny.quantize(made("checkpoint"), quantised, "rtn")
    assert stages.as_bundle(str(quantised), "onnxruntime").manifest.recipe.method == "rtn"
    assert not first.path.exists()


def test_a_cpu_bundle_links_every_file_and_the_cpu_needs_none(copied, tmp_path):
    quantised = Folder(copied("quantised"))
    bundle = tiny.build(quantised.path, tmp_path / "bundle")
    assert all((bundle / name).samefile(quantised.path / name) for name in quantised.manifest.files)
    assert stages.as_bundle(str(quantised.path)).location == quantised.location


def test_a_file_that_cannot_be_linked_is_copied(made, tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EXDEV, "Invalid cross-device link")

    expected = tiny.contents(made("bundle"))
    monkeypatch.setattr(Path, "hardlink_to", refuse)
    assert tiny.contents(tiny.build(made("quantised"), tmp_path / "bundle")) == expected


def test_damage_is_not_linked_into_a_bundle(copied, tmp_path):
    path = copied("quantised") / "weights/layer-001.bin"
    path.write_bytes(path.read_bytes()[::-1])
    with pytest.raises(MoeEdgeError, match=r"layer-001\.bin does not match"):
        tiny.build(path.parents[1], tmp_path / "bundle")
    with pytest.raises(MoeEdgeError, match=r"checksum, in layers\.1\.query"):
        Folder(path.parents[1]).weight_reader()("layers.1.query")
