"""The reply to /v1/chat/completions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import msgspec

from moeedge.runtime.answer import Answer, ChatToken
from moeedge.runtime.generation import Token
from moeedge.runtime.model import Model
from moeedge.runtime.sampling import Logprobs
from moeedge.serve.choices import ChoicesReply
from moeedge.serve.errors import ApiError, unsupported
from moeedge.serve.reply import Json
from moeedge.serve.requests import ChatRequest
from moeedge.serve.sampling import sampling_keywords


class ChatReply(ChoicesReply):
    REQUEST = ChatRequest
    ID_PREFIX = "chatcmpl"
    OBJECT = "chat.completion"
    CHUNK_OBJECT = "chat.completion.chunk"

    generation: Answer

    def __init__(self, model: Model, name: str, request: ChatRequest) -> None:
        if request.top_logprobs and not request.logprobs:
            raise ApiError("top_logprobs needs logprobs to be true.", param="top_logprobs")
        for field in ("function_call", "audio"):
            if any(getattr(message, field) for message in request.messages):
                raise unsupported(field, "A message may have text and tool_calls.")
        limits = (request.max_completion_tokens, request.max_tokens)
        self._vocabulary = model.vocabulary if request.logprobs else None
        self._call_count = 0
        self._sent_role = False
        answer = model.chat(
            msgspec.to_builtins(request.messages),
            next((each for each in limits if each is not None), model.context_length),
            logprobs=request.top_logprobs if request.logprobs else None,
            json_schema=_response_schema(request),
            tools=msgspec.to_builtins(request.tools),
            tool_choice=msgspec.to_builtins(request.tool_choice),
            parallel_tool_calls=request.parallel_tool_calls,
            reasoning_effort=request.reasoning_effort,
            chat_template_kwargs=request.chat_template_kwargs,
            **sampling_keywords(model, **request.sampling()),
        )
        super().__init__(answer, name, request)

    def choice(self, tokens: Sequence[ChatToken], last: bool) -> Json:
        calls = [call.as_dict() for token in tokens for call in token.tool_calls]
        if self.stream:
            calls = [call | {"index": index} for index, call in enumerate(calls, self._call_count)]
        self._call_count += len(calls)
        optional = {
            "content": "".join(token.text for token in tokens),
            "reasoning_content": "".join(token.reasoning for token in tokens),
            "tool_calls": calls,
        }
        message = {} if self._sent_role else {"role": "assistant", "content": None if calls else ""}
        self._sent_role = True
        return {"delta" if self.stream else "message": message | {k: v for k, v in optional.items() if v}}

    def finish_reason(self) -> str:
        reason = super().finish_reason()
        return "tool_calls" if self._call_count and reason == "stop" else reason

    def logprobs(self, scored: Sequence[tuple[Token, Logprobs]]) -> Json:
        return {
            "content": [
                self._entry(token.id, each.chosen)
                | {"top_logprobs": [self._entry(*x) for x in each.likeliest.items()]}
                for token, each in scored
            ]
        }

    def _entry(self, token: int, logprob: float) -> Json:
        assert self._vocabulary
        data = self._vocabulary.bytes_of(token)
        return {"token": data.decode(errors="replace"), "logprob": logprob, "bytes": list(data)}


def _response_schema(request: ChatRequest) -> dict[str, Any] | None:
    response_format = request.response_format
    if response_format and response_format.json_schema and response_format.type != "json_schema":
        raise unsupported("response_format.json_schema", "Set the format's type to 'json_schema'.")
    if not response_format or response_format.type == "text":
        return None
    if response_format.type == "json_object":
        return {"type": "object"}
    if not response_format.json_schema:
        raise ApiError("response_format needs its 'json_schema'.", param="response_format.json_schema")
    return response_format.json_schema.schema
