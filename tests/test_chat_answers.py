"""Scripted answers in every format come apart into content, reasoning and calls."""

import json
import random
import re

import pytest
from chat_formats import (
    CALL,
    FORMATS,
    OTHER_CALL,
    QUESTION,
    TEXT,
    THOUGHT,
    TOOLS,
    granite_list,
    json_objects,
    parts,
    python_list,
    strict,
    tool,
    voices,
    xml,
)

from moeedge.chat.answer import parser_for
from moeedge.chat.options import ChatOptions

ASK = {"tools": TOOLS, "thinking": True}
thinkers = voices(lambda each: each.thinks)
harmony = voices(lambda each: each.is_harmony)
xml_voices = voices(lambda each: each.write_calls is xml)
qwen_thinkers = voices(lambda each: each.thinks and each.write_calls in (xml, json_objects))
AWKWARD = [
    *(
        'say "hi"',
        "it's",
        "back\\slash\\",
        "two\nlines\n",
        "\n indented",
        "🌊 河",
        "",
        "3.10",
        "true",
        "null",
    ),
    *("}]}", "a, b=c)]", "', x='", "</parameter>", "a\n</parameter> b", "</function>", "<parameter=x>"),
    *("<tool_call>", "</tool_call>", "<think>", "</response>", "Here is my response:", "f(a=1, b=2), " * 3),
]


def parse(voice, text, pieces, **options):
    """Parses the text, without a model, in pieces of the given sizes."""
    prompt = voice.model.prompts.make(QUESTION, ChatOptions(**options), None, 1 << 16)
    parser = parser_for(voice.model.prompts, prompt)
    if prompt.section == "reasoning":
        text = text.removeprefix(voice.format.thinks[0])
    text = parser.tokens.with_stand_ins(text)
    while text:
        size = pieces()
        parser.add(text[:size])
        text = text[size:]
    parser.finish(cut_short=False)
    return parts(parser.take())


@voices()
def test_an_answer_is_the_same_whole_streamed_and_by_characters(voice):
    for example in voice.format.examples():
        text = voice.format.write(**example)
        answer = voice.say(text, **ASK)
        assert parts(answer) == example and answer.is_as_scripted and answer.stop_reason == "end"
        voice.rehearse(text, **ASK)
        tokens = list(voice.model.chat(QUESTION, **ASK))
        assert "".join(token.text for token in tokens) == answer.content
        assert "".join(token.reasoning for token in tokens) == answer.reasoning
        assert [call[1:] for token in tokens for call in token.tool_calls] == example.get("calls", [])
        assert parse(voice, text, lambda: 1, **ASK) == parse(voice, text, lambda: 9999, **ASK) == example


@voices()
def test_an_answer_cut_at_any_token_leaks_no_marker_and_loses_no_text(voice):
    # Granite spells its markers in ordinary tokens, and the first few of those may be meant as text.
    spelled = (
        [x.strip() for x in (*voice.format.thinks, *voice.format.response)] if voice.format.thinks else []
    )
    spelled = [x for x in spelled if len(voice.tokenizer.encode(x, add_special_tokens=False).ids) > 1]
    endings = {""} | {x[:n] for x in spelled if not voice.format.is_harmony for n in range(len(x))}

    def is_start(cut, whole):
        cuts = [cut.removesuffix(ending).rstrip("\ufffd").rstrip() for ending in endings]
        return any(map(whole.startswith, cuts))

    example = voice.format.examples()[-1]
    script = voice.rehearse(voice.format.write(**example), **ASK)
    for count in range(len(script)):
        voice.model.scheduler.clear_cache()
        answer = voice.model.chat(QUESTION, count, **ASK).finish()
        said = voice.decode(script[:count])
        calls = parts(answer).get("calls", [])
        # A call that is cut short comes back as content, without its markers.
        content, _, unfinished = answer.content.partition("\n\n")
        assert is_start(content, example["content"]), said
        assert unfinished.strip().rstrip("\ufffd") in re.sub(r'\[ARGS]|</?arg_\w+>|<\|"\|>', "", said)
        assert not any(marker in unfinished for marker in (*voice.format.special, *voice.format.tags))
        assert is_start(answer.reasoning, example.get("reasoning", "")), said
        assert calls == example["calls"][: len(calls)]
        assert ("Let me" in said) == ("Let me" in answer.content)
        assert ("I should" in said) == ("I should" in answer.reasoning)
        assert ("Ouse" in said) == (bool(calls) or "Ouse" in unfinished)
        assert calls or "clock" not in said


