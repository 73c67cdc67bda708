"""Each official SDK through a streamed tool loop, on scripted answers and on real weights."""

# ruff: noqa: F811

import os
import subprocess
import sys
from pathlib import Path

import pytest
from api_clients import EVERYTHING, LOOPS, last_prompt, say_next, thinker
from serving import CALLERS, TOOL, parrot, serve  # noqa: F401

import moeedge

SAMPLE = Path(__file__).parents[1] / "samples" / "tool_loop.py"
WEATHER = {
    "name": "get_weather",
    "description": "Gives the current weather in a city.",
    "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
}


@pytest.mark.parametrize("name", ["granite", "qwen3"])
def test_every_sdk_finishes_a_loop_with_the_same_prompt(serve, name):
    template, script, tokens = CALLERS[name]
    script = script if name == "granite" else EVERYTHING.partition("</think>\n\n")[2]
    model = parrot(template, script, **tokens) if name == "granite" else thinker(script)
    client, calls, prompts = serve(model), [], set()

    def measure(**arguments):
        calls.append(arguments)
        say_next(model, "It is deep.")
        return "Seven fathoms."

    for loop in LOOPS:
        say_next(model, script)
        assert loop(client, "How deep?", TOOL["function"], measure) == "It is deep."
        prompts.add(last_prompt(model).replace("<think>\n\n</think>\n\n", ""))
    assert calls == [{"wet": True, "depth": 7}] * 6
    [prompt] = prompts
    assert prompt.count("Seven fathoms.") == prompt.count('"depth": 7') == 2


def test_the_sample_runs(serve):
    call = '<tool_call>{"name": "get_weather", "arguments": {"city": "Oslo"}}</tool_call>'
    model = thinker(call)
    forward = model.scheduler.backend._forward_one

    def answer_once_told(segment, *rest):
        if "degrees" in model.tokenizer.decode(list(segment.tokens)):
            model.scheduler.backend.script = model.tokenizer.encode("It is cold.<|done|>").ids
        return forward(segment, *rest)

    model.scheduler.backend._forward_one = answer_once_told
    printed = subprocess.check_output([sys.executable, SAMPLE, str(serve(model).base_url)], text=True)
    assert "Oslo" in printed and printed.endswith("It is cold.\n")


@pytest.fixture(scope="module")
def granite_bundle(request):
    """MOEEDGE_TEST_GRANITE_CPU may name a bundle that is already built."""
    return os.environ.get("MOEEDGE_TEST_GRANITE_CPU") or request.getfixturevalue("on_cpu").path


@pytest.mark.real
@pytest.mark.parametrize("loop", LOOPS)
def test_granite_chooses_to_call_and_uses_the_result(serve, granite_bundle, loop):
    cities = []

    def get_weather(city):
        cities.append(city)
        return '{"celsius": -17, "sky": "snow"}'

    client = serve(moeedge.load(granite_bundle, context=2048, sequences=1))
    text = loop(client, "What is the weather in Oslo?", WEATHER, get_weather)
    print(text)
    assert cities == ["Oslo"] and "17" in text and "snow" in text
