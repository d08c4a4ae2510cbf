"""Reads a Messages API request as the chat that vLLM makes of it."""

from typing import Any

from router.prompt.body import Body
from router.prompt.inputs import (
    BILLING_LINE,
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


def read_messages(body: Body, tick: Tick, vllm: Version = NEWEST) -> list[Input]:
    system = body.get("system", "")
    if not isinstance(system, str):
        system = _system_text(system)
    messages: list[Message] = [{"role": "system", "content": system}] if system else []
    tool_changes = []
    for turn in body.get("messages"):
        tick()
        role, content = turn["role"], turn["content"]
        if role == "system":
            if text := _system_text(content):
                messages.append({"role": role, "content": text})
            if not isinstance(content, str):
                tool_changes += [block for block in content if block.get("tool")]
        elif isinstance(content, str):
            messages.append({"role": role, "content": content})
        else:
            messages += _from_blocks(role, content, tick, vllm)

    def variables(effort: str | None) -> dict[str, Any]:
        given = body.get("chat_template_kwargs", {})
        return template_variables(given, effort, add_generation_prompt=True)

    tools = _changed(body.get("tools", ()), tool_changes) if tool_changes else body.get("tools")
    if tools is not None:
        tools = [function_tool({**tool, "parameters": _schema(tool)}) for tool in tools]
    messages, media = with_stand_ins(messages, tick)
    chat = Chat(messages, tools, may_hoist_system=True, vllm=vllm, media=media)
    if body.get("thinking", {}).get("type") in ("disabled", "between_tools"):
        chat.variables, chat.low_effort_variables = variables("none"), variables("low")
    else:
        chat.variables = variables(body.get("output_config", {}).get("effort"))
    return [Input(chat)]


def _changed(declared: list[dict[str, Any]], changes: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The tools after the additions and removals that system messages have made."""
    tools, is_removed = {tool["name"]: tool for tool in declared}, {}
    for change in changes:
        definition = change["tool"].get("definition")
        name = (definition or change["tool"])["name"]
        is_removed[name] = change["type"] == "tool_removal"
        if not is_removed[name]:
            tools[name] = definition or {**tools[name], "defer_loading": None}
    return [tool for name, tool in tools.items() if not is_removed.get(name)]


def _schema(tool: dict[str, Any]) -> dict[str, Any]:
    schema = dict(tool.get("input_schema") or {})
    schema.setdefault("type", "object")
    return schema


def _system_text(content: Any) -> str:
    texts = [content] if isinstance(content, str) else [b.get("text") or "" for b in content]
    return "".join(text for text in texts if not text.startswith(BILLING_LINE))


def _from_blocks(
    role: str, blocks: list[dict[str, Any]], tick: Tick, vllm: Version
) -> list[Message]:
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
            case "thinking" if block.get("thinking") is not None:
                turn["reasoning"] = turn.get("reasoning", "") + block["thinking"]
            case "tool_use":
                call = tool_call(block.get("id"), block.get("name"), block.get("input") or {})
                turn.setdefault("tool_calls", []).append(call)
            case "tool_result" if role == "user":
                results += _tool_result(block, vllm)
            case "tool_result":
                parts.append({"type": "text", "text": f"Tool result: {block.get('content') or ''}"})
    if parts:
        is_one_text = len(parts) == 1 and "text" in parts[0]
        turn["content"] = parts[0]["text"] if is_one_text else parts
    return [*results, turn] if parts or role != "user" else results


def _tool_result(block: dict[str, Any], vllm: Version) -> list[Message]:
    """The result's text and the tools that it refers to, and its images as the user's."""
    result = {"role": "tool", "tool_call_id": block.get("tool_use_id") or ""}
    content = block.get("content") or ""
    if isinstance(content, str):
        return [{**result, "content": content}]
    text = "\n".join(item.get("text", "") for item in content if item.get("type") == "text")
    messages = [{**result, "content": text}]
    if images := [_image(item) for item in content if item.get("type") == "image"]:
        messages.append({"role": "user", "content": images})
    if references := [
        {"type": "tool_reference", "name": name}
        for item in content
        if item.get("type") == "tool_reference"
        and (name := item.get("tool_name") or item.get("name"))
    ]:
        if vllm < (0, 34):
            messages.append({**result, "content": references})
        else:
            messages[0]["content"] = references + [{"type": "text", "text": text}] * bool(text)
    return messages


def _image(block: dict[str, Any]) -> dict[str, Any]:
    source = block["source"]
    url = source.get("url") or f"data:{source.get('media_type')};base64,{source.get('data')}"
    return {"type": "image_url", "image_url": {"url": url}}
