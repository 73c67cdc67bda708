"""Measuring sensitivity, and spending the budgets on it."""

import itertools
import json
import random
import re

import parity
import pytest
import tiny
import torch
import transformers

from moeedge import MoeEdgeError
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
from moeedge.store.layout import stored_matrices
from moeedge.store.output import Output
from moeedge.store.sizes import average_bits, bytes_per_token
from moeedge.store.weights import WIDTHS


def test_sensitivity_predicts_the_kl_of_noise_in_a_matrix(made, tmp_path, monkeypatch):
    monkeypatch.setattr("moeedge.quant.survey._SKIPPED_TOKENS", 0)
    checkpoint = Checkpoint(made("checkpoint", "llama"))
    sequences = [tiny.tokens(64, seed) for seed in range(16)]
    spec = checkpoint.spec
    with start_workers("cpu") as workers:
        layers = survey(
            spec, checkpoint.read, sequences, workers, SavedWork(Output(tmp_path), workers)
        ).layers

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
        Upgrade(str(n), 5, draw.expovariate(1), draw.choice([2, 4]), draw.random() * 4) for n in range(14)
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
    upgrades = [Upgrade("attention", 5, 3, 100, 100), *(Upgrade(f"rare {n}", 5, 1, 100, 5) for n in range(4))]
    assert best_upgrades(upgrades, 100, 1000) == {"attention": 5}
    assert best_upgrades(upgrades, 1000, 100) == {f"rare {n}": 5 for n in range(4)}


@pytest.mark.parametrize("family", tiny.COVERING)
def test_a_size_limit_is_kept_and_used(made, family):
    folder = Folder(made("quantised", family))
    assert (
        0.9 * tiny.roomy_size(made("checkpoint", family))
        < sum(map(len, tiny.contents(folder.path).values()))
        <= tiny.roomy_size(made("checkpoint", family))
    )
    assert len(set(map(folder.manifest.bits, stored_matrices(folder.manifest.spec)))) >= 3


@pytest.mark.parametrize(("option", "figure"), [("--max-size", "bytes"), ("--max-read", "bytes_per_token")])
def test_a_limit_that_is_too_small_names_one_that_works(command, made, calibration, option, figure):
    words = "quantize", made("checkpoint"), "--calibration", calibration, "--json", option
    error = command(*words, "1 kB", status=1).err
    assert "Surveying" not in error
    least = byte_size(re.search(r"at least (\S+MB)", error)[1])
    tight, loose = (json.loads(command(*words, f"{limit}B").out) for limit in (least, least + 30_000))
    assert tight[figure] <= least < loose[figure] <= least + 30_000


def test_a_width_is_never_skipped():
    upgrades = [Upgrade("m", 3, 9, 10, 0), Upgrade("m", 4, 1, 2, 0)]
    assert best_upgrades(upgrades, 9, 1) == {} and best_upgrades(upgrades, 11, 1) == {"m": 3}


@pytest.fixture(scope="module")
def unpadded(tmp_path_factory):
    """Its shapes are whole groups, so that a bit costs the same everywhere."""
    model = tiny.make_model("granitemoe", hidden_size=256, intermediate_size=128, num_local_experts=8)
    return tiny.save(model, tmp_path_factory.mktemp("unpadded"))


@tiny.misses_without_avx512("Keys stay at 3 bits, so from 3.25 to 4 bits the error falls only to 0.55.")
def test_an_average_width_is_met_and_more_bits_give_less_error(unpadded, calibration, tmp_path):
    check_widths(unpadded, calibration, tmp_path)


