"""Reshapes chat messages as vLLM does before a template sees them."""

import json
from typing import Any

from router.prompt.inputs import BILLING_LINE, TEXT_KEYS, Message, Tick, Version

# vLLM hands a template a part's other keys as they came.
_KNOWN_PART_KEYS = frozenset(("type", "uuid", "closed", "is_media", *TEXT_KEYS.values()))


def normalise(
    messages: list[Message],
    tick: Tick,
    *,
    as_parts: bool = False,
    name_first: bool = False,
    vllm: Version = (),
) -> list[Message]:
    """Each message with the fields that vLLM keeps; content is a string, or a list of parts.

    A tool call has its arguments before its name, unless `name_first` is set.
    """
    conversation = []
    plain_roles = () if as_parts else ("user", "assistant")
    for message in messages:
        role, content = message["role"], message.get("content")
        if role in plain_roles and type(content) is str and len(message) == 2:
            conversation.append({"role": role, "content": content})
            continue
        tick()
        if not content and vllm >= (0, 35) and role == "assistant":
            content = message.get("refusal") or content
        if as_parts or type(content) is not str or content.startswith(BILLING_LINE):
            content = content_of(role, content, as_parts, tick)
        shaped = {"role": role, "content": content}
        if len(message) > 2 or "content" not in message:
            _copy_extras(message, shaped, name_first, tick)
        # The transformers that comes with vLLM 0.36 drops nulls, and gives reasoning a third name.
        if role == "developer" and (vllm < (0, 36) or message.get("tools") is not None):
            shaped["tools"] = message.get("tools")
        if vllm >= (0, 36) and (reasoning := shaped.get("reasoning")) is not None:
            shaped = {"thinking": reasoning, **shaped}
        conversation.append(shaped)
    return conversation


def developer_as_system(conversation: list[Message]) -> list[Message]:
    """For templates that lack the developer role. System text that is not first moves there."""
    for message in conversation:
        if message["role"] == "developer":
            message["role"] = "system"
            message.pop("tools", None)
    if all(message["role"] != "system" for message in conversation[1:]):
        return conversation
    texts, rest = [], []
    for message in conversation:
        if message["role"] != "system":
            rest.append(message)
        elif isinstance(content := message["content"], str):
            texts.append(content)
        else:
            texts.append("\n".join(part["text"] for part in content if "text" in part))
    return [{"role": "system", "content": "\n\n".join(filter(None, texts))}, *rest]


def hoist_system(messages: list[Message]) -> list[Message]:
    """For templates that take a system message only in first place."""
    system = "".join(m["content"] for m in messages if m["role"] == "system")
    rest = [m for m in messages if m["role"] != "system"]
    return [{"role": "system", "content": system}, *rest] if system else rest


def content_of(role: str, content: Any, as_parts: bool, tick: Tick) -> Any:
    media: list[str] = []
    texts: list[str] = []
    parts: list[dict[str, Any]] = []
    has_reference = False
    for given in [content] if isinstance(content, str) else content or ():
        tick()
        part = {"type": "text", "text": given} if isinstance(given, str) else given
        kind = part["type"]
        if (text := part.get(TEXT_KEYS[kind])) is None:
            continue
        if role == "system" and kind == "text" and text.startswith(BILLING_LINE):
            text = text.partition("\n")[2]
            if not text:
                continue
        if not as_parts:
            # In string form vLLM puts a message's media ahead of its text, and drops empty parts.
            if text:
                (media if "is_media" in part else texts).append(text)
        elif kind == "tool_reference":
            parts.append({"type": kind, "name": text})
            has_reference = True
        else:
            parts.append({"type": "text", "text": text})
            if len(part) > 2:
                parts[-1] |= {k: v for k, v in part.items() if k not in _KNOWN_PART_KEYS}
    if not as_parts:
        return "\n".join(media + texts)
    if role == "tool" and not has_reference:
        return "\n".join(part["text"] for part in parts)
    return parts


def _copy_extras(message: Message, shaped: Message, name_first: bool, tick: Tick) -> None:
    if message["role"] == "assistant":
        if calls := message.get("tool_calls"):
            shaped["tool_calls"] = [_call(call, name_first, tick) for call in calls]
        reasoning = message.get("reasoning")
        if reasoning is None:
            reasoning = message.get("reasoning_content")
        if reasoning is not None:
            shaped["reasoning"] = shaped["reasoning_content"] = reasoning
    elif message["role"] == "tool" and "tool_call_id" in message:
        shaped["tool_call_id"] = message["tool_call_id"]
    for key in ("name", "task"):
        if isinstance(message.get(key), str):
            shaped[key] = message[key]


def _call(call: dict[str, Any], name_first: bool, tick: Tick) -> dict[str, Any]:
    """The keys that vLLM knows come in its order, and any others follow."""
    tick()
    given = call["function"]
    function = {**given} if name_first else {"arguments": None, "name": None, **given}
    function["arguments"] = _parsed(given.get("arguments"))
    return {"id": None, "function": None, "type": "function", **call} | {"function": function}


def _parsed(arguments: Any) -> dict[str, Any]:
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
        except ValueError:
            return {}
    return arguments if isinstance(arguments, dict) else {}
