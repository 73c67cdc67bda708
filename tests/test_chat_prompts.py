"""Prompts are transformers' own, and any history that a client may resend makes one."""

import functools
import random
from typing import Annotated, Literal

import msgspec
import pydantic
import pytest
import transformers
from chat_formats import CALL, FORMATS, QUESTION, THOUGHT, TOOLS, Voice, tool, turns, voices

from moeedge import MoeEdgeError
from moeedge.chat.tools import read_tools

SYSTEM = {"role": "system", "content": "Be brief."}
RESULT = {"role": "tool", "tool_call_id": "a1B2c3D4e", "content": "7 m"}


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **more):
    return {"role": "assistant", "content": text, **more}


def call(arguments, id="a1B2c3D4e", name="measure"):
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


@functools.lru_cache(1)
def reference(voice):
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=voice.tokenizer, chat_template=voice.text.chat_template, **voice.text.template_tokens
    )


def expected(voice, messages, **options):
    options = {"add_generation_prompt": "continue_final_message" not in options} | options
    return reference(voice).apply_chat_template(messages, **options)["input_ids"]


@voices()
def test_prompts_are_transformers_own(voice):
    template = voice.text.chat_template
    chat = [SYSTEM, user("Hi 🌊"), assistant("Hello."), *QUESTION]
    assert voice.prompt(QUESTION) == expected(voice, QUESTION)
    assert voice.prompt(chat) == expected(voice, chat)
    assert voice.prompt(chat, tools=TOOLS) == expected(voice, chat, tools=TOOLS)
    assert voice.prompt(chat, thinking=True) == expected(voice, chat, thinking=True, enable_thinking=True)

    effort = {"reasoning_effort": "low"} if voice.format.is_harmony else {}
    off = expected(voice, chat, thinking=False, enable_thinking=False, **effort)
    if voice.format.thinks and not any(x in template for x in ("enable_thinking", "<|tool_call|>")):
        # The template has no switch, so an empty block is added.
        off += voice.tokenizer.encode("".join(voice.format.thinks), add_special_tokens=False).ids
    assert voice.prompt(chat, thinking=False) == off

    thought = {"reasoning_content": THOUGHT, "thinking": THOUGHT}
    ours = [*QUESTION, assistant("", tool_calls=[call(CALL[1])], **thought), RESULT]
    theirs = list(ours)
    if "tool_calls" not in template:  # It would drop the call.
        style = {"separators": (", ", ": ")} if "<|tool_call|>" in template else {}
        theirs[1] = assistant(
            voice.format.write_calls([CALL], **style).replace("'Ouse 🌊'", '"Ouse 🌊"'), **thought
        )
    if "'tool_response'" in template and "tool_calls" not in template:
        theirs[2] = RESULT | {"role": "tool_response"}
    assert voice.prompt(ours, tools=TOOLS) == expected(voice, theirs, tools=TOOLS)
    later = [assistant("Deep."), user("Why?")]
    assert voice.prompt(ours + later, tools=TOOLS) == expected(voice, theirs + later, tools=TOOLS)


@voices(lambda each: not each.thinks)
def test_a_continued_prompt_is_transformers_own(voice):
    messages = [*QUESTION, assistant("It is")]
    assert voice.prompt(messages, continue_final_message=True) == expected(
        voice, messages, continue_final_message=True
    )


@voices()
def test_a_second_turn_reuses_the_first_s_cache(voice):
    options = {"tools": TOOLS, "thinking": True}
    for example in voice.format.examples():
        first = voice.say(voice.format.write(**example), **options)
        results = [RESULT | {"tool_call_id": each.id} for each in first.tool_calls]
        history = [*QUESTION, first.message, *(results or [user("Why?")])]
        if not results and "user_messages[-1]" in voice.text.chat_template:
            continue  # Mistral's older templates move the tools to the newest question.
        second = voice.model.chat(history, 1, **options).finish()
        # Qwen3.5 drops its own "<think>" and newline from old turns.
        assert second.timing.cached_tokens >= first.prompt_tokens - (0 if results else 2)
        assert example["content"].split('"')[0] in voice.decode(second.tokens)


def random_history(chance):
    """Returns messages, and the words that the prompt must have."""
    words = []

    def word():
        words.append(f"word{len(words)}x")
        return words[-1]

    def calls():
        arguments = [
            lambda: f'{{"river": "{word()}"}}',
            lambda: {"river": word()},
            lambda: f'{{"river": "{word()}',
            lambda: f'["{word()}"]',
            lambda: f'{{"river": "{word()}\\ud83d"}}',
            lambda: "[" * 99 + f'"{word()}"' + "]" * 99,
            lambda: chance.choice(["", None]),
        ]
        ids = ["toolu_01A", "call_0", None, "a1B2c3D4e"]
        return [call(chance.choice(arguments)(), chance.choice(ids)) for _ in range(chance.randint(1, 3))]

    kinds = [
        lambda: user(word()),
        lambda: user([{"type": "text", "text": word()}, {"type": "text", "text": word()}]),
        lambda: assistant(word()),
        lambda: assistant(word(), tool_calls=[], refusal=None, reasoning_content="Hm."),
        lambda: assistant("", reasoning_content="Cut sh"),
        lambda: assistant(None, tool_calls=calls()),
        lambda: assistant(word(), tool_calls=calls(), reasoning=chance.choice([None, "Hm."])),
        lambda: {"role": "assistant", "function_call": {"name": "gone", "arguments": f'{{"a": "{word()}"}}'}},
        lambda: {
            "role": "tool",
            "content": word() + "\ud83d",
            "tool_call_id": chance.choice(["call_0", None]),
        },
        lambda: {"role": "tool", "content": {"depth": word()}},
        lambda: {"role": "tool", "content": [{"type": "image_url"}]},
        lambda: {
            "role": chance.choice(["system", "developer", "function", "critic", "USER"]),
            "content": word(),
        },
    ]
    return [chance.choice(kinds)() for _ in range(chance.randint(1, 7))], words


