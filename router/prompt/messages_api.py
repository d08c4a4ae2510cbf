"""Reads a Messages API request as the chat that vLLM makes of it."""

from typing import Any

from router.prompt.body import Body
from router.prompt.inputs import (
    BILLING_LINE,
    Chat,
    Input,
    Message,
    Tick,
    function_tool,
    template_variables,
    tool_call,
)


def read_messages(body: Body, tick: Tick) -> list[Input]:
    system = body.get("system", "")
    if not isinstance(system, str):
        system = _system_text(system)
    messages: list[Message] = [{"role": "system", "content": system}] if system else []
    for turn in body.get("messages"):
        tick()
        role, content = turn["role"], turn["content"]
        if role == "system":
            if text := _system_text(content):
                messages.append({"role": role, "content": text})
        elif isinstance(content, str):
            messages.append({"role": role, "content": content})
        else:
            messages += _from_blocks(role, content, tick)

    effort = body.get("output_config", {}).get("effort")
    if body.get("thinking", {}).get("type") == "disabled":
        effort = "none"
    variables = template_variables(
        body.get("chat_template_kwargs", {}), effort, add_generation_prompt=True
    )
    tools = body.get("tools")
    if tools is not None:
        tools = [function_tool({**tool, "parameters": _schema(tool)}) for tool in tools]
    return [Input(Chat(messages, tools, variables, may_hoist_system=True))]


def _schema(tool: dict[str, Any]) -> dict[str, Any]:
    schema = dict(tool.get("input_schema") or {})
    schema.setdefault("type", "object")
    return schema


def _system_text(content: Any) -> str:
    texts = [content] if isinstance(content, str) else [b.get("text") or "" for b in content]
    return "".join(text for text in texts if not text.startswith(BILLING_LINE))


def _from_blocks(role: str, blocks: list[dict[str, Any]], tick: Tick) -> list[Message]:
    """The turn's tool results, then the turn itself."""
    results: list[Message] = []
    parts: list[dict[str, Any]] = []
    turn: Message = {"role": role}
    for block in blocks:
        tick()
        match block.get("type"):
            case "text" if block.get("text"):
                parts.append({"type": "text", "text": block["text"]})
            case "image":
                parts.append(_image(block))
            case "thinking":
                turn["reasoning"] = turn.get("reasoning", "") + block["thinking"]
            case "tool_use":
                call = tool_call(block.get("id"), block.get("name"), block.get("input") or {})
                turn.setdefault("tool_calls", []).append(call)
            case "tool_result":
                results += _tool_result(block)
    if parts:
        turn["content"] = parts
    return [*results, turn] if parts or role != "user" else results


def _tool_result(block: dict[str, Any]) -> list[Message]:
    content = block.get("content") or ""
    images = []
    if not isinstance(content, str):
        images = [_image(item) for item in content if item.get("type") == "image"]
        content = "\n".join(item.get("text", "") for item in content if item.get("type") == "text")
    result = {"role": "tool", "tool_call_id": block.get("tool_use_id") or "", "content": content}
    return [result, {"role": "user", "content": images}] if images else [result]


def _image(block: dict[str, Any]) -> dict[str, Any]:
    source = block["source"]
    url = source.get("url") or f"data:{source.get('media_type')};base64,{source.get('data')}"
    return {"type": "image_url", "image_url": {"url": url}}
