"""The answer in a chat: a generation that is parsed as it goes, and steered by what the parser finds."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

from moeedge.chat.harmony_parser import HarmonyParser
from moeedge.chat.output import Delta
from moeedge.chat.parser import AnswerParser
from moeedge.chat.prompt import Prompt, PromptMaker
from moeedge.chat.steering import ChatParts, Steering
from moeedge.chat.tag_parser import TagParser
from moeedge.chat.tools import ToolCall
from moeedge.errors import MoeEdgeError
from moeedge.runtime.generation import Generation, StopReason, Token
from moeedge.runtime.sampling import Sampler
from moeedge.runtime.scheduler import Scheduler
from moeedge.runtime.streaming import TextStream


class ChatToken(Token):
    """`text` is what the token adds to the content. A tool call comes whole, with the token that ends it."""

    reasoning: str = ""
    tool_calls: Sequence[ToolCall] = ()


class Answer(Generation[ChatToken]):
    """An iterator of tokens. `content`, `reasoning` and `tool_calls` grow as it goes."""

    def __init__(self, scheduler: Scheduler, parts: ChatParts, prompt: Prompt, sampler: Sampler) -> None:
        self.content = ""
        self.reasoning = ""
        self.tool_calls: list[ToolCall] = []
        self.reasoning_tokens = 0
        self._parallel = prompt.parallel
        self._parser = parser_for(parts.prompts, prompt)
        self._steering = Steering(parts, prompt, self._parser, sampler)
        stream = TextStream(parts.tokenizer, reversed(prompt.tokens) if prompt.continues else [])
        super().__init__(scheduler, prompt.tokens, sampler, stream, parts.prompts.stop_tokens)

    def finish(self) -> Answer:
        """Generates the rest of the answer, and returns it."""
        for _ in self:
            pass
        return self

    @property
    def message(self) -> dict[str, Any]:
        """The answer so far, as a message to add to the conversation."""
        message: dict[str, Any] = {"role": "assistant", "content": self.content}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = [call.as_dict() for call in self.tool_calls]
        return message

    @property
    def parsed(self) -> Any:
        """Finishes the answer, and returns its JSON, as an instance if `json_schema` was a Pydantic class."""
        self.finish()
        if self.tool_calls:
            return None
        read = getattr(self.sampler.settings.json_schema, "model_validate_json", json.loads)
        try:
            return read(self.content)
        except ValueError as error:
            remedy = " Allow more tokens." if self.stop_reason in ("max_tokens", "context") else ""
            raise MoeEdgeError(f"The answer is not the JSON that was asked for: {error}{remedy}") from None

    @property
    def _holding(self) -> bool:
        return super()._holding or self._parser.holding

    def _append(self, token: int) -> None:
        super()._append(self._steering.instead_of_end(token) if token in self._eos else token)

    def _decode(self, token: int) -> ChatToken:
        if self._parser.is_reasoning:
            self.reasoning_tokens += 1
        if stand_in := self._parser.tokens.stand_ins.get(token):
            text = self._stream.flush() + stand_in
        elif self._parser.section in ("between", "content", "response"):
            text = self._next_text(token)
        else:  # No stop string applies here, so none may flush half of a character.
            text = self._stream.add(token)
        self._steering.feed(text)
        self._steering.update(self.reasoning_tokens, inside_character=self._stream.held.endswith("\ufffd"))
        return self._extend(ChatToken(token, ""), self._parser.take())

    def _flush(self, last: ChatToken, reason: StopReason) -> ChatToken:
        if self.stop_string is None:
            self._parser.add(self._stream.flush())
            self._parser.finish(cut_short=reason != "end")
        return self._extend(last, self._parser.take(), final=True)

    def _extend(self, token: ChatToken, delta: Delta, *, final: bool = False) -> ChatToken:
        """Stop strings apply to the content alone, so that they cannot cut reasoning or a call short."""
        content = self._stops.add(delta.content)
        if final:
            content += self._stops.flush()
        calls = delta.tool_calls if self._parallel else delta.tool_calls[: 1 - len(self.tool_calls)]
        self.content += content
        self.reasoning += delta.reasoning
        self.tool_calls += calls
        extended = ChatToken(token.id, token.text + content)
        extended.reasoning = token.reasoning + delta.reasoning
        extended.tool_calls = [*token.tool_calls, *calls]
        return extended

    def _limit_reached(self) -> StopReason | None:
        return "end" if self.tool_calls and not self._parallel else super()._limit_reached()


def parser_for(prompts: PromptMaker, prompt: Prompt) -> AnswerParser:
    special_tokens = prompts.template.controls
    if prompts.format.is_harmony:
        return HarmonyParser(special_tokens, prompt.tools, prompt.section)
    is_json = prompt.schema is not None
    return TagParser(prompts.format, special_tokens, prompt.tools, prompt.section, content_is_json=is_json)
