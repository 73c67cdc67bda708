"""How each model marks reasoning and tool calls. Its format is recognised from its chat template."""

from __future__ import annotations

from typing import NamedTuple

from moeedge.chat.calls import CallSyntax
from moeedge.chat.calls.gemma_calls import BareKeys
from moeedge.chat.calls.glm_calls import KeysAndValues
from moeedge.chat.calls.json_calls import HarmonyCall, JsonList, JsonObject, NameThenJson
from moeedge.chat.calls.python_calls import PythonList
from moeedge.chat.calls.xml_calls import Xml


class Reasoning(NamedTuple):
    """`opening` and `closing` are the markers as the model writes them, with the white space around them."""

    opening: str
    closing: str
    on_by_default: bool = True
    content_tags: tuple[str, str] | None = None  # They surround the content that follows the reasoning.

    @property
    def start(self) -> str:
        return self.opening.strip()

    @property
    def end(self) -> str:
        return self.closing.strip()


class ChatFormat(NamedTuple):
    reasoning: Reasoning | None
    calls: CallSyntax | None

    @property
    def is_harmony(self) -> bool:
        """In Harmony an answer is a series of messages, and each one's header says what kind it is."""
        return isinstance(self.calls, HarmonyCall)


# Harmony's special tokens.
START = "<|start|>"
CHANNEL = "<|channel|>"
CONSTRAIN = "<|constrain|>"
MESSAGE = "<|message|>"
END = "<|end|>"
CALL = "<|call|>"
RETURN = "<|return|>"
NEXT_MESSAGE = f"{START}assistant"
FINAL_HEADER = f"{CHANNEL}final{MESSAGE}"
HARMONY_CALL = HarmonyCall("")

_GRANITE_3_2 = Reasoning("Here is my thought process:\n", "\n\nHere is my response:\n", on_by_default=False)
_GRANITE_3_3 = Reasoning(
    "<think>", "</think>", on_by_default=False, content_tags=("<response>", "</response>")
)
_LFM2 = PythonList("<|tool_call_start|>", "<|tool_call_end|>")

# The first entry whose phrases are all in the template applies.
_REASONING = {
    (CHANNEL, MESSAGE): Reasoning(f"{CHANNEL}analysis{MESSAGE}", END),  # gpt-oss
    ("</think>", "</response>"): _GRANITE_3_3,
    ("Here is my response:",): _GRANITE_3_2,
    ("</think>", "<|tool_call_start|>"): Reasoning("<think>", "</think>"),  # LFM2.5
    ("</think>", "<arg_key>"): Reasoning("<think>", "</think>"),  # GLM
    ("<channel|>",): Reasoning("<|channel>thought\n", "\n<channel|>", on_by_default=False),  # Gemma 4
    ("</think>",): Reasoning("<think>\n", "\n</think>\n\n"),  # Qwen3 and later
    ("[/THINK]",): Reasoning("[THINK]", "[/THINK]"),  # Magistral
}
_CALLS = {
    (CHANNEL, MESSAGE): HARMONY_CALL,  # gpt-oss
    ("<|tool_call|>",): JsonList("<|tool_call|>"),  # Granite 3
    ("<|tool_call>",): BareKeys("<|tool_call>", "<tool_call|>"),  # Gemma 4
    ("<tool_call>", "<arg_key>"): KeysAndValues("<tool_call>", "</tool_call>"),  # GLM
    ("<tool_call>", "<function="): Xml("<tool_call>", "</tool_call>"),  # Qwen3-Coder, Qwen3.5, Nemotron 3
    ("<tool_call>",): JsonObject("<tool_call>", "</tool_call>"),  # Qwen2.5, Qwen3 and Granite 4
    ("<|tool_call_start|>",): _LFM2,
    ("<|tool_list_start|>",): _LFM2,
    ("[TOOL_CALLS]", "[ARGS]"): NameThenJson("[TOOL_CALLS]"),  # Mistral's tokenizers from version 11
    ("[TOOL_CALLS]",): JsonList("[TOOL_CALLS]"),  # Mixtral
}
CALL_SYNTAXES = list(_CALLS.values())


def recognise_format(template: str) -> ChatFormat:
    def matches(phrases: tuple[str, ...]) -> bool:
        return all(phrase in template for phrase in phrases)

    reasoning = next((each for phrases, each in _REASONING.items() if matches(phrases)), None)
    calls = next((each for phrases, each in _CALLS.items() if matches(phrases)), None)
    return ChatFormat(reasoning, calls)