def test_more_bits_give_less_error_when_experts_cause_most_of_it(unpadded, calibration, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(unpadded).requires_grad_(False)
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight.mul_(0.1)
    check_widths(tiny.save(model, tmp_path / "checkpoint"), calibration, tmp_path)


def check_widths(unpadded, calibration, tmp_path):
    errors = []
    for bits in (2.5, 3.25, 4, 5.5):
        folder = tiny.quantize(unpadded, tmp_path / str(bits), bits=bits, calibration=calibration)
        assert bits - 0.12 < average_bits(folder.manifest) < bits + 0.05
        uniform = manifest_for(folder.manifest.spec, max(bits, 3))  # Attention has at least 3 bits.
        assert bytes_per_token(folder.manifest) < 1.03 * bytes_per_token(uniform)
        errors.append(parity.quantisation_error(unpadded, folder.path, tiny.tokens(100)).mean())
    assert all(wide < narrow / 2 for narrow, wide in itertools.pairwise(errors))


def test_the_most_sensitive_matrices_get_the_room(made):
    folder = Folder(made("quantised"))
    matrices = json.loads(folder.read("calibration.json"))["matrices"]
    downs = sorted((m["sensitivity"], name) for name, m in matrices.items() if name.endswith("down"))
    assert folder.manifest.bits(downs[0][1]) < folder.manifest.bits(downs[-1][1]) == 8
    assert all((m["error"] < 0.01) == (folder.manifest.bits(name) == 8) for name, m in matrices.items())
    ranked = [name for _, name in sorted((m["sensitivity"], name) for name, m in matrices.items())]
    assert folder.manifest.bits(ranked[0]) < folder.manifest.bits(ranked[-1])
    errors = [
        [matrices[name]["error"] for _, name in downs if folder.manifest.bits(name) == n] for n in WIDTHS
    ]
    assert all(max(wide) < min(narrow) for narrow, wide in itertools.pairwise(filter(None, errors)))


def test_a_target_gets_the_most_bits_that_fit(command, unpadded, calibration, tmp_path):
    (tmp_path / "robot.toml").write_text("memory_gb = 1")
    device = "--target", "robot.toml", "--context", 256

    def planned(model, reserve):
        return json.loads(command("plan", model, *device, "--reserve", f"{reserve}B", "--json").out)[
            "targets"
        ][0]

    roomy = planned(unpadded, 0)
    reserve = roomy["available_bytes"] - roomy["needed_bytes"] + 200_000
    tight = planned(unpadded, reserve)
    assert roomy["best"]["bits"] == 4.2 and not tight["fits"] and 3 < tight["best"]["bits"] < 3.7
    words = "quantize", unpadded, "--calibration", calibration, *device, "-o", "out", "--json", "--reserve"
    written = json.loads(command(*words, f"{reserve}B").out)
    assert written["bits"] == tight["best"]["bits"] and planned("out", reserve)["fits"]
    on_disk = sum(map(len, tiny.contents(tmp_path / "out").values()))  # The plan counts the manifest too.
    assert on_disk == pytest.approx(tight["best"]["bytes"], rel=0.03)
    most_read = bytes_per_token(manifest_for(Folder(tmp_path / "out").manifest.spec, written["bits"]))
    used = written["bytes"] / tight["best"]["bytes"], written["bytes_per_token"] / most_read
    assert max(used) == pytest.approx(1, abs=0.03)  # Whichever budget runs out first ends the spending.
    assert "does not fit 'robot' at any width" in command(*words, "1GiB", status=1).err


@pytest.mark.parametrize(
    ("words", "named"),
    [
        (["--bits", "1.9"], "from 2 to 8"),
        (["--bits", "nan"], "from 2 to 8"),
        (["--rtn", "--bits", "3.25"], "one of 2, 3, 4, 5, 6, 8"),
        (["--rtn", "--effort", "high"], "--rtn or --effort"),
        (["--rtn", "--target", "orin"], "Leave out --rtn"),
        (["--reserve", "1GB"], "Name it with --target"),
        (["--expert-tokens", "-1"], "from 0 to"),
    ],
)
def test_options_that_cannot_work_are_refused(command, made, words, named):
    assert named in command("quantize", made("checkpoint"), *words, status=1).err


def test_sizes_need_their_unit():
    assert [byte_size(text) for text in ["822MB", "1.5 gib", "7b"]] == [822_000_000, 3 << 29, 7]
    for text in ["822", "822M", "-1MB", "1,5GB", "nanMB"]:
        with pytest.raises(Exception, match="such as 822MB"):
            byte_size(text)


def test_limits_need_calibration(made, tmp_path):
    with pytest.raises(MoeEdgeError, match="Leave out --rtn"):
        tiny.quantize(made("checkpoint"), tmp_path / "out", "rtn", max_size=10**9)
