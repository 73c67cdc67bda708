"""The commands, as a user runs them."""

import fcntl
import io
import json
import os
import struct
import subprocess
import sys
import termios
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

import pytest
import tiny
import torch
from tqdm import tqdm

import moeedge
from moeedge.cli.main import cli
from moeedge.cli.output import format_table

MOEEDGE = [sys.executable, "-m", "moeedge"]
ON_PATH = os.environ | {"PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])}


def test_quantize_build_and_run(command, made):
    quantised = command("quantize", made("checkpoint"), "--per-expert-awq", "--json")
    assert json.loads(quantised.out)["calibration_tokens"] > 15_000 and "Quantising" in quantised.err
    assert "granitemoe-int4-cpu" in command("build", "granitemoe-int4", "--target", "cpu").out
    words = "run", "granitemoe-int4-cpu", "-p", "Why?", "--max-tokens", 9, "--ignore-eos", "--threads", 2
    plain = command(*words)
    result = json.loads(command(*words, "--json").out)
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


def test_sampling_defaults_can_be_added_to_a_stored_model(command, copied):
    manifest = copied("bundle") / "moeedge.json"
    text = json.loads(manifest.read_text())["text"]
    words = "run", manifest.parent, "-p", "Hi", "--max-tokens", 2
    tiny.edit_json(manifest, text=text | {"sampling": {"temperature": 0.6, "top_k": 20}}, checksum=None)
    assert "Sampling defaults from the model: temperature 0.6, top_k 20." in command(*words).err
    for sampling, named in [({"top_p": 2}, "top_p cannot be 2"), ({"heat": 1}, "'heat' is not one of")]:
        tiny.edit_json(manifest, text=text | {"sampling": sampling})
        assert named in command(*words, status=1).err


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
        ("run {bundle} --raw", "Give -p"),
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


@pytest.mark.parametrize(
    ("words", "named"),
    [
        ("", "Usage"),
        ("walk", "walk"),
        ("run", "MODEL"),
        ("run m --top-k many", "--top-k"),
        ("run m --memory 4", "such as 822MB"),
        ("run m --backend metal", "cpu"),
        ("eval m", "--text"),
        ("quantize m --bits five", "--bits"),
        ("quantize m --rtn --shared-awq", "--shared-awq cannot be used together with --rtn"),
        ("bench m --baseline b --no-baseline", "--baseline cannot be used together with --no-baseline"),
        ("bench m --depths", "--depths"),
    ],
)
def test_wrong_usage_has_status_2(command, words, named):
    result = command(*words.split(), status=2)
    assert named in result.err and not result.out


def test_every_command_has_help_and_json(command):
    listed = command("-h").out
    assert command("--version").out == f"moeedge {version('moeedge')}\n"
    for name in cli.commands:
        assert f"\n  {name} " in listed
        assert "--json" in command(name, "-h").out


def test_help_imports_nothing_slow():
    script = "import sys; sys.modules.update(numpy=None, msgspec=None, tqdm=None);"
    script += "from moeedge.cli.main import main; sys.exit(main(['--help']))"
    assert b"quantize" in subprocess.check_output([sys.executable, "-c", script])


@pytest.mark.parametrize(
    "words",
    [
        "m --calibration a b",
        "m --calibration a --bits 4 --calibration b",
        "--calibration a b m",
        "--calibration a b -- m",
        "--calibration=a --calibration=b m",
        "--calibration a b --json m",
    ],
)
def test_an_option_takes_several_values(command, monkeypatch, words):
    calls = []
    monkeypatch.setattr(moeedge, "quantize", lambda model, out, **options: calls.append((model, options)))
    command("quantize", *words.split())
    [(model, options)] = calls
    assert model == "m" and options["calibration"] == ("a", "b")


def test_a_table_lines_up_its_columns():
    rows = [("Name", "MB", "Note"), ("a", "1,000", "long and free"), (), ("A heading that is wide",)]
    assert format_table(rows, align_right={1}).splitlines() == [
        "Name      MB   Note",
        "a      1,000   long and free",
        "",
        "A heading that is wide",
    ]


def test_bash_completes_commands_and_choices(command):
    script = command("--completion", "bash").out
    for words, expected in [("moeedge se", "serve"), ("moeedge run --backend cu", "cuda")]:
        ask = f"COMP_WORDS=({words}); COMP_CWORD={words.count(' ')}; _moeedge_completion moeedge"
        ask += "; echo $COMPREPLY"
        answer = subprocess.check_output(["bash"], input=f"{script}\n{ask}", text=True, env=ON_PATH)
        assert answer.strip() == expected


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("moeedge se", ["serve"]),
        ("moeedge export m --precision ", ["fp16", "fp32"]),
        ("moeedge run ./gr", ["./granite/"]),
        ("moeedge quantize m --calibration a gr", ["granite/"]),
    ],
)
def test_tcsh_gets_commands_choices_and_paths(command, monkeypatch, tmp_path, line, expected):
    (tmp_path / "granite").mkdir()
    assert "_MOEEDGE_COMPLETE=tcsh_complete" in command("--completion", "tcsh").out
    monkeypatch.setenv("_MOEEDGE_COMPLETE", "tcsh_complete")
    monkeypatch.setenv("COMMAND_LINE", line)
    assert command().out.split() == expected


