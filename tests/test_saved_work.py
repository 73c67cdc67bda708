"""Work is never redone or deleted without cause, and a stale result is never used."""

import json
import os
import shutil
import stat
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
from safetensors.torch import load_file, save_file
from test_scale import stop_at

import moeedge
from moeedge import stages
from moeedge.device.target import find_target
from moeedge.model.layout import CheckpointFiles
from moeedge.quant.identity import text_identity
from moeedge.quant.layer import LayerQuantiser
from moeedge.quant.settings import QuantSettings
from moeedge.store.cache import digest, file_checksum, remembered
from moeedge.store.folder import Folder
from moeedge.store.models import models_folder
from moeedge.store.output import check_output

RTN = QuantSettings("rtn")


@pytest.fixture
def layers(made, monkeypatch, tmp_path):
    """The layers that are quantised from here on, into an empty cache."""
    made("bundle")
    monkeypatch.setenv("MOEEDGE_CACHE", str(tmp_path / "cache"))
    done, run = [], LayerQuantiser.run
    monkeypatch.setattr(LayerQuantiser, "run", lambda self, heads: done.append(self) or run(self, heads))
    return done


def test_only_what_decides_the_weights_makes_them_again(copied, layers, monkeypatch):
    folder = copied("checkpoint")
    first = stages.as_quantised(str(folder), RTN)
    for path in folder.iterdir():
        os.utime(path, (0, 0))
    (folder / "eval_results.json").write_text("{}")
    tiny.edit_json(folder / "config.json", use_cache=False, transformers_version="9")
    tiny.edit_json(folder / "generation_config.json", eos_token_id=7)
    monkeypatch.setattr(stages, "VERSION", "99")
    folder = folder.rename(folder.with_name("renamed"))
    again = stages.as_quantised(str(folder), RTN)
    assert again.path == first.path and len(layers) == 2
    assert 7 in again.manifest.text.stop_tokens and again.manifest.origin.model == str(folder)

    weights = folder / "model.safetensors"
    before = weights.stat()
    save_file(
        load_file(weights) | {"model.norm.weight": 2 * load_file(weights)["model.norm.weight"]},
        weights,
        {"format": "pt"},
    )
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    second = stages.as_quantised(str(folder), RTN)
    tiny.edit_json(folder / "config.json", residual_multiplier=0.5)
    paths = {first.path, second.path, stages.as_quantised(str(folder), RTN).path}
    assert len(paths) == 3 and all(map(Path.exists, paths))


def test_the_previous_release_s_entry_is_taken_over(copied, layers):
    folder = copied("checkpoint")
    dates = sorted((x.name, x.stat().st_size, x.stat().st_mtime_ns) for x in folder.iterdir())
    shelf = models_folder() / digest(["quantised model", [str(folder), "rtn", 4]])
    stored = tiny.contents(tiny.quantize(folder, shelf / digest(["0.2.0", dates]), "rtn").path)
    layers.clear()
    assert tiny.contents(stages.as_quantised(str(folder), RTN).path) == stored and not layers


def test_sampling_defaults_reach_the_cached_bundle_without_quantising_again(copied, layers):
    folder = copied("checkpoint")
    stages.as_quantised(str(folder), RTN)
    layers.clear()
    for temperature in (0.6, 0.9):
        tiny.edit_json(folder / "generation_config.json", temperature=temperature)
        quantised = stages.as_quantised(str(folder), RTN)
        bundle = stages.cached_bundle(quantised, str(folder), find_target("cpu"), "cpu")
        assert bundle.manifest.text.sampling == {"temperature": temperature} and not layers


def test_text_settings_that_an_earlier_release_cached_are_read_again(copied, layers):
    files = CheckpointFiles(copied("checkpoint"))
    tiny.edit_json(files.base / "generation_config.json", top_k=20)
    contents = {name: file_checksum(path) for name, path in files.text_files().items()}
    earlier = ["digest", {"chat_template": None, "template_tokens": {}, "stop_tokens": []}]
    remembered(["text", contents], lambda: json.dumps(earlier).encode())
    assert text_identity(files)[1].sampling == {"top_k": 20}


def test_a_new_stop_token_or_template_reaches_the_cached_bundle(copied, tmp_path):
    folder, out = copied("checkpoint"), tmp_path / "q"
    assert 7 not in moeedge.load(tiny.quantize(folder, out, "rtn").path).text.stop_tokens
    tiny.edit_json(folder / "generation_config.json", eos_token_id=7)
    assert 7 in moeedge.load(tiny.quantize(folder, out, "rtn").path).text.stop_tokens
    (folder / "chat_template.jinja").write_text("New")
    assert moeedge.load(tiny.quantize(folder, out, "rtn").path).text.chat_template == "New"


@pytest.mark.parametrize("damage", ["missing file", "flipped bit", "cut manifest"])
def test_a_damaged_cache_entry_heals(made, layers, damage):
    path = stages.as_bundle(str(made("quantised")), "onnxruntime").path
    whole, weights = tiny.contents(path), path / "onnx/trunk-001.onnx"
    if damage == "missing file":
        weights.unlink()
    elif damage == "flipped bit":
        weights.write_bytes(weights.read_bytes()[:-1] + b"x")
    else:
        os.truncate(path / "moeedge.json", 99)
    moeedge.load(made("quantised"), "onnxruntime")
    assert tiny.contents(path) == whole


