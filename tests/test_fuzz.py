"""Spoiled manifests, configs and targets give an error or a model, and never a traceback or wrong logits."""

import contextlib
import json
import random
import resource

import numpy as np
import parity
import psutil
import pytest
import tiny

import moeedge
from moeedge import MoeEdgeError
from moeedge.cli.main import main
from moeedge.device.target import find_target

ODD = [
    None,
    True,
    -1,
    0,
    1,
    3,
    1000,
    1 << 17,
    1 << 70,
    0.5,
    1e308,
    -1e-320,
    "",
    "x",
    "../x",
    [],
    [[]],
    [0],
    {},
    {"a": 1},
]


@pytest.fixture(autouse=True)
def capped():
    """A reader that trusts a size fails here, without harm to the machine."""
    before = {kind: resource.getrlimit(kind) for kind in (resource.RLIMIT_AS, resource.RLIMIT_CPU)}
    process = psutil.Process()
    caps = process.memory_info().vms + (3 << 30), int(sum(process.cpu_times()[:2])) + 180
    for (kind, (_, hard)), cap in zip(before.items(), caps, strict=True):
        resource.setrlimit(kind, (cap, hard))
    yield
    for kind, limits in before.items():
        resource.setrlimit(kind, limits)


def spoil(document, chance):
    """One value somewhere inside is replaced or removed."""
    holder = spoiled = json.loads(json.dumps(document))
    while True:
        key = chance.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
        if not (isinstance(holder[key], dict | list) and holder[key] and chance.random() < 0.9):
            break
        holder = holder[key]
    if chance.random() < 0.1:
        del holder[key]
    else:
        holder[key] = chance.choice(ODD)
    return spoiled


def test_a_flipped_bit_in_a_manifest_never_changes_the_logits(copied):
    bundle, ids, chance = copied("bundle"), tiny.tokens(5), random.Random(0)
    path, expected = bundle / "moeedge.json", moeedge.load(bundle).logits(ids)
    whole = path.read_bytes()
    for _ in range(400):
        flipped = bytearray(whole)
        flipped[chance.randrange(len(whole))] ^= 1 << chance.randrange(8)
        path.write_bytes(flipped)
        with contextlib.suppress(MoeEdgeError):
            np.testing.assert_array_equal(moeedge.load(bundle).logits(ids), expected)
    path.write_bytes(b"\xef\xbb\xbf" + whole.replace(b"\n", b"\r\n"))
    np.testing.assert_array_equal(moeedge.load(bundle).logits(ids), expected)


@pytest.mark.parametrize("family", ["granitemoe", "qwen3_next", "gpt_oss"])
def test_manifests(made, copied, tmp_path, family):
    bundle, chance = copied("bundle", family), random.Random(family)
    whole, statuses = json.loads((bundle / "moeedge.json").read_text()) | {"checksum": None}, set()
    for _ in range(150):
        spoiled = (
            spoil(whole, chance) if chance.random() < 0.5 else whole | {"spec": spoil(whole["spec"], chance)}
        )
        (bundle / "moeedge.json").write_text(json.dumps(spoiled))
        statuses.add(main(["run", str(bundle), "-p", "Hi", "--max-tokens", "2", "--threads", "1"]))
        statuses.add(main(["report", str(bundle), "-o", str(tmp_path / "report.html")]))
        with contextlib.suppress(MoeEdgeError):  # Whatever opens must still be the same model.
            model = moeedge.load(bundle, threads=1)
            ran = parity.run(model, tiny.tokens(min(60, model.context_length)), decoded=1)
            parity.assert_follows(made("quantised", family), ran, slack=3)  # The self-check's own margin.
    assert statuses == {0, 1}


@pytest.mark.parametrize("family", tiny.SPARSE)
def test_configs(tmp_path, family):
    whole, chance, statuses = tiny.make_model(family).config.to_diff_dict(), random.Random(family), set()
    for _ in range(120):
        (tmp_path / "config.json").write_text(json.dumps(spoil(whole, chance)))
        statuses.add(main(["plan", str(tmp_path), "--target", "orin-nano"]))
    assert statuses == {0, 1}


def test_targets(tmp_path, made):
    whole = {
        "engines": "tensorrt",
        "sm": [87],
        "memory_gb": 8,
        "usable_gb": 6,
        "bandwidth_gb_per_s": 68,
        "name": "a",
    }
    path, chance, statuses = tmp_path / "mine.toml", random.Random(0), set()
    for _ in range(200):
        path.write_text("".join(f"{key} = {json.dumps(x)}\n" for key, x in spoil(whole, chance).items()))
        statuses.add(main(["plan", str(made("checkpoint")), "--target", str(path)]))
    assert statuses == {0, 1}
    path.write_text("sm = " + "[" * 10**5)
    with pytest.raises(MoeEdgeError, match="not a valid target"):
        find_target(str(path))
