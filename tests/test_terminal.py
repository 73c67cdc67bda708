"""`run` on scripted answers: redirected, piped, and in a real pseudo-terminal."""

import io
import json
import pickle
import signal
import stat
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import pexpect
import pyte
import pytest
import scripted_run
import tiny
from scripted_run import HANG

from moeedge import loading
from moeedge.chat.constraints import grammar_bytes
from moeedge.cli.input_history import MAX_FILE_BYTES, InputHistory
from moeedge.model.text import TextSettings

RUN = [sys.executable, scripted_run.__file__, "run", "model"]
THINKER = (
    "{# </think> #}{% if tools %}{{ tools | tojson }}{% endif %}{% for message in messages %}"
    "<|turn|>{{ message.role }}\n"
    "{% if message.reasoning_content %}({{ message.reasoning_content }}){% endif %}"
    "{{ message.content }}{% for call in message.tool_calls %}<tool_call>{{ call.function | tojson }}"
    "</tool_call>{% endfor %}<|done|>\n{% endfor %}<|turn|>assistant\n\n"
)
THOUGHT = "<think>\nHmm.\n</think>\n\nYes."
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Rome"]}}, "required": ["city"]}
WEATHER = {"name": "weather", "parameters": CITY | {"additionalProperties": False}}
HOSTILE = "a\x1b]0;title\x07\x1b[2J\x9b1m\rb"
ENTER, UP, TAB, CTRL_C, CTRL_D, CTRL_U = "\r", "\x1b[A", "\t", "\x03", "\x04", "\x15"
EMPTY_PROMPT = ">>> Send a message, or Ctrl-D to exit"


def call(city):
    return f'<tool_call>\n{{"name": "weather", "arguments": {{"city": "{city}"}}}}\n</tool_call>'


def prompts():
    return [json.loads(line) for line in Path("prompts").read_text().splitlines()]


def contents(path):
    return [message["content"] for message in json.loads(Path(path).read_text())]


