"""The stored layout, and the migration of what earlier releases stored."""

import json
from pathlib import Path

import numpy as np
import parity
import pytest
import tiny
from safetensors.numpy import load_file

import moeedge
from moeedge import MoeEdgeError, stages
from moeedge.cli.main import main
from moeedge.measure.random_model import random_weight
from moeedge.model.names import Weight, bias_of
from moeedge.store.folder import Folder
from moeedge.store.layout import Region, stored_matrices
from moeedge.store.migration import open_folder
from moeedge.store.packing import pack_weight, unpack_weight
from moeedge.store.planes import to_planes
from moeedge.store.trace import TRACE
from moeedge.store.weights import WIDTHS, code_range, dequantise

CHECK = "self-check.safetensors"
RELEASES = sorted(path.name.removesuffix(".tar.xz") for path in Path(__file__).parent.glob("released/*.xz"))


@pytest.mark.parametrize("bits", WIDTHS)
@pytest.mark.parametrize("seed", range(6))
def test_a_matrix_survives_storage(bits, seed):
    random = np.random.default_rng([bits, seed])
    rows, inputs = (int(each) for each in random.integers(1, 200, 2))
    weight = Weight("down", (2 * rows, inputs), biased=seed % 3 == 0)
    if seed % 2:
        weight = weight._replace(role="gate_up", norm="layers.0.bank_norm", parts=2)
    name, matrix, bias = (
        "layers.0.m",
        random_weight(weight, bits, random),
        random.random(2 * rows, np.float32),
    )
    matrix.codes[:] = random.choice(code_range(bits), matrix.codes.shape)
    gains = random.random(inputs, np.float32)
    stored = {name: matrix, bias_of(name): bias, "layers.0.bank_norm": gains}
    region = Region.of(weight, bits, 8 if seed < 3 else 16)
    data = pack_weight(tiny.spec_with_vocab(4), name, region, stored.__getitem__)
    back = unpack_weight(name, region, data)
    assert len(data) == region.size and (bias_of(name) in back) == weight.biased
    np.testing.assert_array_equal(back[name].codes, matrix.codes)
    np.testing.assert_array_equal(back[name].scales, matrix.scales)
    np.testing.assert_array_equal(back.get(bias_of(name), bias), bias)
    np.testing.assert_allclose(dequantise(back[name]), dequantise(matrix) * gains ** (seed % 2), rtol=1e-5)


@pytest.mark.parametrize("bits", WIDTHS)
def test_the_planes_are_as_the_docs_describe_them(bits):
    """This reads one code at a time, by the rule in docs/formats.md."""
    random, possible = np.random.default_rng(bits), code_range(bits)
    codes = random.choice(possible, (64, 128)).astype(np.int8)
    words = to_planes(codes, bits).reshape(-1)
    widths = {2: [2], 3: [2, 1], 4: [4], 5: [4, 1], 6: [4, 2], 8: [4, 4]}[bits]
    for row, column in zip(random.integers(64, size=300), random.integers(128, size=300), strict=True):
        turn, stream = divmod(column % 64 // 4, 4)
        block = stream * 4 + row // 32 * 2 + column // 64
        number = below = 0
        for width in widths:
            word = int(words[(block * bits + below + turn * width // 4) * 16 + row % 16])
            nibble = word >> 8 * (column % 4) + 4 * (row % 32 // 16)
            number |= (nibble >> turn * width % 4 & 2**width - 1) << below
            below += width
        assert possible[number] == codes[row, column]


@pytest.fixture(params=[version for version in RELEASES if version < "0.5"])
def release(request, tmp_path, monkeypatch):
    monkeypatch.setenv("MOEEDGE_CACHE", str(tmp_path / "cache"))
    return tiny.released(request.param, tmp_path / "release")


@pytest.mark.parametrize("release", RELEASES, indirect=True)
def test_what_a_release_stored_still_opens(release, tmp_path):
    before, quantised = tiny.contents(release), release / "quantised"
    # This file has what that release's reference back end gave. Early models had it inside.
    check = load_file(next(path for path in (release, quantised) if (path / CHECK).exists()) / CHECK)
    ids = check["tokens"].tolist()
    np.testing.assert_allclose(moeedge.load(quantised, "reference").logits(ids), check["logits"], atol=1e-4)
    for name in ("quantised", "cpu", "onnx"):
        parity.assert_follows(quantised, parity.run(moeedge.load(release / name), ids, decoded=2))
        assert main(["report", str(release / name), "-o", str(tmp_path / "report.html")]) == 0
    assert TRACE in stages.as_bundle(str(quantised)).manifest.files
    if (release / "orin").exists():  # Its kernels need a GPU, but its weights can be read anywhere.
        for backend in ("cpu", "onnxruntime"):
            parity.assert_follows(
                quantised, parity.run(moeedge.load(release / "orin", backend), ids, decoded=2)
            )
    assert tiny.contents(release) == before


def test_every_old_layout_gives_the_same_codes_and_scales(release):
    source = open_folder(release / "quantised")
    assert {source.manifest.bits(name) for name in stored_matrices(source.manifest.spec)} == {4, 8}
    for bundle in {"cpu", "orin"} & {path.name for path in release.iterdir()}:
        expected, found = source.weight_reader(), open_folder(release / bundle).weight_reader()
        for name in stored_matrices(source.manifest.spec):
            np.testing.assert_array_equal(found(name).codes, expected(name).codes)
            np.testing.assert_array_equal(found(name).scales, expected(name).scales)
            np.testing.assert_allclose(found(name).input_scale, expected(name).input_scale, rtol=1e-6)


def test_an_old_bundle_can_be_upgraded_in_place(release, command):
    ids = tiny.tokens(8)
    expected = moeedge.load(release / "cpu").logits(ids)
    command("build", release / "cpu", "--target", "cpu", "-o", release / "cpu")
    assert Folder(release / "cpu").manifest.version == 2 and not (release / "cpu" / "cpu").exists()
    np.testing.assert_array_equal(moeedge.load(release / "cpu").logits(ids), expected)


def test_an_old_export_says_that_it_has_only_graphs(release, tmp_path):
    with pytest.raises(MoeEdgeError, match=r"only as graphs\. Give the quantised model"):
        tiny.build(release / "onnx", tmp_path / "out")


def test_a_damaged_old_file_is_named_and_a_damaged_copy_is_remade(release, tmp_path):
    copy = open_folder(release / "cpu").location / "weights/layer-000.bin"
    whole = copy.read_bytes()
    copy.write_bytes(whole[::-1])
    assert open_folder(release / "cpu").read("weights/layer-000.bin") == whole
    path = release / "quantised/weights/layer-000.safetensors"
    path.write_bytes(path.read_bytes()[::-1])
    with pytest.raises(MoeEdgeError, match=f"{path} does not match"):
        open_folder(release / "quantised")


def test_a_cache_that_cannot_be_written_is_named(release, tmp_path):
    (tmp_path / "cache").write_text("not a folder")
    with pytest.raises(MoeEdgeError, match=r"has format 1.*Set MOEEDGE_CACHE"):
        open_folder(release / "cpu")


def test_the_version_is_where_older_releases_look_for_it(made):
    """They compare this field with their own before they read any other, and then ask for an upgrade."""
    assert json.loads((made("bundle") / "moeedge.json").read_text())["version"] == 2
