"""What a request asks the model to read, in one form for every API."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, Protocol

import msgspec

Message = dict[str, Any]
Version = tuple[int, ...]
MediaKind = Literal["image", "audio", "video"]

# The releases of vLLM that make another chat of some request than the one before did.
RENDERINGS: tuple[Version, ...] = ((0, 33), (0, 34), (0, 35), (0, 36))
NEWEST = RENDERINGS[-1]

BILLING_LINE = "x-anthropic-billing-header"
# The types of content part that hold text, and the key that each holds it under.
TEXT_KEYS = {
    "text": "text",
    "input_text": "text",
    "output_text": "text",
    "refusal": "refusal",
    "thinking": "thinking",
    "tool_reference": "name",
}


class Tick(Protocol):
    """Called between steps of long work. It owns the clock, and raises to stop that work."""

    def __call__(self, next_step_s: float = 0, /) -> None: ...


class OutOfTime(Exception):
    """Raised by a `Tick` whose time is spent."""


def unlimited(next_step_s: float = 0) -> None:
    """The `Tick` that never stops anything."""


class Media(NamedTuple):
    kind: MediaKind
    tokens: int  # what it is likely to cost
    is_sized: bool  # the request held the data, so `tokens` follows its size
    filled_tokens: int  # of the filler that stands in for it


class Chat(msgspec.Struct):
    """Messages in the shape of the chat completions API, before the template."""

    messages: list[Message]
    tools: list[dict[str, Any]] | None = None
    variables: dict[str, Any] = {}
    # The Messages API moves inline system messages to the front if the template refuses them.
    may_hoist_system: bool = False
    # Where it disables thinking, these are the variables for a template with no effort `none`.
    low_effort_variables: dict[str, Any] | None = None
    from_responses: bool = False
    vllm: Version = NEWEST  # the release that is to render it
    media: Sequence[Media] = ()  # what the stand-ins among the messages have replaced


class Input(msgspec.Struct):
    content: Chat | str | list[int]
    add_special_tokens: bool = False
    keep_first: int | None = None
    keep_last: int | None = None
    media_tokens: int = 0  # a guess, for media beside plain text


def filler(tokens: int) -> str:
    """Text in place of tokens that we cannot know. Its word is one token, and four bytes."""
    return " one" * tokens


def function_tool(function: dict[str, Any], defer_loading: Any = None) -> dict[str, Any]:
    """A tool with its keys in the order that vLLM hands to the template."""
    shaped = {key: function.get(key) for key in ("name", "description", "parameters")}
    if function.get("strict") is not None:
        shaped["strict"] = function["strict"]
    if (deferred := function.get("defer_loading", defer_loading)) is not None:
        shaped["defer_loading"] = deferred
    tool = {"type": "function", "function": shaped}
    if defer_loading is not None:
        tool["defer_loading"] = defer_loading
    return tool


def tool_call(call_id: Any, name: Any, arguments: Any) -> dict[str, Any]:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def template_variables(given: dict[str, Any], effort: Any, **fixed: Any) -> dict[str, Any]:
    """The request's `chat_template_kwargs`, with the fields that vLLM adds to them."""
    if effort is not None:
        fixed["reasoning_effort"] = effort
        if "enable_thinking" not in given:
            fixed["enable_thinking"] = effort != "none"
    if not given:
        return fixed
    # vLLM reads null and "auto" as "not given".
    return {name: value for name, value in given.items() if value not in (None, "auto")} | fixed
