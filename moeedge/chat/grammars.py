"""The grammars that hold an answer to a schema or to its tools, in the form that the model was trained on."""

from __future__ import annotations

import re
from collections.abc import Sequence

from tokenizers import Tokenizer

from moeedge.chat.formats import CHANNEL, CONSTRAIN, MESSAGE, NEXT_MESSAGE, ChatFormat
from moeedge.chat.lark import Lark
from moeedge.chat.prompt import Prompt
from moeedge.chat.schema import Schema, check_schemas
from moeedge.chat.tools import Tool


def json_grammar(schema: Schema) -> str:
    """Returns the grammar for text that is JSON and nothing else."""
    check_schemas([schema])
    lark = Lark()
    return lark.grammar(f"GAP? {lark.json(schema)}")


def control_tokens(tokenizer: Tokenizer) -> dict[str, int]:
    """llguidance matches these only by id: the special tokens, and any added one in angle brackets."""
    added = tokenizer.get_added_tokens_decoder().items()
    return {token.content: id for id, token in added if token.special or re.fullmatch("<.*>", token.content)}


class Grammars:
    def __init__(self, chat_format: ChatFormat, tokenizer: Tokenizer) -> None:
        self._format = chat_format
        self._control_tokens = control_tokens(tokenizer)

    def for_answer(self, prompt: Prompt, tools: Sequence[Tool]) -> str:
        """Returns the grammar for all that follows the reasoning, when a schema or a tool is required."""
        lark = self._start(tools)
        has_reasoned = prompt.section == "reasoning"
        choices = []
        if self._format.calls and tools:
            choices.append(self._format.calls.whole_grammar(lark, tools, prompt.parallel))
        if prompt.schema is not None and not prompt.must_call:
            check_schemas([prompt.schema])
            choices.append(self._content(lark, prompt.schema, has_reasoned))
        body = lark.either(choices)
        if not self._format.is_harmony:
            return lark.grammar(f"GAP? {body}")
        return lark.grammar(f"{lark.literal(NEXT_MESSAGE)} {body}" if has_reasoned else body)

    def for_call(self, tools: Sequence[Tool], parallel: bool) -> str:
        """Returns the grammar for what follows the marker that starts a call."""
        assert self._format.calls
        lark = self._start(tools)
        return lark.grammar(self._format.calls.grammar(lark, tools, parallel))

    def _start(self, tools: Sequence[Tool]) -> Lark:
        check_schemas(tool.parameters for tool in tools)
        return Lark(self._control_tokens)

    def _content(self, lark: Lark, schema: Schema, has_reasoned: bool) -> str:
        body = lark.json(schema)
        if self._format.is_harmony:
            channel = lark.literal(f"{CHANNEL}final")
            content_type = lark.literal(f"{CONSTRAIN}json")
            return f'{channel} (" "? {content_type} | " json")? {lark.literal(MESSAGE)} {body}'
        reasoning = self._format.reasoning
        if has_reasoned and reasoning and reasoning.content_tags:
            start, end = map(lark.literal, reasoning.content_tags)
            return f"{start} GAP? {body} GAP? {end}"
        return body
