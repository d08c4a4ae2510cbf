"""Lays out a chat in Harmony, the format of gpt-oss, as vLLM does."""

import json
from collections.abc import Iterator
from datetime import datetime
from typing import Any

from router.prompt.inputs import Chat, Message, Tick

_SYSTEM = (
    "You are ChatGPT, a large language model trained by OpenAI.\nKnowledge cutoff: 2024-06\n"
    "Current date: {date:%Y-%m-%d}\n\nReasoning: {effort}\n\n"
    "# Valid channels: analysis, commentary, final. Channel must be included for every message."
)
_SYSTEM_WITH_TOOLS = (
    _SYSTEM + "\nCalls to these tools must go to the commentary channel: 'functions'."
)
_INSTRUCTING_ROLES = ("system", "developer")
_SCALARS = {"string": "string", "integer": "number", "number": "number", "boolean": "boolean"}


def render(chat: Chat, now: datetime, tick: Tick) -> Iterator[str]:
    effort = chat.variables.get("reasoning_effort", "medium")
    if effort not in ("low", "medium", "high"):
        raise ValueError("Harmony has no such reasoning effort")
    system = _SYSTEM_WITH_TOOLS if chat.tools else _SYSTEM
    yield _message("system", system.format(date=now, effort=effort))

    messages, sections = chat.messages, []
    if messages[0]["role"] in _INSTRUCTING_ROLES:
        if instructions := _text(messages[0]):
            sections.append(f"# Instructions\n\n{instructions}")
        messages = messages[1:]
    if chat.tools:
        declarations = "".join(_declaration(tool["function"], tick) for tool in chat.tools)
        namespace = f"namespace functions {{\n\n{declarations}}} // namespace functions"
        sections.append(f"# Tools\n\n## functions\n\n{namespace}")
    if sections:
        yield _message("developer", "\n\n".join(sections))
    yield from _turns(messages, chat.from_responses, tick)
    yield "<|start|>assistant"


def _turns(messages: list[Message], from_responses: bool, tick: Tick) -> Iterator[str]:
    def is_final(message: Message) -> bool:
        is_answer = message["role"] == "assistant" and bool(message.get("content"))
        return is_answer and (from_responses or not message.get("tool_calls"))

    # Reasoning that came before the last final answer is dropped.
    last_final = max((i for i, message in enumerate(messages) if is_final(message)), default=-1)
    tool_names = {}
    for index, message in enumerate(messages):
        tick()
        role, text = message["role"], _text(message)
        if role == "assistant":
            if text:
                channel = "final" if is_final(message) else "commentary"
                yield _message(f"assistant<|channel|>{channel}", text)
            reasoning = message.get("reasoning") or message.get("reasoning_content")
            if reasoning and index > last_final:
                yield _message("assistant<|channel|>analysis", reasoning)
            for call in message.get("tool_calls") or ():
                name = tool_names[call.get("id")] = call["function"]["name"]
                arguments = call["function"].get("arguments", "")
                yield _message(
                    f"assistant to=functions.{name}<|channel|>commentary json",
                    arguments if isinstance(arguments, str) else json.dumps(arguments),
                    end="<|call|>",
                )
        elif role == "tool":
            name = tool_names.get(message.get("tool_call_id"), "")
            yield _message(f"functions.{name}<|channel|>commentary to=assistant", text)
        elif role in _INSTRUCTING_ROLES:
            yield _message("developer", f"# Instructions\n\n{text}")
        else:
            yield _message(role, text)


def _message(header: str, text: str, end: str = "<|end|>") -> str:
    return f"<|start|>{header}<|message|>{text}{end}"


def _text(message: Message) -> str:
    content = message.get("content") or ""
    if isinstance(content, str):
        return content
    return "".join(part if isinstance(part, str) else part.get("text", "") for part in content)


def _declaration(function: dict[str, Any], tick: Tick) -> str:
    comment = "".join(f"// {line}\n" for line in (function["description"] or "").splitlines())
    schema = function["parameters"]
    parameters = "" if schema is None else f"_: {_type(schema, '', tick)}"
    return f"{comment}type {function['name']} = ({parameters}) => any;\n\n"


def _type(schema: Any, indent: str, tick: Tick) -> str:
    """A JSON schema as a TypeScript type."""
    tick()
    if not isinstance(schema, dict):
        return "any"
    if choices := schema.get("oneOf"):
        return "".join(f"\n{indent} | {_type(choice, indent + '   ', tick)}" for choice in choices)
    match schema.get("type"):
        case list(kinds):
            return " | ".join(_SCALARS.get(kind, str(kind)) for kind in kinds)
        case "object":
            return _object_type(schema, indent, tick)
        case "array":
            return (
                f"{_type(schema['items'], indent, tick)}[]" if "items" in schema else "Array<any>"
            )
        case "string" if schema.get("enum"):
            return " | ".join(f'"{value}"' for value in schema["enum"])
        case kind:
            return _SCALARS.get(kind or "", "any")


def _object_type(schema: dict[str, Any], indent: str, tick: Tick) -> str:
    lines = [f"{indent}// {schema['description']}"] if "description" in schema else []
    lines.append("{")
    for name, given in (schema.get("properties") or {}).items():
        member = given if isinstance(given, dict) else {}
        if "title" in member:
            lines += (f"{indent}// {member['title']}", f"{indent}//")
        if "description" in member:
            lines.append(f"{indent}// {member['description']}")
        optional = "" if name in schema.get("required", ()) else "?"
        line = f"{indent}{name}{optional}: {_type(member, indent + '    ', tick)},"
        if "default" in member:
            default = member["default"]
            line += f" // default: {default if member.get('enum') else json.dumps(default)}"
        lines.append(line)
    return "\n".join([*lines, f"{indent}}}"])