def random_value(chance, depth=0):
    kinds = [
        lambda: "".join(chance.sample(AWKWARD, 1)),
        lambda: chance.choice([0, -7, 2.5, 1e-07, True, False, None]),
        lambda: [random_value(chance, depth + 1) for _ in range(chance.randrange(3))],
        lambda: {key: random_value(chance, depth + 1) for key in chance.sample(AWKWARD, 2)},
    ]
    return chance.choice(kinds if depth < 2 else kinds[:2])()


@voices()
def test_any_arguments_come_back_however_the_text_is_cut(voice):
    chance = random.Random(0)
    kinds = {str: "string", bool: "boolean", list: "array", dict: "object", type(None): "null"}
    for awkward in AWKWARD:
        arguments = {"from": awkward, "max-results": random_value(chance), "x": random_value(chance)}
        properties = {key: {"type": kinds.get(type(x), "number")} for key, x in arguments.items()}
        tools = [tool("a.b-c", {"type": "object", "properties": properties})]
        calls = [("a.b-c", arguments)] * (1 if voice.format.is_harmony else 2)
        style = chance.choice([{}, {"indent": 2}, {"separators": ",:"}])
        text = voice.format.write(calls=calls, **style)
        found = parse(voice, text, lambda: chance.randint(1, 9), tools=tools, thinking=False)
        assert found == {"calls": calls}, text


@voices()
def test_any_text_at_all_is_parsed_the_same_however_it_is_cut(voice):
    chance = random.Random(1)
    written = [voice.format.write(**example) for example in voice.format.examples()]
    markers = [*voice.format.special[2:], *voice.format.tags, *(voice.format.thinks or ()), "\n", " ", "a"]
    for _ in range(40):
        text = chance.choice(written)
        for _ in range(3):
            at = chance.randrange(len(text))
            text = text[:at] + chance.choice(markers) + text[at + chance.choice([0, 0, 5, 40]) :]
        assert parse(voice, text, lambda: 1, **ASK) == parse(voice, text, lambda: 9999, **ASK), text


@voices()
def test_stop_strings_cut_only_the_content(voice):
    first, second = voice.format.examples()
    answer = voice.say(voice.format.write(**second), stop=["\n", "🌊", "Ouse", '"', "user"], **ASK)
    assert parts(answer) == second
    answer = voice.say(voice.format.write(**first), stop=["🌊", "look"], **ASK)
    assert parts(answer) == first | {"content": TEXT.partition("🌊")[0]} and answer.stop_reason == "stop"


@voices(lambda each: not each.is_harmony)
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_parallel_calls_can_be_turned_off(voice, choice):
    text = voice.format.write(calls=[CALL, OTHER_CALL])
    answer = voice.say(text, tools=TOOLS, tool_choice=choice, thinking=False, parallel_tool_calls=False)
    assert parts(answer) == {"calls": [CALL]} and answer.stop_reason == "end"


@thinkers
def test_a_budget_ends_the_reasoning_in_the_model_s_own_way(voice):
    text = voice.format.write(reasoning="and so on " * 200, content="No.")
    for options, budget in [({"reasoning_budget": 20}, 20), ({"reasoning_effort": "minimal"}, 256)]:
        if voice.format.is_harmony and "reasoning_effort" in options:
            assert "Reasoning: low" in voice.decode(voice.prompt(**options))
            continue
        answer = voice.say(text, max_tokens=budget + 50, **options)
        assert voice.format.thinks[1].strip() in answer.text and "so on" in answer.content
        assert budget <= answer.reasoning_tokens < budget + 25


@thinkers
def test_a_budget_does_not_cut_a_character(voice):
    for budget in range(1, 6):
        text = voice.format.write(reasoning="𓆝" * 20)
        assert set(voice.say(text, max_tokens=70, reasoning_budget=budget).reasoning) <= {"𓆝"}