@pytest.fixture
def script(monkeypatch, tmp_path):
    """Writes a model that gives these answers in turn, and then repeats the last one."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(loading, "load_reserving", scripted_run.load)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("TERM", "xterm")
    for name in ("XDG_STATE_HOME", "MOEEDGE_NO_HISTORY"):
        monkeypatch.delenv(name, raising=False)
    Path("tools.json").write_text(json.dumps([WEATHER]))

    def write(*answers, template=THINKER, sampling=()):
        tokenizer = tiny.make_tokenizer()
        tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>", HANG])
        text = TextSettings(template, {}, (tokenizer.token_to_id("<|done|>"),), dict(sampling))
        spec = tiny.spec_with_vocab(tokenizer.get_vocab_size())
        Path("model").write_bytes(pickle.dumps((spec, tokenizer, text, answers)))

    return write


@pytest.fixture
def piped(command, monkeypatch):
    def run(lines, *words, status=0):
        monkeypatch.setattr(sys, "stdin", io.StringIO("".join(f"{line}\n" for line in lines)))
        return command("run", "model", *words, status=status)

    return run


class Terminal:
    """A program in a pseudo-terminal, and the screen that it draws."""

    def __init__(self, *words):
        self.child = pexpect.spawn(words[0], list(words[1:]), dimensions=(200, 160), encoding="utf-8")
        self.child.delaybeforesend = None
        self.raw = ""
        self.screen = pyte.Screen(160, 200)
        self.screen.write_process_input = self.child.send
        self._stream = pyte.Stream(self.screen)

    def line(self, row):
        return "".join(self.screen.buffer[row][x].data for x in range(self.screen.columns)).rstrip()

    @property
    def text(self):
        return "\n".join(map(self.line, range(self.screen.cursor.y + 1)))

    def wait(self, ready):
        while not ready():
            try:
                self._read()
            except (pexpect.TIMEOUT, pexpect.EOF):
                pytest.fail(f"The screen never got there:\n{self.text}")

    def wait_for_line(self, line, below=-1):
        self.wait(lambda: self.screen.cursor.y > below and self.line(self.screen.cursor.y) == line)

    def type(self, keys, line):
        self.child.send(keys)
        self.wait_for_line(line)

    def enter(self, keys, prompt=EMPTY_PROMPT):
        """Types the keys and Enter, and returns what is shown up to the next prompt."""
        row = self.screen.cursor.y
        self.child.send(keys + ENTER)
        self.wait_for_line(prompt, below=row)
        return "\n".join(self.text.splitlines()[row + 1 : -1])

    def end(self, keys=CTRL_D):
        self.child.send(keys)
        with pytest.raises(pexpect.EOF):
            while True:
                self._read()
        assert "Traceback" not in self.raw
        return self.child.wait()

    def _read(self):
        chunk = self.child.read_nonblocking(1 << 16, timeout=120)
        self.raw += chunk
        self._stream.feed(chunk)


@pytest.fixture
def chat():
    opened = []

    def start(*words, program=RUN):
        opened.append(Terminal(*program, *words))
        opened[-1].wait_for_line(EMPTY_PROMPT)
        return opened[-1]

    yield start
    for terminal in opened:
        terminal.child.close(force=True)


def test_an_option_overrides_only_its_own_default(script, command):
    script("Yes.", sampling={"temperature": 50, "top_k": 1, "top_p": 0.95})
    usual = command("run", "model", "-p", "Hi")
    assert usual.out == "Yes.\n" and "model: temperature 50, top_k 1, top_p 0.95.\n" in usual.err
    wild = command("run", "model", "-p", "Hi", "--top-k", 0, "--max-tokens", 9, "--seed", 1)
    assert wild.out != usual.out and "model: temperature 50, top_p 0.95.\n" in wild.err
    assert command("run", "model", "-p", "Hi", "--top-k", 0, "--temperature", 0).out == usual.out
    script("Yes.")
    assert "Sampling" not in command("run", "model", "-p", "Hi").err


def test_redirected_output_has_exactly_the_answer(script, command):
    script(THOUGHT + HOSTILE)
    plain = command("run", "model", "-p", "Hi")
    assert plain.out == f"Yes.{HOSTILE}\n" and "Hmm." in plain.err and "\x1b" not in plain.err
    result = json.loads(command("run", "model", "-p", "Hi", "--json").out)
    assert (result["text"], result["reasoning"], result["tool_calls"]) == (f"Yes.{HOSTILE}", "Hmm.", [])


def test_only_a_reasoning_model_has_the_whole_context(script, command):
    script(f"<think>\n{'#' * 1100}\n</think>\n\nYes.")
    assert command("run", "model", "-p", "Hi").out == "Yes.\n"
    assert "still thinking" in command("run", "model", "-p", "Hi", "--max-tokens", 9).err
    for option, value, tokens in [("--reasoning-budget", 5, 5), ("--reasoning-effort", "minimal", 256)]:
        result = json.loads(command("run", "model", "-p", "Hi", option, value, "--json").out)
        assert tokens - 3 <= len(result["reasoning"]) <= tokens
    command("run", "model", "-p", "Hi", "--no-think", "--max-tokens", 1)
    assert prompts()[-1].endswith("</think>\n\n")
    script("#" * 1100, template=tiny.TEMPLATE)
    said = command("run", "model", "-p", "Hi", "--think").err
    assert "no reasoning mode" in said and "after 1,024 tokens" in said


@pytest.mark.parametrize(
    ("stored", "encoding"),
    [
        ([{"type": "function", "function": WEATHER}], "utf-8-sig"),
        ({"tools": [{"name": "weather", "input_schema": WEATHER["parameters"]}]}, "utf-16"),
        ({"name": "weather", "inputSchema": WEATHER["parameters"]}, "utf-8"),
    ],
)
def test_a_call_is_printed_as_json(script, command, stored, encoding):
    script(call("Oslo"))
    Path("tools.json").write_text(json.dumps(stored, indent=2), encoding, newline="\r\n")
    words = "run", "model", "-p", "Hi", "--tools", "tools.json"
    for printed in (
        json.loads(command(*words).out),
        *json.loads(command(*words, "--json").out)["tool_calls"],
    ):
        assert (printed["name"], printed["arguments"]) == ("weather", {"city": "Oslo"})
    assert '"parameters": {"type": "object", "properties": {"city"' in prompts()[0]


@pytest.mark.parametrize("wrapped", [False, True])
def test_an_answer_follows_a_schema_file(script, command, wrapped):
    script("No JSON here")
    schema = {"enum": ["é"]}
    stored = {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}} if wrapped else schema
    Path("schema.json").write_text(json.dumps(stored, ensure_ascii=False), "utf-8-sig")
    for raw in ([], ["--raw"]):
        assert json.loads(command("run", "model", "-p", "Hi", "--schema", "schema.json", *raw).out) == "é"


def test_only_a_schema_or_tools_reserve_memory_for_grammars(script, command, monkeypatch):
    script("1")
    Path("schema.json").write_text("{}")
    reserved = []

    def load(reserve, *rest, **keywords):
        reserved.append(reserve(1000))
        return scripted_run.load(reserve, *rest, **keywords)

    monkeypatch.setattr(loading, "load_reserving", load)
    for words in ([], ["--schema", "schema.json"], ["--tools", "tools.json"]):
        command("run", "model", "-p", "Hi", "--memory", "1GiB", "--max-tokens", 1, *words)
    assert reserved == [0, grammar_bytes(1000), grammar_bytes(1000)]


@pytest.mark.parametrize(
    ("words", "stored", "status", "named"),
    [
        ("--schema nowhere", b"", 1, "Cannot read nowhere"),
        ("--schema given", b"{,}", 1, "given is not valid JSON"),
        ("--schema given", b'"\xe9"', 1, "not UTF-8"),
        ("--schema given", b"[]", 1, "not a JSON schema"),
        ("--tools given", b"[" * 100_000, 1, "given is not valid JSON"),
        ("--tools given", b"[]", 1, "has no tools"),
        ("--tools given", b"[7]", 1, "given has a tool that cannot be used"),
        ("--tools tools.json --tool-choice wether", b"", 1, "required, weather"),
        ("--tool-choice required", b"", 2, "needs --tools"),
        ("--no-think --reasoning-effort high", b"", 2, "--reasoning-effort cannot be used together with"),
        ("--reasoning-budget -1", b"", 1, "0 or more"),
        ("--raw --think", b"", 1, "leave out"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_option_is_refused_before_the_model_loads(script, command, words, stored, status, named):
    Path("given").write_bytes(stored)
    assert named in command("run", "model", "-p", "Hi", *words.split(), status=status).err


def test_a_piped_chat_takes_results_and_only_two_commands(script, piped):
    script(call("Oslo"), "Cold.")
    lines = piped(["Oslo?", "/save x"], "--tools", "tools.json", "--tool-choice", "required").out.splitlines()
    assert json.loads(lines[0])["name"] == "weather" and lines[1:] == ["Cold."]
    assert "<|turn|>tool\n/save x<|done|>" in prompts()[1] and not Path("x").exists()


@pytest.mark.parametrize("system", ["Be brief.", "#" * 500])
def test_a_full_context_drops_many_old_turns_at_once(script, piped, system):
    script("Yes.")
    done = piped([f"Q{n}?" for n in range(60)], "--context", len(system) + 400, "--system", system)
    seen = prompts()
    recomputed = sum(not later.startswith(earlier) for earlier, later in pairwise(seen))
    assert done.out == "Yes.\n" * 60 and 0 < recomputed == done.err.count("oldest turns.") <= 15
    assert all(x.startswith(f"<|turn|>system\n{system}<|done|>\n<|turn|>user\nQ") for x in seen)
    assert "Q0?" not in seen[-1] and "Q58?" in seen[-1]


def test_the_previous_turn_stays_as_long_as_it_fits(script, piped):
    script("Yes.", "#" * 150, "Yes.")
    done = piped(["One", "Two", "Shorter?", "@" * 100], "--context", 250)
    assert "One" not in prompts()[2] and "Two" in prompts()[2]
    assert "Two" not in prompts()[3] and "Shorter?" in prompts()[3] and done.err.count("Dropped") == 2


def test_an_answer_that_reaches_the_context_s_end_goes_on(script, piped):
    script("#" * 100, "@" * 150, "!", "Yes.")
    done = piped(["One", "Two", "Three"], "--context", 250)
    cut = done.out.splitlines()[1]
    assert cut == "@" * (len(cut) - 1) + "!" and "Dropped the oldest turn" in done.err
    assert prompts()[2] == f"<|turn|>user\nTwo<|done|>\n<|turn|>assistant\n<think>\n\n</think>\n\n{cut[:-1]}"
    assert f"assistant\n{cut}<|done|>" in prompts()[3] and "Stopped" not in done.err


def test_reasoning_that_reaches_the_context_s_end_starts_again(script, piped):
    script("#" * 100, f"<think>\n{'@' * 150}\n</think>\n\nYes.")
    done = piped(["One", "Two"], "--context", 250, "--json")
    result = json.loads(done.out.splitlines()[1])
    assert (result["reasoning"], result["text"]) == ("@" * 150, "Yes.") and "starts again" in done.err


def test_only_a_terminal_chat_imports_the_line_editor(script):
    script("Yes.")
    done = subprocess.run(
        [RUN[0], "-X", "importtime", *RUN[1:]], input="Hi\n", capture_output=True, text=True
    )
    assert (
        done.stdout == "Yes.\n" and "moeedge.cli.chat" in done.stderr and "prompt_toolkit" not in done.stderr
    )


def test_messages_of_several_lines(script, chat):
    script("Yes.")
    terminal = chat()
    terminal.type("\x1b[200~  if a:\r\n\r\n/clear\r\n\x1b[201~", "...")
    terminal.enter("")
    terminal.enter("unmarked\rpaste")
    terminal.type("one\x1b\r", "...")
    terminal.enter("two")
    terminal.enter('"""/tmp', prompt="...")
    terminal.enter('is full"""')
    terminal.enter("/etc/hosts is what?")
    assert "no command /sav. Did you mean /save?" in terminal.enter("/sav it")
    terminal.enter("/save chat.json")
    sent = ["  if a:\n\n/clear", "unmarked\npaste", "one\ntwo", "/tmp\nis full", "/etc/hosts is what?"]
    assert contents("chat.json")[::2] == sent and len(prompts()) == 5
    assert terminal.end("/exit" + ENTER) == 0


