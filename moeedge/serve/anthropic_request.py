"""A request to Anthropic's /v1/messages, and its translation into a chat."""

from __future__ import annotations

import json
import re
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from moeedge.serve.errors import ApiError
from moeedge.serve.reply import Json
from moeedge.serve.requests import MAX_MESSAGES
from moeedge.serve.translation import (
    Transcript,
    function_tool,
    leave_out,
    no_such_tool,
    read_as,
    read_options,
    unpack_reasoning,
)

# Claude Code starts its system prompt with this. It changes between requests, so no prefix would be reused.
_BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header:(?: *[\w-]+=[^;\s]*;?)*\s*")


class _Message(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[Json] = ""


class _SystemBlock(Struct):
    text: str


class _ToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class _Format(Struct):
    type: Literal["json_schema"]
    schema: Json


class AnthropicRequest(Struct, kw_only=True):
    messages: Annotated[list[_Message], Meta(min_length=1, max_length=MAX_MESSAGES)]
    model: str | None = None
    system: str | list[_SystemBlock] = ""
    stream: bool = False
    max_tokens: int | None = None
    stop_sequences: list[str] = []
    tools: list[Json] = []
    tool_choice: _ToolChoice | None = None
    thinking: Json = {}
    output_config: Json = {}
    output_format: _Format | None = None  # The older name of `output_config.format`.
    mcp_servers: list[Any] = []
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    # Anthropic's API lacks these fields, but local servers usually have them.
    min_p: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None
    ignore_eos: bool | None = None
    chat_template_kwargs: Json = {}

    def sampling(self) -> Json:
        names = "temperature", "top_p", "top_k", "min_p", "repetition_penalty", "seed", "ignore_eos"
        return {name: getattr(self, name) for name in names}


class _Thinking(Struct):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"] | None = None
    budget_tokens: Annotated[int, Meta(ge=0)] | None = None
    display: str | None = None


class _OutputConfig(Struct):
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None
    format: _Format | None = None


class _Tool(Struct):
    name: str
    input_schema: Json
    description: str = ""
    input_examples: list[Any] = []
    strict: bool = False


class _Text(Struct):
    text: str


class _Thought(Struct):
    thinking: str = ""
    signature: str = ""
    data: str = ""  # A redacted block has only this.


class _ToolUse(Struct):
    id: str
    name: str
    input: Any = None


class _ToolResult(Struct):
    tool_use_id: str
    content: str | list[Json] = ""
    is_error: bool = False
    status: str = ""


class _Source(Struct):
    type: str
    data: str = ""
    content: str | list[Json] = ""


class _Document(Struct):
    source: _Source | str = ""
    title: str = ""
    context: str = ""
    content: list[Json] = []


class _ToolChange(Struct):
    tool: Json = {}


class AnthropicChat:
    """`options` are the fields of `ChatOptions`."""

    def __init__(self, request: AnthropicRequest) -> None:
        thinking = read_options(_Thinking, request.thinking, "thinking")
        output = read_options(_OutputConfig, request.output_config, "output_config")
        output_format = output.format or request.output_format
        self.schema = output_format.schema if output_format else None
        self.shows_thinking = thinking.display != "omitted"
        self._tools: dict[str, Json] = {}
        for index, tool in enumerate(request.tools):
            self._offer(tool, f"tools[{index}]")
        if request.mcp_servers:
            leave_out("the hosted tools of", "mcp_servers")
        self.messages = self._read_messages(request)
        self.options: Json = self._tool_options(request.tool_choice or _ToolChoice()) | {
            "continue_final_message": request.messages[-1].role == "assistant",
            "chat_template_kwargs": request.chat_template_kwargs,
        }
        # Clients that do not ask for thinking read the first block as text, and allow few tokens.
        if thinking.type == "disabled" or not (thinking.type or output.effort):
            said = request.chat_template_kwargs.keys() & {"enable_thinking", "thinking"}
            self.options["thinking"] = None if said and not thinking.type else False
        else:
            budget = thinking.budget_tokens
            self.options |= {"thinking": True, "reasoning_effort": output.effort, "reasoning_budget": budget}

    def _offer(self, given: Json, path: str) -> None:
        if given.get("type") not in (None, "custom"):
            return leave_out("the hosted tool", given["type"])
        tool = read_as(_Tool, given, path)
        examples = [f"Example input: {json.dumps(x, ensure_ascii=False)}" for x in tool.input_examples]
        description = "\n".join(filter(None, [tool.description, *examples]))
        self._tools[tool.name] = function_tool(tool.name, description, tool.input_schema, tool.strict)

    def _tool_options(self, choice: _ToolChoice) -> Json:
        if (choice.type == "tool" and choice.name not in self._tools) or (
            choice.type == "any" and not self._tools
        ):
            raise no_such_tool()
        choices = {"auto": "auto", "none": "none", "any": "required", "tool": {"name": choice.name}}
        return {
            "tools": list(self._tools.values()),
            "tool_choice": choices[choice.type],
            "parallel_tool_calls": not choice.disable_parallel_tool_use,
        }

    def _read_messages(self, request: AnthropicRequest) -> list[Json]:
        transcript = Transcript()
        texts = [request.system] if isinstance(request.system, str) else [x.text for x in request.system]
        if system := "\n\n".join(filter(None, (_BILLING_HEADER.sub("", text) for text in texts))):
            transcript.add("system", system)
        readers = {"user": _read_user, "assistant": _read_assistant, "system": self._read_system}
        for index, message in enumerate(request.messages):
            readers[message.role](transcript, _as_blocks(message.content), f"messages[{index}].content")
        if not transcript.messages:
            raise ApiError("There is nothing to answer. Give a message from the user.", param="messages")
        return transcript.messages

    def _read_system(self, transcript: Transcript, blocks: list[Json], path: str) -> None:
        parts = []
        for block in blocks:
            if block.get("type") == "tool_addition":  # One that only names a tool is offered already.
                if isinstance(definition := read_as(_ToolChange, block, path).tool.get("definition"), dict):
                    self._offer(definition, path)
            elif block.get("type") == "text":
                parts.append(block)
            else:
                leave_out("a block of type", block.get("type"))
        if any(part.get("text") for part in parts):
            transcript.add("system", parts)


def _read_assistant(transcript: Transcript, blocks: list[Json], path: str) -> None:
    transcript.add_text("".join(read_as(_Text, x, path).text for x in blocks if x.get("type") == "text"))
    for block in blocks:
        kind = block.get("type")
        if kind in ("thinking", "redacted_thinking"):
            thought = read_as(_Thought, block, path)
            transcript.add_reasoning(thought.thinking or unpack_reasoning(thought.signature or thought.data))
        elif kind == "tool_use":
            call = read_as(_ToolUse, block, path)
            transcript.add_call(call.id, call.name, call.input)
        elif kind != "text":  # A note here would be in the model's own voice, and it would copy that.
            leave_out("a block of type", kind)


def _read_user(transcript: Transcript, blocks: list[Json], path: str) -> None:
    results = [read_as(_ToolResult, x, path) for x in blocks if x.get("type") == "tool_result"]
    parts = _as_parts([x for x in blocks if x.get("type") != "tool_result"], path)
    for result in results:
        content = _as_parts(_as_blocks(result.content), path)
        if result.is_error or result.status == "failed":
            content.insert(0, _text_part("The tool failed:"))
        if result is results[-1]:
            # An image beside a result came from the tool. The user could not remove it, were it refused.
            content += [part for part in parts if part.get("type") != "text"]
            parts = [part for part in parts if part.get("type") == "text"]
        transcript.add_result(result.tool_use_id, content)
    if parts or not results:
        transcript.add("user", parts)


def _as_parts(blocks: list[Json], path: str) -> list[Json]:
    """Opens the blocks that hold text. The chat layer decides what becomes of the others."""
    parts = []
    for block in blocks:
        kind = block.get("type")
        if kind == "tool_reference":
            parts.append(_text_part(f"The tool {block.get('tool_name')} is available."))
        elif kind in ("document", "search_result"):
            parts += _open_document(read_as(_Document, block, path), path) or [block]
        else:
            parts.append(block)
    return parts


def _open_document(document: _Document, path: str) -> list[Json]:
    """Returns nothing for one that is not text, such as a PDF."""
    source = document.source
    if isinstance(source, str):  # A search result's source is its address.
        headings, content = [document.title, source], document.content
    elif source.type in ("text", "content"):
        headings, content = [document.title, document.context], _as_blocks(source.data or source.content)
    else:
        return []
    return [_text_part(heading) for heading in headings if heading] + _as_parts(content, path)


def _as_blocks(content: str | list[Json]) -> list[Json]:
    return [_text_part(content)] if isinstance(content, str) else content


def _text_part(text: str) -> Json:
    return {"type": "text", "text": text}
