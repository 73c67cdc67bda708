"""Threads, ranks, devices, and runs that are stopped: none of them may change the model."""

import itertools
import os
import shutil
import signal
import subprocess
import sys
from types import SimpleNamespace

import parity
import pytest
import tiny
import torch

from moeedge import MoeEdgeError, stages
from moeedge.model.checkpoint import Checkpoint
from moeedge.model.layout import CheckpointFiles
from moeedge.quant import saved_work
from moeedge.quant.layer import LayerQuantiser
from moeedge.quant.quantize import quantize
from moeedge.quant.settings import QuantSettings
from moeedge.quant.workers import Workers
from moeedge.store import output
from moeedge.store.manifest import Origin

FAMILY = "qwen3_moe"  # It has sparse layers and a dense one.


@pytest.fixture
def again(made, calibration, tmp_path):
    """Makes the shared tiny model once more."""
    limit = tiny.roomy_size(made("checkpoint", FAMILY))
    return lambda: tiny.quantize(
        made("checkpoint", FAMILY), tmp_path / "out", calibration=calibration, max_size=limit
    )


@pytest.fixture
def words(made, calibration, tmp_path):
    options = [
        "--calibration",
        calibration,
        "--max-size",
        f"{tiny.roomy_size(made('checkpoint', FAMILY))}B",
        "--device",
        "cpu",
    ]
    return list(map(str, ["quantize", made("checkpoint", FAMILY), "-o", tmp_path / "out", *options]))


@pytest.fixture
def expected(made):
    return tiny.contents(made("quantised", FAMILY))


def stop_at(monkeypatch, moment):
    """Interrupts the run just before it writes the note with this number, counting from 0."""
    moments, write = itertools.count(), saved_work.write_cached

    def stopping(path, data):
        if next(moments) == moment:
            raise KeyboardInterrupt
        write(path, data)

    for module in (saved_work, output):
        monkeypatch.setattr(module, "write_cached", stopping)


# One note opens a run. Each layer then writes two notes forward, one backward, and two when rounded.
@pytest.mark.parametrize(
    ("moment", "left"), [(0, 3), (3, 3), (4, 3), (8, 3), (10, 3), (12, 2), (13, 2), (15, 1)]
)
def test_a_stopped_run_carries_on_to_the_same_bytes(again, expected, tmp_path, monkeypatch, moment, left):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        stop_at(patch, moment)
        again()
    assert not (tmp_path / "out").exists()
    redone, run = [], LayerQuantiser.run
    monkeypatch.setattr(LayerQuantiser, "run", lambda self, heads: redone.append(self) or run(self, heads))
    assert tiny.contents(again().path) == expected
    assert len(redone) == left and [path.name for path in tmp_path.iterdir()] == ["out"]


def test_a_killed_command_carries_on(words, expected, command, tmp_path):
    script = (
        "import os; from moeedge.cli.main import main; from moeedge.store.output import Output;"
        "w = Output.write;"
        "Output.write = lambda s, name, data: (w(s, name, data[:99]), os.kill(os.getpid(), 9))"
        f" if '002' in name else w(s, name, data); main({words})"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True).returncode == -signal.SIGKILL
    assert "quantising had finished 2 of 3 layers" in command(*words).err
    assert tiny.contents(tmp_path / "out") == expected


@pytest.mark.parametrize("change", ["settings", "layer", "state"])
def test_saved_work_that_does_not_fit_is_done_again(
    again, made, expected, tmp_path, monkeypatch, calibration, change
):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        stop_at(patch, 15)
        if change == "settings":
            tiny.quantize(made("checkpoint", FAMILY), tmp_path / "out", calibration=calibration)
        again()
    if change != "settings":
        path = next(tmp_path.rglob("layer-000*" if change == "layer" else "Quantising"))
        path.write_bytes(path.read_bytes()[:-4] + b"junk")
    assert tiny.contents(again().path) == expected