def test_reasoning_is_dim_and_the_model_cannot_control_the_terminal(script, chat):
    script(f"<think>\n{HOSTILE}\n</think>\n\n{HOSTILE}")
    terminal = chat()
    shown = terminal.enter("Hi")
    escaped = r"a\u001b]0;title\u0007\u001b[2J\u009b1mb"
    assert shown.startswith(f"Thinking...\n{escaped}\n...done thinking.\n\n{escaped}\n")
    before, _, after = terminal.raw.partition("done thinking.")
    assert "\x1b[2ma" in before and "\x1b[2m" not in after and not terminal.screen.title
    assert "Thinking is off" in terminal.enter("/think off")
    terminal.enter("Hi")
    assert f"({HOSTILE})" in prompts()[1] and prompts()[1].endswith("</think>\n\n")
    assert "on, off, or an effort" in terminal.enter("/think hard")
    assert "with low effort" in terminal.enter("/think low")
    assert "Thinking..." in terminal.enter("Hi")


def test_ctrl_c_loses_nothing_and_sigterm_still_ends_the_chat(script, chat):
    script(f"Half{HANG}", HANG, "Yes.", f"Last{HANG}")
    terminal = chat()
    terminal.type("draft", ">>> draft")
    terminal.type(CTRL_C, EMPTY_PROMPT)
    terminal.type(CTRL_C + "x", ">>> x")
    terminal.type(CTRL_U + UP, ">>> draft")
    terminal.type(ENTER, "Half")
    terminal.type(CTRL_C, EMPTY_PROMPT)
    terminal.type("Two" + ENTER, "")
    while len(prompts()) < 2:  # The model shows nothing while it reads a prompt.
        assert terminal.child.expect([pexpect.TIMEOUT, pexpect.EOF], timeout=0.01) == 0
    terminal.type(CTRL_C, EMPTY_PROMPT)
    assert terminal.enter("Three").startswith("Yes.")
    assert "user\ndraft<|done|>\n<|turn|>assistant\nHalf<|done|>" in prompts()[2]
    terminal.enter("/save chat.json")
    assert contents("chat.json") == ["draft", "Half", "Two", "", "Three", "Yes."]
    terminal.type("Four" + ENTER, "Last")
    terminal.child.kill(signal.SIGTERM)
    assert terminal.end("") == 130


