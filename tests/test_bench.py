"""`moeedge bench`. Speeds are checked only for agreeing with each other."""

import json
import math
import time
from types import SimpleNamespace
from xml.etree import ElementTree

import pynvml
import pytest
import tiny
import torch
from conftest import LAPTOP

import moeedge
from moeedge.device import detect
from moeedge.measure import sensors
from moeedge.measure.bandwidth import gpu_bandwidth
from moeedge.measure.baselines import equal_active, equal_total
from moeedge.measure.llama_cpp import LlamaCpp
from moeedge.measure.plan import count_parameters
from moeedge.measure.random_model import SHAPES
from moeedge.measure.trial import Setup, Workload, bits_per_byte

QUICK = "--rounds", 1, "--tokens", 8


def test_a_baseline_and_a_peer_are_timed_by_turns(command, made, tmp_path):
    peer = tmp_path / "llama-bench"  # A stand-in, whose speed is its depth plus the model file's content.
    peer.write_text('#!/bin/sh\necho "[{\\"avg_ts\\": $(($(cat "$2") + ${10}))}]"\n')
    peer.chmod(0o755)
    (tmp_path / "<a&b>.gguf").write_text("20")
    (tmp_path / "text.txt").write_bytes(b"\xef\xbb\xbf" + (tiny.TEXT * 3).replace("\n", "\r\n").encode())
    done = command(
        *("bench", made("bundle"), "--baseline", made("quantised", "llama"), "--text", "text.txt", "--json"),
        *("--llama-bench", "llama-bench", "--gguf", "<a&b>.gguf", "--rounds", 2, "--tokens", 8),
    )
    turns = [line.split(": ")[1] for line in done.err.splitlines() if line.startswith("Round")]
    assert turns == ["granitemoe", "llama", "llama.cpp on <a&b>.gguf"] * 2
    result = json.loads(done.out)
    moe, dense, theirs = (
        {key: spread["median"] for key, spread in entrant["figures"].items()}
        for entrant in result["entrants"]
    )
    assert theirs == {"decode_at_0": 20, "decode_at_512": 532, "prefill": 20}
    assert dense["parameters"] == tiny.make_model("llama").num_parameters()
    assert moe["bits_per_byte"] == bits_per_byte(
        made("bundle"), Setup("cpu", 1, False), (tiny.TEXT * 3).strip()
    )
    assert moe["bytes_per_second"] == pytest.approx(moe["decode_at_0"] * moe["bytes_per_token"])
    assert moe["p50_seconds"] <= moe["p99_seconds"] and "joules_per_token" not in moe
    assert 2e7 < moe["peak_bytes"] < 3e8  # Neither this process's torch nor the probe's gigabyte.
    labels = [each.text for each in ElementTree.parse(result["chart"]).iterfind(".//{*}text")]
    assert labels.count("llama.cpp, <a&b>") == 3 and "532" in labels


def test_ik_llama_cpp_gets_its_own_options(tmp_path):
    peer = tmp_path / "llama-bench"
    peer.write_text(
        '#!/bin/sh\ncase "$*" in --help) echo "-rtr, --run-time-repack";; *" -d "*) exit 1;;\n'
        '*"-n 0 -gp 512,8 -rtr 1"*) echo \'[{"avg_ts": 2}]\';; *"-rtr 1"*) echo \'[{"avg_ts": 1}]\';; esac\n'
    )
    peer.chmod(0o755)
    ik = LlamaCpp(peer, tmp_path / "a.gguf")
    assert ik.name == "ik_llama.cpp"
    assert ik.time(Workload(64, 8, (0, 512)), 2, False) == {
        "decode_at_0": 1,
        "decode_at_512": 2,
        "prefill": 1,
    }


def test_a_bundle_s_back_ends_are_compared(command, made):
    command(
        "build",
        made("quantised"),
        "--target",
        "cpu",
        "--backend",
        "cpu",
        "--backend",
        "onnxruntime",
        "-o",
        "two",
    )
    entrants = json.loads(command("bench", "two", "--compare-backends", *QUICK, "--json").out)["entrants"]
    assert [(each["name"], each["backend"].split()[0]) for each in entrants] == [
        ("cpu",) * 2,
        ("onnxruntime",) * 2,
    ]