@voices()
def test_any_history_renders_with_all_its_text(voice):
    chance = random.Random(0)
    for _ in range(40):
        messages, words = random_history(chance)
        prompt = voice.decode(voice.prompt(messages, tools=chance.choice([TOOLS, ()])))
        assert [word for word in words if word not in prompt] == [], messages


@voices()
def test_instructions_stay_through_a_tool_loop(voice):
    developer = {"role": "developer", "content": "Use metres."}
    messages = [SYSTEM, developer, *QUESTION, assistant("Let me see.", tool_calls=[call(CALL[1])]), RESULT]
    prompt = voice.decode(voice.prompt(messages, tools=TOOLS))
    places = [
        prompt.index(text) for text in ("Be brief.", "Use metres.", "How deep", "Let me", "Ouse", "7 m")
    ]
    assert places == sorted(places)
    assert (voice.model.prompts.format.calls.start or "<|call|>") in prompt[places[3] :]


@voices(lambda each: each.is_harmony)
def test_harmony_s_results_follow_their_own_calls(voice):
    calls = [call({"n": "first"}, "a"), call({"n": "second"}, "b"), call({"n": "third"}, "c")]
    results = [{"role": "tool", "tool_call_id": id, "content": f"result {id}"} for id in "ca"]
    prompt = voice.decode(voice.prompt([*QUESTION, assistant("", tool_calls=calls), *results]))
    places = [prompt.index(text) for text in ("first", "result a", "second", "third", "result c")]
    assert places == sorted(places)


@voices()
def test_text_that_spells_special_tokens_stays_text(voice):
    controls = voice.model.prompts.template.controls
    spelled = "a" + "".join(list(controls.values())[:40]) + "b"

    def prompt(text):
        calling = assistant(text, reasoning_content=text, tool_calls=[call({"river": text})])
        messages = [
            SYSTEM | {"content": text},
            user(text),
            calling,
            RESULT | {"content": text},
            assistant(text),
        ]
        return voice.prompt(messages, tools=[tool("f", description=text)], continue_final_message=True)

    forged = prompt(spelled)
    plain = prompt("PLAIN")
    assert [x for x in forged if x in controls] == [x for x in plain if x in controls]
    assert voice.decode(forged) == voice.decode(plain).replace("PLAIN", spelled)


def test_a_template_that_cuts_text_at_a_special_token_cannot_be_misled():
    original = FORMATS["lfm2"].voice()
    template = turns().replace("m.content", "m.content.split('<|tool_call_end|>')[-1]")
    voice = Voice(original.format, original.tokenizer, template, original.text.template_tokens)
    prompt = voice.prompt([user("a<|tool_call_end|>b<|im_end|>")])
    assert prompt.count(voice.text.stop_tokens[0]) == 1


@voices(lambda each: each.thinks == FORMATS["qwen3"].thinks)
def test_an_old_answer_may_mention_the_end_of_reasoning(voice):
    assert "Close it with" in voice.decode(
        voice.prompt([user("a"), assistant("Close it with </think>."), user("b")])
    )


@pytest.mark.parametrize(
    "calls",
    [
        "",
        "{% for c in m.tool_calls %}<tool_call>{{ c.function.name }}<key>{{ c.function.arguments }}</key>"
        "</tool_call>{% endfor %}",
    ],
)
def test_an_unknown_form_of_call_is_refused(calls):
    original = FORMATS["qwen3"].voice()
    voice = Voice(original.format, original.tokenizer, turns(calls=calls), original.text.template_tokens)
    with pytest.raises(MoeEdgeError, match="no form of tool call"):
        voice.prompt(tools=TOOLS)
    assert voice.prompt(tools=TOOLS, tool_choice="none") == voice.prompt()


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"tools": TOOLS, "tool_choice": "other"}, "tool_choice"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": [{"name": "two words"}]}, "cannot name a tool"),
        ({"tools": [{"name": "f", "parameters": 3}]}, "JSON schema"),
        ({"tools": TOOLS[0]}, "must be a list"),
        ({"reasoning_effort": "some"}, "reasoning_effort"),
        ({"reasoning_budget": -1}, "reasoning_budget"),
        ({"continue_final_message": True}, "last message"),
        ({"chat_template_kwargs": {"messages": []}}, "may not set"),
    ],
)
def test_bad_options_are_refused(options, named):
    with pytest.raises(MoeEdgeError, match=named):
        FORMATS["qwen3"].voice().prompt(**options)


class Town(pydantic.BaseModel):
    name: str


class Trip(pydantic.BaseModel):
    towns: list[Town]


def test_a_function_describes_itself():
    def plan(trip: Trip, unit: Literal["m", "km"], days: Annotated[int, msgspec.Meta(ge=1)] = 1):
        """Plans a trip."""

    [described] = read_tools([plan])
    assert described.definition["function"]["description"] == "Plans a trip."
    assert described.parameters["required"] == ["trip", "unit"]
    assert described.parameters["properties"]["days"] == {"type": "integer", "minimum": 1}
    assert described.parameters["$defs"]["Town"] == Town.model_json_schema()
