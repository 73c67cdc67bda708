"""What a request may say. Any other field is refused by name."""

from __future__ import annotations

import re
from codecs import BOM_UTF8
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from moeedge.runtime.settings import Settings
from moeedge.serve.errors import ApiError, unsupported

R = TypeVar("R", bound="ApiRequest")

MAX_MESSAGES, MAX_TOOLS, MAX_VALUES = 4096, 128, 100_000
# These change nothing in an answer.
_IGNORED = {"user", "metadata", "safety_identifier", "prompt_cache_key", "service_tier"}
# Each is taken only at the value that asks for nothing.
_ONLY = {"n": 1, "best_of": 1, "echo": False, "suffix": "", "store": False, "modalities": ["text"]}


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
    """Clients send back whatever fields an answer had, so unknown ones pass here."""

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
    temperature: float = 1.0
    top_p: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: dict[int, float] | None = None
    seed: int | None = None
    stop: str | list[str] = []
    # Not OpenAI's, but usual among local servers.
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    ignore_eos: bool = False

    def settings(self, **own: Any) -> Settings:
        shared = ApiRequest.__struct_fields__[ApiRequest.__struct_fields__.index("temperature") :]
        seed = None if self.seed is None else self.seed % (1 << 64)
        given: dict[str, Any] = {name: getattr(self, name) for name in shared} | {"seed": seed} | own
        return Settings(**given)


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
    chat_template_kwargs: dict[str, bool | int | str] = {}


def parse_request(body: bytes, kind: type[R], context: int) -> R:
    # A value takes far more memory once it is parsed. A prompt of token ids may have one for each position.
    if sum(map(body.count, b",[{")) > (most := MAX_VALUES + context):
        raise ApiError(f"The body has over {most:,} commas and brackets. Send less.", code="body_too_complex")
    try:
        fields = msgspec.json.decode(body.removeprefix(BOM_UTF8), type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ApiError(f"The body is not a JSON object in UTF-8: {error}.", code="invalid_json") from None
    given = {name: value for name, value in fields.items() if value is not None and name not in _IGNORED}
    for name in sorted(given.keys() - kind.__struct_fields__):
        if given.pop(name) != _ONLY.get(name):
            raise unsupported(name[:100])
    try:
        return msgspec.convert(given, kind, str_keys=True)
    except msgspec.ValidationError as error:
        field = re.search(r"at `\$\.(.*)`", str(error)) or re.search("field `(.*)`", str(error))
        raise ApiError(
            f"The request is not valid: {error!s:.300}.", param=field[1][:100] if field else None
        ) from None
