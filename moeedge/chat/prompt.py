"""Turning messages, tools and options into a prompt, and into what its answer must follow."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

from tokenizers import Tokenizer

from moeedge.chat.formats import CALL, CHANNEL, MESSAGE, NEXT_MESSAGE, recognise_format
from moeedge.chat.messages import Turn, fit_to_template, read_messages
from moeedge.chat.options import EFFORT_BUDGETS, ChatOptions
from moeedge.chat.parser import Section
from moeedge.chat.repairs import repaired_tools, repaired_turns
from moeedge.chat.schema import Schema, check_schemas
from moeedge.chat.tools import Tool, read_tools
from moeedge.errors import BadArgument, MoeEdgeError
from moeedge.model.template import ChatTemplate, Markup, Message, TemplateFailed
from moeedge.model.text import TextSettings

# gpt-oss knows only three efforts.
_NEAREST_EFFORT = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}


class Prompt(NamedTuple):
    tokens: list[int]
    section: Section  # Where the answer starts.
    continues: bool  # The answer goes on from the text of the last message.
    may_reason: bool
    reasoning_budget: int | None
    tools: list[Tool]  # Those that the model may call.
    must_call: bool
    parallel: bool
    schema: Schema | None  # What the content must follow.


class PromptMaker:
    def __init__(self, tokenizer: Tokenizer, text: TextSettings) -> None:
        self.template = ChatTemplate(tokenizer, text)
        self._source = text.chat_template or ""
        self.format = recognise_format(self._source)
        # gpt-oss's first release did not list the token that ends a call as a stop token.
        call_token = tokenizer.token_to_id(CALL) if self.format.is_harmony else None
        self.stop_tokens = sorted({*text.stop_tokens, *([] if call_token is None else [call_token])})

    def make(
        self, messages: Sequence[Message], options: ChatOptions, schema: Schema | None, limit: int
    ) -> Prompt:
        """The prompt is cut at `limit` tokens."""
        turns = read_messages(messages)
        offered = [] if options.tool_choice == "none" else read_tools(options.tools or ())
        check_schemas(tool.parameters for tool in offered if tool.strict)
        if offered and not self.format.calls:
            raise BadArgument(
                "This model has no form of tool call that moeedge knows. Leave out 'tools'.", "tools"
            )
        tools = [tool for tool in offered if options.chosen_tool in (None, tool.name)]
        must_call = options.tool_choice not in ("auto", "none")
        if must_call and not tools:
            raise BadArgument(
                "tool_choice must be 'auto', 'none', 'required' with some tools, or a tool's name.",
                "tool_choice",
            )
        forced = must_call or schema is not None
        begun = self._take_final_message(turns, forced) if options.continue_final_message else None

        thinking = False if begun else options.wants_thinking
        if (
            forced and thinking is None
        ):  # A grammar starts at once, unless the caller has asked for reasoning.
            thinking = False
        reasoning = self.format.reasoning
        section: Section = "content"

        def ending(text: str) -> Markup:
            nonlocal section
            suffix, section = self._opening(text, thinking, forced, bool(tools))
            if begun:
                suffix += f"{CHANNEL}final{MESSAGE}" if self.format.is_harmony else ""
                section = "content"
            return Markup(suffix, begun or "")

        turns = fit_to_template(turns, self.format, self._source)
        tokens = self._encode(turns, offered, self._variables(options, thinking), ending, limit)
        may_reason = reasoning is not None and (reasoning.on_by_default if thinking is None else thinking)
        budget = options.reasoning_budget
        if budget is None and options.reasoning_effort and "reasoning_effort" not in self._source:
            budget = EFFORT_BUDGETS[options.reasoning_effort]
        return Prompt(
            tokens,
            section,
            bool(begun),
            may_reason,
            budget,
            tools,
            must_call,
            options.parallel_tool_calls,
            schema,
        )

    @staticmethod
    def _take_final_message(turns: list[Turn], forced: bool) -> str:
        if len(turns) < 2 or turns[-1]["role"] != "assistant" or "tool_calls" in turns[-1]:
            raise MoeEdgeError(
                "To be continued, the last message must be the assistant's text, after another."
            )
        if forced and turns[-1]["content"]:
            raise MoeEdgeError("An answer that has been begun cannot be held to a schema or a required tool.")
        return str(turns.pop()["content"])

    def _variables(self, options: ChatOptions, thinking: bool | None) -> dict[str, Any]:
        variables = dict(options.chat_template_kwargs)
        if thinking is not None:
            variables |= {"enable_thinking": thinking, "thinking": thinking}
        if effort := options.reasoning_effort or ("none" if options.wants_thinking is False else None):
            variables["reasoning_effort"] = _NEAREST_EFFORT.get(effort, effort)
        return variables

    def _opening(
        self, text: str, thinking: bool | None, forced: bool, has_tools: bool
    ) -> tuple[str, Section]:
        """Returns what to add to the template's text, so that reasoning is open or closed as it should be."""
        reasoning, harmony = self.format.reasoning, self.format.is_harmony
        if not reasoning:
            return "", "between" if has_tools else "content"
        closed: Section = "header" if harmony else "between"
        is_open = text.rstrip().endswith(reasoning.start)
        if thinking is False and is_open:
            return reasoning.closing, closed
        if thinking is False and reasoning.on_by_default and not text.rstrip().endswith(reasoning.end):
            return reasoning.opening + reasoning.closing + NEXT_MESSAGE * harmony, closed
        if (
            thinking and forced and not is_open
        ):  # The grammar waits for the reasoning's end, so it must start.
            return reasoning.opening, "reasoning"
        return "", "reasoning" if is_open else closed

    def _encode(
        self,
        turns: list[Turn],
        tools: list[Tool],
        variables: Mapping[str, Any],
        ending: Callable[[str], Markup],
        limit: int,
    ) -> list[int]:
        def encode(turns: list[Turn], definitions: Sequence[Any]) -> list[int]:
            options = {**variables, "tools": definitions or None}
            return self.template.encode(turns, limit, options=options, ending=ending)

        definitions = [tool.definition for tool in tools]
        try:
            return encode(turns, definitions)
        except TemplateFailed:
            for candidate in chain([definitions], repaired_tools(tools)):
                with contextlib.suppress(TemplateFailed):
                    encode([{"role": "user", "content": "Hello"}], candidate)
                    definitions = candidate
                    break
            for repaired in chain([turns], repaired_turns(turns, self.format)):
                with contextlib.suppress(TemplateFailed):
                    return encode(repaired, definitions)
            raise
