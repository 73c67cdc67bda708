"""Targets, detection and `moeedge doctor`."""

import json
import sys

import pytest

from moeedge import MoeEdgeError
from moeedge.cli.main import main
from moeedge.device import detect
from moeedge.device.target import find_target, known_targets


def test_every_gpu_target_is_complete():
    gpus = [target for name, target in known_targets().items() if name != "cpu"]
    assert {"orin", "orin-nano", "orin-nx", "orin-agx", "thor", "rtx", "rtx-4060"} <= {
        target.name for target in gpus
    }
    assert all(each.sm and each.memory_gb and each.bandwidth_gb_per_s and each.software for each in gpus)


def test_an_unknown_target_lists_the_known_ones():
    assert find_target("ORIN").name == "orin"
    with pytest.raises(MoeEdgeError, match=r"xavier.*orin-nano.*rtx"):
        find_target("xavier")


def test_a_user_s_own_target(tmp_path):
    path = tmp_path / "Desk.TOML"
    path.write_bytes(b'\xef\xbb\xbfengines = "TensorRT-RTX"\r\n\r\nSM = [89]\r\nmemory_gb = "24"\r\n')
    target = find_target(str(path))
    assert (target.name, target.sm, target.memory_gb) == ("Desk", (89,), 24)


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("sm = [89]", "engines"),
        ("ram = 8", "ram"),
        ("", "empty"),
        ("sm = ", "valid"),
        ("memory_gb = -1", "memory_gb"),
    ],
)
def test_a_bad_target_is_explained(tmp_path, text, named):
    (tmp_path / "bad.toml").write_text(text)
    with pytest.raises(MoeEdgeError, match=named):
        find_target(str(tmp_path / "bad.toml"))


@pytest.mark.parametrize(
    ("board", "gpu", "sm", "expected"),
    [
        ("NVIDIA Jetson Orin Nano Engineering Reference Developer Kit Super", "Orin", 87, "orin-nano"),
        ("NVIDIA Jetson AGX Orin Developer Kit", "Orin", 87, "orin-agx"),
        (None, "Orin", 87, "orin"),
        (None, "NVIDIA GeForce RTX 5070 Ti Laptop GPU", 120, "rtx-5070-ti"),
        (None, "NVIDIA GeForce RTX 4090", 89, "rtx"),
        (None, "NVIDIA H100 80GB HBM3", 90, "sm90"),
        (None, None, 0, "cpu"),
    ],
)
def test_the_machine_is_detected(monkeypatch, board, gpu, sm, expected):
    monkeypatch.setattr(detect, "board_name", lambda: board)
    monkeypatch.setattr(detect, "find_gpu", lambda: gpu and detect.Gpu(gpu, sm, 8 << 30, (12, 6)))
    assert detect.detect_target().name == expected


def test_doctor_on_a_bare_jetson(monkeypatch, tmp_path, capsys):
    release = tmp_path / "release"
    release.write_text("# R36 (release), REVISION: 4.3, GCID: 38968081, BOARD: generic, EABI: aarch64\n")
    monkeypatch.setattr(detect, "_TEGRA_RELEASE", release)
    monkeypatch.setattr(detect, "find_gpu", lambda: detect.Gpu("Orin", 87, 8 << 30, (12, 6)))
    for module in ("onnxruntime", "cuda.bindings.driver"):
        monkeypatch.setitem(sys.modules, module, None)
    assert main(["doctor", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert (found["jetpack"], found["driver"], found["target"]) == (
        "6 (Jetson Linux 36.4.3)",
        "for CUDA 12.6",
        "orin",
    )
    assert [name for name, each in found["backends"].items() if each["usable"]] == ["cpu", "reference"]
    assert "pip install '.[tensorrt]'" in found["backends"]["tensorrt"]["detail"]
    assert main(["doctor"]) == 0 and "SM 87" in capsys.readouterr().out
