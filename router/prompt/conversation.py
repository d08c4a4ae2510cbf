"""Reshapes chat messages as vLLM does before a template sees them."""

import json
from typing import Any

import msgspec
from xxhash import xxh3_64_hexdigest

from router.prompt.inputs import BILLING_LINE, Message, Tick, tool_call

MEDIA_MARK = "<media "

_TEXT_KEYS = {
    "text": "text",
    "input_text": "text",
    "output_text": "text",
    "refusal": "refusal",
    "thinking": "thinking",
    "tool_reference": "name",
}


def normalise(messages: list[Message], tick: Tick, *, as_parts: bool = False) -> list[Message]:
    """Each message with the fields that vLLM keeps; content is a string, or a list of parts."""
    conversation = []
    for message in messages:
        tick()
        role, content = message["role"], message.get("content")
        if as_parts or type(content) is not str or content.startswith(BILLING_LINE):
            content = content_of(role, content, as_parts, tick)
        shaped = {"role": role, "content": content}
        if len(message) > 2 or "content" not in message:
            _copy_extras(message, shaped)
        conversation.append(shaped)
    return conversation


def developer_as_system(conversation: list[Message]) -> list[Message]:
    """For templates that lack the developer role: all system text moves to the front."""
    texts, rest = [], []
    for message in conversation:
        if message["role"] not in ("system", "developer"):
            rest.append(message)
        elif isinstance(content := message["content"], str):
            texts.append(content)
        else:
            texts.append("\n".join(part["text"] for part in content))
    return [{"role": "system", "content": "\n\n".join(filter(None, texts))}, *rest]


def hoist_system(messages: list[Message]) -> list[Message]:
    """For templates that take a system message only in first place."""
    system = "".join(m["content"] for m in messages if m["role"] == "system")
    rest = [m for m in messages if m["role"] != "system"]
    return [{"role": "system", "content": system}, *rest] if system else rest


def content_of(role: str, content: Any, as_parts: bool, tick: Tick) -> Any:
    media: list[str] = []
    texts: list[str] = []
    for part in [content] if isinstance(content, str) else content or ():
        tick()
        if isinstance(part, str):
            text = part
        elif key := _TEXT_KEYS.get(part.get("type")):
            text = part.get(key) or ""
        else:
            # In string form vLLM puts a message's media ahead of its text.
            (texts if as_parts else media).append(_media_digest(part))
            continue
        if role == "system" and text.startswith(BILLING_LINE):
            text = text.partition("\n")[2]
            if not text:
                continue
        if text or as_parts:
            texts.append(text)
    if as_parts and role != "tool":
        return [{"type": "text", "text": text} for text in texts]
    return "\n".join(media + texts)


def _media_digest(part: dict[str, Any]) -> str:
    """Stands in for the media's tokens. A URL is digested as written and never fetched."""
    identity = part.get("uuid") or {k: v for k, v in part.items() if k != "cache_control"}
    return f"{MEDIA_MARK}{xxh3_64_hexdigest(msgspec.json.encode(identity, order='sorted'))}>"


def _copy_extras(message: Message, shaped: Message) -> None:
    if message["role"] == "assistant":
        if calls := message.get("tool_calls"):
            shaped["tool_calls"] = [
                tool_call(c.get("id"), c["function"].get("name"), _arguments(c["function"]))
                for c in calls
            ]
        reasoning = message.get("reasoning")
        if reasoning is None:
            reasoning = message.get("reasoning_content")
        if reasoning is not None:
            shaped["reasoning"] = shaped["reasoning_content"] = reasoning
    elif message["role"] == "tool" and "tool_call_id" in message:
        shaped["tool_call_id"] = message["tool_call_id"]
    if isinstance(message.get("name"), str):
        shaped["name"] = message["name"]


def _arguments(function: dict[str, Any]) -> dict[str, Any]:
    arguments = function.get("arguments")
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
        except ValueError:
            return {}
    return arguments if isinstance(arguments, dict) else {}
