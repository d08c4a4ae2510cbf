"""The one table of routes that reach a replica. vLLM's others include unguarded admin routes."""

import re
from dataclasses import dataclass
from typing import Literal

from router.prompt.body import Body
from router.prompt.fingerprint import Reader
from router.prompt.inputs import Input, Tick
from router.prompt.messages_api import read_messages
from router.prompt.openai_api import read_chat, read_chat_batch, read_completions, read_embeddings
from router.prompt.responses_api import read_responses

Api = Literal["openai", "messages", "responses"]


def _no_prefix(body: Body, tick: Tick) -> list[Input]:
    return []


@dataclass(frozen=True, slots=True)
class Route:
    method: str
    path: str
    api: Api = "openai"  # the shape of its errors and streams
    read: Reader | None = None  # None if the route never runs the model, and so has no cache
    usage_on_request: bool = False  # its streams have usage only if they are asked to
    is_pooling: bool = False  # it generates nothing, so it ends with its prefill
    takes_form: bool = False  # its body is multipart, and not JSON
    is_passed: bool = False  # the operator has listed it, and nothing is known of it


MODELS = Route("GET", "/v1/models")
RESPONSES = Route("POST", "/v1/responses", "responses", read_responses)
GET_RESPONSE = Route("GET", "/v1/responses/{id}", "responses")
CANCEL_RESPONSE = Route("POST", "/v1/responses/{id}/cancel", "responses")

ROUTES = {
    route.path: route
    for route in (
        Route("POST", "/v1/chat/completions", read=read_chat, usage_on_request=True),
        Route("POST", "/v1/chat/completions/batch", read=read_chat_batch),
        Route("POST", "/v1/completions", read=read_completions, usage_on_request=True),
        RESPONSES,
        Route("POST", "/v1/messages", "messages", read_messages),
        Route("POST", "/v1/messages/count_tokens", "messages"),
        Route("POST", "/v1/embeddings", read=read_embeddings, is_pooling=True),
        Route("POST", "/score", read=_no_prefix, is_pooling=True),
        Route("POST", "/v1/score", read=_no_prefix, is_pooling=True),
        Route("POST", "/rerank", read=_no_prefix, is_pooling=True),
        Route("POST", "/v1/rerank", read=_no_prefix, is_pooling=True),
        Route("POST", "/v2/rerank", read=_no_prefix, is_pooling=True),
        Route("POST", "/classify", read=read_embeddings, is_pooling=True),
        Route("POST", "/pooling", read=read_embeddings, is_pooling=True),
        Route("POST", "/v2/embed", read=_no_prefix, is_pooling=True),
        *(
            Route(
                "POST", f"/v1/audio/{task}", read=_no_prefix, usage_on_request=True, takes_form=True
            )
            for task in ("transcriptions", "translations")
        ),
        Route("POST", "/tokenize"),
        Route("POST", "/detokenize"),
        MODELS,
    )
}

# No dot, slash or percent sign, so that an id cannot spell the way to another route.
_STORED_RESPONSE = re.compile(r"/v1/responses/([A-Za-z0-9_-]{1,256})(/cancel)?")


def find_route(raw_path: str) -> tuple[Route | None, str]:
    """The route, and the response id in its path. The path is matched as sent, undecoded."""
    if route := ROUTES.get(raw_path):
        return route, ""
    stored = _STORED_RESPONSE.fullmatch(raw_path)
    if stored and stored[1] != "render":
        return CANCEL_RESPONSE if stored[2] else GET_RESPONSE, stored[1]
    return None, ""
