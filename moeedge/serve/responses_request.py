"""A request to /v1/responses, and its translation into a chat."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from moeedge.serve.errors import ApiError, unsupported
from moeedge.serve.reply import Json
from moeedge.serve.requests import MAX_MESSAGES
from moeedge.serve.responses_tools import CUSTOM_INPUT, Toolbox, qualified_name
from moeedge.serve.translation import Transcript, leave_out, read_as, read_options, unpack_reasoning

_STATELESS = "This server stores nothing. Set 'store' to false, and send the whole conversation as 'input'."
_REMEDIES = {
    "previous_response_id": _STATELESS,
    "conversation": _STATELESS,
    "prompt": "This server stores no prompts. Send the text as 'instructions'.",
    "background": "This server stores nothing. Leave it out, and set 'stream' for a long answer.",
    "top_logprobs": "Ask /v1/chat/completions for log-probabilities.",
}


class ResponsesRequest(Struct, kw_only=True):
    input: str | Annotated[list[Json], Meta(max_length=MAX_MESSAGES)] = ""
    model: str | None = None
    instructions: str | None = None
    stream: bool = False
    max_output_tokens: Annotated[int, Meta(ge=0)] | None = None
    tools: list[Json] = []
    tool_choice: Literal["auto", "none", "required"] | Json = "auto"
    parallel_tool_calls: bool = True
    reasoning: Json = {}
    text: Json = {}
    include: list[str] = []
    metadata: Any = None
    temperature: float | None = None
    top_p: float | None = None
    # OpenAI's API lacks these fields, but local servers usually have them.
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None
    ignore_eos: bool | None = None
    chat_template_kwargs: Json = {}
    # These are read only to be refused with a remedy.
    previous_response_id: Any = None
    conversation: Any = None
    prompt: Any = None
    background: Any = None
    top_logprobs: Any = None

    def sampling(self) -> Json:
        penalties = "presence_penalty", "frequency_penalty", "repetition_penalty"
        names = "temperature", "top_p", "top_k", "min_p", "seed", "ignore_eos", *penalties
        return {name: getattr(self, name) for name in names}


class _Reasoning(Struct):
    effort: str | None = None
    summary: str | None = None
    generate_summary: str | None = None  # The older name of `summary`.


class _Format(Struct):
    type: Literal["text", "json_object", "json_schema"] = "text"
    schema: Json | None = None


class _Text(Struct):
    format: _Format | None = None


class _Message(Struct):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[Json] = ""


class _Part(Struct):
    text: str = ""
    refusal: str = ""


class _Answered(Struct):
    content: str | list[_Part] = ""


class _ReasoningItem(Struct):
    content: str | list[_Part] = ""
    summary: str | list[_Part] = ""
    encrypted_content: str | None = None


class _Call(Struct):
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str | Json = ""
    input: str = ""


class _Result(Struct):
    call_id: str = ""
    output: str | list[Json] = ""


class _MoreTools(Struct):
    tools: list[Json] = []


class ResponsesChat:
    """`messages` and `keywords` are the arguments of `Model.chat`."""

    def __init__(self, request: ResponsesRequest) -> None:
        for field, remedy in _REMEDIES.items():
            if getattr(request, field):
                raise unsupported(field, remedy)
        if "message.output_text.logprobs" in request.include:
            leave_out("the value of include", "message.output_text.logprobs")
        self.toolbox = Toolbox()
        self.toolbox.add(request.tools, "tools")
        self.messages = self._read_input(request)
        reasoning = read_options(_Reasoning, request.reasoning, "reasoning")
        self.wants_summary = (reasoning.summary or reasoning.generate_summary) not in (None, "none")
        self.keywords = self.toolbox.keywords(request.tool_choice) | {
            "parallel_tool_calls": request.parallel_tool_calls,
            "reasoning_effort": reasoning.effort,
            "chat_template_kwargs": request.chat_template_kwargs,
            "json_schema": _schema(read_options(_Text, request.text, "text").format),
        }

    def _read_input(self, request: ResponsesRequest) -> list[Json]:
        transcript = Transcript()
        if request.instructions:
            transcript.add("system", request.instructions)
        given = request.input
        items = [{"role": "user", "content": given}] if given and isinstance(given, str) else list(given)
        for index, item in enumerate(items):
            assert isinstance(item, dict)
            self._read_item(transcript, item, f"input[{index}]", newest=index == len(items) - 1)
        if not transcript.messages:
            raise ApiError("There is nothing to answer. Give 'input' as text or as messages.", param="input")
        return transcript.messages

    def _read_item(self, transcript: Transcript, item: Json, path: str, *, newest: bool) -> None:
        kind = item.get("type") or ("item_reference" if item.keys() - {"type"} == {"id"} else "message")
        if kind == "message" and item.get("role") == "assistant":
            transcript.add_text(_joined(read_as(_Answered, item, path).content, ""))
        elif kind == "message":
            message = read_as(_Message, item, path)
            transcript.add(message.role, message.content)
        elif kind == "reasoning":
            reasoning = read_as(_ReasoningItem, item, path)
            transcript.add_reasoning(
                _joined(reasoning.content, "")
                or unpack_reasoning(reasoning.encrypted_content)
                or _joined(reasoning.summary, "\n\n")
            )
        elif kind in ("function_call", "custom_tool_call"):
            call = read_as(_Call, item, path)
            arguments = call.arguments if kind == "function_call" else {CUSTOM_INPUT: call.input}
            transcript.add_call(call.call_id, qualified_name(call.namespace, call.name), arguments)
        elif kind in ("function_call_output", "custom_tool_call_output"):
            result = read_as(_Result, item, path)
            transcript.add_result(result.call_id, result.output)
        elif kind in ("additional_tools", "tool_search_output"):
            self.toolbox.add(read_as(_MoreTools, item, path).tools, f"{path}.tools")
        elif kind == "item_reference":
            raise unsupported("item_reference", _STATELESS)
        elif newest:
            raise ApiError(
                f"The last item has the type {kind!r:.60}, which moeedge cannot answer. "
                "End with a message or a function's output.",
                param=path,
            )
        else:
            leave_out("an item of type", kind)


def _joined(parts: str | Sequence[_Part], between: str) -> str:
    return parts if isinstance(parts, str) else between.join(part.text or part.refusal for part in parts)


def _schema(text_format: _Format | None) -> Json | None:
    if not text_format or (text_format.type == "text" and text_format.schema is None):
        return None
    if (text_format.type == "json_schema") != (text_format.schema is not None):
        raise ApiError("text.format needs both the type 'json_schema' and a 'schema'.", param="text.format")
    return {"type": "object"} if text_format.schema is None else text_format.schema
