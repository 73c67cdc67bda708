"""Reading the JSON files that a user gives to `run`, in the forms that other tools save."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from moeedge.chat.schema import check_schemas
from moeedge.chat.tools import read_tools
from moeedge.errors import MoeEdgeError
from moeedge.model.files import MAX_TEXT_BYTES

# These are Anthropic's and MCP's names for a tool's `parameters`.
_PARAMETERS_ALIASES = "input_schema", "inputSchema"


def read_json_file(path: Path) -> Any:
    """Takes UTF-8 with or without a BOM, and UTF-16, which Windows PowerShell writes."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_TEXT_BYTES + 1)
    except OSError as error:
        raise MoeEdgeError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    if len(data) > MAX_TEXT_BYTES:
        raise MoeEdgeError(f"{path} is over the limit of {MAX_TEXT_BYTES >> 20} MiB. Use a shorter file.")
    try:
        return json.loads(data)
    except UnicodeDecodeError:
        raise MoeEdgeError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise MoeEdgeError(f"{path} is not valid JSON: {error}. Correct the file.") from None


def read_schema_file(path: Path) -> dict[str, Any]:
    """Takes a JSON schema, alone or inside OpenAI's `response_format`."""
    schema = read_json_file(path)
    # JSON Schema ignores these keys, so a wrapper that was left on would allow any answer.
    for wrapper in ("response_format", "json_schema", "schema"):
        if isinstance(schema, dict) and isinstance(schema.get(wrapper), dict):
            schema = schema[wrapper]
    if not isinstance(schema, dict):
        raise MoeEdgeError(f'{path} is not a JSON schema. Write an object, such as {{"type": "object"}}.')
    check_schemas([schema])
    return schema


def read_tools_file(path: Path) -> list[Any]:
    """Takes one tool, a list of them, or an object with that list under `tools`."""
    given = read_json_file(path)
    if isinstance(given, dict):
        given = given.get("tools", [given])
    if not (isinstance(given, list) and given):
        raise MoeEdgeError(f'{path} has no tools. Write a list like [{{"name": "f", "parameters": {{}}}}].')
    tools = [_with_parameters(tool) if isinstance(tool, dict) else tool for tool in given]
    try:
        read_tools(tools)
    except MoeEdgeError as error:
        raise MoeEdgeError(f"{path} has a tool that cannot be used. {error}") from None
    return tools


def _with_parameters(tool: dict[str, Any]) -> dict[str, Any]:
    return {"parameters" if key in _PARAMETERS_ALIASES else key: value for key, value in tool.items()}
