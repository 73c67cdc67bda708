"""Publishing and fetching by name, with the real client and a local stand-in for Hugging Face."""

import json
import shutil
import sys
from types import SimpleNamespace

import huggingface_hub
import numpy as np
import parity
import pytest
import tiny
from conftest import ORIN
from fake_hub import TOKEN, Hub
from huggingface_hub import constants, hf_api
from msgspec.structs import replace

import moeedge
from moeedge import MoeEdgeError, stages
from moeedge.device import detect
from moeedge.device.target import find_target
from moeedge.model import streaming
from moeedge.model.checkpoint import Checkpoint
from moeedge.quant.corpus import Corpus
from moeedge.sources import locate_checkpoint
from moeedge.store.folder import Folder
from moeedge.store.output import new_output


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with Hub() as server:
        template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        settings = {
            "ENDPOINT": server.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": template,
            "HF_HUB_DISABLE_XET": True,
            "HF_HUB_ETAG_TIMEOUT": constants.DEFAULT_ETAG_TIMEOUT,  # Not whatever the environment sets.
        }
        settings |= {"HF_HUB_CACHE": str(tmp_path / "downloads"), "HF_TOKEN_PATH": str(tmp_path / "no token")}
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(hf_api.api, "endpoint", server.url)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        monkeypatch.setenv("MOEEDGE_CACHE", str(tmp_path / "cache"))
        yield server
        server.shutdown()


def files_of(folder):
    return {path.as_posix(): data for path, data in tiny.contents(folder).items()}


def fetched(hub):
    return {file for file, _, _ in hub.sent}


@pytest.fixture
def with_code(made, tmp_path):
    """An Orin bundle whose machine code is only a mark. Anything that tried to use it would fail."""
    source = Folder(made("quantised"))
    with new_output(tmp_path / "orin", "bundle") as output:
        for name in source.manifest.files:
            output.link(source, name)
        for name in ("cuda/plan.json", "cuda/sm87/kernel.cubin", "tensorrt/trunk-0.engine"):
            output.write(name, b"code")
        output.finish(
            replace(source.manifest, kind="bundle", backends=("cuda", "tensorrt"), target=find_target("orin"))
        )
    return tmp_path / "orin"


def test_push_and_then_run_by_name(hub, command, made, with_code, monkeypatch):
    assert "which is private" in command("push", with_code, "me/model").out and hub.repos["me/model"].private
    published = hub.repos["me/model"].files
    assert str(made("checkpoint").parent).encode() not in b"".join(published.values())
    card = huggingface_hub.ModelCard(published["README.md"].decode())
    assert card.data.library_name == "moeedge" and "moeedge run me/model" in card.text

    assert "orin (cuda, tensorrt)" in command("info", "me/model").out
    command("plan", "me/model", "--target", "orin")
    assert fetched(hub) == {"moeedge.json"}
    words = "-p", "Hello", "--max-tokens", 8
    assert command("run", "me/model", *words).out == command("run", made("bundle"), *words).out
    assert fetched(hub) == {"moeedge.json", *Folder(made("quantised")).manifest.files}
    assert moeedge.build("me/model", target="cpu").backends == ("cpu",)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    command("run", "me/model", *words)


def test_downloaded_machine_code_needs_the_flag(hub, with_code, monkeypatch, tmp_path, capsys):
    moeedge.push(with_code, "me/model")
    monkeypatch.setattr(detect, "find_gpu", lambda: ORIN)
    monkeypatch.setattr(stages, "find_gpu", lambda: ORIN)
    built = []
    monkeypatch.setattr(
        stages, "cached_bundle", lambda source, *rest: built.append((source.manifest, rest[-1]))
    )
    copy = huggingface_hub.snapshot_download("me/model", local_dir=tmp_path / "copy")
    hub.sent.clear()
    for model in ("me/model", copy):
        stages.as_bundle(model)
        manifest, backend = built.pop()
        assert backend == "cuda" and not any(name.startswith(("cuda", "tensorrt")) for name in manifest.files)
    assert not any(name.startswith(("cuda", "tensorrt")) for name in fetched(hub))

    trusted = stages.as_bundle("me/model", trust_kernels=True)
    assert trusted.read("cuda/sm87/kernel.cubin") == b"code" and "tensorrt/trunk-0.engine" not in fetched(hub)
    monkeypatch.setitem(sys.modules, "triton", None)
    assert stages.as_bundle("me/model").manifest.backends == ("cpu",)
    assert "--trust-kernels" in capsys.readouterr().err


