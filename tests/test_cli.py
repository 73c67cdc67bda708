"""The commands and the samples, as a user runs them."""

import io
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
import torch

import moeedge

ON_PATH = os.environ | {"PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])}


def test_quantize_build_and_run(command, made):
    quantised = command("quantize", made("checkpoint"), "--per-expert-awq", "--json")
    assert json.loads(quantised.out)["calibration_tokens"] > 15_000 and "Quantising" in quantised.err
    assert "granitemoe-int4-cpu" in command("build", "granitemoe-int4", "--target", "cpu").out
    words = "run", "granitemoe-int4-cpu", "-p", "Why?", "--max-tokens", 9, "--ignore-eos", "--threads", 2
    plain, result = command(*words), json.loads(command(*words, "--json").out)
    assert plain.out == result["text"] + "\n" and len(result["token_ids"]) == 9
    assert all(part in plain.err.splitlines()[-1] for part in (result["backend"], "tokens/s", "GB/s"))


def test_chat_keeps_its_history_until_it_is_cleared(command, made, monkeypatch):
    monkeypatch.setattr(
        sys, "stdin", io.StringIO("\ufeffHello\r\n\r\nAnd then?\n/CLEAR\nHello\n/exit\nNever read\n")
    )
    first, second, third = map(
        json.loads, command("run", made("bundle"), "--max-tokens", 4, "--json").out.splitlines()
    )
    assert second["cached_tokens"] >= first["prefill_tokens"]
    assert third["token_ids"] == first["token_ids"] and third["prefill_tokens"] == 1


def test_run_says_when_the_context_is_full(command, made):
    assert (
        "context of 12 tokens is full"
        in command("run", made("bundle"), "--raw", "-p", "The", "--context", 12, "--ignore-eos").err
    )


@pytest.mark.parametrize("family", ["granitemoe", "llama"])
def test_eval_agrees_with_a_score_made_by_hand(command, made, tmp_path, family):
    text = tiny.TEXT * 14
    (tmp_path / "text.txt").write_bytes(b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode())
    result = json.loads(
        command("eval", made("quantised", family), "--text", "text.txt", "--windows", 2, "--json").out
    )

    windows = torch.tensor(tiny.make_tokenizer().encode(text).ids[:1024]).view(2, 512)
    model = moeedge.load(made("bundle", family))
    truth = tiny.make_model(family)(windows).logits[:, 256:511].flatten(0, 1)
    guess = torch.cat([torch.tensor(model.logits(window.tolist()))[256:511] for window in windows])
    following = windows[:, 257:].flatten()
    assert result["scored_tokens"] == 510 and result["backend"].startswith("cpu")
    assert result["kl"] == pytest.approx(float(tiny.divergence(truth, guess).mean()), rel=1e-3)
    assert result["top1_agreement"] == pytest.approx(
        float((truth.argmax(1) == guess.argmax(1)).float().mean()), abs=0.003
    )
    for name, logits in [("perplexity", guess), ("original_perplexity", truth)]:
        assert result[name] == pytest.approx(
            float(torch.nn.functional.cross_entropy(logits, following).exp()), rel=1e-3
        )
    assert result["routing_agreement"] is None if family == "llama" else 0.8 < result["routing_agreement"] < 1


def test_eval_against_the_quantised_model_leaves_only_the_back_end_s_error(
    command, made, calibration, float_inputs
):
    words = "eval", made("fp32", "llama"), "--text", calibration, "--json"
    whole, alone = (
        json.loads(command(*words, *more).out) for more in ([], ["--original", made("quantised", "llama")])
    )
    assert 1000 * abs(alone["kl"]) < whole["kl"] and alone["backend"].startswith("onnxruntime")


@pytest.mark.parametrize(
    ("words", "named"),
    [
        ("run nowhere -p Hi", "nowhere does not exist"),
        ("run . -p Hi", "config.json"),
        ("run {bundle} -p Hi --threads 0", "threads"),
        ("run {bundle} -p Hi --context 9999", "700"),
        ("run {bundle} -p Hi --top-p 7", "top_p"),
        ("run {bundle} -p Hi --backend reference", "is a bundle"),
        ("run {bundle} --raw", "Give -p"),
        ("build {bundle}", "is a bundle"),
        ("quantize {quantised}", "already quantised"),
        ("quantize {checkpoint} --rtn --calibration x", "does not calibrate"),
        ("quantize {checkpoint} --calibration x", "Cannot read x"),
        ("quantize {checkpoint} --rtn -o {checkpoint}/config.json/x", "config.json"),
        ("eval {bundle} --text x", "Cannot read x"),
        ("eval {bundle} --text {text} --original {other}", "not the model"),
    ],
)
def test_mistakes_get_a_message(command, made, calibration, words, named):
    folders = {stage: made(stage) for stage in ("checkpoint", "quantised", "bundle")} | {
        "other": made("checkpoint", "llama"),
        "text": calibration,
    }
    result = command(*(word.format(**folders) for word in words.split()), status=1)
    assert named in result.err and not result.out


def test_the_shell_completes_commands_and_choices():
    script = subprocess.check_output([sys.executable, "-m", "moeedge", "--completion", "bash"], text=True)
    for words, expected in [("moeedge se", "serve"), ("moeedge run --backend cu", "cuda")]:
        ask = f"COMP_WORDS=({words}); COMP_CWORD={words.count(' ')}; _moeedge_completion moeedge"
        ask += "; echo $COMPREPLY"
        answer = subprocess.check_output(["bash"], input=f"{script}\n{ask}", text=True, env=ON_PATH)
        assert answer.strip() == expected


def test_output_is_utf_8_whatever_the_locale(made, tmp_path):
    words = [sys.executable, "-m", "moeedge", "report", made("bundle"), "-o", tmp_path / "河.html"]
    assert "河".encode() in subprocess.check_output(words, env=os.environ | {"PYTHONIOENCODING": "cp1252"})


def test_running_needs_neither_torch_nor_transformers(made):
    def without_torch(*words):
        script = "import sys; sys.modules.update(torch=None, transformers=None);"
        script += "from moeedge.cli.main import main; sys.exit(main())"
        return subprocess.run(
            [sys.executable, "-c", script, *map(str, words)], capture_output=True, text=True
        )

    assert without_torch("run", made("quantised"), "-p", "Hi", "--max-tokens", 3).returncode == 0
    assert "pip install" in without_torch("quantize", made("checkpoint")).stderr


@pytest.mark.parametrize(
    "saved", [b"Motor 7 is hot.\nMotor 8 is not.\n", b"\xef\xbb\xbfMotor 7 is hot.\r\nMotor 8 is not.\r\n"]
)
def test_piped_text_goes_before_the_prompt(made, command, monkeypatch, saved):
    def answer(prompt):
        result = json.loads(command("run", made("bundle"), "-p", prompt, "--max-tokens", 9, "--json").out)
        return result["prefill_tokens"], result["token_ids"]

    expected = answer("Motor 7 is hot.\nMotor 8 is not.\n\nWhich?")
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(saved), "ascii"))
    assert answer("Which?") == expected
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"\xff")))
    assert "not UTF-8" in command("run", made("bundle"), "-p", "Which?", status=1).err


def test_plan_gives_no_more_memory_than_the_device_has(made, command):
    done = command("plan", made("bundle"), "--target", "orin-nano", "--memory", "30GiB", "--json")
    assert (
        json.loads(done.out)["targets"][0]["available_bytes"] == int(5.2 * 2**30) and "--memory" in done.err
    )
