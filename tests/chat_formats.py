"""Every chat format, as a small template, its tokens, and the way its model writes an answer.

    voice = FORMATS["qwen3"].voice()
    answer = voice.say(voice.format.write(reasoning="Hm.", calls=[CALL]), tools=TOOLS)

`voices()` parametrises a test over all of them, and over the published ones in `MOEEDGE_TEST_TEMPLATES`.
"""

import functools
import json
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import pytest
import tiny
from stand_ins import Scripted
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

from moeedge.language_model import Model
from moeedge.model.text import TextSettings

QUESTION = [{"role": "user", "content": "How deep is the river?"}]
THOUGHT = "The user asks about 河流 🌊.\nI should look."
TEXT = 'It is "7 m" deep 🌊.\n\n  Mind the <b>edge</b>.'
PLACE = {
    "type": "object",
    "properties": {"town": {"type": "string"}, "miles": {"type": "number"}},
    "required": ["town", "miles"],
}
PARAMETERS = {
    "type": "object",
    "properties": {
        "river": {"type": "string", "description": "Its name."},
        "wet": {"type": "boolean"},
        "places": {"type": "array", "items": PLACE, "maxItems": 3},
    },
    "required": ["river"],
}
# The arguments are not in the schema's order, at any depth.
CALL = ("measure", {"places": [{"miles": 2.5, "town": "Ély"}], "wet": True, "river": "Ouse 🌊"})
OTHER_CALL = ("clock", {})


def tool(name, parameters=None, **more):
    function = {"name": name, "description": "A tool.", "parameters": parameters} | more
    return {"type": "function", "function": {key: x for key, x in function.items() if x is not None}}


TOOLS = [tool("measure", PARAMETERS), tool("clock", {"type": "object", "properties": {}})]


def strict(tools):
    return [each | {"function": each["function"] | {"strict": True}} for each in tools]


def as_json(value, **style):
    return json.dumps(value, ensure_ascii=False, **style)


def json_objects(calls, **style):
    objects = [as_json({"name": name, "arguments": arguments}, **style) for name, arguments in calls]
    return "\n".join(f"<tool_call>\n{each}\n</tool_call>" for each in objects)


def granite_list(calls, **style):
    return "<|tool_call|>" + as_json([{"name": name, "arguments": given} for name, given in calls], **style)


def mixtral_list(calls, **style):
    objects = [{"name": name, "arguments": arguments, "id": "a1B2c3D4e"} for name, arguments in calls]
    return f"[TOOL_CALLS] {as_json(objects, **style)}"


def names_then_json(calls, **style):
    return "".join(f"[TOOL_CALLS]{name}[ARGS]{as_json(arguments, **style)}" for name, arguments in calls)


def harmony_call(calls, **style):
    [(name, arguments)] = calls
    header = f"<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>"
    return f"{header}{as_json(arguments, **style)}<|call|>"


def xml(calls, **style):
    written = []
    for name, arguments in calls:
        values = {key: x if isinstance(x, str) else as_json(x, **style) for key, x in arguments.items()}
        inside = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
        written.append(f"<tool_call>\n<function={name}>\n{inside}</function>\n</tool_call>")
    return "\n".join(written)


def python_list(calls, **style):
    written = []
    for name, arguments in calls:
        pairs = [f"{key}={as_json(x, **style) if style else repr(x)}" for key, x in arguments.items()]
        written.append(f"{name}({', '.join(pairs)})")
    return f"<|tool_call_start|>[{', '.join(written)}]<|tool_call_end|>"


def keys_and_values(calls, **style):
    text = ""
    for name, arguments in calls:
        values = {key: x if isinstance(x, str) else as_json(x, **style) for key, x in arguments.items()}
        inside = "".join(f"<arg_key>{key}</arg_key><arg_value>{x}</arg_value>" for key, x in values.items())
        text += f"<tool_call>{name}{inside}</tool_call>"
    return text


def bare_keys(calls, **style):
    def write(x):
        if isinstance(x, dict):
            keys = [key if re.fullmatch(r"[\w-]+", key) else write(key) for key in x]
            return (
                "{" + ",".join(f"{key}:{write(own)}" for key, own in zip(keys, x.values(), strict=True)) + "}"
            )
        if isinstance(x, list):
            return "[" + ",".join(map(write, x)) + "]"
        return f'<|"|>{x}<|"|>' if isinstance(x, str) else as_json(x)

    return "".join(f"<|tool_call>call:{name}{write(arguments)}<tool_call|>" for name, arguments in calls)