def test_redirected_progress_is_plain_lines(made, tmp_path):
    words = [*MOEEDGE, "export", made("quantised"), "-o", tmp_path / "out"]
    done = subprocess.run(words, capture_output=True, check=True)
    assert done.stderr == b"Exporting.\n" and b"\r" not in done.stdout


def test_a_download_draws_no_bar_in_redirected_output(command, made, monkeypatch):
    def download(name, tqdm_class=None, **_):
        list((tqdm_class or tqdm)(range(3), desc="Fetching 3 files"))
        return checkpoint

    checkpoint = made("checkpoint")
    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    assert not command("plan", "owner/model", "--target", "cpu").err


def on_a_terminal(*words):
    """Runs a program with a pseudo-terminal as its stdout and stderr, and returns what it shows."""
    reader, terminal = os.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))  # A bar needs a width.
    shown = b""
    with subprocess.Popen(words, stdout=terminal, stderr=terminal) as process:
        os.close(terminal)
        with suppress(OSError), io.FileIO(reader) as screen:  # Linux signals the end with an error.
            while chunk := screen.read(4096):
                shown += chunk
    assert process.returncode == 0, shown
    return shown.decode()


def test_a_terminal_gets_a_bar(made, tmp_path):
    shown = on_a_terminal(*MOEEDGE, "export", made("quantised"), "-o", tmp_path / "out")
    assert "\rExporting: 100%|" in shown and "Exporting." not in shown


def test_python_prints_only_warnings_even_on_a_terminal(made, tmp_path):
    script = (
        "import sys, moeedge; bundle = moeedge.build(*sys.argv[1:]);"
        "list(moeedge.load(sys.argv[1]).generate('The', 2));"
        "moeedge.plan(bundle, target='orin-nano', memory='30GiB')"
    )
    [line] = on_a_terminal(sys.executable, "-c", script, made("quantised"), tmp_path / "out").splitlines()
    assert line.startswith("--memory is more than")


def test_a_benchmark_s_child_process_shows_its_messages(made, tmp_path):
    words = [*MOEEDGE, "bench", made("bundle"), "--rounds", "1", "--tokens", "2", "--depths", "0"]
    done = subprocess.run(
        [*words, "--memory", "1GiB"], capture_output=True, text=True, check=True, cwd=tmp_path
    )
    assert "Round 1 of 1" in done.stderr and "Within " in done.stderr


@pytest.mark.parametrize(
    ("stream", "words", "status"),
    [
        ("stdout", "--help", 141),
        ("stdout", "run {bundle} -p Hi --max-tokens 3", 141),
        ("stderr", "export {quantised}", 141),
        ("stderr", "run nowhere -p Hi", 1),
    ],
)
def test_a_closed_pipe_ends_a_command_quietly(made, tmp_path, stream, words, status):
    words = [word.format(bundle=made("bundle"), quantised=made("quantised")) for word in words.split()]
    reader, writer = os.pipe()
    os.close(reader)
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    buffered = os.environ | {"PYTHONUNBUFFERED": ""}
    done = subprocess.run([*MOEEDGE, *words], cwd=tmp_path, env=buffered, **streams | {stream: writer})
    os.close(writer)
    assert done.returncode == status and not done.stdout and not done.stderr
    assert not list(tmp_path.iterdir())


def test_output_is_utf_8_whatever_the_locale(made, tmp_path):
    words = [*MOEEDGE, "report", made("bundle"), "-o", tmp_path / "河.html"]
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
