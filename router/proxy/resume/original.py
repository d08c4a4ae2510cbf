"""The request behind a cut stream, as a chat or a completion that can be continued.

Only fields that are known to act the same after the cut are allowed. A grammar would start again at
its root, for one, and penalties would forget the text so far.
"""

from typing import Any, NamedTuple

from router.api.routes import Route
from router.prompt.body import Body
from router.prompt.conversation import normalise
from router.prompt.inputs import Chat, Version, unlimited
from router.proxy.resume.progress import CannotResume

_SAMPLING = frozenset(
    ("model", "cache_salt", "priority", "temperature", "top_p", "top_k", "min_p", "seed", "stop",
     "repetition_penalty", "logit_bias", "allowed_token_ids", "stop_token_ids", "ignore_eos",
     "min_tokens", "include_stop_str_in_output", "skip_special_tokens")
)  # fmt: skip
# They make the prompt, or do nothing to the answer.
_HARMLESS = frozenset(
    ("prompt", "messages", "system", "input", "instructions", "chat_template_kwargs", "tools",
     "reasoning_effort", "stream", "stream_options", "max_tokens", "max_completion_tokens",
     "max_output_tokens", "stop_sequences", "user", "metadata", "store", "request_id", "include",
     "safety_identifier", "prompt_cache_key", "prompt_cache_options", "diagnostics", "service_tier",
     "parallel_tool_calls", "reasoning", "add_special_tokens")
)  # fmt: skip
_DEFAULTS: dict[str, tuple[Any, ...]] = {
    "n": (1,),
    "best_of": (1,),
    "tool_choice": ("auto", "none"),
    "response_format": ({"type": "text"},),
    "text": ({"format": {"type": "text"}},),
    "truncation": ("disabled",),
    "thinking": ({"type": "adaptive"},),
    "add_generation_prompt": (True,),
    "include_reasoning": (True,),
    "logprobs": (),  # on completions, 0 asks for them
}
_COMPLETION_TOKENS = 16  # vLLM's default


class Original(NamedTuple):
    prompt: dict[str, Any]  # the fields that /tokenize takes
    sampling: dict[str, Any]
    tool_options: dict[str, Any]
    max_tokens: int | None

    @property
    def stops(self) -> list[str]:
        stop = self.sampling.get("stop") or []
        return [stop] if isinstance(stop, str) else stop


def read_original(route: Route, body: Body, vllm: Version) -> Original:
    for name, value in body.items():
        is_default = value in _DEFAULTS[name] if name in _DEFAULTS else not value
        is_default |= name == "logprobs" and value is False
        if not (is_default or name in _SAMPLING or name in _HARMLESS):
            raise CannotResume("a field of its request")
    sampling = {name: value for name, value in body.items() if name in _SAMPLING}
    if stops := body.get("stop_sequences"):
        sampling["stop"] = stops
    limit = next(filter(None, map(body.get, route.answer_limits)), None)
    if route.path == "/v1/completions":
        prompt = {
            "prompt": body.get("prompt"),
            "add_special_tokens": body.get("add_special_tokens", True),
        }
        return Original(prompt, sampling, {}, int(limit or _COMPLETION_TOKENS))
    assert route.read
    (source,) = route.read(body, unlimited, vllm)
    if not isinstance(chat := source.content, Chat) or chat.variables.get("continue_final_message"):
        raise CannotResume("a field of its request")
    messages, tools = body.get("messages"), body.get("tools")
    if route.api != "openai":
        if tools or chat.media or any("logprobs" in part for part in body.get("include", ())):
            raise CannotResume("its tools or media")
        messages = normalise(chat.messages, unlimited)
    elif any(tool["function"].get("strict") for tool in tools or ()):
        raise CannotResume("its strict tools")
    fixed = "add_generation_prompt", "continue_final_message"
    variables = {name: value for name, value in chat.variables.items() if name not in fixed}
    prompt = {"messages": messages, "chat_template_kwargs": variables}
    prompt |= {"add_special_tokens": source.add_special_tokens} | (
        {"tools": tools} if tools else {}
    )
    options = {
        name: body.get(name)
        for name in ("tool_choice", "parallel_tool_calls")
        if tools and name in body
    }
    return Original(prompt, sampling, options, limit and int(limit))