def turns(*, calls="", thought="", hint="", opening="", check=""):
    """A template in ChatML. Each part is Jinja, which can use the message `m`."""
    return (
        f"{{# {hint} #}}"
        "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
        "{% set ns = namespace(question=0) %}"
        "{% for m in messages %}{% if m.role == 'user' %}{% set ns.question = loop.index %}{% endif %}"
        "{% endfor %}"
        f"{{% for m in messages %}}{check}<|im_start|>{{{{ m.role }}}}\n"
        f"{{% if m.reasoning_content and loop.index > ns.question %}}{thought}{{% endif %}}"
        f"{{{{ m.content }}}}{calls}<|im_end|>\n{{% endfor %}}"
        f"{{% if add_generation_prompt %}}<|im_start|>assistant\n{opening}{{% endif %}}"
    )


def refuse(condition):
    return f"{{% if {condition} %}}{{{{ raise_exception('Not allowed') }}}}{{% endif %}}"


def each_call(body, between=""):
    separator = f"{{{{ {between!r} if not loop.last }}}}"
    return f"{{% for call in m.tool_calls %}}{{% set f = call.function %}}{body}{separator}{{% endfor %}}"


def mistral_turns(calls, space="", system="", hint=""):
    """It insists on alternating roles and short ids, and drops the text beside a call."""
    old_system = "{{ messages[0].content + '\n\n' if loop.last and messages[0].role == 'system' }}"
    return (
        f"{{# {hint} #}}<s>{{% if tools %}}[TOOLS]{{{{ tools | tojson }}}}{{% endif %}}"
        "{% set ns = namespace(last='assistant') %}{% for m in messages %}"
        f"{{% if m.role == 'system' and loop.first %}}{system}"
        "{% elif m.role == 'tool' %}" + refuse("m.tool_call_id | length != 9") + "[RESULT]{{ m.content }}"
        f"{{% elif m.tool_calls %}}{calls}</s>{{% else %}}"
        + refuse(
            "m.role == ns.last or m.role not in ('user', 'assistant') or not (m.content or m.role == 'user')"
        )
        + "{% set ns.last = m.role %}{% if m.role == 'user' %}"
        f"[INST]{space}{'' if system else old_system}{{{{ m.content }}}}[/INST]"
        f"{{% else %}}{space}{{{{ m.content }}}}</s>{{% endif %}}{{% endif %}}{{% endfor %}}"
    )


