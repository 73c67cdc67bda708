"""From a chat request to tokens, and to the rule that its answer must follow."""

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

_OWN_VARIABLES = {"messages", "tools", "add_generation_prompt"}


class Prompt(NamedTuple):
    tokens: list[int]
    state: State  # That the answer starts in.
    functions: list[Function]  # That it may call.
    rule: Rule | None


def make_prompt(model: Model, dialect: Dialect, request: ChatRequest) -> Prompt:
    if request.tools and not dialect.opener:
        raise unsupported("tools", "Tool calls work with the Granite and Qwen templates.")
    check_schemas(tool.function.parameters or {} for tool in request.tools)
    options: dict[str, Any] = dict(request.chat_template_kwargs)
    if request.tools and request.tool_choice != "none":
        options["tools"] = msgspec.to_builtins(request.tools)
    if taken := request.chat_template_kwargs.keys() & _OWN_VARIABLES:
        raise unsupported(f"chat_template_kwargs.{min(taken)}", "The request's own fields set that.")
    messages = [turn for message in request.messages for turn in _turns(message, dialect)]
    tokens = model.template.encode(messages, model.context_length, options=options)
    thinking = model.tokenizer.decode(tokens[-4:], skip_special_tokens=False).rstrip().endswith(THINK)
    functions, schema = _functions(request), _schema(request)
    forced = request.tool_choice not in ("auto", "none")

    if functions and schema is not None:
        raise unsupported("response_format", "It cannot go with tools that the model may call.")
    if forced or schema is not None:  # The answer is held to its form from the first token, so cannot reason.
        opening = f"\n{END_THINK}\n\n" * thinking + (dialect.opener or "") * forced
        tokens += model.tokenizer.encode(opening, add_special_tokens=False).ids
        if forced:
            return Prompt(
                tokens,
                "tool",
                functions,
                Rule(dialect.call_rules(functions, several=request.parallel_tool_calls)),
            )
        return Prompt(tokens, "content", [], Rule(json_rule("body", schema or {})))

    rule, strict = None, any(each.strict for each in functions)
    if functions and (strict or not dialect.calls_in_xml):
        if (opener := model.tokenizer.token_to_id(dialect.opener or "")) is not None:
            rule = Rule(dialect.call_rules(functions, several=request.parallel_tool_calls), opener)
        elif strict:
            raise unsupported("strict", "This model has no token that starts a call.")
    state: State = "reasoning" if thinking else "opening" if dialect.reasons or functions else "content"
    return Prompt(tokens, state, functions, rule)


def _functions(request: ChatRequest) -> list[Function]:
    choice, functions = request.tool_choice, [tool.function for tool in request.tools]
    if isinstance(choice, Tool):
        functions = [each for each in functions if each.name == choice.function.name]
    if not functions and choice not in ("auto", "none"):
        raise ApiError("tool_choice asks for a tool that is not in 'tools'.", param="tool_choice")
    return [] if choice == "none" else functions


def _schema(request: ChatRequest) -> dict[str, Any] | None:
    wanted = request.response_format
    if wanted and wanted.json_schema and wanted.type != "json_schema":
        raise unsupported("response_format.json_schema", "Set the format's type to 'json_schema'.")
    if not wanted or wanted.type == "text":
        return None
    if wanted.type == "json_object":
        return {"type": "object"}
    if not wanted.json_schema:
        raise ApiError("response_format needs its 'json_schema'.", param="response_format.json_schema")
    return wanted.json_schema.schema


def _turns(message: Message, dialect: Dialect) -> list[dict[str, Any]]:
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
    turn |= {"reasoning_content": message.reasoning} if isinstance(message.reasoning, str) else {}
    turn |= {k: v for k in ("name", "reasoning_content", "tool_call_id") if (v := getattr(message, k))}
    if calls := message.tool_calls:
        try:
            made = [
                {"name": c.function.name, "arguments": json.loads(c.function.arguments or "{}")}
                for c in calls
            ]
        except (ValueError, RecursionError):
            raise ApiError("A tool call's arguments are not JSON.", param="messages") from None
        if dialect.shows_calls:
            turn["tool_calls"] = [
                {"id": c.id, "type": c.type, "function": f} for c, f in zip(calls, made, strict=True)
            ]
        elif dialect.opener:
            spelled = turn | {"content": Verbatim(dialect.spell(made))}
            # A call must start its turn, so any text goes in a turn before it.
            return [turn, spelled] if content.strip() else [spelled]
        else:
            raise unsupported("tool_calls", "Tool calls work with the Granite and Qwen templates.")
    return [turn]