@thinkers
def test_reasoning_has_room_to_finish(voice):
    voice.rehearse(voice.format.write(reasoning="a b " * 600, content="Yes."), thinking=True)
    assert voice.model.chat(QUESTION, thinking=True).finish().content == "Yes."


@qwen_thinkers
@pytest.mark.parametrize("tools", [TOOLS, strict(TOOLS)], ids=["plain", "strict"])
def test_calls_inside_reasoning(voice, tools):
    call = voice.format.write_calls([CALL])
    cases = {
        "<think>\nUse <tool_call> tags?\n</think>\n\nNo.": {
            "reasoning": "Use <tool_call> tags?",
            "content": "No.",
        },
        f"<think>\nHm.\n\n{call}": {"reasoning": "Hm.", "calls": [CALL]},
        f"<think>\nHm.\n{call}\n</think>\n\n": {"reasoning": "Hm.", "calls": [CALL]},
        f"<think>\nHm.\n{call}\nNo.\n</think>\n\nHi": {"reasoning": f"Hm.\n{call}\nNo.", "content": "Hi"},
        f"<think>\n{call}\n</think>\n\n{call}": {"reasoning": call, "calls": [CALL]},
    }
    for text, expected in cases.items():
        assert parts(voice.say(text, tools=tools, thinking=True)) == expected


@voices(lambda each: each.write_calls in (xml, json_objects, granite_list))
def test_a_mention_of_the_tag_is_content(voice):
    text = "Calls go in `<tool_call>` tags, after <tool_call> and before </tool_call>."
    for tools in (TOOLS, strict(TOOLS)):
        answer = voice.say(f"{text}\n{voice.format.write_calls([CALL])}", tools=tools, thinking=False)
        assert parts(answer) == {"content": text, "calls": [CALL]}


@voices(lambda each: each.write_calls is granite_list)
def test_granite_may_spell_out_another_opener(voice):
    text = voice.format.write_calls([CALL]).replace("<|tool_call|>", "<tool_call>")
    assert parts(voice.say(text, tools=TOOLS)) == {"calls": [CALL]}


@xml_voices
def test_xml_calls_may_lack_their_opener_or_be_broken(voice):
    call = voice.format.write_calls([CALL])
    bare = call.removeprefix("<tool_call>\n")
    for text in (bare, bare.removesuffix("\n</tool_call>")):
        answer = voice.say(f"Sure.\n\n{text}", tools=TOOLS, thinking=False)
        assert parts(answer) == {"content": "Sure.", "calls": [CALL]}
    unclosed = call.replace("\n</parameter>", "")
    assert parts(voice.say(f"{unclosed}\n{call}", tools=TOOLS, thinking=False)) == {"calls": [CALL, CALL]}
    unknown = voice.format.write_calls([("other", {})])
    answer = voice.say(f"{unknown}\n{call}", tools=TOOLS, thinking=False)
    assert parts(answer) == {"content": unknown, "calls": [CALL]}


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"$ref": "#/$defs/version"}, "3.10", "3.10"),
        ({"allOf": [{"$ref": "#/$defs/version"}]}, "12", "12"),
        ({"enum": ["3.10"]}, "3.10", "3.10"),
        ({"enum": [1, "a"]}, "1", 1),
        ({"const": "true"}, "true", "true"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "12", "12"),
        ({"anyOf": [{"type": "integer"}, {"type": "null"}]}, "None", None),
        ({"oneOf": [{"type": "number"}, {"enum": ["all"]}]}, "2.50", 2.5),
        ({"type": ["string", "number"]}, "3.10", "3.10"),
        ({"type": "string"}, '{"a": 1}', '{"a": 1}'),
        ({"type": "string"}, '"quoted"', '"quoted"'),
        ({"type": "boolean"}, "True", True),
        ({"type": "array"}, "['a', None, true]", ["a", None, True]),
        ({"type": "integer"}, "many", "many"),
        ({"type": "number"}, "NaN", "NaN"),
        ({}, "007", "007"),
        ({"$ref": "#/$defs/loop"}, "7", 7),
    ],
)
def test_an_xml_value_takes_its_type_from_its_schema(schema, text, value):
    definitions = {"version": {"type": "string"}, "loop": {"$ref": "#/$defs/loop"}}
    tools = [tool("f", {"properties": {"x": schema}, "$defs": definitions})]
    answer = FORMATS["qwen3-coder"].voice().say(xml([("f", {"x": text})]), tools=tools)
    assert json.dumps(parts(answer)) == json.dumps({"calls": [("f", {"x": value})]})


