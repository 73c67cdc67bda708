"""Choosing what holds an answer's next token: the forced end of its reasoning, a grammar, or nothing."""

from __future__ import annotations

import contextlib
from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec
from typing import NamedTuple

from tokenizers import Tokenizer

from moeedge.chat.constraints import ForcedTokens, GrammarConstraint, OptionalConstraint, Vocabulary
from moeedge.chat.formats import FINAL_HEADER, NEXT_MESSAGE
from moeedge.chat.grammars import Grammars
from moeedge.chat.parser import AnswerParser, NewCall
from moeedge.chat.prompt import Prompt, PromptMaker
from moeedge.chat.schema import BadSchema
from moeedge.chat.tools import Tool
from moeedge.errors import MoeEdgeError
from moeedge.runtime.sampling import Sampler

_CHARACTER_TOKENS = 3  # Reasoning may pass its budget by this many tokens, to finish a character.
# Other answers wait while a call's grammar is compiled. So with more tools, it holds only their names.
_MOST_GUIDED_TOOLS = 32


class ChatParts(NamedTuple):
    """What all of a model's chats share."""

    tokenizer: Tokenizer
    prompts: PromptMaker
    grammars: Grammars
    vocabulary: Callable[[], Vocabulary]  # It takes a while to make, so that waits until it is needed.


class Steering:
    """Grammars that were asked for are compiled at once, so a bad schema is refused before any work."""

    def __init__(self, parts: ChatParts, prompt: Prompt, parser: AnswerParser, sampler: Sampler) -> None:
        self._parts = parts
        self._prompt = prompt
        self._parser = parser
        self._sampler = sampler
        self._has_ended_reasoning = False
        self._ends_with_grammar = False  # Once that is finished, it allows only a stop token.
        self._call_grammar = partial(parts.grammars.for_call, parallel=prompt.parallel)
        self._answer_grammar: GrammarConstraint | None = None  # It waits here for the reasoning's end.
        self._strict_grammar: GrammarConstraint | None = None
        strict = [tool for tool in prompt.tools if tool.strict]
        if prompt.is_forced:
            self._answer_grammar = self._compile(partial(parts.grammars.for_answer, prompt), prompt.tools)
        elif strict:
            self._strict_grammar = self._compile(self._call_grammar, strict)
        self._must_hold_calls = prompt.is_forced or bool(strict)
        self._guides_calls = self._must_hold_calls or self._can_guide_calls()
        if prompt.is_forced and not parser.is_reasoning:
            self._start_answer("")

    def feed(self, text: str) -> None:
        """Gives the parser a token's text. The token that ends the reasoning may also begin the answer."""
        if self._answer_grammar:
            while text and self._parser.is_reasoning:
                self._parser.add(text[0])
                text = text[1:]
            if not self._parser.is_reasoning:
                text = self._start_answer(text)
        self._parser.add(text)

    def update(self, reasoning_tokens: int, *, inside_character: bool) -> None:
        call = self._parser.take_new_call()
        if self._ends_with_grammar:
            return
        if self._sampler.constraint and not self._sampler.constraint.finished:
            return
        self._sampler.constraint = None
        budget = self._prompt.reasoning_budget
        spent = reasoning_tokens - (_CHARACTER_TOKENS if inside_character else 0)
        if call and (self._must_hold_calls if self._parser.is_reasoning else self._guides_calls):
            self._start_call(call)
            self._ends_with_grammar = bool(self._sampler.constraint) and not self._prompt.parallel
        elif self._parser.is_reasoning and budget is not None and spent >= budget:
            self._end_reasoning()

    def instead_of_end(self, token: int) -> int:
        """A model that would stop while it reasons has not yet given what was required, so it must go on."""
        has_called = self._parser.ends_with_drafted_calls
        return self._end_reasoning() if self._answer_grammar and not has_called else token

    def _can_guide_calls(self) -> bool:
        """A grammar keeps a small model from writing a broken call, so one is used even if not asked for."""
        syntax = self._parts.prompts.format.calls
        if self._prompt.tools and syntax and syntax.is_json and find_spec("llguidance"):
            with contextlib.suppress(MoeEdgeError):
                self._parts.vocabulary()  # It is made now, and not in the middle of a step that others share.
                return True
        return False

    def _start_answer(self, begun: str) -> str:
        """Returns the text that was begun, or nothing if the grammar does not allow it."""
        grammar = self._answer_grammar
        assert grammar
        self._answer_grammar = None
        self._sampler.constraint = grammar
        self._ends_with_grammar = True
        return begun if grammar.accept_text(begun) else ""

    def _start_call(self, call: NewCall) -> None:
        if self._must_hold_calls:
            grammar = self._required_call_grammar(call.tools)
            if grammar.accept_text(call.text):
                self._sampler.constraint = grammar
            return
        is_quick = len(call.tools) <= _MOST_GUIDED_TOOLS
        tools = call.tools if is_quick else [tool.without_schema() for tool in call.tools]
        with contextlib.suppress(MoeEdgeError):
            grammar = self._compile(self._call_grammar, tools)
            if grammar.accept_text(call.text):
                self._sampler.constraint = OptionalConstraint(grammar, self._parts.vocabulary().size)

    def _required_call_grammar(self, tools: list[Tool]) -> GrammarConstraint:
        if self._strict_grammar and tools == self._prompt.tools and all(tool.strict for tool in tools):
            return self._strict_grammar.copy()
        return self._compile(self._call_grammar, tools)

    def _end_reasoning(self) -> int:
        """Returns the first of the tokens that are now forced."""
        chat_format = self._parts.prompts.format
        assert chat_format.reasoning
        text = chat_format.reasoning.closing.rstrip()
        # gpt-oss could just open another message of reasoning. It gets one chance to call a tool instead.
        may_call = self._prompt.tools and not self._has_ended_reasoning
        if chat_format.is_harmony and not self._prompt.is_forced and not may_call:
            text += NEXT_MESSAGE + FINAL_HEADER
        self._has_ended_reasoning = True
        tokens: list[int] = self._parts.tokenizer.encode(text, add_special_tokens=False).ids
        self._sampler.constraint = ForcedTokens(tokens)
        return tokens[0]

    def _compile(self, write: Callable[[Sequence[Tool]], str], tools: Sequence[Tool]) -> GrammarConstraint:
        """Tools that are not strict promise nothing, so past the limits they are held only to their names."""
        vocabulary = self._parts.vocabulary()
        if not all(tool.strict for tool in tools):
            with contextlib.suppress(BadSchema):
                return GrammarConstraint(vocabulary, write(tools))
        try:
            return GrammarConstraint(
                vocabulary, write([x if x.strict else x.without_schema() for x in tools])
            )
        except BadSchema as error:
            raise self._with_culprit(error, [tool for tool in tools if tool.strict]) from None

    def _with_culprit(self, error: BadSchema, tools: Sequence[Tool]) -> BadSchema:
        """Names the first tool whose schema fails, alone or together with those before it."""

        def fault(count: int) -> BadSchema | None:
            try:
                GrammarConstraint(self._parts.vocabulary(), self._call_grammar(tools[:count]))
            except BadSchema as found:
                return found
            return None

        index = bisect_left(range(1, len(tools) + 1), True, key=lambda count: fault(count) is not None)
        if index == len(tools):
            return error
        return BadSchema((fault(index + 1) or error).reason, tools[index].name)
