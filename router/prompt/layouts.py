"""Lays out chats for the models that vLLM renders in code, with no Jinja template.

A layout gives a conversation about as many tokens as vLLM does, and keeps its earlier turns in
front. That is all that routing needs, so a maker's fixed prose is replaced by filler.
"""

import json
from collections.abc import Callable, Iterator, Mapping
from datetime import datetime
from functools import partial
from typing import Any, NamedTuple

from msgspec.structs import replace

from router.prompt import harmony
from router.prompt.conversation import hoist_system, normalise
from router.prompt.inputs import BILLING_LINE, Chat, Message, Tick, filler
from router.prompt.tokenizer import ResumingTokenizer

_BILLING_TOKENS = 26
_to_json = json.JSONEncoder(ensure_ascii=False).encode


class _DeepSeek(NamedTuple):
    thinks_by_default: bool
    tools_prose_tokens: int
    effort_prose_tokens: Mapping[str | None, int]  # at the start of a prompt that asks for thinking
    calls_tag: str
    result: str


_V32 = _DeepSeek(False, 290, {}, "function_calls", "\n<result>{}</result>")
_V4 = _DeepSeek(
    True,
    245,
    {None: 85, "high": 85, "xhigh": 85, "max": 100},
    "tool_calls",
    "\n\n<tool_result>{}</tool_result>",
)
_V41 = _V4._replace(
    effort_prose_tokens=dict.fromkeys((None, "low", "high", "xhigh", "max"), 30), calls_tag=" calls"
)

# DeepSeek's tokens use full-width bars.
_BAR = "\uff5c"
_DSML = f"{_BAR}DSML{_BAR}"
_BEGIN, _END, _USER, _ASSISTANT, _REMINDER, _SYSTEM = (
    f"<{_BAR}{name}{_BAR}>"
    for name in ("begin▁of▁sentence", "end▁of▁sentence", "User", "Assistant", "latest_reminder", "System")
)  # fmt: skip


class BuiltIn:
    merges_inline_system = True

    def __init__(
        self,
        layout: str,
        tokenizer: ResumingTokenizer,
        variables: Mapping[str, Any],
        now: Callable[[], datetime],
    ) -> None:
        self._layout, self._tokenizer = layout, tokenizer
        self._variables, self._now = variables, now

    def render(self, chat: Chat, tick: Tick) -> str:
        messages = hoist_system(chat.messages) if chat.may_hoist_system else chat.messages
        chat = replace(chat, messages=messages, variables={**self._variables, **chat.variables})
        if self._layout == "harmony":
            return "".join(harmony.render(chat, self._now(), tick))
        chat.messages = normalise(messages, tick)
        if self._layout == "deepseek_v41" and chat.tools and chat.vllm >= (0, 35):
            loaded = "".join(m["content"] for m in chat.messages if m["role"] == "tool")
            functions = ((tool, tool["function"]) for tool in chat.tools)
            chat.tools = [
                t for t, f in functions if not f.get("defer_loading") or f["name"] in loaded
            ]
        # These two keep Claude Code's billing line. It varies, so filler takes its place.
        first = messages[0].get("content")
        has_line = isinstance(first, str) and first.startswith(BILLING_LINE)
        line = filler(
            _BILLING_TOKENS if has_line and self._layout in ("mistral", "deepseek_v41") else 0
        )
        return line + "".join(_TEXT_LAYOUTS[self._layout](chat, self._tokenizer, tick))


def guess_layout(tokenizer: ResumingTokenizer) -> str | None:
    """For a model that has no template, by the special tokens that its tokenizer has."""
    if tokenizer.has_token(_ASSISTANT):
        if tokenizer.has_token(_SYSTEM):
            return "deepseek_v41"
        return "deepseek_v4" if tokenizer.has_token(_REMINDER) else "deepseek_v32"
    if tokenizer.has_token("<|channel|>"):
        return "harmony"
    return "mistral" if tokenizer.has_token("[/INST]") else None


def layouts_of(text: str) -> list[str]:
    """Those that could have made a rendered chat."""
    if _ASSISTANT in text:
        return ["deepseek_v32", "deepseek_v4", "deepseek_v41"]
    return ["harmony"] if "<|message|>" in text else ["mistral"] if "[/INST]" in text else []


