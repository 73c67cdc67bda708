"""The grammars that hold an answer to a schema or to its tools, in the form that the model was trained on."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence

from tokenizers import Tokenizer

from moeedge.chat.formats import CHANNEL, CONSTRAIN, MESSAGE, NEXT_MESSAGE, ChatFormat
from moeedge.chat.lark import Lark
from moeedge.chat.prompt import Prompt
from moeedge.chat.schema import BadSchema, Schema, check_schemas
from moeedge.chat.tools import Tool


def json_grammar(schema: Schema) -> str:
    """Returns the grammar for text that is JSON and nothing else."""
    check_schemas([schema])
    lark = Lark()
    return lark.grammar(f"GAP? {lark.json(schema)}")


class Grammars:
    def __init__(self, chat_format: ChatFormat, tokenizer: Tokenizer) -> None:
        self._format = chat_format
        added = tokenizer.get_added_tokens_decoder().items()
        # llguidance takes any added token in angle brackets as a control token.
        self._control_tokens = {
            token.content: id for id, token in added if token.special or re.fullmatch("<.*>", token.content)
        }

    def for_answer(self, prompt: Prompt) -> str:
        """Returns the grammar for all that follows the reasoning, when a schema or a tool is required."""
        syntax = self._format.calls

        def write(lark: Lark, tools: Sequence[Tool]) -> str:
            choices = [syntax.whole_grammar(lark, tools, prompt.parallel)] if syntax and tools else []
            if prompt.schema is not None and not prompt.must_call:
                choices.append(
                    self._content(lark, prompt.schema, after_reasoning=prompt.section == "reasoning")
                )
            if not self._format.is_harmony:
                return f"GAP? {lark.either(choices)}"
            return f"{lark.literal(NEXT_MESSAGE * (prompt.section == 'reasoning'))} {lark.either(choices)}"

        check_schemas([] if prompt.schema is None else [prompt.schema])
        return self._with_tools(write, prompt.tools)

    def for_call(self, tools: Sequence[Tool], parallel: bool) -> str:
        """Returns the grammar for what follows the marker that starts a call."""
        syntax = self._format.calls
        assert syntax
        return self._with_tools(lambda lark, tools: syntax.grammar(lark, tools, parallel), tools)

    def _content(self, lark: Lark, schema: Schema, after_reasoning: bool) -> str:
        body, reasoning = lark.json(schema), self._format.reasoning
        if self._format.is_harmony:
            constrain = f'(" "? {lark.literal(f"{CONSTRAIN}json")})?'
            return f"{lark.literal(f'{CHANNEL}final')} {constrain} {lark.literal(MESSAGE)} {body}"
        if after_reasoning and reasoning and reasoning.content_tags:
            start, end = map(lark.literal, reasoning.content_tags)
            return f"{start} GAP? {body} GAP? {end}"
        return body

    def _with_tools(self, write: Callable[[Lark, Sequence[Tool]], str], tools: Sequence[Tool]) -> str:
        """Tools that are not strict promise nothing, so past the limits they are held only to their names."""
        try:
            return self._write(write, tools)
        except BadSchema:
            return self._write(write, [x if x.strict else x.without_schema() for x in tools])

    def _write(self, write: Callable[[Lark, Sequence[Tool]], str], tools: Sequence[Tool]) -> str:
        check_schemas(tool.parameters for tool in tools)
        lark = Lark(self._control_tokens)
        return lark.grammar(write(lark, tools))
