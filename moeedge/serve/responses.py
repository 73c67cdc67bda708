"""The reply to /v1/responses: its items, and the events that stream them."""

from __future__ import annotations

import secrets
import time
from collections.abc import Iterator
from itertools import count

import msgspec

from moeedge.chat.tools import ToolCall
from moeedge.language_model import Model
from moeedge.serve.blocks import AnswerBlock, BlockReply
from moeedge.serve.errors import ApiError
from moeedge.serve.reply import Json
from moeedge.serve.responses_request import ResponsesChat, ResponsesRequest
from moeedge.serve.responses_tools import CALLABLE_TYPES, CUSTOM_INPUT, OfferedTool
from moeedge.serve.sampling import sampling_keywords
from moeedge.serve.translation import pack_reasoning

_MOST_ECHOED_BYTES = 64 << 10


class ResponsesReply(BlockReply):
    REQUEST = ResponsesRequest
    IGNORED = (
        *("store", "user", "safety_identifier", "service_tier", "client_metadata", "stream_options"),
        *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
        *("storage_routing", "access_programs", "image", "max_tool_calls"),  # The last counts hosted tools.
        *("truncation", "context_management"),  # A prompt past the context is refused, so nothing is hidden.
    )

    def __init__(self, model: Model, name: str, request: ResponsesRequest) -> None:
        chat = ResponsesChat(request)
        self._offered = chat.toolbox.offered
        self._wants_summary = chat.wants_summary
        self._sequence = count()
        limit = model.context_length if request.max_output_tokens is None else request.max_output_tokens
        sampling = sampling_keywords(model, **request.sampling())
        self._envelope: Json = _echo(request) | {
            "id": f"resp_{secrets.token_hex(12)}",
            "object": "response",
            "created_at": int(time.time()),
            "model": name,
            "store": False,
            "temperature": sampling.get("temperature"),
            "top_p": sampling.get("top_p", 1.0),
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": [],
            "usage": None,
        }
        self._follow(model.chat(chat.messages, limit, **chat.keywords, **sampling), stream=request.stream)

    def error_event(self, error: ApiError) -> bytes:
        """OpenAI's SDK raises only for an event with `error`, and Codex reads only `response.failed`."""
        failure = {"code": "server_error", "message": error.message}
        if self._open:
            self._open.cut_short = True
        response = self._body() | {"status": "failed", "error": failure, "incomplete_details": None}
        events: list[Json] = [
            {"type": "response.failed", "response": response},
            {"type": "error", "param": None} | failure | self.error_body(error),
        ]
        return b"".join(map(self._encode, events))

    def _encode(self, event: Json) -> bytes:
        return super()._encode(event | {"sequence_number": next(self._sequence)})

    def _body(self) -> Json:
        answer = self.answer
        return self._envelope | {
            "status": "incomplete" if self.cut_short else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if self.cut_short else None,
            "output": [self._item(block) for block in self.blocks],
            "usage": {
                "input_tokens": answer.prompt_tokens,
                "input_tokens_details": {
                    "cached_tokens": answer.timing.cached_tokens,
                    "cache_write_tokens": 0,
                },
                "output_tokens": answer.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": answer.reasoning_tokens},
                "total_tokens": answer.prompt_tokens + answer.completion_tokens,
            },
        }

    def _item(self, block: AnswerBlock, *, ended: bool = True) -> Json:
        status = "in_progress" if not ended else "incomplete" if block.cut_short else "completed"
        item: Json = {"id": self._item_id(block)}
        if block.call:
            tool = self._tool(block.call)
            item |= {"call_id": block.call.id, "name": tool.name}
            item |= {"namespace": tool.namespace} if tool.namespace else {}
            if tool.is_custom:
                return item | {"type": "custom_tool_call", "input": block.text}
            return item | {"type": "function_call", "arguments": block.text, "status": status}
        item["status"] = status
        if block.kind == "text":
            return item | {"type": "message", "role": "assistant", "content": [self._part(block)] * ended}
        return item | {
            "type": "reasoning",
            "summary": [self._part(block)] * (ended and self._wants_summary),
            "content": [{"type": "reasoning_text", "text": block.text}] * ended,
            "encrypted_content": pack_reasoning(block.text) if ended else None,
        }

    def _item_id(self, block: AnswerBlock) -> str:
        if block.call:
            return f"ctc_{block.id}" if self._tool(block.call).is_custom else f"fc_{block.id}"
        return f"msg_{block.id}" if block.kind == "text" else f"rs_{block.id}"

    def _part(self, block: AnswerBlock) -> Json:
        if block.kind == "text":
            return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}
        return {"type": "summary_text" if self._wants_summary else "reasoning_text", "text": block.text}

    def _tool(self, call: ToolCall) -> OfferedTool:
        """A model may call a tool that does not exist, and the client then tells it so."""
        return self._offered.get(call.name) or OfferedTool(call.name, None, is_custom=False)

    def _call_text(self, call: ToolCall) -> str:
        text = call.arguments.get(CUSTOM_INPUT)
        return text if self._tool(call).is_custom and isinstance(text, str) else super()._call_text(call)

    def _answer_started(self) -> Iterator[Json]:
        yield {"type": "response.created", "response": self._envelope}
        yield {"type": "response.in_progress", "response": self._envelope}

    def _block_started(self, block: AnswerBlock) -> Iterator[Json]:
        item = self._item(block, ended=False)
        yield {"type": "response.output_item.added", "output_index": block.index, "item": item}
        if not block.call:
            yield self._part_event(block, "added")

    def _block_grew(self, block: AnswerBlock, text: str) -> Iterator[Json]:
        yield self._text_event(block, "delta", text)

    def _block_ended(self, block: AnswerBlock) -> Iterator[Json]:
        yield self._text_event(block, "done", block.text)
        if not block.call:
            yield self._part_event(block, "done")
        yield {"type": "response.output_item.done", "output_index": block.index, "item": self._item(block)}

    def _answer_ended(self) -> Iterator[Json]:
        response = self._body()
        yield {"type": f"response.{response['status']}", "response": response}

    def _part_event(self, block: AnswerBlock, stage: str) -> Json:
        subject = "reasoning_summary_part" if self._is_summary(block) else "content_part"
        return {"type": f"response.{subject}.{stage}", "part": self._part(block)} | self._place(block)

    def _text_event(self, block: AnswerBlock, stage: str, text: str) -> Json:
        if block.call and self._tool(block.call).is_custom:
            subject, field = "custom_tool_call_input", "input"
        elif block.call:
            subject, field = "function_call_arguments", "arguments"
        elif block.kind == "text":
            subject, field = "output_text", "text"
        else:
            subject, field = "reasoning_summary_text" if self._wants_summary else "reasoning_text", "text"
        event: Json = {"type": f"response.{subject}.{stage}", "delta" if stage == "delta" else field: text}
        return event | self._place(block) | ({"logprobs": []} if block.kind == "text" else {})

    def _place(self, block: AnswerBlock) -> Json:
        place = {"item_id": self._item_id(block), "output_index": block.index}
        if block.call:
            return place
        return place | {"summary_index" if self._is_summary(block) else "content_index": 0}

    def _is_summary(self, block: AnswerBlock) -> bool:
        return block.kind == "reasoning" and self._wants_summary


def _echo(request: ResponsesRequest) -> Json:
    """A response repeats its request. A large value is left out, as every waiting request would keep it."""

    def kept(value: object, otherwise: object = None) -> object:
        encoded = msgspec.json.encode(value)
        return msgspec.Raw(encoded) if len(encoded) <= _MOST_ECHOED_BYTES else otherwise

    return {
        "instructions": kept(request.instructions),
        "max_output_tokens": request.max_output_tokens,
        "metadata": kept(request.metadata or {}),
        "parallel_tool_calls": request.parallel_tool_calls,
        "reasoning": kept(request.reasoning),
        "text": kept({"format": request.text.get("format") or {"type": "text"}}),
        "tool_choice": kept(request.tool_choice, "auto"),
        "tools": kept([tool for tool in request.tools if tool.get("type") in CALLABLE_TYPES], []),
    }
