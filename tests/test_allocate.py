"""Measuring sensitivity, and spending the budgets on it."""

import itertools
import json
import random
import re

import pytest
import tiny
import torch

from moeedge import MoeEdgeError
from moeedge.backends.cpu.layout import LAYOUT
from moeedge.backends.reference.operations import Reference
from moeedge.cli.options import byte_size
from moeedge.measure.random_model import manifest_for
from moeedge.model.checkpoint import Checkpoint
from moeedge.model.decoder import run_body
from moeedge.quant.allocate import Upgrade, best_upgrades
from moeedge.quant.probe import INT4_NOISE, REAL_COST
from moeedge.quant.saved_work import SavedWork
from moeedge.quant.survey import survey
from moeedge.quant.workers import start_workers
from moeedge.store.folder import Folder
from moeedge.store.output import Output
from moeedge.store.sizes import read_per_token


def test_sensitivity_predicts_the_kl_of_noise_in_a_matrix(made, tmp_path, monkeypatch):
    monkeypatch.setattr("moeedge.quant.survey._SKIPPED_TOKENS", 0)
    checkpoint = Checkpoint(made("checkpoint", "llama"))
    sequences = [tiny.tokens(64, seed) for seed in range(16)]
    spec = checkpoint.spec
    with start_workers("cpu") as workers:
        layers = survey(spec, checkpoint.read, sequences, workers, SavedWork(Output(tmp_path), workers))

    def logits(noisy=None):
        def read(name):
            weight, variance = checkpoint.read(name), INT4_NOISE * REAL_COST.get(name.split(".")[-1], 0)
            return weight + torch.randn_like(weight) * weight.std() * variance**0.5 * (name == noisy)

        ops = Reference(spec, read, sequences)
        return ops.logits(run_body(ops, spec))

    torch.manual_seed(0)
    truth = logits()
    for name, expected in (layers[0].sensitivity | layers[1].sensitivity).items():
        if not name.endswith("value"):  # Its errors add up over tokens, by a factor that REAL_COST includes.
            measured = tiny.divergence(truth, logits(name)).mean()
            assert measured == pytest.approx(expected, rel=0.4), name


@pytest.mark.parametrize("seed", range(10))
def test_the_choice_fits_both_budgets_and_is_near_the_best(seed):
    draw = random.Random(seed)
    upgrades = [
        Upgrade(str(n), draw.expovariate(1), draw.choice([2, 4]), draw.random() * 4) for n in range(14)
    ]

    def gain(chosen):
        fits = sum(u.size for u in chosen) <= 20 and sum(u.read for u in chosen) <= 9
        return sum(u.gain for u in chosen) if fits else 0

    best = max(
        gain(list(itertools.compress(upgrades, mask))) for mask in itertools.product([0, 1], repeat=14)
    )
    names = best_upgrades(upgrades, 20, 9)
    assert gain([u for u in upgrades if u.name in names]) > 0.93 * best


def test_a_rare_expert_is_cheap_to_read():
    upgrades = [Upgrade("attention", 3, 100, 100), *(Upgrade(f"rare {n}", 1, 100, 5) for n in range(4))]
    assert best_upgrades(upgrades, 100, 1000) == {"attention"}
    assert best_upgrades(upgrades, 1000, 100) == {f"rare {n}" for n in range(4)}


@pytest.mark.parametrize("family", tiny.COVERING)
def test_a_size_limit_is_kept_and_used(made, family):
    folder = Folder(made("quantised", family))
    assert (
        0.9 * tiny.half_int8(made("checkpoint", family))
        < sum(map(len, tiny.contents(folder.path).values()))
        <= tiny.half_int8(made("checkpoint", family))
    )
    assert 3 < len(folder.manifest.int8) < len(Folder(made("quantised", family, 8)).manifest.int8) - 3


@pytest.mark.parametrize(("option", "figure"), [("--max-size", "bytes"), ("--max-read", "bytes_per_token")])
def test_a_limit_that_is_too_small_names_one_that_works(command, made, calibration, option, figure):
    words = "quantize", made("checkpoint"), "--calibration", calibration, "--json", option
    error = command(*words, "1 kB", status=1).err
    assert "Surveying" not in error
    least = byte_size(re.search(r"at least (\S+MB)", error)[1])
    tight, loose = (json.loads(command(*words, f"{limit}B").out) for limit in (least, least + 30_000))
    assert tight[figure] <= least < loose[figure] <= least + 30_000


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_the_budget_counts_the_reads_of_a_cpu_bundle(made, family):
    spec = Checkpoint(made("checkpoint", family)).spec
    names = list(spec.weights())
    for int8 in ([], names[::3], names):
        manifest = manifest_for(spec, int8)
        assert read_per_token(manifest) == LAYOUT.bytes_per_token(manifest)


def test_the_most_sensitive_matrices_get_the_room(made):
    folder = Folder(made("quantised"))
    matrices = json.loads(folder.read("calibration.json"))["matrices"]
    downs = sorted((m["sensitivity"], name) for name, m in matrices.items() if name.endswith("down"))
    assert folder.manifest.bits(downs[0][1]) == 4 and folder.manifest.bits(downs[-1][1]) == 8
    assert all((m["error"] < 0.02) == (name in folder.manifest.int8) for name, m in matrices.items())


def test_sizes_need_their_unit():
    assert [byte_size(text) for text in ["822MB", "1.5 gib", "7b"]] == [822_000_000, 3 << 29, 7]
    for text in ["822", "822M", "-1MB", "1,5GB", "nanMB"]:
        with pytest.raises(Exception, match="such as 822MB"):
            byte_size(text)


def test_limits_need_calibration(made, tmp_path):
    with pytest.raises(MoeEdgeError, match="Leave out --rtn"):
        tiny.quantize(made("checkpoint"), tmp_path / "out", "rtn", max_size=10**9)
