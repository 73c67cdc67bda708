"""Turns a chat request into prompt tokens, and into the grammar that its answer must follow."""

from __future__ import annotations

import json
from typing import Any, NamedTuple

import msgspec

from moeedge.model.template import Verbatim
from moeedge.runtime.grammar import Rule, json_rule
from moeedge.runtime.model import Model
from moeedge.runtime.schema import check_schemas
from moeedge.serve.dialect import END_THINK, THINK, Dialect, State
from moeedge.serve.errors import ApiError, unsupported
from moeedge.serve.requests import ChatRequest, Function, Message, Tool

_RESERVED_VARIABLES = {"messages", "tools", "add_generation_prompt"}


class Prompt(NamedTuple):
    tokens: list[int]
    state: State  # The state in which the answer starts.
    functions: list[Function]  # The functions that the model may call.
    rule: Rule | None


def make_prompt(model: Model, dialect: Dialect, request: ChatRequest) -> Prompt:
    if request.tools and not dialect.call_start:
        raise unsupported("tools", "Tool calls work with the Granite and Qwen templates.")
    check_schemas(tool.function.parameters or {} for tool in request.tools)
    options: dict[str, Any] = dict(request.chat_template_kwargs)
    if request.tools and request.tool_choice != "none":
        options["tools"] = msgspec.to_builtins(request.tools)
    if reserved := request.chat_template_kwargs.keys() & _RESERVED_VARIABLES:
        raise unsupported(
            f"chat_template_kwargs.{min(reserved)}", "The server sets that variable from the request."
        )
    messages = [turn for message in request.messages for turn in _template_turns(message, dialect)]
    tokens = model.template.encode(messages, model.context_length, options=options)
    thinking = model.tokenizer.decode(tokens[-4:], skip_special_tokens=False).rstrip().endswith(THINK)
    functions = _callable_functions(request)
    schema = _response_schema(request)
    must_call = request.tool_choice not in ("auto", "none")

    if functions and schema is not None:
        raise unsupported("response_format", "It cannot be combined with tools that the model may call.")
    if must_call or schema is not None:
        # The grammar applies from the answer's first token, so the prompt must close any open reasoning.
        suffix = f"\n{END_THINK}\n\n" if thinking else ""
        if must_call:
            suffix += dialect.call_start or ""
        tokens += model.tokenizer.encode(suffix, add_special_tokens=False).ids
        if must_call:
            grammar = dialect.call_grammar(functions, parallel=request.parallel_tool_calls)
            return Prompt(tokens, "tool", functions, Rule(grammar))
        return Prompt(tokens, "content", [], Rule(json_rule("body", schema or {})))

    rule = None
    strict = any(each.strict for each in functions)
    if functions and (strict or not dialect.calls_in_xml):
        if (start_token := model.tokenizer.token_to_id(dialect.call_start or "")) is not None:
            rule = Rule(dialect.call_grammar(functions, parallel=request.parallel_tool_calls), start_token)
        elif strict:
            raise unsupported("strict", "This model has no token that starts a call.")
    if thinking:
        return Prompt(tokens, "reasoning", functions, rule)
    state: State = "undecided" if dialect.has_reasoning or functions else "content"
    return Prompt(tokens, state, functions, rule)


def _callable_functions(request: ChatRequest) -> list[Function]:
    choice = request.tool_choice
    functions = [tool.function for tool in request.tools]
    if isinstance(choice, Tool):
        functions = [each for each in functions if each.name == choice.function.name]
    if not functions and choice not in ("auto", "none"):
        raise ApiError("tool_choice asks for a tool that is not in 'tools'.", param="tool_choice")
    return [] if choice == "none" else functions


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


def _template_turns(message: Message, dialect: Dialect) -> list[dict[str, Any]]:
    """Converts one message of the API into the one or two that the chat template is given."""
    for field in ("function_call", "audio"):
        if getattr(message, field):
            raise unsupported(field, "A message may have text and tool_calls.")
    content = message.content or message.refusal or ""
    if isinstance(content, list):
        if other := next((part.type for part in content if part.type != "text"), None):
            raise unsupported(other[:100], "A message's parts must all be text.")
        content = "\n".join(part.text for part in content)
    role = "system" if message.role.lower() == "developer" else message.role
    turn: dict[str, Any] = {"role": role, "content": content}
    if isinstance(message.reasoning, str):
        turn["reasoning_content"] = message.reasoning
    turn |= {k: v for k in ("name", "reasoning_content", "tool_call_id") if (v := getattr(message, k))}
    if calls := message.tool_calls:
        try:
            parsed = [
                {"name": c.function.name, "arguments": json.loads(c.function.arguments or "{}")}
                for c in calls
            ]
        except (ValueError, RecursionError):
            raise ApiError("A tool call's arguments are not JSON.", param="messages") from None
        if dialect.renders_calls:
            turn["tool_calls"] = [
                {"id": c.id, "type": c.type, "function": f} for c, f in zip(calls, parsed, strict=True)
            ]
        elif dialect.call_start:
            call_turn = turn | {"content": Verbatim(dialect.render_calls(parsed))}
            # A call must start its turn, so any text goes in a turn before it.
            return [turn, call_turn] if content.strip() else [call_turn]
        else:
            raise unsupported("tool_calls", "Tool calls work with the Granite and Qwen templates.")
    return [turn]