def test_push_neither_publishes_nor_replaces_by_accident(hub, made, with_code, monkeypatch):
    hub.add("me/open", {})
    hub.add("me/other", {"model.safetensors": b"mine"}, private=True)
    for name, message in (
        ("me/open", "is public"),
        ("me/other", "holds other files"),
        ("model", "owner/model"),
    ):
        with pytest.raises(MoeEdgeError, match=message):
            moeedge.push(made("bundle"), name)
    assert not hub.repos["me/open"].files and len(hub.repos["me/other"].files) == 1

    moeedge.push(with_code, "me/model")
    hub.repos["me/model"].files |= {"README.md": b"My own card", "LICENSE": b"Mine"}
    assert not moeedge.push(made("bundle"), "me/model", public=True).private
    repo = hub.repos["me/model"]
    assert repo.files.keys() == {"README.md", "LICENSE", *files_of(made("bundle"))} and not repo.private
    assert repo.files["README.md"] == b"My own card"
    monkeypatch.setenv("HF_TOKEN", "hf_wrong")
    with pytest.raises(MoeEdgeError, match="hf auth login"):
        moeedge.push(made("bundle"), "me/new")


def test_an_interrupted_download_resumes(hub, made, monkeypatch):
    hub.add("me/model", files_of(made("bundle")))
    monkeypatch.setattr(constants, "DOWNLOAD_CHUNK_SIZE", 1024)
    hub.cut = name = "weights/layer-001.bin"
    ids = tiny.tokens(5)
    np.testing.assert_array_equal(
        moeedge.load("me/model").logits(ids), moeedge.load(made("bundle")).logits(ids)
    )
    (_, first, _), (_, second, _) = (each for each in hub.sent if each[0] == name)
    assert first == 0 < second


def test_the_next_run_keeps_the_files_that_have_arrived(hub, command, made):
    hub.add("me/model", files_of(made("bundle")))
    hub.refused = name = "weights/layer-001.bin"
    assert "could not be downloaded" in command("run", "me/model", "-p", "Hi", status=1).err
    arrived, hub.refused, hub.sent = fetched(hub), None, []
    command("run", "me/model", "-p", "Hi", "--max-tokens", 2)
    assert "weights/layer-000.bin" in arrived and name in fetched(hub) and not arrived & fetched(hub)


def test_a_damaged_download_is_named_and_the_remedy_works(hub, command, made, tmp_path):
    hub.add("me/model", files_of(made("bundle")))
    moeedge.load("me/model")
    [path] = (tmp_path / "downloads").glob("*/snapshots/*/weights/layer-001.bin")
    path.write_bytes(path.read_bytes()[::-1])
    error = command("run", "me/model", "-p", "Hi", status=1).err
    assert "weights/layer-001.bin of 'me/model'" in error and "moeedge cache me/model --remove" in error
    command("cache", "me/model", "--remove")
    command("run", "me/model", "-p", "Hi", "--max-tokens", 2)


def test_a_bundle_of_format_1_runs_by_name(hub, tmp_path):
    folder = tiny.released("0.4.0", tmp_path) / "orin"
    hub.add("me/old", files_of(folder))
    ids = tiny.tokens(5)
    np.testing.assert_array_equal(moeedge.load("me/old").logits(ids), moeedge.load(folder, "cpu").logits(ids))


@pytest.mark.parametrize("where", ["file", "folder", "hub"])
def test_gguf_is_refused_with_the_remedy(hub, command, tmp_path, where):
    (tmp_path / "folder").mkdir()
    (tmp_path / "folder/model.Q4_K_M.GGUF").write_bytes(b"GGUF")
    hub.add("me/model", files_of(tmp_path / "folder"))
    model = {"file": "folder/model.Q4_K_M.GGUF", "folder": "folder", "hub": "me/model"}[where]
    assert "is GGUF" in command("run", model, "-p", "Hi", status=1).err and not hub.sent


