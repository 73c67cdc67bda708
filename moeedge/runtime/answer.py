"""The answer in a chat: a generation that is parsed as it goes, and steered by what the parser finds."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from typing import Any, NamedTuple

from tokenizers import Tokenizer

from moeedge.chat.grammars import Grammars
from moeedge.chat.parser import AnswerParser, Delta
from moeedge.chat.prompt import Prompt, PromptMaker
from moeedge.chat.schema import BadSchema
from moeedge.chat.tools import Tool, ToolCall
from moeedge.errors import MoeEdgeError
from moeedge.runtime.constraints import ForcedTokens, GrammarConstraint, Vocabulary
from moeedge.runtime.generation import Generation, StopReason, Token
from moeedge.runtime.sampling import Sampler
from moeedge.runtime.scheduler import Scheduler
from moeedge.runtime.streaming import TextStream


class ChatToken(Token):
    """`text` is what the token adds to the content. A tool call comes whole, with the token that ends it."""

    reasoning: str = ""
    tool_calls: Sequence[ToolCall] = ()


class ChatParts(NamedTuple):
    """What all of a model's chats share."""

    tokenizer: Tokenizer
    prompts: PromptMaker
    grammars: Grammars
    vocabulary: Callable[[], Vocabulary]  # It takes a while to make, so that waits until it is needed.


class Answer(Generation[ChatToken]):
    """An iterator of tokens. `content`, `reasoning` and `tool_calls` grow as it goes."""

    def __init__(self, scheduler: Scheduler, parts: ChatParts, prompt: Prompt, sampler: Sampler) -> None:
        self.content = ""
        self.reasoning = ""
        self.tool_calls: list[ToolCall] = []
        self.reasoning_tokens = 0
        self._parts = parts
        self._prompt = prompt
        special_tokens = parts.prompts.template.controls
        is_json = prompt.schema is not None
        self._parser = AnswerParser(
            parts.prompts.format, special_tokens, prompt.tools, prompt.section, content_is_json=is_json
        )
        self._forced = prompt.must_call or is_json
        self._guides_calls = not self._forced and self._prepare_call_grammar()
        # It is compiled now, so that a bad schema is refused before any work is done.
        self._answer_grammar = self._compile(parts.grammars.for_answer(prompt)) if self._forced else None
        stream = TextStream(parts.tokenizer, reversed(prompt.tokens) if prompt.continues else [])
        super().__init__(scheduler, prompt.tokens, sampler, stream, parts.prompts.stop_tokens)
        self._steer()

    def finish(self) -> Answer:
        """Generates the rest of the answer, and returns it."""
        for _ in self:
            pass
        return self

    @property
    def message(self) -> dict[str, Any]:
        """The answer so far, as a message to add to the conversation."""
        optional = {"reasoning_content": self.reasoning, "tool_calls": [x.as_dict() for x in self.tool_calls]}
        return {"role": "assistant", "content": self.content} | {k: v for k, v in optional.items() if v}

    @property
    def parsed(self) -> Any:
        """Finishes the answer, and returns its JSON, as an instance if `json_schema` was a Pydantic class."""
        self.finish()
        if self.tool_calls:
            return None
        try:
            return getattr(self.sampler.settings.json_schema, "model_validate_json", json.loads)(self.content)
        except ValueError as error:
            remedy = "Allow more tokens." if self.stop_reason in ("max_tokens", "context") else ""
            raise MoeEdgeError(
                f"The answer is not the JSON that was asked for: {error} {remedy}".strip()
            ) from None

    @property
    def _holding(self) -> bool:
        return super()._holding or self._parser.holding

    def _decode(self, token: int) -> ChatToken:
        marker = self._parser.marker_tokens.get(token)
        self.reasoning_tokens += self._parser.section == "reasoning"
        text = self._stream.flush() + marker if marker else self._next_text(token)
        decoded = self._extend(ChatToken(token, ""), self._parser.add(text))
        self._steer()
        return decoded

    def _flush(self, last: ChatToken, reason: StopReason) -> ChatToken:
        if self.stop_string is None:
            last = self._extend(last, self._parser.add(self._stream.flush()))
            last = self._extend(last, self._parser.finish(cut_short=reason != "end"))
        return self._extend(last, Delta(), final=True)

    def _extend(self, token: ChatToken, delta: Delta, *, final: bool = False) -> ChatToken:
        """Stop strings apply to the content alone, so that they cannot cut reasoning or a call short."""
        content = self._stops.flush() if final else self._stops.add(delta.content)
        calls = delta.tool_calls if self._prompt.parallel else delta.tool_calls[: 1 - len(self.tool_calls)]
        self.content += content
        self.reasoning += delta.reasoning
        self.tool_calls += calls
        extended = ChatToken(token.id, token.text + content)
        extended.reasoning = token.reasoning + delta.reasoning
        extended.tool_calls = [*token.tool_calls, *calls]
        return extended

    def _limit_reached(self) -> StopReason | None:
        return "end" if self.tool_calls and not self._prompt.parallel else super()._limit_reached()

    def _steer(self) -> None:
        """Chooses what holds the next token: the reasoning's forced end, a grammar, or nothing."""
        sampler, budget = self.sampler, self._prompt.reasoning_budget
        holds_to_the_end = self._forced and not self._answer_grammar
        if sampler.constraint and sampler.constraint.finished and not holds_to_the_end:
            sampler.constraint = None
        if self._parser.section in ("reasoning", "draft"):
            reasoning = self._parts.prompts.format.reasoning
            if (
                reasoning
                and budget is not None
                and self.reasoning_tokens >= budget
                and not sampler.constraint
            ):
                sampler.constraint = ForcedTokens(self._encode(reasoning.closing.rstrip()))
        elif self._answer_grammar:
            sampler.constraint, self._answer_grammar = self._answer_grammar, None
        elif self._guides_calls and not sampler.constraint and (call := self._parser.new_call()):
            self._start_call(*call)

    def _prepare_call_grammar(self) -> bool:
        """Returns whether a call that the model chooses to make is held to its tool's schema."""
        tools, syntax = self._prompt.tools, self._parts.prompts.format.calls
        if strict := [tool for tool in tools if tool.strict]:
            self._compile(self._parts.grammars.for_call(strict, self._prompt.parallel))
        elif tools and syntax and syntax.is_json and find_spec("llguidance"):
            self._parts.vocabulary()  # It is made now, and not in the middle of a step that others share.
        else:
            return False
        return True

    def _start_call(self, tools: list[Tool], begun: str) -> None:
        # Strict tools have compiled before, so a failure here is from a tool that promises nothing.
        for candidates in (tools, [tool if tool.strict else tool.without_schema() for tool in tools]):
            with contextlib.suppress(BadSchema):
                constraint = self._compile(self._parts.grammars.for_call(candidates, self._prompt.parallel))
                for token in self._encode(begun):
                    constraint.accept(token)
                self.sampler.constraint = constraint
                return

    def _compile(self, grammar: str) -> GrammarConstraint:
        return GrammarConstraint(self._parts.vocabulary(), grammar)

    def _encode(self, text: str) -> list[int]:
        return list(self._parts.tokenizer.encode(text, add_special_tokens=False).ids) if text else []
