"""The report's figures, and its page."""

import json
import math
from html.parser import HTMLParser
from pathlib import Path

import pytest
import tiny
import torch
from transformers.models.granitemoe.modeling_granitemoe import load_balancing_loss_func

import moeedge
from moeedge.measure.routing import summarise
from moeedge.store.folder import Folder


class Tags(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.found = []
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.found.append((tag, dict(attributes)))


def test_router_figures_on_a_case_worked_out_beforehand():
    chosen = torch.tensor([[0, 1], [0, 1], [0, 2], [0, 1], [3, 4], [4, 3]])
    test = summarise(torch.full((6, 8), 1 / 8), chosen, [4, 2])
    assert test.tokens == [4, 3, 1, 2, 2, 0, 0, 0] and test.dead_experts == [5, 6, 7]
    assert (test.top_three_share, test.concentrated, test.utilisation) == (pytest.approx(9 / 12), True, 5 / 8)
    assert test.churn == 2 / 8  # The step from one window to the next does not count.
    assert test.overflow == (2 + 1 + 1 + 1) / 12  # The capacities are 2 and 1.
    assert test.entropy == pytest.approx(math.log(8))
    assert not summarise(torch.full((4, 4), 1 / 4), chosen[:4], [4]).concentrated


def test_a_top_8_router_can_be_flagged():
    def flagged(favourites):
        chances = torch.rand(400, 32, generator=torch.Generator().manual_seed(0))
        chances[:, :favourites] += 1
        return summarise(chances.softmax(1), chances.topk(8).indices, [400]).concentrated

    assert flagged(3) and not flagged(0)


def test_the_load_balancing_loss_matches_transformers():
    torch.manual_seed(0)
    logits = torch.randn(500, 16) + torch.randn(16)
    ours = summarise(logits.softmax(1), logits.topk(4).indices, [500]).load_balancing_loss
    assert 4 * ours == pytest.approx(float(load_balancing_loss_func((logits,), 16, 4)), rel=1e-5)


def test_the_page_and_the_data_describe_the_model(command, made, tmp_path):
    quantised = Folder(made("quantised", "qwen3_moe"))
    (tmp_path / "mine.txt").write_text(tiny.TEXT * 2, encoding="utf-8")
    data = json.loads(command("report", quantised.path, "--text", "mine.txt", "--json").out)
    first, dense, _ = data["layers"]
    assert [expert["calibration_tokens"] for expert in first["experts"]] == quantised.manifest.recipe.mlps[
        0
    ].tokens
    read = quantised.weight_reader()
    assert [e["down"]["bits"] for e in first["experts"]] == [
        read(f"layers.0.experts.{e}.down").bits for e in range(5)
    ]
    model = moeedge.load(quantised.path, "reference")
    routes = model.score(model.tokenizer.encode((tiny.TEXT * 2).strip()).ids).routes[0]
    assert first["router_test"]["tokens"] == [(routes == expert).sum() for expert in range(5)]
    assert dense["router_test"] is None and data["text_tokens"] == len(routes)

    tags = Tags(tmp_path / "qwen3_moe-report.html").found
    assert sum("title" in attributes for _, attributes in tags) == 4 * 11 + 10
    assert not any(tag == "script" or {"src", "href"} & set(attributes) for tag, attributes in tags)


def test_names_stay_text_and_paths_stay_private(command, copied, tmp_path):
    folder = copied("bundle")
    tiny.edit_json(folder / "moeedge.json", checksum=None, origin={"model": "/home/secret/<script>x"})
    command("report", folder, "-o", "page.html")
    page = (tmp_path / "page.html").read_text("utf-8")
    assert "&lt;script&gt;x" in page and "<script" not in page and "secret" not in page
    assert "calibration.txt" in page


def test_a_model_with_no_calibration_says_so(command, made, tmp_path):
    tiny.quantize(made("checkpoint"), tmp_path / "rtn", "rtn")
    assert json.loads(command("report", "rtn", "--json").out)["coverage"] is None
    assert "no calibration" in (tmp_path / "rtn-report.html").read_text("utf-8")


def test_refusals(command, made, tmp_path, calibration):
    (tmp_path / "mine.html").write_text("mine")
    assert "not a report" in command("report", made("quantised"), "-o", "mine.html", status=1).err
    assert "--text" in command("report", made("quantised"), "--target", "orin", status=1).err
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_a_bundle_s_routers_can_be_tested_too(command, made, calibration):
    reports = [
        command("report", made(stage), "--text", calibration, "--json").out
        for stage in ("bundle", "quantised")
    ]
    assert json.loads(reports[0])["layers"] == json.loads(reports[1])["layers"]


def test_the_verdict_follows_the_kl_on_the_text(command, made, calibration, tmp_path):
    (tmp_path / "mine.txt").write_text(tiny.TEXT * 6, encoding="utf-8")

    def report(model, *more):
        return json.loads(command("report", model, *more, "--json").out)

    coarse = tiny.quantize(made("checkpoint"), tmp_path / "coarse", calibration=calibration, bits=2.5).path
    good, bad = (report(each, "--text", "mine.txt") for each in (made("quantised"), coarse))
    assert good["kl"] < 0.05 < bad["kl"] and "close" in good["verdict"] and "close" not in bad["verdict"]
    assert "Quantise it again" in bad["next_step"] and bad["verdict"] in Path(bad["output"]).read_text(
        "utf-8"
    )
    assert report(coarse)["kl"] is None and "--text" in report(coarse)["next_step"]
    assert report(coarse, "--text", "mine.txt", "--original", coarse)["kl"] < bad["kl"] / 10


@pytest.mark.parametrize("target", ["cpu", "rtx-4060"])
def test_more_memory_gives_more_hits_and_more_speed(command, made, tmp_path, target):
    (tmp_path / "mine.txt").write_text(tiny.TEXT * 2, encoding="utf-8")
    words = "report", made("quantised", "qwen3_next"), "--text", "mine.txt", "--target", target, "--json"
    sizes = json.loads(command(*words).out)["cache_sizes"]
    assert len(sizes) > 1 and 0 < sizes[0]["hit_rate"] < sizes[-1]["hit_rate"] == 1
    for figure in ("resident_share", "hit_rate", "projected_tokens_per_second"):
        assert [each[figure] for each in sizes] == sorted(each[figure] for each in sizes)


def test_a_dense_model_gets_a_kl_and_no_cache_sizes(command, made, calibration):
    data = json.loads(command("report", made("quantised", "llama"), "--text", calibration, "--json").out)
    assert data["kl"] > 0 and not data["cache_sizes"]
