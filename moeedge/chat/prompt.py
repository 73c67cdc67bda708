"""Turning messages, tools and options into a prompt, and into what its answer must follow."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from tokenizers import Tokenizer

from moeedge.chat.formats import CALL, FINAL_HEADER, NEXT_MESSAGE, ChatFormat, recognise_format
from moeedge.chat.messages import Turn, read_messages
from moeedge.chat.options import EFFORT_BUDGETS, ChatOptions
from moeedge.chat.parser import Section
from moeedge.chat.renderer import ChatRenderer
from moeedge.chat.schema import Schema
from moeedge.chat.tools import Tool, read_tools
from moeedge.errors import BadArgument, MoeEdgeError
from moeedge.model.template import ChatTemplate, Message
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

    @property
    def is_forced(self) -> bool:
        """All that follows the reasoning is held to a grammar."""
        return self.must_call or self.schema is not None


class PromptMaker:
    def __init__(self, tokenizer: Tokenizer, text: TextSettings) -> None:
        self.template = ChatTemplate(tokenizer, text)
        self._source = text.chat_template or ""
        self._renderer = ChatRenderer(self.template, self._source)
        stop_tokens = set(text.stop_tokens)
        # gpt-oss's first release did not list the token that ends a call as a stop token.
        call_token = tokenizer.token_to_id(CALL)
        if call_token is not None and recognise_format(self._source).is_harmony:
            stop_tokens.add(call_token)
        self.stop_tokens = sorted(stop_tokens)

    @property
    def format(self) -> ChatFormat:
        return self._renderer.format

    def make(
        self, messages: Sequence[Message], options: ChatOptions, schema: Schema | None, limit: int
    ) -> Prompt:
        """The prompt is cut at `limit` tokens."""
        turns = read_messages(messages)
        offered = self._offered_tools(options)
        tools = _callable_tools(offered, options)
        forced = options.must_call or schema is not None
        begun = _take_final_message(turns, forced) if options.continue_final_message else ""
        thinking = options.wants_thinking
        if begun or (
            forced and thinking is None
        ):  # A grammar starts at once, unless reasoning was asked for.
            thinking = False

        text = self._renderer.render(turns, offered, _variables(options, thinking), limit)
        opening, section = self._opening(text, thinking, forced, bool(tools))
        text += opening
        if begun:
            text += FINAL_HEADER if self.format.is_harmony else self._renderer.space_before_answer
            text += self.template.quoted(begun, limit)
            section = "content"
        return Prompt(
            tokens=self.template.tokenize(text, limit),
            section=section,
            continues=bool(begun),
            may_reason=self._may_reason(thinking),
            reasoning_budget=self._reasoning_budget(options),
            tools=tools,
            must_call=options.must_call,
            parallel=options.parallel_tool_calls,
            schema=schema,
        )

    def _offered_tools(self, options: ChatOptions) -> list[Tool]:
        tools = [] if options.tool_choice == "none" else read_tools(options.tools or ())
        if tools and not self.format.calls:
            message = "This model has no form of tool call that moeedge knows. Leave out 'tools'."
            raise BadArgument(message, "tools")
        return tools

    def _may_reason(self, thinking: bool | None) -> bool:
        reasoning = self.format.reasoning
        return reasoning is not None and (reasoning.on_by_default if thinking is None else thinking)

    def _reasoning_budget(self, options: ChatOptions) -> int | None:
        takes_effort = "reasoning_effort" in self._source
        if options.reasoning_budget is None and options.reasoning_effort and not takes_effort:
            return EFFORT_BUDGETS[options.reasoning_effort]
        return options.reasoning_budget

    def _opening(
        self, text: str, thinking: bool | None, forced: bool, has_tools: bool
    ) -> tuple[str, Section]:
        """Returns what to add to the template's text, so that reasoning is open or closed as it should be."""
        reasoning = self.format.reasoning
        if not reasoning:
            return "", "between" if has_tools else "content"
        outside: Section = "header" if self.format.is_harmony else "between"
        if text.rstrip().endswith(reasoning.start):
            return (reasoning.closing, outside) if thinking is False else ("", "reasoning")
        if thinking and forced:  # The grammar waits for the reasoning's end, so it must start.
            return reasoning.opening, "reasoning"
        if thinking is False and reasoning.on_by_default and not text.rstrip().endswith(reasoning.end):
            next_message = NEXT_MESSAGE if self.format.is_harmony else ""
            return reasoning.opening + reasoning.closing + next_message, outside
        return "", outside


def _callable_tools(offered: list[Tool], options: ChatOptions) -> list[Tool]:
    tools = [tool for tool in offered if options.chosen_tool in (None, tool.name)]
    if options.must_call and not tools:
        message = "tool_choice must be 'auto', 'none', 'required' with some tools, or a tool's name."
        raise BadArgument(message, "tool_choice")
    return tools


def _take_final_message(turns: list[Turn], forced: bool) -> str:
    if len(turns) < 2 or turns[-1]["role"] != "assistant" or "tool_calls" in turns[-1]:
        raise MoeEdgeError("To be continued, the last message must be the assistant's text, after another.")
    if forced and turns[-1]["content"]:
        raise MoeEdgeError("An answer that has been begun cannot be held to a schema or a required tool.")
    return str(turns.pop()["content"])


def _variables(options: ChatOptions, thinking: bool | None) -> dict[str, Any]:
    variables = dict(options.chat_template_kwargs)
    if thinking is not None:
        variables |= {"enable_thinking": thinking, "thinking": thinking}
    effort = "none" if options.wants_thinking is False else None
    if effort := options.reasoning_effort or effort:
        variables["reasoning_effort"] = _NEAREST_EFFORT.get(effort, effort)
    return variables
