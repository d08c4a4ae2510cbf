"""The functions that vLLM shows the model for a Responses request's tools.

The wording of descriptions here is vLLM's, since it is part of the prompt.
"""

import json
from collections.abc import Iterator
from typing import Any

from router.prompt.body import Body
from router.prompt.inputs import Version

Tool = dict[str, Any]

SEARCH = "tool_search"

_SERVER_TOOLS = ("web_search_preview", "code_interpreter", "container", "mcp")
_SEARCH_DESCRIPTION = "Search for tools that are not loaded yet and load the matching ones."
_QUERY = {"type": "string", "description": "What to search the available tools for."}
_SEARCH_SCHEMA = {"type": "object", "properties": {"query": _QUERY}, "required": ["query"]}


def functions(tools: list[Tool], vllm: Version) -> Iterator[Tool]:
    """Hosted tools, such as web search, are not shown to the model."""
    for tool in tools:
        match tool.get("type"):
            case "function":
                yield tool
            case "custom":
                yield _custom(tool, vllm)
            case "namespace":
                members = [m for m in tool["tools"] if vllm >= (0, 36) or m["type"] == "function"]
                for member in functions(members, vllm):
                    yield {**member, "name": full_name(tool["name"], member["name"])}
            case "tool_search" if tool.get("execution") == "client" and vllm >= (0, 35):
                yield {
                    "name": SEARCH,
                    "description": tool.get("description") or _SEARCH_DESCRIPTION,
                    "parameters": tool.get("parameters") or _SEARCH_SCHEMA,
                }


def has_server_tools(body: Body) -> bool:
    """Whether vLLM may run a tool itself, and then generate again."""
    tools = body.get("tools")
    return type(tools) is list and any(
        type(tool) is dict and tool.get("type") in _SERVER_TOOLS for tool in tools
    )


def full_name(namespace: str | None, name: str) -> str:
    return f"{namespace}__{name}" if namespace else name


def merged(tools: list[Tool], added: list[Tool]) -> list[Tool]:
    """A tool that is declared again takes its earlier place, and a namespace keeps its members."""
    by_name: dict[object, Tool] = {}
    for index, tool in enumerate((*tools, *added)):
        key = (tool["type"], tool["name"]) if "name" in tool else index
        if tool["type"] == "namespace" and key in by_name:
            tool = {**tool, "tools": merged(by_name[key]["tools"], tool["tools"])}
        by_name[key] = tool
    return list(by_name.values())


def search_result(tools: list[Tool], vllm: Version) -> str:
    """A line for each function that a search has loaded."""
    lines = []
    for function in functions(tools, vllm):
        shown = {key: function.get(key) for key in ("name", "parameters", "type", "description")}
        lines.append({k: v for k, v in (shown | {"type": "function"}).items() if v is not None})
    return "\n".join(json.dumps(line, ensure_ascii=False) for line in lines)


def _custom(tool: Tool, vllm: Version) -> Tool:
    """A function that takes one string."""
    description, form = tool.get("description"), tool.get("format") or {}
    if form.get("type") == "grammar":
        rule = f"The `input` argument must match this {form['syntax']} grammar:"
        description = "\n\n".join(filter(None, (description, f"{rule}\n{form['definition']}")))
    payload = f"The {'' if vllm >= (0, 36) else 'freeform '}text payload for this tool."
    schema = {
        "type": "object",
        "properties": {"input": {"type": "string", "description": payload}},
        "required": ["input"],
        "additionalProperties": False,
    }
    function = {"name": tool.get("name"), "description": description, "parameters": schema}
    return function | {"defer_loading": tool.get("defer_loading") if vllm >= (0, 35) else None}