@pytest.mark.parametrize(
    ("written", "arguments"),
    [
        ("a='it's, (b)', b='two\nlines'", {"a": "it's, (b)", "b": "two\nlines"}),
        ('a = {"k": [true, None]}, b="\\d\\/",', {"a": {"k": [True, None]}, "b": "\\d\\/"}),
        ("a=(1, -2), b='''x'''", {"a": [1, -2], "b": "x"}),
        (f"a={'f(x=1, y=2)' * 400!r}", {"a": "f(x=1, y=2)" * 400}),
        ("a=print(1)", None),
        ("a={1, 2}", None),
        ("1, 2", None),
    ],
    ids=lambda each: str(each)[:20],
)
def test_python_calls_are_read_and_never_run(written, arguments):
    text = python_list([("f", {})]).replace("()", f"({written})")
    found = parse(FORMATS["lfm2"].voice(), text, lambda: 7, tools=[tool("f")])
    assert found == ({"calls": [("f", arguments)]} if arguments else {"content": f"[f({written})]"})


@harmony
@pytest.mark.parametrize(
    "header",
    [
        "<|channel|>commentary to=functions.measure <|constrain|>json",
        "<|channel|>commentary to=functions.measure<|constrain|>json",
        " to=functions.measure<|channel|>commentary json",
        " to=functions.measure<|channel|>commentary <|constrain|>json",
        "<|channel|>analysis to=functions.measure code",
        "<|channel|>commentary to=functions.measure",
    ],
)
def test_harmony_s_calls_have_many_headers(voice, header):
    text = f"{voice.format.write(reasoning=THOUGHT)}{header}<|message|>{json.dumps(CALL[1])}<|call|>Not this"
    for choice in ("auto", "required"):
        answer = voice.say(text, tool_choice=choice, **ASK)
        assert parts(answer) == {"reasoning": THOUGHT, "calls": [CALL]} and answer.is_as_scripted


@harmony
def test_harmony_s_headers_never_reach_the_content(voice):
    following = "<|end|><|start|>assistant"
    cases = {
        "<|channel|>final <|constrain|>json<|message|>{}": {"content": "{}"},
        f"<|channel|>commentary<|message|>A{following}<|channel|>final<|message|>B": {"content": "A\n\nB"},
        "<|channel|>analysis<|message|>A<|channel|>final<|message|>B": {"reasoning": "A", "content": "B"},
        "<|channel|>analysis to=python code<|message|>1 + 1<|call|>": {"reasoning": "1 + 1"},
        "<|channel|>commentary to=functions.clock<|message|>": {"calls": [OTHER_CALL]},
        "<|channel|>final No marker.": {"content": "No marker."},
        "No header.": {"content": "No header."},
    }
    for text, expected in cases.items():
        assert parse(voice, text, lambda: 1, **ASK) == expected


@harmony
def test_a_special_token_that_the_model_spells_out_is_text(voice):
    voice.rehearse("")
    pieces = ["<|channel|>final<|message|>Write <|", "end", "|> there." + voice.end]
    voice.model.scheduler.backend.script = [id for x in pieces for id in voice.tokenizer.encode(x).ids]
    assert voice.model.chat(QUESTION).finish().content == "Write <|end|> there."


@voices()
def test_an_answer_can_be_continued(voice):
    messages = [*QUESTION, {"role": "assistant", "content": "It is"}]
    answer = voice.say(" deep.", messages, continue_final_message=True)
    assert parts(answer) == {"content": " deep."}
    assert voice.decode(answer.tokens).endswith("It is deep.")
