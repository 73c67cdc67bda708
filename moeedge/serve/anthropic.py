"""The replies to Anthropic's /v1/messages and /v1/messages/count_tokens."""

from __future__ import annotations

import secrets
from collections.abc import Iterator

from moeedge.chat.options import ChatOptions
from moeedge.errors import TooLong
from moeedge.language_model import Model
from moeedge.serve.anthropic_request import AnthropicChat, AnthropicRequest
from moeedge.serve.blocks import AnswerBlock, BlockReply
from moeedge.serve.errors import ApiError
from moeedge.serve.reply import Json, Reply, server_sent_event
from moeedge.serve.sampling import sampling_keywords
from moeedge.serve.translation import pack_reasoning

# Tokenising takes memory, so a count stops this far past the context.
MOST_EXCESS_TOKENS = 32_768

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
}
_STOP_REASONS = {"end": "end_turn", "stop": "stop_sequence", "context": "model_context_window_exceeded"}


class _AnthropicRoute(Reply):
    REQUEST = AnthropicRequest
    IGNORED = (
        *("metadata", "service_tier", "speed", "inference_geo", "user_profile_id", "workspace_id"),
        *("cache_control", "diagnostics", "betas", "billing_policy", "server_timeout_minutes"),
        *("fallbacks", "fallback_credit_token"),  # They are for refusals by Anthropic's classifiers.
        "container",  # Only hosted tools use it.
        "context_management",  # A prompt past the context is refused, so nothing is hidden.
    )

    @classmethod
    def error_body(cls, error: ApiError) -> Json:
        kind = _ERROR_TYPES.get(error.status, "api_error" if error.status >= 500 else "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": error.message}}

    def error_event(self, error: ApiError) -> bytes:
        return server_sent_event(self.error_body(error), "error")


class TokenCountReply(_AnthropicRoute):
    def __init__(self, model: Model, name: str, request: AnthropicRequest) -> None:
        self._count = _count_tokens(model, AnthropicChat(request))

    def whole(self) -> Json:
        return {"input_tokens": self._count}


class AnthropicReply(_AnthropicRoute, BlockReply):
    def __init__(self, model: Model, name: str, request: AnthropicRequest) -> None:
        chat = AnthropicChat(request)
        self._shows_thinking = chat.shows_thinking
        self._envelope = {
            "id": f"msg_{secrets.token_hex(12)}",
            "type": "message",
            "role": "assistant",
            "model": name,
        }
        try:
            answer = model.chat(
                chat.messages,
                model.context_length if request.max_tokens is None else request.max_tokens,
                json_schema=chat.schema,
                stop=request.stop_sequences,
                **chat.options,
                **sampling_keywords(model, **request.sampling()),
            )
        except TooLong:
            raise _too_long(model, _count_tokens(model, chat)) from None
        self._follow(answer, stream=request.stream)

    def _body(self) -> Json:
        content = [self._content(block, ended=True) for block in self.blocks]
        return self._envelope | self._ending() | {"content": content, "usage": self._usage()}

    def _ending(self) -> Json:
        answer = self.answer
        if answer.tool_calls and not self.cut_short:
            return {"stop_reason": "tool_use", "stop_sequence": None}
        reason = _STOP_REASONS.get(answer.stop_reason or "", "max_tokens")
        return {"stop_reason": reason, "stop_sequence": answer.stop_string}

    def _usage(self, *, ended: bool = True) -> Json:
        """In this API `input_tokens` leaves out those from the cache."""
        answer, cached = self.answer, self.answer.timing.cached_tokens
        return {
            "input_tokens": answer.prompt_tokens - cached,
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": answer.completion_tokens if ended else 0,
            "output_tokens_details": {"thinking_tokens": answer.reasoning_tokens if ended else 0},
        }

    def _content(self, block: AnswerBlock, *, ended: bool) -> Json:
        if call := block.call:
            arguments = call.arguments if ended else {}
            return {"type": "tool_use", "id": call.id, "name": call.name, "input": arguments}
        if block.kind == "text":
            return {"type": "text", "text": block.text}
        shown = block.text if self._shows_thinking else ""
        return {"type": "thinking", "thinking": shown, "signature": self._signature(block) if ended else ""}

    def _signature(self, block: AnswerBlock) -> str:
        """Thinking that is not shown travels in the signature, so that it still reaches the next prompt."""
        return pack_reasoning("" if self._shows_thinking else block.text)

    def _answer_started(self) -> Iterator[Json]:
        empty: Json = {
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(ended=False),
        }
        yield {"type": "message_start", "message": self._envelope | empty}

    def _block_started(self, block: AnswerBlock) -> Iterator[Json]:
        content = self._content(block, ended=False)
        yield {"type": "content_block_start", "index": block.index, "content_block": content}

    def _block_grew(self, block: AnswerBlock, text: str) -> Iterator[Json]:
        if block.call:
            yield _delta(block, type="input_json_delta", partial_json=text)
        elif block.kind == "text":
            yield _delta(block, type="text_delta", text=text)
        elif self._shows_thinking:
            yield _delta(block, type="thinking_delta", thinking=text)
        else:  # A client gives up on a stream that is silent for long.
            yield {"type": "ping"}

    def _block_ended(self, block: AnswerBlock) -> Iterator[Json]:
        if block.kind == "reasoning":
            yield _delta(block, type="signature_delta", signature=self._signature(block))
        yield {"type": "content_block_stop", "index": block.index}

    def _answer_ended(self) -> Iterator[Json]:
        yield {"type": "message_delta", "delta": self._ending(), "usage": self._usage()}
        yield {"type": "message_stop"}


def _delta(block: AnswerBlock, **delta: str) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": delta}


def _count_tokens(model: Model, chat: AnthropicChat) -> int:
    limit = model.context_length + MOST_EXCESS_TOKENS
    try:
        count = len(model.prompts.make(chat.messages, ChatOptions(**chat.options), chat.schema, limit).tokens)
    except TooLong:
        count = limit
    if count >= limit:
        raise _too_long(model, limit, "Counting stopped there. ")
    return count


def _too_long(model: Model, count: int, remark: str = "") -> ApiError:
    """Clients match the first sentence, which is Anthropic's own, to know that they must compact."""
    return ApiError(
        f"prompt is too long: {count} tokens > {model.context_length - 1} maximum. {remark}"
        "Shorten it, or start the server with a larger --context."
    )