def test_a_full_disk_is_found_before_the_work(again, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        stop_at(patch, 15)
        again()
    used = sum(map(len, tiny.contents(tmp_path).values()))
    shutil.rmtree(tmp_path / ".out.partial")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=used))
    monkeypatch.setattr(Checkpoint, "read", None)
    with pytest.raises(MoeEdgeError, match="MB of disk"):
        again()
    assert not any(tmp_path.iterdir())


def test_two_ranks_share_the_experts_and_make_the_same_model(words, expected, tmp_path):
    (tmp_path / "rank.py").write_text(
        "import os, sys; from moeedge.cli.main import main\n"
        "from moeedge.quant.layer import LayerQuantiser as L\n"
        "run, log = L._run_expert, open(f'{sys.path[0]}/ran-{os.environ[\"RANK\"]}', 'w', 1)\n"
        "L._run_expert = lambda *given: print(given[2], file=log) or run(*given)\n"
        "sys.exit(main())"
    )
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    done = subprocess.run(
        [*torchrun, "--nproc-per-node", "2", tmp_path / "rank.py", *words],
        capture_output=True,
        text=True,
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
    )
    assert done.returncode == 0 and done.stdout.count("Wrote") == 1, done.stderr
    assert [set((tmp_path / f"ran-{rank}").read_text().split()) for rank in (0, 1)] == [set("024"), set("13")]
    assert tiny.contents(tmp_path / "out") == expected


def test_threads_do_not_change_a_model_large_enough_to_use_them(tmp_path, calibration):
    wide = tiny.make_model("granitemoe", hidden_size=384, intermediate_size=320, num_hidden_layers=1)
    source = tiny.save(wide, tmp_path / "in")
    before = torch.get_num_threads()
    results = []
    for threads in (1, 3):
        torch.set_num_threads(threads)
        results.append(tiny.contents(tiny.quantize(source, tmp_path / "out", calibration=calibration).path))
    torch.set_num_threads(before)
    assert results[0] == results[1]


def assert_as_close_as_the_cpu_s(made, folder):
    ours, usual = (
        parity.quantisation_error(made("checkpoint", FAMILY), each, tiny.tokens(400))
        for each in (folder, made("quantised", FAMILY))
    )
    assert ours.mean() < 1.3 * usual.mean() and ours.max() < 3 * usual.max()


def test_the_gpu_s_batched_path_on_a_cpu(made, calibration, tmp_path):
    """A tensor made without naming its device lands on "meta" here, and fails as it would on a GPU."""
    workers, source = Workers(torch.device("cpu"), None, 0, 1), made("checkpoint", FAMILY)
    workers.on_gpu = True
    settings = QuantSettings(calibration=(calibration,), max_size=tiny.roomy_size(made("checkpoint", FAMILY)))
    checkpoint = Checkpoint(source)
    weights = {name: checkpoint.read(name) for name in checkpoint.spec.weights()}
    with pytest.MonkeyPatch.context() as patch, torch.device("meta"):
        patch.setattr(Checkpoint, "read", lambda _, name: weights[name])
        quantize(CheckpointFiles(source), Origin("tiny"), tmp_path / "out", settings, workers)
    assert_as_close_as_the_cpu_s(made, tmp_path / "out")


@pytest.mark.gpu
def test_a_gpu_quantises_as_well_and_repeats_itself(made, calibration, tmp_path):
    settings = QuantSettings(calibration=(calibration,), max_size=tiny.roomy_size(made("checkpoint", FAMILY)))
    first, second = (
        stages.quantize(str(made("checkpoint", FAMILY)), tmp_path / n, settings, "cuda").path for n in "ab"
    )
    assert tiny.contents(first) == tiny.contents(second)
    assert_as_close_as_the_cpu_s(made, first)


def test_a_missing_device_is_named(command, made):
    assert "no device 'cuda:7'" in command("quantize", made("checkpoint"), "--device", "CUDA:7", status=1).err