def _deepseek(version: _DeepSeek, chat: Chat, _: ResumingTokenizer, tick: Tick) -> Iterator[str]:
    messages, effort = chat.messages, chat.variables.get("reasoning_effort")
    switches = [
        chat.variables[key] for key in ("thinking", "enable_thinking") if key in chat.variables
    ]
    thinks = effort != "none" and (any(switches) if switches else version.thinks_by_default)
    # Reasoning is kept after the user's last message, and from V4 on wherever there are tools.
    last_user = max((i for i, m in enumerate(messages) if m["role"] == "user"), default=0)
    reasoning_from = 0 if chat.tools and version is not _V32 else last_user
    developer_from = reasoning_from - 1 if thinks and version is not _V32 else -1  # dropped with it
    yield _BEGIN + filler(version.effort_prose_tokens.get(effort, 0) if thinks else 0)
    if chat.tools:
        yield filler(version.tools_prose_tokens)
        yield "\n".join(_to_json(tool["function"]) for tool in chat.tools)
    for index, message in enumerate(messages):
        tick()
        role, content = message["role"], message["content"]
        if role == "assistant":
            is_kept = thinks and index > reasoning_from
            reasoning = f"<think>{message.get('reasoning', '')}" if is_kept else ""
            yield f"{_ASSISTANT}{reasoning}</think>{content}"
            yield from _dsml_calls(message, version.calls_tag)
            yield _END
        elif role == "tool":
            yield version.result.format(content)
        elif role != "developer" or index > developer_from:
            yield content if role == "system" else _USER + content
    if messages[-1]["role"] != "assistant":
        yield _ASSISTANT + ("<think>" if thinks else "</think>")


def _dsml_calls(message: Message, tag: str) -> Iterator[str]:
    if calls := message.get("tool_calls"):
        yield f"\n\n<{_DSML}{tag}>\n"
        for call in calls:
            yield f'<{_DSML}invoke name="{call["function"]["name"]}">\n'
            for name, value in call["function"]["arguments"].items():
                is_text = isinstance(value, str)
                yield f'<{_DSML}parameter name="{name}" string="{_to_json(is_text)}">'
                yield f"{value if is_text else _to_json(value)}</{_DSML}parameter>\n"
            yield f"</{_DSML}invoke>\n"
        yield f"</{_DSML}{tag}>"


def _mistral(chat: Chat, tokenizer: ResumingTokenizer, tick: Tick) -> Iterator[str]:
    """Older versions move the system text and tools to the last turn. Here they stay in front."""
    marks_system, marks_calls = map(tokenizer.has_token, ("[SYSTEM_PROMPT]", "[ARGS]"))
    yield "<s>"
    if chat.tools:
        keys = ("name", "description", "parameters")
        tools = [{**t, "function": {key: t["function"][key] for key in keys}} for t in chat.tools]
        yield f"[AVAILABLE_TOOLS]{_to_json(tools)}[/AVAILABLE_TOOLS]"
    for message in chat.messages:
        tick()
        role, content = message["role"], message["content"]
        if role == "assistant":
            yield content
            calls = message.get("tool_calls", ())
            if marks_calls:
                for function in (call["function"] for call in calls):
                    yield f"[TOOL_CALLS]{function['name']}[ARGS]{_to_json(function['arguments'])}"
            elif calls:
                yield "[TOOL_CALLS]" + _to_json([{**c["function"], "id": c["id"]} for c in calls])
            yield "" if chat.variables.get("continue_final_message") else "</s>"
        elif role == "tool":
            result = {"content": content, "call_id": message.get("tool_call_id")}
            yield f"[TOOL_RESULTS]{content if marks_system else _to_json(result)}[/TOOL_RESULTS]"
        elif role == "user":
            yield f"[INST]{content}[/INST]"
        else:
            yield f"[SYSTEM_PROMPT]{content}[/SYSTEM_PROMPT]" if marks_system else f"{content}\n\n"


_TEXT_LAYOUTS: dict[str, Callable[[Chat, ResumingTokenizer, Tick], Iterator[str]]] = {
    "deepseek_v32": partial(_deepseek, _V32),
    "deepseek_v4": partial(_deepseek, _V4),
    "deepseek_v41": partial(_deepseek, _V41),
    "mistral": _mistral,
}