def test_a_second_process_waits_for_the_first(made, layers):
    script = (
        "import sys, time; from moeedge.cli.main import main; from moeedge.store.output import Output;"
        "finish = Output.finish; Output.finish = lambda *given: (time.sleep(2), finish(*given));"
        "sys.exit(main(sys.argv[1:]))"
    )
    words = [sys.executable, "-c", script, "run", made("quantised"), "-p", "Hi", "--max-tokens", "2"]
    words += ["--backend", "onnxruntime"]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    both = [subprocess.Popen(words, **pipes) for _ in range(2)]
    answers, notes = zip(*(each.communicate() for each in both), strict=True)
    assert [each.returncode for each in both] == [0, 0] and answers[0] == answers[1]
    assert "".join(notes).count("Making one") == 1


def test_saved_layers_outlast_other_commands_and_unrelated_changes(
    made, copied, command, calibration, layers, monkeypatch
):
    folder = copied("checkpoint")
    words = "quantize", folder, "--calibration", calibration, "-o", "q"
    with monkeypatch.context() as patch:
        stop_at(patch, 10)
        command(*words, status=130)
    command("build", made("quantised"), "-o", "q")
    shutil.rmtree("q")
    assert "unfinished work for other settings" in command("quantize", folder, "--rtn", "-o", "q").err
    (folder / "eval_results.json").write_text("{}")
    (folder / "config.json").touch()
    layers.clear()
    assert "had finished 1 of 2 layers" in command(*words).err and len(layers) == 1
    assert not Path(".q.partial").exists()


@pytest.fixture
def mount_point(tmp_path, monkeypatch):
    """A folder that acts as a mount point: it cannot be renamed, and no rename can enter or leave it."""
    volume = tmp_path / "volume"
    (volume / "lost+found").mkdir(parents=True)

    def move(source, target):
        if volume in (source, Path(target)):
            raise OSError(16, "Device or resource busy")
        if source.is_relative_to(volume) != Path(target).is_relative_to(volume):
            raise OSError(18, "Invalid cross-device link")
        os.replace(source, target)  # noqa: PTH105

    for name in ("rename", "replace"):
        monkeypatch.setattr(Path, name, move)
    return volume


def test_a_mount_point_can_be_the_output(made, command, mount_point):
    for _ in range(2):
        command("build", made("quantised"), "-o", mount_point)
        assert tiny.contents(mount_point) == tiny.contents(made("bundle"))
    assert (mount_point / "lost+found").is_dir() and not list(mount_point.parent.rglob("*.partial"))


def test_the_output_folder_itself_stays(made, command, monkeypatch, tmp_path):
    (tmp_path / "private").mkdir(0o700)
    monkeypatch.chdir("private")
    for _ in range(2):
        command("build", made("quantised"), "-o", ".")
        assert Folder(Path()).size() and stat.S_IMODE(Path().stat().st_mode) == 0o700


@pytest.mark.parametrize("verb", ["quantize", "build", "export", "report", "bench"])
@pytest.mark.parametrize("out", ["loop", "loop/inside", "file/inside", "file"])
def test_an_output_that_cannot_be_written_is_refused_before_the_work(made, command, layers, verb, out):
    Path("loop").symlink_to("loop")
    Path("file").write_text("mine")
    assert out.split("/")[0] in command(verb, made("checkpoint"), "-o", out, status=1).err and not layers


def test_a_loop_of_links_as_input_gets_a_message(made, command):
    Path("loop").symlink_to("loop")
    for words in (
        ["quantize", "loop"],
        ["run", "loop", "-p", "Hi"],
        ["quantize", made("checkpoint"), "--calibration", "loop"],
    ):
        assert "loop" in command(*words, status=1).err


def test_an_output_with_a_damaged_manifest_is_remade_unless_that_would_lose_something(made, copied, command):
    bundle, quantised = copied("bundle"), copied("quantised")
    for folder in (bundle, quantised):
        os.truncate(folder / "moeedge.json", 99)
    assert "holds a quantised model" in command("build", made("quantised"), "-o", quantised, status=1).err
    (bundle / "weights/notes.txt").write_text("mine")
    assert "notes.txt" in command("build", made("quantised"), "-o", bundle, status=1).err
    (bundle / "weights/notes.txt").unlink()
    command("build", made("quantised"), "-o", bundle)
    (bundle / "moeedge.json").write_text(json.dumps({"version": 3}))
    assert "Upgrade" in command("build", made("quantised"), "-o", bundle, status=1).err


@pytest.mark.parametrize("moves", range(0, 14, 2))
def test_a_kill_while_files_change_places_leaves_one_whole_output(made, copied, moves):
    out = copied("bundle")
    script = (
        "import itertools, os, pathlib, sys; from moeedge.cli.main import main;"
        "rename, count = pathlib.Path.rename, itertools.count();"
        f"pathlib.Path.rename = lambda *given: os._exit(9) if next(count) == {moves} else rename(*given);"
        "main(sys.argv[1:])"
    )
    assert subprocess.run(
        [sys.executable, "-c", script, "build", made("quantised", "llama"), "-o", out]
    ).returncode in (0, 9)
    either = tiny.contents(made("bundle")), tiny.contents(made("bundle", "llama"))
    assert not (out / "moeedge.json").exists() or tiny.contents(out) in either
    check_output(out, "bundle")
    assert tiny.contents(out) in either