def test_generated_baselines_are_marked_and_not_scored(command, made, calibration):
    lines = command("bench", made("bundle"), "--text", calibration, *QUICK).out.splitlines()
    assert "dense, equal active (speed only)" in lines[2] and "dense, equal total (speed only)" in lines[2]
    assert [len(line.split()) for line in lines if line.startswith("Bits per byte")] == [4]
    assert sum(line.count("x") for line in lines if "speed-up" in line) == 6


@pytest.mark.parametrize("shape", SHAPES)
def test_generated_baselines_have_the_sizes_that_they_claim(shape):
    spec = SHAPES[shape]
    total, active = count_parameters(spec)
    assert count_parameters(equal_active(spec))[1] == pytest.approx(active, rel=0.02)
    assert count_parameters(equal_total(spec))[0] == pytest.approx(total, rel=0.01)


def test_bits_per_byte_agrees_with_a_score_made_by_hand(made):
    text = "The river rises in the hills and reaches the sea. Ça coûte 5 €."
    model = moeedge.load(made("bundle"))
    head, tail = text[:32], text[32:]
    start, ids = model.tokenizer.encode(head).ids, model.tokenizer.encode(text).ids
    assert ids[: len(start)] == start
    logits = torch.tensor(model.logits(ids))[len(start) - 1 : -1]
    nats = torch.nn.functional.cross_entropy(logits, torch.tensor(ids[len(start) :]), reduction="sum")
    expected = float(nats) / math.log(2) / len(tail.encode())
    assert bits_per_byte(made("bundle"), Setup("cpu", 1, False), text) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("words", "named"),
    [
        ("--rounds 0", "--rounds"),
        ("--depths 700", "only 700 tokens"),
        ("--gguf empty", "go together"),
        ("--llama-bench nowhere --gguf empty", "nowhere is not a file"),
        ("--text empty", "empty is empty"),
        ("--text short --no-baseline", "too short"),
        ("--baseline nowhere", "nowhere does not exist"),
        ("-o short", "not a chart"),
    ],
)
def test_mistakes_get_a_message(command, made, tmp_path, words, named):
    (tmp_path / "empty").write_text("\n")
    (tmp_path / "short").write_text("a")
    assert named in command("bench", made("bundle"), *words.split(), status=1).err


@pytest.mark.parametrize(
    ("rails", "watts"),
    [
        (["VDD_IN", "VDD_CPU_GPU_CV", "VDD_SOC"], 5),
        (["VDD_GPU_SOC", "VDD_CPU_CV", "VIN_SYS_5V0", "VDDQ"], 30),
    ],
)
def test_a_jetson_s_rails_are_counted_once(tmp_path, monkeypatch, rails, watts):
    (tmp_path / "hwmon1").mkdir()
    for at, rail in enumerate(rails, 1):
        for name, value in {
            f"in{at}_label": rail,
            f"in{at}_input": 5000,
            f"curr{at}_input": 1000 * at,
        }.items():
            (tmp_path / "hwmon1" / name).write_text(f"{value}\n")
    (tmp_path / "nvpmodel").write_text("#!/bin/sh\necho 'NV Power Mode: MAXN_SUPER'\necho 2\n")
    (tmp_path / "nvpmodel").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(sensors, "_MONITORS", tmp_path)
    monkeypatch.setattr(sensors, "perf_counter", iter([1, 3]).__next__)
    monkeypatch.setattr(detect, "jetpack", lambda: "6")
    found = sensors.find_sensors(on_gpu=True)
    assert found.joules(lambda: time.sleep(0.1)) == 2 * watts and found.power_mode() == "MAXN_SUPER"


def test_nvml_gives_what_it_knows_and_no_more(monkeypatch, plug_in):
    def unsupported(gpu):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    plug_in(LAPTOP)
    counter = [1000]
    for name, stand_in in {
        "nvmlInit": lambda: None,
        "nvmlDeviceGetHandleByUUID": lambda uuid: 0,
        "nvmlDeviceGetTotalEnergyConsumption": lambda gpu: sum(counter),
        "nvmlDeviceGetMemoryInfo": lambda gpu: SimpleNamespace(used=7),
        "nvmlDeviceGetEnforcedPowerLimit": unsupported,
    }.items():
        monkeypatch.setattr(pynvml, name, stand_in)
    found = sensors.find_sensors(on_gpu=True)
    assert (found.joules(lambda: counter.append(2500)), found.gpu_bytes(), found.power_mode()) == (
        2.5,
        7,
        None,
    )
    assert sensors.find_sensors(on_gpu=False).joules(lambda: counter.append(1)) is None
    assert gpu_bandwidth(mebibytes=2, passes=2) > 0