def test_the_user_gives_each_tool_s_result(script, chat):
    script(call("Oslo") + "\n" + call("Rome"), "Rome.")
    terminal = chat("--tools", "tools.json")
    asking = "weather returns> Type the tool's result"
    assert '"arguments": {"city": "Rome"}' in terminal.enter("Warmer?", asking)
    terminal.enter("3", asking)
    terminal.enter("/save chat.json", asking)
    terminal.enter("/clear")
    terminal.enter("/load chat.json", asking)
    assert terminal.enter("21").startswith("Rome.")
    terminal.enter("/save chat.json")
    _, calling, *results, _ = json.loads(Path("chat.json").read_text())
    expected = [(each["id"], text) for each, text in zip(calling["tool_calls"], ["3", "21"], strict=True)]
    assert [(each["tool_call_id"], each["content"]) for each in results] == expected


def test_commands_and_bad_files_lose_nothing(script, chat):
    script("Yes.", template=tiny.TEMPLATE)
    terminal = chat("--system", "Be brief.", "--context", "300")
    assert all(f"/{name} " in terminal.enter("/help") for name in ("system", "load"))
    assert terminal.enter("/system") == "Be brief." and "no reasoning mode" in terminal.enter("/think")
    terminal.enter("One")
    terminal.enter("/system Be kind.")
    assert "does not fit" in terminal.enter("#" * 300)
    bad = {
        "cut": '[{"role": "us',
        "numbers": "[1]",
        "other": '{"a": 1}',
        "role": '[{"role": "a b", "content": ""}]',
    }
    for name, text in bad.items():
        Path(name).write_text(text)
    for name in (*bad, "nowhere", "."):
        assert name in terminal.enter(f"/load {name}") and "Loaded" not in terminal.text
    assert "Cannot write" in terminal.enter("/save nowhere/x") and "needs a file" in terminal.enter("/save")
    assert "Type it alone" in terminal.enter("/clear the table")

    terminal.enter("/save other", "other exists. Replace it? [y/N]")
    assert terminal.enter("") == "Nothing was saved." and Path("other").read_text() == bad["other"]
    terminal.enter("/save other", "other exists. Replace it? [y/N]")
    terminal.enter("y")
    assert contents("other") == ["Be kind.", "One", "Yes."]
    terminal.enter("/clear")
    terminal.enter("Two")
    assert "Be kind." in prompts()[1] and "One" not in prompts()[1]
    terminal.enter("/save other", "other exists. Replace it? [y/N]")
    terminal.type(CTRL_C, EMPTY_PROMPT)

    Path("other").write_text(f'{{"messages": {Path("other").read_text()}}}', "utf-8-sig")
    terminal.type("/lo" + TAB, ">>> /load")
    terminal.type(" ot" + TAB, ">>> /load other")
    assert "Loaded 3 messages" in terminal.enter("")
    terminal.enter("/system -")
    terminal.enter("Three")
    assert prompts()[2].startswith("<|turn|>user\nOne<|done|>") and terminal.end() == 0


