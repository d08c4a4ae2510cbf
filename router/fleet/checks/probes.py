"""The smallest valid request on each salted route."""

from collections.abc import Callable
from typing import Any
from zlib import crc32

Probe = Callable[[str], dict[str, Any]]

# KV stores behind an engine keep only whole chunks, usually of 256 tokens. This spans two.
STORE_PROBE_WORDS = 560
COHERE_EMBED = "/v2/embed"


def _user(text: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": text}]


def _token_ids(text: str) -> dict[str, Any]:
    """An id for each word, from among those that any vocabulary has."""
    ids = [100 + crc32(word.encode()) % 900 for word in text.split()]
    return {"token_ids": ids, "sampling_params": {"max_tokens": 1}}


def _score(text: str) -> dict[str, Any]:
    return {"text_1": text, "text_2": "a"}


def _rerank(text: str) -> dict[str, Any]:
    return {"query": text, "documents": ["a"]}


GENERATION_PROBES: dict[str, Probe] = {
    "/v1/chat/completions": lambda text: {"messages": _user(text), "max_tokens": 1},
    "/v1/chat/completions/batch": lambda text: {"messages": [_user(text)], "max_tokens": 1},
    "/v1/completions": lambda text: {"prompt": text, "max_tokens": 1},
    "/v1/messages": lambda text: {"messages": _user(text), "max_tokens": 1},
    "/v1/responses": lambda text: {"input": text, "max_output_tokens": 1, "store": False},
}
PROBES: dict[str, Probe] = {
    **GENERATION_PROBES,
    "/inference/v1/generate": _token_ids,
    **dict.fromkeys(("/v1/embeddings", "/classify", "/pooling"), lambda text: {"input": text}),
    **dict.fromkeys(("/score", "/v1/score"), _score),
    **dict.fromkeys(("/rerank", "/v1/rerank", "/v2/rerank"), _rerank),
    COHERE_EMBED: lambda text: {"texts": [text]},
}
# vLLM takes no salt on these, so tenants may use them only where it has no prefix cache.
UNSALTED_ROUTES = ("/v1/audio/transcriptions", "/v1/audio/translations")
CHECKED_ROUTES = (*PROBES, *UNSALTED_ROUTES)
