"""Grammars allow what a model would naturally write, and nothing that breaks a schema."""

import uuid
from typing import Literal

import numpy as np
import pydantic
import pytest
from chat_formats import (
    CALL,
    FORMATS,
    OTHER_CALL,
    PLACE,
    QUESTION,
    THOUGHT,
    TOOLS,
    as_json,
    json_objects,
    parts,
    strict,
    tool,
    voices,
    xml,
)

from moeedge import MoeEdgeError

STYLES = [{}, {"separators": ",:"}, {"indent": 2}, {"indent": 4}]
SYNTAXES = {each.write_calls: each for each in FORMATS.values()}.values()
each_syntax = voices(lambda each: each in SYNTAXES)
thinkers = voices(lambda each: each.thinks)
EMAIL = {"type": "string", "format": "email", "pattern": r"^(?!\.)(?!.*\.\.)[\w.]+@\w+\.\w+$"}
PAIR = {
    "type": "object",
    "properties": {"a": {"type": "integer"}, "b": {"type": "string"}},
    "required": ["a"],
}
TREE = {"properties": {"name": {"type": "string"}, "children": {"type": "array", "items": {"$ref": "#"}}}}
BACKWARDS = {"b": "x", "a": 1}


def holding(schema, **more):
    return {"type": "object", "properties": {"x": schema}, "required": ["x"], **more}


def assert_allowed(voice, tools, call):
    answer = voice.say(voice.format.write(calls=[call]), tools=tools, tool_choice="required")
    assert answer.is_as_scripted and parts(answer) == {"calls": [call]}, answer.text


@voices()
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_call_in_its_natural_tokens_is_never_masked(voice, choice):
    last_is_text = ("measure", {"river": 'a "b"'})
    calls = [last_is_text] if voice.format.is_harmony else [CALL, OTHER_CALL, last_is_text]
    for number, style in enumerate(STYLES):
        reasoning = {"reasoning": THOUGHT} if voice.format.thinks and number % 2 else {}
        text = voice.format.write(calls=calls, **reasoning, **style)
        for tools in (TOOLS, strict(TOOLS)):
            answer = voice.say(text, tools=tools, tool_choice=choice, thinking=bool(reasoning))
            assert answer.is_as_scripted and parts(answer) == {"calls": calls} | reasoning, answer.text


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("granite3", "<|tool_call|>" + as_json([{"arguments": CALL[1], "name": CALL[0]}])),
        ("qwen3", json_objects([CALL]) + "\n"),
        ("qwen3-coder", xml([CALL]) + "\n"),
    ],
    ids=["name last", "newline after JSON", "newline after XML"],
)
def test_other_natural_forms_of_a_call(name, text):
    answer = FORMATS[name].voice().say(text, tools=strict(TOOLS), tool_choice="required")
    assert answer.is_as_scripted and parts(answer) == {"calls": [CALL]}


@each_syntax
def test_arguments_may_be_in_any_order_and_hold_any_text(voice):
    other = {"type": "object", "properties": {"c": {"type": "null"}}, "required": ["c"]}
    closed = [each | {"additionalProperties": False} for each in (PAIR, other)]
    cases = [
        (holding({"type": "array", "items": PAIR, "minItems": 1, "maxItems": 2}), [BACKWARDS] * 2),
        (holding({"$ref": "#/$defs/pair", "title": "X"}, **{"$defs": {"pair": PAIR}}), BACKWARDS),
        (holding({"allOf": [PAIR]}), BACKWARDS),
        (holding({"anyOf": [PAIR, {"type": "null"}]}), BACKWARDS),
        (holding({"oneOf": closed, "discriminator": {}}), BACKWARDS),
        (holding(PAIR | {"type": ["object", "null"]}), BACKWARDS),
        (holding(PAIR | {"additionalProperties": True}), {"z": [True, None]} | BACKWARDS),
        (holding({"type": "object", "additionalProperties": PAIR}), {"k": BACKWARDS}),
        (holding({}), {"k": [False, "a"]}),
        (holding({"enum": ["3.1", "3.10"]}), "3.10"),
        (holding({"type": "integer"}), -10),
        (holding({"type": "string", "maxLength": 9, "pattern": "^a/"}), "a/b"),
        (holding({"type": "string", "format": "date-time"}), "2024-05-31T10:00:00Z"),
        (holding({"type": "string"}), "<think> <tool_call>\n</tool_call> </parameter> 'a' \"b\" \\ 🌊\n"),
    ]
    for parameters, value in cases:
        for is_strict in (False, True):
            assert_allowed(voice, [tool("f", parameters, strict=is_strict)], ("f", {"x": value}))
    tree = {"children": [{"children": [], "name": "b"}], "name": "a"}
    assert_allowed(voice, [tool("f", TREE, strict=True)], ("f", tree))
    assert_allowed(voice, [tool("f", {"type": "object"}), tool("f_2")], ("f", {"any": 1}))
    assert_allowed(voice, [{"name": "f"}, {"name": "f_2", "description": None}], ("f_2", {}))


