"""Prepares a body for KV transfers, so that each attempt can end it in its own way.

The fields in which a prefill leg differs are taken out, and the body is left without its closing
brace. Both legs then share the very bytes that hold the prompt and the salt, and neither has to be
parsed again. vLLM's Rust frontend refuses a repeated key, so overriding a field would not do.
"""

import json
from typing import Any, NamedTuple

from router.api.extra_args import drop_extra_args, extra_args
from router.prompt.body import Body
from router.prompt.inputs import Tick
from router.prompt.responses_tools import has_server_tools

PARAMS = "kv_transfer_params"

_ONE_TOKEN = {
    "/v1/chat/completions": b'"max_tokens":1',
    "/v1/completions": b'"max_tokens":1',
    "/v1/messages": b'"max_tokens":1',
    "/v1/responses": b'"max_output_tokens":1,"store":false',
    "/inference/v1/generate": b'"sampling_params":{"max_tokens":1}',
}
_ANSWER_FIELDS = ("stream", "stream_options", "max_tokens", "max_completion_tokens",
                  "max_output_tokens", "min_tokens", "store", "sampling_params")  # fmt: skip
# With these the engine would use the parameters twice, read none of the KV, or make a prompt that
# depends on the length of the answer or on what one server has stored.
_NOT_TRANSFERRED = ("use_beam_search", "prompt_embeds", "echo", "background",
                    "previous_response_id", "truncate_prompt_tokens")  # fmt: skip
_LONGEST_FIELDS_BYTES = 1024


class Legs(NamedTuple):
    """JSON members that complete an open body."""

    answer: bytes  # as the client asked
    prefill: bytes  # one token and no stream; empty if the request must not be split


def open_for_legs(body: Body, path: str, keeps_client_params: bool, tick: Tick) -> Legs | None:
    """None if the request must get no parameters of ours. Otherwise the body needs an ending."""
    in_extra = any(PARAMS in args for _, args in extra_args(body))
    if keeps_client_params and (in_extra or body.get(PARAMS)):
        return None
    body.drop(PARAMS)
    if in_extra:
        drop_extra_args(body, [PARAMS])
    if path not in _ONE_TOKEN or not _is_one_run(body, path):
        return None
    fields = {"stream": False} | {name: body.get(name) for name in _ANSWER_FIELDS if name in body}
    try:
        answer = json.dumps(fields, separators=(",", ":")).encode()[1:-1]
    except RecursionError:
        return None
    if len(answer) > _LONGEST_FIELDS_BYTES:
        return None
    may_split = body.get("truncation") != "auto" and not _has_linked_media(body, tick)
    for name in fields:
        body.drop(name)
    return Legs(answer, _ONE_TOKEN[path] if may_split else b"")


def _is_one_run(body: Body, path: str) -> bool:
    """Whether the engine runs one prompt, once."""
    sampling = given if type(given := body.get("sampling_params")) is dict else body
    if (
        sampling.get("n", 1) != 1
        or body.get("best_of", 1) != 1
        or any(map(body.get, _NOT_TRANSFERRED))
    ):
        return False
    if sampling.get("prompt_logprobs") is not None:
        return False
    if path == "/v1/responses":
        return not has_server_tools(body)
    prompt = body.get("prompt") if path == "/v1/completions" else None
    return type(prompt) is not list or len(prompt) < 2 or type(prompt[0]) is int


def _has_linked_media(body: Body, tick: Tick) -> bool:
    """Each leg would fetch it, and they might not get the same."""
    pending = [body.get("messages"), body.get("input"), body.get("content_parts")]
    while pending:
        tick()
        item = pending.pop()
        if type(item) is list:
            pending += item
        elif type(item) is dict:
            if any(
                _is_link(item[key])
                for key in item
                if key in ("source", "url") or key.endswith("_url")
            ):
                return True
            pending += [item[key] for key in ("content", "output") if type(item.get(key)) is list]
    return False


def _is_link(source: Any) -> bool:
    url = source.get("url") if type(source) is dict else source
    return type(url) is str and not url.startswith("data:")