def test_history_is_private_and_can_be_turned_off(script, chat, monkeypatch):
    script("Yes.")
    first = chat()
    first.enter("one\x1b\rtwo")
    [path] = Path("home").rglob("history.jsonl")
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    stored = path.read_bytes()
    chat().type(UP, "... two")
    by_option = chat("--no-history")
    monkeypatch.setenv("MOEEDGE_NO_HISTORY", "1")
    for terminal in (by_option, chat()):
        terminal.type(UP + "secret", ">>> secret")
        terminal.enter("")
    assert path.read_bytes() == stored


def test_history_is_bounded_and_survives_damage(tmp_path, capsys):
    path = tmp_path / "history"
    path.write_bytes(b'"old"\n\xff{\n7\n')
    history = InputHistory(path)
    assert history.read() == ["old"]
    entries = [f"{n}{'x' * 50_000}" for n in range(50)]
    for entry in [*entries, "x" * MAX_FILE_BYTES]:
        history.add(entry)
        assert path.stat().st_size <= MAX_FILE_BYTES and stat.S_IMODE(path.stat().st_mode) == 0o600
    kept = history.read()
    assert len(kept) >= 10 and kept == entries[-len(kept) :]
    unwritable = InputHistory(path / "below")
    for entry in "ab":
        unwritable.add(entry)
    assert capsys.readouterr().err.count("Cannot write") == 1


def test_a_chat_s_redirected_output_has_only_the_answers(script, chat):
    script(THOUGHT + HOSTILE)
    terminal = chat(program=["sh", "-c", 'exec "$@" > out', "sh", *RUN])
    assert "Hmm." in terminal.enter("Hi") and terminal.end() == 0
    assert Path("out").read_bytes() == f"Yes.{HOSTILE}\n".encode()