@each_syntax
def test_a_tool_that_is_not_strict_works_whatever_its_schema(voice):
    wide = {"properties": {f"p{n}": {"type": "integer"} for n in range(300)}}
    loop = holding({"$ref": "#/$defs/a"}, **{"$defs": {"a": {"$ref": "#/$defs/a"}}})
    cases = [
        (holding(EMAIL), {"x": "a@b.c"}),
        (holding({"type": "array", "uniqueItems": True, "contains": {}}), {"x": [1]}),
        (holding({"type": "str", "required": True, "enum": 3}), {"x": "a"}),
        (holding({"type": "integer", "minimum": 2, "maximum": 1}), {"x": 1}),
        (holding({"$ref": "other.json"}), {"x": 1}),
        ({"anyOf": [PAIR, holding({"type": "string"})]}, BACKWARDS),
        (loop, {"x": 1}),
        (wide, {"p299": 1, "p0": 2}),
    ]
    for parameters, arguments in cases:
        tools = [tool("f", parameters), *strict(TOOLS)]
        assert_allowed(voice, tools, ("f", arguments))
        answer = voice.say(voice.format.write(calls=[("f", arguments)]), tools=tools[:1], thinking=False)
        assert parts(answer) == {"calls": [("f", arguments)]}


@each_syntax
@pytest.mark.parametrize("is_strict", [False, True])
def test_128_tools(voice, is_strict):
    tools = [tool(f"tool_{n}", holding(PAIR | {"title": str(n)}), strict=is_strict) for n in range(128)]
    assert_allowed(voice, tools, ("tool_127", {"x": BACKWARDS}))
    calls = [("tool_1", {"x": BACKWARDS})] * (1 if voice.format.is_harmony else 2)
    assert parts(voice.say(voice.format.write(calls=calls), tools=tools, thinking=False)) == {"calls": calls}


@each_syntax
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_strict_tool_that_cannot_be_held_is_named(voice, choice):
    wide = {"properties": {f"p{n}": {} for n in range(300)}}
    schemas = [EMAIL, {"not": {"type": "string"}}, {"$ref": "#/nowhere"}, {"type": "string", "format": "odd"}]
    for parameters in [*map(holding, schemas), wide]:
        tools = strict([*TOOLS, tool("send", parameters), tool("last")])
        with pytest.raises(MoeEdgeError, match="the tool 'send'"):
            voice.prompt(tools=tools, tool_choice=choice)


class Place(pydantic.BaseModel, extra="forbid", strict=True):
    kind: Literal["3.10", "ford", 7]
    depth: int = pydantic.Field(ge=0, le=99)


class Survey(pydantic.BaseModel, extra="forbid", strict=True):
    code: str = pydantic.Field(pattern=r"^\d[a-c/]\$$")
    note: str = pydantic.Field(min_length=1, max_length=4)
    key: uuid.UUID
    wet: bool | None
    version: Literal["3.10", "true"]
    places: list[Place] = pydantic.Field(min_length=1, max_length=2)


def babble(voice, seed, start="", **options):
    """The model says `start`, and then whatever comes: its other logits are all the same."""
    script = voice.rehearse(start, **options)[:-1]
    backend = voice.model.scheduler.backend
    chance = np.random.default_rng(seed)
    usual = backend._forward_one

    def forward(segment, routes, observer):
        output = usual(segment, routes, observer)
        if segment.position + len(segment.tokens) - len(backend.prompt) >= len(script):
            output.logits[:] = chance.random(output.logits.shape, np.float32)
            output.logits[:, voice.model.prompts.stop_tokens] = 2
        return output

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(backend, "_forward_one", forward)
        return voice.model.chat(QUESTION, 2000, **options).finish()


@voices()
@pytest.mark.parametrize("seed", range(2))
def test_random_logits_give_valid_calls_and_valid_json(voice, seed):
    tools = [tool("survey", Survey.model_json_schema(), strict=True), *TOOLS]
    thinking = bool(seed and voice.format.thinks)
    # It would stop while it reasons, without what was required.
    start = voice.format.thinks[0] + "Hm." if thinking else ""
    answer = babble(voice, seed, start, tools=tools, tool_choice="survey", thinking=thinking)
    assert answer.tool_calls and not answer.content and answer.reasoning == "Hm." * thinking
    for call in answer.tool_calls:
        assert call.name == "survey" and Survey.model_validate_json(as_json(call.arguments))
    answer = babble(voice, seed, start, json_schema=Survey, thinking=thinking)
    assert isinstance(answer.parsed, Survey) and answer.reasoning == "Hm." * thinking


