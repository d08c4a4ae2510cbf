"""Reads a Responses API request as the chat that vLLM makes of it."""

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
    tools = [function_tool(t) for t in body.get("tools", ()) if t.get("type") == "function"]
    return [Input(Chat(messages, tools or None, variables))]


def _append(messages: list[Message], item: dict[str, Any]) -> None:
    kind = item.get("type")
    if kind in ("function_call", "custom_tool_call"):
        arguments = item["arguments"] if kind == "function_call" else {"input": item.get("input")}
        call = tool_call(item["call_id"], item["name"], arguments)
        turn = _assistant_turn(messages)
        turn["tool_calls"] = [*turn.get("tool_calls", ()), call]
    elif kind in ("function_call_output", "custom_tool_call_output"):
        messages.append(
            {"role": "tool", "content": item.get("output"), "tool_call_id": item.get("call_id")}
        )
    elif kind == "reasoning":
        texts = item.get("content") or item.get("summary")
        _assistant_turn(messages, "reasoning")["reasoning"] = texts[0]["text"] if texts else ""
    elif item["role"] == "assistant":
        content = item["content"]
        text = content if isinstance(content, str) else content[0].get("text")
        _assistant_turn(messages, "content")["content"] = text
    else:
        messages.append(item)


def _assistant_turn(messages: list[Message], needs_free: str = "") -> Message:
    """Consecutive assistant items share one message until a field would be overwritten."""
    if not messages or messages[-1]["role"] != "assistant" or needs_free in messages[-1]:
        messages.append({"role": "assistant"})
    return messages[-1]
