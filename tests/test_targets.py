"""Targets, detection and `moeedge doctor`."""

import json
import sys

import pytest
from conftest import LAPTOP, ORIN

from moeedge import MoeEdgeError
from moeedge.backends.experts.usage import memory_use
from moeedge.cli.main import main
from moeedge.device import detect
from moeedge.device.cuda import Cuda
from moeedge.device.target import find_target, known_targets
from moeedge.measure import sensors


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
    ("board", "gpu", "sm", "gibibytes", "expected"),
    [
        ("NVIDIA Jetson Orin Nano Engineering Reference Developer Kit Super", "Orin", 87, 7.4, "orin-nano"),
        ("NVIDIA Jetson Orin Nano Developer Kit", "Orin", 87, 3.5, "orin-nano-4"),
        ("NVIDIA Jetson Orin NX Engineering Reference Developer Kit", "Orin", 87, 7.4, "orin-nx-8"),
        ("NVIDIA Jetson AGX Orin Developer Kit", "Orin", 87, 61.4, "orin-agx"),
        ("NVIDIA Jetson AGX Orin Developer Kit", "Orin", 87, 29.9, "orin-agx-32"),
        (None, "Orin", 87, 61.4, "orin"),
        (None, "NVIDIA GeForce RTX 5070 Ti Laptop GPU", 120, 11.9, "rtx-5070-ti"),
        (None, "NVIDIA GeForce RTX 4090", 89, 23.6, "rtx"),
        (None, "NVIDIA H100 80GB HBM3", 90, 79.2, "sm90"),
    ],
)
def test_the_machine_is_detected_with_its_real_memory(monkeypatch, board, gpu, sm, gibibytes, expected):
    found = detect.Gpu(gpu, sm, int(gibibytes * 2**30), (12, 6), integrated=sm == 87, bandwidth=10**12)
    monkeypatch.setattr(detect, "board_name", lambda: board)
    monkeypatch.setattr(detect, "find_gpu", lambda: found)
    target = detect.detect_target()
    assert (target.name, target.memory_gb) == (expected, gibibytes)
    if found.integrated:
        assert target.usable_gb == pytest.approx(gibibytes - 2.2)
    else:
        assert (target.description, target.bandwidth_gb_per_s) == (gpu, 1000)


@pytest.mark.parametrize("gpu", [ORIN, LAPTOP], ids=["integrated", "discrete"])
def test_shared_memory_is_known_from_the_driver_in_a_container_too(plug_in, gpu):
    plug_in(gpu)
    assert not detect.jetpack() and memory_use(Cuda("cuda")).discrete == (gpu is LAPTOP)


@pytest.mark.parametrize(
    ("modes", "mode", "advice"),
    [
        (["MAXN", "MODE_15W", "MODE_30W", "MODE_50W"], "MODE_30W", "nvpmodel -m 0` chooses MAXN"),
        (["MAXN", "MODE_15W", "MODE_30W", "MODE_50W"], "MAXN", None),
        (["15W", "25W", "MAXN_SUPER"], "25W", "nvpmodel -m 2` chooses MAXN_SUPER"),
        (["15W", "7W"], "15W", None),
    ],
)
def test_doctor_says_when_the_power_mode_holds_a_jetson_back(
    monkeypatch, tmp_path, command, modes, mode, advice
):
    lines = [
        "# < POWER_MODEL ID=9 NAME=99W >",
        *(f"< POWER_MODEL ID={n} NAME={m} >" for n, m in enumerate(modes)),
    ]
    (tmp_path / "modes").write_text("\n".join(lines))
    monkeypatch.setattr(sensors, "_POWER_MODES", tmp_path / "modes")
    monkeypatch.setattr(sensors._Jetson, "power_mode", lambda self: mode)
    monkeypatch.setattr(detect, "jetpack", lambda: "6")
    [line] = (line for line in command("doctor").out.splitlines() if line.startswith("Power mode"))
    assert advice in line if advice else line.endswith(mode)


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