@pytest.fixture(params=["single", "sharded"])
def remote(request, hub, tmp_path, monkeypatch):
    """A checkpoint's folder, which the stand-in also has as me/checkpoint."""
    monkeypatch.setattr(streaming, "_REQUEST_BYTES", 30_000)
    size = "100KB" if request.param == "sharded" else "1GB"
    folder = tiny.save(
        tiny.make_model("granitemoe", num_hidden_layers=4), tmp_path / "own", max_shard_size=size
    )
    hub.add("me/checkpoint", files_of(folder))
    return folder


def downloads_of(hub, folder):
    sent = sum(size for file, _, size in hub.sent if file.endswith(".safetensors"))
    return sent / sum(path.stat().st_size for path in folder.glob("*.safetensors"))


def test_streaming_reads_the_same_weights_once_and_holds_two_layers(hub, remote):
    streamed, local = Checkpoint(locate_checkpoint("me/checkpoint")[0]), Checkpoint(remote)
    for name in local.spec.weights():
        assert streamed.read(name).equal(local.read(name))
        assert len({piece.layer for piece in streamed._stream._fetched} - {None}) <= 2
    streamed.close()
    assert downloads_of(hub, remote) == 1


def test_a_small_disk_streams_and_the_result_is_found_again(hub, remote, tmp_path, monkeypatch, capsys):
    usage = shutil.disk_usage
    with monkeypatch.context() as patch:
        patch.setattr(stages, "shutil", SimpleNamespace(disk_usage=lambda path: usage(path)._replace(free=1)))
        patch.setattr("moeedge.quant.quantize.read_corpus", lambda *_: Corpus([tiny.tokens(500)], []))
        quantised = stages.as_quantised("me/checkpoint")
    assert "then dropped" in capsys.readouterr().err and 1.5 < downloads_of(hub, remote) <= 2
    assert not list((tmp_path / "downloads").rglob("*.safetensors"))
    assert parity.quantisation_error(remote, quantised.path, tiny.tokens(100)).mean() < 0.05
    hub.sent.clear()
    assert stages.as_quantised("me/checkpoint").path == quantised.path and not downloads_of(hub, remote)


def test_with_room_the_checkpoint_is_kept(hub, remote, command, tmp_path):
    needs = json.loads(command("plan", "me/checkpoint", "--target", "cpu", "--json").out)["preparation"]
    assert needs["disk_bytes"] > needs["streamed_disk_bytes"] and not downloads_of(hub, remote)
    command("quantize", "me/checkpoint", "--rtn", "--stream", "-o", "streamed")
    assert not list((tmp_path / "downloads").rglob("*.safetensors"))
    command("quantize", "me/checkpoint", "--rtn", "-o", "kept")
    assert list((tmp_path / "downloads").rglob("*.safetensors"))
    assert tiny.contents(tmp_path / "streamed") == tiny.contents(tmp_path / "kept")


def test_the_cache_lists_and_removes_by_name_and_size(hub, command, made):
    def listed(*words):
        return {(x["name"], x["kind"]) for x in json.loads(command("cache", *words, "--json").out)["entries"]}

    hub.add("me/model", files_of(made("quantised")))
    hub.add("me/checkpoint", files_of(made("checkpoint")))
    huggingface_hub.snapshot_download("me/checkpoint")
    stages.as_bundle("me/model", "onnxruntime")
    download, bundle = (
        ("me/model", "download"),
        (Folder(made("quantised")).manifest.origin.model, "bundle for onnxruntime"),
    )
    assert listed("--larger-than", "100kB") == {download, bundle} and listed("ME/*") == {download}
    assert "Say what to remove" in command("cache", "--remove", status=1).err
    assert "nothing called" in command("cache", "me/model", "me/checkpoint", "--remove", status=1).err
    assert listed("granitemoe", "--remove") == {bundle} and listed("--larger-than", "100kB") == {download}
