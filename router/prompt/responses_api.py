"""Reads a Responses API request as the chat that vLLM makes of it."""

from itertools import groupby
from typing import Any

from router.prompt.body import Body
from router.prompt.inputs import (
    NEWEST,
    Chat,
    Input,
    Message,
    Tick,
    Version,
    function_tool,
    template_variables,
    tool_call,
)
from router.prompt.media import with_stand_ins
from router.prompt.responses_tools import SEARCH, full_name, functions, merged, search_result


def read_responses(body: Body, tick: Tick, vllm: Version = NEWEST) -> list[Input]:
    if body.get("previous_response_id"):
        return []  # The opening is in the replica's store, out of our sight.
    messages: list[Message] = []
    if instructions := body.get("instructions"):
        messages.append({"role": "system", "content": instructions})
    items = body.get("input")
    if isinstance(items, str):
        items = [{"role": "user", "content": items}]
    tools = body.get("tools")
    for item in items:
        tick()
        if item.get("type") == "additional_tools" and vllm >= (0, 35):
            tools = merged(tools or [], item["tools"])
        else:
            _append(messages, item, vllm)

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
    tools = [function_tool(function) for function in functions(tools, vllm)] if tools else None
    messages, media = with_stand_ins(messages, tick)
    return [Input(Chat(messages, tools, variables, from_responses=True, vllm=vllm, media=media))]


def _append(messages: list[Message], item: dict[str, Any], vllm: Version) -> None:
    kind = item.get("type")
    if kind in ("function_call", "custom_tool_call", "tool_search_call"):
        name = full_name(item.get("namespace"), item.get("name", SEARCH))
        is_custom = kind == "custom_tool_call"
        arguments = {"input": item.get("input") or ""} if is_custom else item["arguments"]
        call = tool_call(item.get("call_id") or item["id"], name, arguments)
        turn = _assistant_turn(messages)
        turn["tool_calls"] = [*turn.get("tool_calls", ()), call]
    elif kind == "tool_search_output":
        content = search_result(item.get("tools") or [], vllm)
        messages.append({"role": "tool", "content": content, "tool_call_id": item.get("call_id")})
    elif kind == "agent_message":
        messages.append({"role": "user", "content": _joined_texts(item["content"])})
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


def _joined_texts(content: list[dict[str, Any]]) -> list[dict[str, Any]]:
    parts: list[dict[str, Any]] = []
    for is_image, run in groupby(content, lambda part: part["type"] == "input_image"):
        if is_image:
            parts += run
        else:
            text = "".join(part.get("text") or part.get("encrypted_content") or "" for part in run)
            parts.append({"type": "input_text", "text": text})
    return parts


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