@voices()
def test_a_strict_tool_is_held_however_its_call_starts(voice):
    call = voice.format.write_calls([("survey", {"code": "@"})])
    begun = call[: call.rindex("code")]
    starts = [(begun, False), (f"Sure. {begun}", False)][: 1 if voice.format.is_harmony else 2]
    if voice.format.write_calls is xml:
        starts.append((begun.removeprefix("<tool_call>\n"), False))
    if voice.format.write_calls in (xml, json_objects) and voice.format.thinks:
        starts.append((f"<think>\nHm.\n{begun}", True))
    tools = [tool("survey", Survey.model_json_schema(), strict=True)]
    for start, thinking in starts:
        answer = babble(voice, 0, start, tools=tools, thinking=thinking)
        assert Survey.model_validate_json(as_json(answer.tool_calls[0].arguments))


@voices()
def test_json_in_its_natural_tokens_is_never_masked(voice):
    value = {"town": "</think> <tool_call> </response> 🌊", "miles": 2.5}
    for number, style in enumerate(STYLES):
        expected = {"content": as_json(value, **style)}
        expected |= {"reasoning": THOUGHT} if voice.format.thinks and number % 2 else {}
        options = {"thinking": True} if "reasoning" in expected else {}
        answer = voice.say(voice.format.write(**expected), json_schema=PLACE, **options)
        assert answer.is_as_scripted and parts(answer) == expected and answer.parsed == value, answer.text


@thinkers
def test_json_follows_an_empty_block_or_a_budget(voice):
    prompt = voice.decode(voice.prompt(json_schema=PLACE))
    if voice.model.prompts.format.reasoning.on_by_default:
        # GLM's and Nemotron's templates have a shorter way of their own.
        assert prompt.endswith(("".join(voice.format.thinks), "assistant\n</think>", "></think>"))
    text = voice.format.write(reasoning="and so on " * 99)
    answer = voice.say(text, json_schema={"enum": [[1], [2]]}, reasoning_budget=5)
    assert answer.parsed in ([1], [2]) and answer.reasoning.startswith("a")


@voices()
def test_with_tools_and_a_schema_the_model_chooses(voice):
    for expected in ({"calls": [CALL]}, {"content": '{"town": "Ely", "miles": 1}'}):
        answer = voice.say(voice.format.write(**expected), tools=TOOLS, json_schema=PLACE)
        assert answer.is_as_scripted and parts(answer) == expected


@each_syntax
def test_a_required_call_is_in_the_model_s_own_syntax(voice):
    answer = voice.say("No.", tools=TOOLS, tool_choice="clock", parallel_tool_calls=False)
    assert [call.name for call in answer.tool_calls] == ["clock"]
    marker = voice.model.prompts.format.calls.start or "<|message|>"
    assert voice.tokenizer.token_to_id(marker) in answer.tokens[answer.prompt_tokens :]
    assert ("<function=clock>" in answer.text) == (voice.format.write_calls is xml)


@each_syntax
def test_drafting_forced_text_does_not_change_what_is_allowed(voice):
    options = {"tools": TOOLS, "tool_choice": "required", "thinking": False}
    drafted, plain = (voice.model.chat(QUESTION, 0, **options).sampler.constraint for _ in range(2))
    for token in voice.rehearse("\n" + voice.format.write(calls=[CALL]), **options)[:-1]:
        drafted.forced()
        np.testing.assert_array_equal(drafted.allowed(), plain.allowed())
        if token in plain.allowed():
            drafted.accept(token)
            plain.accept(token)


def test_a_finished_grammar_survives_ignore_eos():
    answer = FORMATS["qwen3"].voice().say("1", max_tokens=5, json_schema={"const": 1}, ignore_eos=True)
    assert (answer.content, answer.stop_reason) == ("1", "max_tokens")


def test_a_call_that_is_not_strict_goes_on_when_its_grammar_has_no_memory(monkeypatch):
    def refuse(*, new):
        if not new:
            raise MoeEdgeError("There is no room.")

    voice = FORMATS["qwen3"].voice()
    monkeypatch.setattr(voice.model.vocabulary, "require_memory", refuse)
    assert parts(voice.say(voice.format.write(calls=[CALL]), tools=TOOLS)) == {"calls": [CALL]}
