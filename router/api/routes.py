"""The one table of routes that reach a replica. vLLM's others include unguarded admin routes."""

import re
from dataclasses import dataclass, replace
from typing import Literal

from router.prompt.fingerprint import Reader
from router.prompt.loose import read_cohere_embed, read_loosely, read_scores
from router.prompt.messages_api import read_messages
from router.prompt.openai_api import read_chat, read_chat_batch, read_completions, read_embeddings
from router.prompt.responses_api import read_responses
from router.prompt.token_api import read_token_ids

Api = Literal["openai", "messages", "responses"]


_CHAT_LIMITS = ("max_completion_tokens", "max_tokens")
_SCALE_OUT = "--enable-scale-out"


@dataclass(frozen=True, slots=True)
class Route:
    method: str
    path: str
    api: Api = "openai"  # the shape of its errors and streams
    read: Reader | None = None  # None if the route never runs the model, and so has no cache
    is_matched: bool = True  # False if its prompt is only counted, and it is routed by load
    answer_limits: tuple[str, ...] = ()  # the fields that bound an answer; the first given wins
    takes_n: bool = False  # it can ask for several answers to each prompt
    usage_on_request: bool = False  # its streams have usage only if they are asked to
    is_pooling: bool = False  # it generates nothing, so it ends with its prefill
    takes_form: bool = False  # its body is multipart, and not JSON
    takes_ids: bool = False  # its callers are RL trainers, and its limits are in `sampling_params`
    echoes_salt: bool = False  # it runs no model, and its reply is the request as vLLM reads it
    flag: str = ""  # that vLLM needs in order to offer it
    is_passed: bool = False  # the operator has listed it, and nothing is known of it

    @property
    def may_run_model(self) -> bool:
        return self.read is not None or (self.is_passed and self.method == "POST")

    def lacks_flag(self, status: int, reply: bytes) -> bool:
        """Whether vLLM's reply says that it was started without the route's flag."""
        is_refused = status == 403 and self.flag.encode() in reply
        return bool(self.flag) and (
            is_refused or (status == 404 and reply.startswith(b'{"detail"'))
        )


def _open_ai(path: str, read: Reader, limits: tuple[str, ...], streams: bool = True) -> Route:
    return Route(
        "POST", path, read=read, answer_limits=limits, takes_n=True, usage_on_request=streams
    )


MODELS = Route("GET", "/v1/models")
RESPONSES = Route(
    "POST", "/v1/responses", "responses", read_responses, answer_limits=("max_output_tokens",)
)
GENERATE = replace(
    _open_ai("/inference/v1/generate", read_token_ids, ("max_tokens",)),
    takes_ids=True,
    flag=_SCALE_OUT,
)
GET_RESPONSE = Route("GET", "/v1/responses/{id}", "responses")
CANCEL_RESPONSE = Route("POST", "/v1/responses/{id}/cancel", "responses")

ROUTES = {
    route.path: route
    for route in (
        _open_ai("/v1/chat/completions", read_chat, _CHAT_LIMITS),
        _open_ai("/v1/chat/completions/batch", read_chat_batch, _CHAT_LIMITS, streams=False),
        _open_ai("/v1/completions", read_completions, ("max_tokens",)),
        RESPONSES,
        GENERATE,
        *(
            Route("POST", path, echoes_salt=True, flag=_SCALE_OUT)
            for path in ("/v1/chat/completions/render", "/v1/completions/render")
        ),
        Route("POST", "/v1/messages", "messages", read_messages, answer_limits=("max_tokens",)),
        Route("POST", "/v1/messages/count_tokens", "messages"),
        *(
            Route("POST", path, read=read_embeddings, is_pooling=True)
            for path in ("/v1/embeddings", "/classify", "/pooling")
        ),
        *(
            Route("POST", path, read=read_scores, is_matched=False, is_pooling=True)
            for path in ("/score", "/v1/score", "/rerank", "/v1/rerank", "/v2/rerank")
        ),
        Route("POST", "/v2/embed", read=read_cohere_embed, is_matched=False, is_pooling=True),
        *(
            Route("POST", path, read=read_loosely, usage_on_request=True, takes_form=True)
            for path in ("/v1/audio/transcriptions", "/v1/audio/translations")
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