_JSON_CALLS = each_call("<tool_call>\n{{ f | tojson }}\n</tool_call>", "\n")
_XML_CALLS = each_call(
    "<tool_call>\n<function={{ f.name }}>\n{% for key, x in f.arguments.items() %}<parameter={{ key }}>\n"
    "{{ x if x is string else x | tojson }}\n</parameter>\n{% endfor %}</function>\n</tool_call>",
    "\n",
)
_PYTHON_CALLS = (
    "{% if m.tool_calls %}<|tool_call_start|>["
    + each_call(
        "{{ f.name }}({% for key, x in f.arguments.items() %}{{ key }}={{ '%r' % (x,) }}"
        "{{ ', ' if not loop.last }}{% endfor %})",
        ", ",
    )
    + "]<|tool_call_end|>{% endif %}"
)
_GLM_CALLS = each_call(
    "<tool_call>{{ f.name }}{% for key, x in f.arguments.items() %}<arg_key>{{ key }}</arg_key>"
    "<arg_value>{{ x if x is string else x | tojson }}</arg_value>{% endfor %}</tool_call>"
)
_GEMMA_VALUE = (
    '{% macro bare(x) %}{% if x is string %}<|"|>{{ x }}<|"|>{% elif x is mapping %}{{ "{" }}'
    "{% for key, own in x.items() %}{{ key }}:{{ bare(own) }}{{ ',' if not loop.last }}{% endfor %}}"
    "{% elif x is sequence %}[{% for own in x %}{{ bare(own) }}{{ ',' if not loop.last }}{% endfor %}]"
    "{% else %}{{ x | tojson }}{% endif %}{% endmacro %}"
)
_MIXTRAL_CALLS = "[TOOL_CALLS] [" + each_call("{{ dict(f, id=call.id) | tojson }}", ", ") + "]"
_MISTRAL_CALLS = each_call("[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}")
_MISTRAL_SYSTEM = "[SYSTEM_PROMPT]{{ m.content }}"
_QWEN_THOUGHT = "<think>\n{{ m.reasoning_content }}\n</think>\n\n"
_QWEN_OFF = "{% if enable_thinking is false %}<think>\n\n</think>\n\n"
_ONE_SYSTEM = refuse(
    "m.role not in ('user', 'assistant', 'tool') and not (m.role == 'system' and loop.first)"
)
_HARMONY = (
    "<|start|>system<|message|>Reasoning: {{ reasoning_effort or 'medium' }}"
    "{% for t in tools or [] %}{{ t.function.description + t.function | tojson }}{% endfor %}<|end|>"
    "{% set ns = namespace(name=none) %}{% for m in messages %}{% if m.tool_calls %}"
    + refuse("m.content and m.thinking")
    + "{% if m.content or m.thinking %}"
    "<|start|>assistant<|channel|>analysis<|message|>{{ m.content or m.thinking }}<|end|>{% endif %}"
    "{% set f = m.tool_calls[0].function %}{% set ns.name = f.name %}"
    "<|start|>assistant to=functions.{{ f.name }}<|channel|>commentary<|message|>{{ f.arguments | tojson }}"
    "<|call|>{% elif m.role == 'tool' %}"
    + refuse("not ns.name")
    + "<|start|>functions.{{ ns.name }}<|message|>{{ m.content }}<|end|>"
    "{% elif m.role == 'assistant' %}<|start|>assistant<|channel|>final<|message|>{{ m.content }}<|end|>"
    "{% elif m.role == 'user' or (loop.first and m.role in ('system', 'developer')) %}"
    "<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)
_CHATML = "<|im_end|>", "<|im_start|>"
_GRANITE_TOKENS = *_CHATML, "<|tool_call|>"
_LFM2_TOKENS = *_CHATML, "<|tool_call_start|>", "<|tool_call_end|>"
_QWEN_TAGS = "<think>", "</think>", "<tool_call>", "</tool_call>"
_QWEN_THINKS = "<think>\n", "\n</think>\n\n"
_MISTRAL_TOKENS = "</s>", "<s>", "[INST]", "[/INST]", "[TOOL_CALLS]", "[ARGS]", "[THINK]", "[/THINK]"
_HARMONY_TOKENS = [f"<|{x}|>" for x in ("return", "start", "channel", "constrain", "message", "end", "call")]
_NEXT = "<|end|><|start|>assistant"


@dataclass(frozen=True, eq=False)
class Format:
    template: str
    write_calls: Callable[..., str]
    special: tuple[str, ...] = _CHATML  # The first ends an answer.
    tags: tuple[str, ...] = ()  # Added tokens that are not special.
    thinks: tuple[str, str] | None = None  # What comes before and after reasoning.
    response: tuple[str, str] = ("", "")  # What surrounds the content after reasoning.
    sentencepiece: bool = False

    @property
    def is_harmony(self):
        return self.write_calls is harmony_call

    def write(self, content="", reasoning="", calls=(), **style):
        """Returns an answer as the model writes it. `style` is for `json.dumps`."""
        text = reasoning.join(self.thinks) if reasoning else ""
        if content and self.is_harmony:
            text += f"<|channel|>commentary<|message|>{content}{_NEXT}" if calls else ""
            text += "" if calls else f"<|channel|>final<|message|>{content}"
        elif content:
            text += content.join(self.response) if reasoning else content
        return text + (self.write_calls(calls, **style) if calls else "")

    def examples(self):
        """Returns answers, as keywords for `write`. Ask for them with `TOOLS` and `thinking=True`."""
        reasoning = {"reasoning": THOUGHT} if self.thinks else {}
        calls = [CALL] if self.is_harmony else [CALL, OTHER_CALL]
        return [{"content": TEXT} | reasoning, {"content": "Let me see.", "calls": calls} | reasoning]

    @functools.cache  # noqa: B019
    def voice(self):
        tokenizer = Tokenizer.from_str(_trained(self.sentencepiece))
        tokenizer.add_special_tokens(list(self.special))
        tokenizer.add_tokens(list(self.tags))
        return Voice(self, tokenizer, self.template, {"eos_token": self.special[0]})


FORMATS = {
    "granite3": Format(turns(hint="<|tool_call|>"), granite_list, _GRANITE_TOKENS),
    "granite3.2": Format(
        turns(hint="<|tool_call|> Here is my response:"),
        granite_list,
        _GRANITE_TOKENS,
        thinks=("Here is my thought process:\n", "\n\nHere is my response:\n"),
    ),
    "granite3.3": Format(
        turns(hint="<|tool_call|> </think> </response>"),
        granite_list,
        _GRANITE_TOKENS,
        thinks=("<think>", "</think>"),
        response=("<response>", "</response>"),
    ),
    "qwen2.5": Format(turns(calls=_JSON_CALLS), json_objects, tags=_QWEN_TAGS[2:]),
    "qwen3": Format(
        turns(calls=_JSON_CALLS, thought=_QWEN_THOUGHT, opening=_QWEN_OFF + "{% endif %}"),
        json_objects,
        tags=_QWEN_TAGS,
        thinks=_QWEN_THINKS,
    ),
    "qwen3-coder": Format(turns(calls=_XML_CALLS), xml, tags=_QWEN_TAGS),
    "qwen3.5": Format(
        turns(
            calls=_XML_CALLS,
            thought=_QWEN_THOUGHT,
            opening=_QWEN_OFF + "{% else %}<think>\n{% endif %}",
            check=_ONE_SYSTEM,
        ),
        xml,
        tags=_QWEN_TAGS,
        thinks=_QWEN_THINKS,
    ),
    "glm": Format(
        turns(
            calls=_GLM_CALLS,
            thought="<think>{{ m.reasoning_content }}</think>",
            opening="{{ '</think>' if enable_thinking is false else '<think>' }}",
        ),
        keys_and_values,
        tags=(*_QWEN_TAGS, "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
        thinks=("<think>", "</think>"),
    ),
    "gemma4": Format(
        _GEMMA_VALUE
        + turns(
            calls=each_call("<|tool_call>call:{{ f.name }}{{ bare(f.arguments) }}<tool_call|>"),
            thought="<|channel>thought\n{{ m.reasoning_content }}\n<channel|>",
            opening="{% if not enable_thinking %}<|channel>thought\n<channel|>{% endif %}",
        ),
        bare_keys,
        (*_CHATML, "<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>'),
        thinks=("<|channel>thought\n", "\n<channel|>"),
    ),
    "lfm2": Format(turns(hint="<|tool_list_start|>"), python_list, _LFM2_TOKENS),
    "lfm2.5": Format(
        turns(calls=_PYTHON_CALLS, thought="<think>{{ m.thinking }}</think>"),
        python_list,
        tags=(*_LFM2_TOKENS[2:], *_QWEN_TAGS[:2]),
        thinks=("<think>", "</think>"),
    ),
    "harmony": Format(
        _HARMONY, harmony_call, _HARMONY_TOKENS, thinks=("<|channel|>analysis<|message|>", _NEXT)
    ),
    "mixtral": Format(mistral_turns(_MIXTRAL_CALLS, " "), mixtral_list, _MISTRAL_TOKENS, sentencepiece=True),
    "mistral": Format(
        mistral_turns(_MISTRAL_CALLS, system=_MISTRAL_SYSTEM), names_then_json, _MISTRAL_TOKENS
    ),
    "magistral": Format(
        mistral_turns(_MISTRAL_CALLS, system=_MISTRAL_SYSTEM, hint="[/THINK]"),
        names_then_json,
        _MISTRAL_TOKENS,
        thinks=("[THINK]", "[/THINK]"),
    ),
}


@functools.cache
def _trained(sentencepiece):
    """Like a real tokenizer, it merges punctuation across the parts of a call, as in `"}}` and a newline."""
    calls = [CALL, ("clock", {"zone": "UTC"})]
    texts = [write(calls) for write in (json_objects, xml, python_list)]
    texts += [json_objects(calls, indent=2), json_objects(calls, separators=",:"), "</think><response>{}"]
    texts = [text.encode("ascii", "ignore").decode() for text in (*texts, tiny.TEXT, as_json(TOOLS))]
    tokenizer = Tokenizer(models.BPE(byte_fallback=sentencepiece))
    if not sentencepiece:
        words = pre_tokenizers.Split(Regex(r" ?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+\n*|\s+(?!\S)|\s+"), "isolated")
        as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, as_bytes])
        tokenizer.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        tokenizer.train_from_iterator(
            texts, trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False)
        )
        return tokenizer.to_str()
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)
    tokenizer.decoder = decoders.Sequence(list(steps))
    lines = "\n".join(texts).splitlines()  # So a newline is a byte token.
    tokenizer.train_from_iterator(lines, trainers.BpeTrainer(vocab_size=300, show_progress=False))
    saved = json.loads(tokenizer.to_str())
    vocab = saved["model"]["vocab"]
    vocab |= {f"<0x{byte:02X}>": id for id, byte in enumerate(range(256), len(vocab))}
    return json.dumps(saved)


