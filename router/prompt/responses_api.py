"""Reads a Responses API request as the chat that vLLM makes of it."""

from collections.abc import Iterator
from typing import Any

from router.prompt.body import Body
from router.prompt.inputs import (
    Chat,
    Input,
    Message,
    Tick,
    function_tool,
    template_variables,
    tool_call,
)
from router.prompt.media import with_stand_ins

# vLLM shows a custom tool to the model as a function with one string.
_CUSTOM_TOOL_SCHEMA = {
    "type": "object",
    "properties": {
        "input": {"type": "string", "description": "The freeform text payload for this tool."}
    },
    "required": ["input"],
    "additionalProperties": False,
}


def read_responses(body: Body, tick: Tick) -> list[Input]:
    if body.get("previous_response_id"):
        return []  # The opening is in the replica's store, out of our sight.
    messages: list[Message] = []
    if instructions := body.get("instructions"):
        messages.append({"role": "system", "content": instructions})
    items = body.get("input")
    if isinstance(items, str):
        items = [{"role": "user", "content": items}]
    for item in items:
        tick()
        _append(messages, item)

    last = items[-1] if items else {}
    unfinished = last.get("type", "message") in ("message", "reasoning") and (
        last.get("status") in ("in_progress", "incomplete")
    )
    variables = template_variables(
        body.get("chat_template_kwargs", {}),
        body.get("reasoning", {}).get("effort"),
        add_generation_prompt=not unfinished,
        continue_final_message=unfinished,
    )
    tools = body.get("tools")
    tools = [function_tool(function) for function in _functions(tools)] if tools else None
    messages, media = with_stand_ins(messages, tick)
    return [Input(Chat(messages, tools, variables, from_responses=True, media=media))]


def _functions(tools: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """Hosted tools, such as web search, are not shown to the model."""
    for tool in tools:
        match tool.get("type"):
            case "function":
                yield tool
            case "custom":
                described = {key: tool.get(key) for key in ("name", "description")}
                yield {**described, "parameters": _CUSTOM_TOOL_SCHEMA}
            case "namespace":
                for member in tool["tools"]:
                    if member.get("type") == "function":
                        yield {**member, "name": _full_name(tool["name"], member["name"])}


def _full_name(namespace: str | None, name: str) -> str:
    return f"{namespace}__{name}" if namespace else name


def _append(messages: list[Message], item: dict[str, Any]) -> None:
    kind = item.get("type")
    if kind in ("function_call", "custom_tool_call"):
        if kind == "function_call":
            name, arguments = _full_name(item.get("namespace"), item["name"]), item["arguments"]
        else:
            name, arguments = item["name"], {"input": item.get("input") or ""}
        call = tool_call(item["call_id"], name, arguments)
        turn = _assistant_turn(messages)
        turn["tool_calls"] = [*turn.get("tool_calls", ()), call]
    elif kind in ("function_call_output", "custom_tool_call_output"):
        messages.append(
            {"role": "tool", "content": item.get("output"), "tool_call_id": item.get("call_id")}
        )
    elif kind == "reasoning":
        texts = item.get("content") or item.get("summary")
        _assistant_turn(messages, "reasoning")["reasoning"] = texts[0]["text"] if texts else ""
    elif item["role"] == "assistant" and (text := _first_text(item.get("content"))) is not None:
        _assistant_turn(messages, "content")["content"] = text
    else:
        messages.append({**item})  # a copy, since later items may be merged into it


def _first_text(content: Any) -> str | None:
    if isinstance(content, str):
        return content
    return content[0].get("text") if content else None


def _assistant_turn(messages: list[Message], needs_free: str = "") -> Message:
    """Consecutive assistant items share one message until a field would be overwritten."""
    last = messages[-1] if messages else {}
    if last.get("role") != "assistant" or last.get(needs_free) is not None:
        messages.append({"role": "assistant"})
    return messages[-1]
