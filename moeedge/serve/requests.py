"""The fields of a request. Any other field is refused, with an error that names it."""

from __future__ import annotations

import re
from codecs import BOM_UTF8
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from moeedge.serve.errors import ApiError, unsupported
from moeedge.serve.reply import Reply

MAX_MESSAGES = 4096
MAX_TOOLS = 128
MAX_VALUES = 100_000


class Strict(Struct, forbid_unknown_fields=True, kw_only=True, omit_defaults=True):
    pass


class Part(Struct):
    type: str
    text: str = ""


class Call(Struct):
    name: str
    arguments: str


class ToolCall(Struct):
    function: Call
    id: str = ""
    type: Literal["function"] = "function"


class Message(Struct):
    """Unknown fields are allowed here, because clients send back every field that an answer had."""

    role: str
    content: str | list[Part] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None
    reasoning: Any = None  # Some servers' name for `reasoning_content`, which clients send back.
    refusal: str | None = None
    function_call: Any = None
    audio: Any = None


class Function(Strict):
    name: Annotated[str, Meta(pattern=r"^[\w.-]{1,64}\Z")]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(Strict):
    type: Literal["function"]
    function: Function


class Schema(Struct):
    schema: dict[str, Any] = {}


class Format(Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: Schema | None = None


class StreamOptions(Struct):
    include_usage: bool | None = None


class ApiRequest(Strict, kw_only=True):
    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[int, float] | None = None
    seed: int | None = None
    stop: str | list[str] = []
    # OpenAI's API lacks these fields, but local servers usually have them.
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    ignore_eos: bool = False

    def sampling(self) -> dict[str, Any]:
        # The fields from `temperature` on have the same names in Settings.
        shared = ApiRequest.__struct_fields__[ApiRequest.__struct_fields__.index("temperature") :]
        return {name: getattr(self, name) for name in shared}


class CompletionRequest(ApiRequest, kw_only=True):
    prompt: str | list[int | str | list[int]]
    logprobs: int | None = None


class ChatRequest(ApiRequest, kw_only=True):
    messages: Annotated[list[Message], Meta(min_length=1, max_length=MAX_MESSAGES)]
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    response_format: Format | None = None
    tools: Annotated[list[Tool], Meta(max_length=MAX_TOOLS)] = []
    tool_choice: Literal["auto", "none", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, bool | int | str] = {}


def parse_request(body: bytes, route: type[Reply], context: int) -> Struct:
    # A parsed JSON value takes far more memory than its text, so values are counted before parsing.
    # The context is added to the limit because a prompt of token ids has one value for each token.
    if sum(map(body.count, b",[{")) > (limit := MAX_VALUES + context):
        raise ApiError(
            f"The body has over {limit:,} commas and brackets. Send less.", code="body_too_complex"
        )
    try:
        fields = msgspec.json.decode(body.removeprefix(BOM_UTF8), type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ApiError(f"The body is not a JSON object in UTF-8: {error}.", code="invalid_json") from None
    given = {name: value for name, value in fields.items() if value is not None and name not in route.IGNORED}
    for name in sorted(given.keys() - set(route.REQUEST.__struct_encode_fields__)):
        if given.pop(name) != route.NEUTRAL_VALUES.get(name):
            raise unsupported(name[:100])
    try:
        return msgspec.convert(given, route.REQUEST, str_keys=True)
    except msgspec.ValidationError as error:
        field = re.search(r"at `\$\.(.*)`", str(error)) or re.search("field `(.*)`", str(error))
        raise ApiError(
            f"The request is not valid: {error!s:.300}.", param=field[1][:100] if field else None
        ) from None