class Voice:
    """A model in one format that would like to say what it is told to, unless a grammar forbids that."""

    def __init__(self, chat_format, tokenizer, template, template_tokens):
        self.format = chat_format
        self.tokenizer = tokenizer
        self.end = template_tokens["eos_token"]
        self.text = TextSettings(template, template_tokens, (tokenizer.token_to_id(self.end),))
        self.model = self.new_model()

    def new_model(self):
        backend = Scripted(tiny.spec_with_vocab(self.tokenizer.get_vocab_size()), [])
        backend.context = backend.chunk = 1 << 16
        return Model(backend, self.tokenizer, self.text, 1)

    def prompt(self, messages=QUESTION, **options):
        return self.model.chat(messages, 0, **options).tokens

    def decode(self, tokens):
        return self.tokenizer.decode(tokens, skip_special_tokens=False)

    def rehearse(self, text, messages=QUESTION, *, model=None, **options):
        """Makes the text the answer to this request, less any start that the prompt has already."""
        model = model or self.model
        if self.format.thinks and self.decode(self.prompt(messages, **options)).endswith(
            self.format.thinks[0]
        ):
            text = text.removeprefix(self.format.thinks[0])
        script = self.tokenizer.encode(text + self.end, add_special_tokens=False).ids
        model.scheduler.backend.script = script
        model.scheduler.clear_cache()
        return script

    def say(self, text, messages=QUESTION, max_tokens=2000, **options):
        """Returns the finished answer. Its `is_as_scripted` says that no token was masked."""
        script = self.rehearse(text, messages, **options)
        answer = self.model.chat(messages, max_tokens, **options).finish()
        said = answer.tokens[answer.prompt_tokens :]
        next_is_end = script[min(len(said), len(script) - 1)] in self.model.prompts.stop_tokens
        answer.is_as_scripted = said == script[: len(said)] and next_is_end
        answer.text = self.decode(said)
        return answer


def parts(answer):
    """Returns an answer as keywords for `Format.write`."""
    calls = [(call.name, call.arguments) for call in answer.tool_calls]
    found = {"content": answer.content, "reasoning": answer.reasoning, "calls": calls}
    return {key: value for key, value in found.items() if value}


@functools.cache
def _published_voice(folder):
    config = json.loads((folder / "tokenizer_config.json").read_text())
    names = {key: config[key] for key in ("bos_token", "eos_token") if config.get(key)}
    template = (folder / "chat_template.jinja").read_text()
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    return Voice(FORMATS[folder.parent.name], tokenizer, template, names)


def voices(wanted=lambda chat_format: True):
    """Returns a mark that gives a test each `voice` whose format is wanted."""
    chosen = [pytest.param(each.voice, id=name) for name, each in FORMATS.items() if wanted(each)]
    if root := os.environ.get("MOEEDGE_TEST_TEMPLATES"):
        for folder in sorted(Path(root).glob("*/*")):
            if wanted(FORMATS[folder.parent.name]):
                load = functools.partial(_published_voice, folder)
                chosen.append(pytest.param(load, id=folder.name, marks=pytest.mark.real))
    return pytest.mark.parametrize("voice", chosen, indirect=True)
