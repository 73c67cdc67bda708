"""Calibration text, as users save it."""

import json

import pytest
import tiny

from moeedge import MoeEdgeError
from moeedge.model.layout import CheckpointFiles
from moeedge.model.tokenizer_reader import read_text_parts
from moeedge.quant import corpus


@pytest.fixture
def read(made):
    tokenizer, settings = read_text_parts(CheckpointFiles(made("checkpoint")))
    return lambda *paths: corpus.read_corpus(paths, tokenizer, settings)


def test_every_calibration_token_is_used_and_counted(made, tmp_path):
    texts = [tiny.TEXT * 9, "Short.", tiny.TEXT]
    path = tmp_path / "Mine.JSONL"
    path.write_bytes(("\ufeff" + "\r\n\r\n".join(json.dumps({"text": text}) for text in texts)).encode())
    recipe = tiny.quantize(
        made("checkpoint"), tmp_path / "out", calibration=path, expert_tokens=0
    ).manifest.recipe
    assert recipe.calibration_tokens == sum(len(tiny.make_tokenizer().encode(text).ids) for text in texts)
    assert sum(recipe.mlps[0].tokens) == 3 * recipe.calibration_tokens


def test_a_folder_is_its_files_in_order(read, tmp_path):
    for name in ["b.txt", "a/c.md", ".git/config", "Thumbs.db"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name + tiny.TEXT, encoding="utf-8")
    (tmp_path / "chat.jsonl").write_text('{"messages": [{"role": " User ", "content": "Hello"}]}')
    (tmp_path / "a/loop").symlink_to(tmp_path)
    found = read(tmp_path, tmp_path / "b.txt")
    assert found == read(tmp_path / "a/c.md", tmp_path / "b.txt", tmp_path / "chat.jsonl")
    assert tiny.make_tokenizer().decode(found.sequences[-1], False) == "<|turn|>user\nHello<|done|>\n"


@pytest.mark.parametrize("model_first", [True, False])
def test_the_command_takes_several_files(command, made, calibration, tmp_path, model_first):
    (tmp_path / "more.txt").write_text(tiny.TEXT, encoding="utf-8")
    options = ["--calibration", calibration, "more.txt"]
    command(
        "quantize",
        "-o",
        "out",
        *([made("checkpoint"), *options] if model_first else [*options, made("checkpoint")]),
    )
    sources = json.loads((tmp_path / "out/calibration.json").read_text())["sources"]
    assert [name for name, _ in sources] == ["calibration.txt", "more.txt"]


@pytest.mark.parametrize(
    ("name", "content", "named"),
    [
        ("a.txt", b"", r"a\.txt holds 0 tokens"),
        ("a.txt", b"Too short.", "at least 128"),
        ("a.txt", "UTF-16".encode("utf-16"), "UTF-8"),
        ("a.txt", b'[\n {"title": "x"}]', "Record 1.*only title"),
        ("a.txt", b'{"text": "x"},', "Line 1.*not valid JSON"),
        ("a.txt", b'# My data\n{"text": "x"}\n', "Line 1.*not valid JSON"),
        ("a.txt", b'"caf\\u00e9"\n3', "Line 2.*is not text"),
        ("a.json", b'{"train": [{"text": "x"}]}', "only train"),
        ("a.jsonl", b'{"text": "\\ud800"}', "surrogates"),
        ("a.jsonl", b'{"messages": [{"role": "narrator"}, 3]}', "no role"),
        ("a.json", b"[" * 10**5, "too deep"),
        ("a.CSV", b"id,text", "is a table"),
        ("a.jsonl", b'{"text": "x"}\n{"text": ', "Line 2"),
        ("a.jsonl", b'\n\n{"prompt": "x"}', "Line 3.*only prompt"),
    ],
)
def test_a_bad_file_is_explained(read, tmp_path, name, content, named):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(MoeEdgeError, match=named):
        read(tmp_path / name)


ASKED, SAID = "Où va la rivière ?\n\nSee the map.", tiny.TEXT
CHAT = [{"role": "user", "content": ASKED}, {"role": "assistant", "content": SAID}]
SHAPES = {
    "strings": (SAID, {"text": SAID}),
    "text": ({"id": 1, "Text": SAID}, {"text": SAID}),
    "ShareGPT": (
        {"conversations": [{"from": "human", "value": ASKED}, {"from": "GPT", "value": SAID}]},
        None,
    ),
    "Alpaca": ({"instruction": "Où va la rivière ?", "input": "See the map.", "output": SAID}, None),
    "completions": ({"prompt": ASKED, "completion": SAID, "messages": None}, None),
    "parts": ({"messages": [CHAT[0] | {"content": [{"type": "text", "text": ASKED}]}, CHAT[1]]}, None),
}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("name", ["a.json", "a.JSONL", "data.jsonl.txt", "data"])
def test_a_data_set_is_read_as_its_text(read, tmp_path, capsys, shape, name):
    record, plain = SHAPES[shape]
    (tmp_path / "plain.jsonl").write_text(f"{json.dumps(plain or {'messages': CHAT})}\n" * 2)
    saved = f"{json.dumps(record)}\n\n" * 2 if "jsonl" in name.lower() else json.dumps([record] * 2, indent=1)
    (tmp_path / name).write_bytes(("\ufeff" + saved.replace("\n", "\r\n")).encode())
    assert read(tmp_path / name).sequences == read(tmp_path / "plain.jsonl").sequences
    assert ("are not used: id" in capsys.readouterr().err) == (shape == "text")


@pytest.mark.parametrize("start", ["[Chapter 1] ", "{draft} ", '"Hello," she said. ', "[1] "])
def test_prose_that_starts_like_json_is_prose(read, tmp_path, start):
    (tmp_path / "a.txt").write_text(start + tiny.TEXT * 2, encoding="utf-8")
    assert tiny.make_tokenizer().decode(read(tmp_path / "a.txt").sequences[0]).startswith(start)


def test_eval_scores_a_data_set_s_text(command, made, tmp_path):
    (tmp_path / "a.txt").write_text(tiny.TEXT, encoding="utf-8")
    (tmp_path / "a.json").write_text(json.dumps([{"text": tiny.TEXT}]))
    assert len({command("eval", made("bundle"), "--text", name).out for name in ("a.txt", "a.json")}) == 1


def test_an_empty_folder_is_named(read, tmp_path):
    with pytest.raises(MoeEdgeError, match="holds no files"):
        read(tmp_path)


def test_the_default_set_has_every_kind_of_text(read):
    text = "".join(tiny.make_tokenizer().decode_batch(read().sequences, skip_special_tokens=False))
    assert all(mark in text for mark in ["<|turn|>assistant", "def ", "\\int", "的", "の", "ß"])


@pytest.mark.parametrize(("count", "length"), [(3, 100), (40, 512), (1000, 512), (9000, 5)])
def test_excerpts_come_from_all_over_the_text(count, length):
    chosen = corpus.excerpts([[index] * length for index in range(count)], 6000)
    assert 0.9 * min(6000, count * length) < sum(map(len, chosen)) <= 6000
    assert chosen[-1][0] >= 0.95 * (count - 1)
