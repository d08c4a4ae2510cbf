"""Says how much of two requests the cache could share, and what keeps them apart."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2

from router.api.routes import ROUTES
from router.config.base import ConfigError
from router.lab.workloads.json_lines import read_any_text
from router.prompt.body import BadBody, Body
from router.prompt.encoder import Encoder, NoTemplate
from router.prompt.fingerprint import as_bytes
from router.prompt.inputs import NEWEST, Chat, Input, unlimited
from router.prompt.media import MEDIA_MARK

_CONTEXT_CHARS = 40
_VARYING = {
    "a timestamp": re.compile(
        r"\d{4}-\d\d-\d\d(?:[T ][\d:.]+)?|\d{1,2}:\d\d(?::\d\d)?|\d{1,2}/\d{1,2}/\d{2,4}"
        r"|\b1\d{9,12}\b"
        r"|(?:\d{1,2} )?(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)[a-z]* [\d, ]*\d"
    ),
    "an id": re.compile(r"\b(?=[\w-]*\d)[\w-]{6,}\b"),
}


@dataclass
class Explanation:
    unit: str  # "tokens", or "bytes" with no tokenizer
    lengths: tuple[int, int]
    shared: int
    block_tokens: int
    reusable_blocks: int | None
    before: str
    differing: tuple[str, str]
    causes: list[str]


@dataclass
class Request:
    path: Path
    body: Body
    source: Input


def read_request(path: Path, route: str | None) -> Request:
    try:
        body = Body(read_any_text(path).encode())
        route = route or _guess_route(body)
        read = ROUTES[route].read if route in ROUTES else None
        if read is None:
            raise ConfigError(f"--route: {route} is not a route with a prompt")
        source = read(body, unlimited, NEWEST)[0]
        as_bytes(source, unlimited)
    except BadBody as error:
        raise ConfigError(f"{path}: {error}") from None
    except (LookupError, TypeError, AttributeError):
        raise ConfigError(f"{path}: no prompt for {route} was found in it; give --route") from None
    return Request(path, body, source)


def explain(a: Request, b: Request, encoder: Encoder | None, block_tokens: int) -> Explanation:
    (units_a, text_a), (units_b, text_b) = _encode(a, encoder), _encode(b, encoder)
    shared = _shared_length(units_a, units_b)
    at = _shared_length(text_a, text_b)
    causes = [
        f"They {difference}, so they share no cache, whatever their text."
        for field, difference in (
            ("model", "name different models"),
            ("cache_salt", "have different salts"),
        )
        if a.body.get(field) != b.body.get(field)
    ]
    blocks = 0 if causes else min(shared, len(units_b) - 1) // block_tokens
    causes.append(_cause(a.source, b.source, text_a, text_b, at))
    return Explanation(
        unit="tokens" if encoder else "bytes",
        lengths=(len(units_a), len(units_b)),
        shared=shared,
        block_tokens=block_tokens,
        reusable_blocks=blocks if encoder else None,
        before=text_a[max(0, at - _CONTEXT_CHARS) : at],
        differing=(text_a[at : at + _CONTEXT_CHARS], text_b[at : at + _CONTEXT_CHARS]),
        causes=causes,
    )


def _shared_length(a: Sequence[object], b: Sequence[object]) -> int:
    pairs = enumerate(zip(a, b, strict=False))
    return next((index for index, (x, y) in pairs if x != y), min(len(a), len(b)))


def _guess_route(body: Body) -> str:
    if "prompt" in body and "input" not in body:
        return "/v1/completions"
    if "input" in body:
        return "/v1/responses"
    marks = (b'"input_schema"', b'"tool_use"', b'"tool_result"', b'"source"')
    is_anthropic = "system" in body or any(mark in body.raw for mark in marks)
    return "/v1/messages" if is_anthropic else "/v1/chat/completions"


def _encode(request: Request, encoder: Encoder | None) -> tuple[list[int], str]:
    if encoder is None:
        data = as_bytes(request.source, unlimited)
        return list(data), data.decode(errors="replace")
    try:
        ids = encoder.token_ids(request.source)
    except NoTemplate:
        raise ConfigError("The tokenizer has no chat template; give --chat-template.") from None
    except (jinja2.TemplateError, TypeError, ValueError) as error:
        raise ConfigError(f"{request.path}: the chat template refuses it: {error}") from None
    return ids, encoder.tokenizer.decode(ids, skip_special_tokens=False)


def _cause(a: Input, b: Input, text_a: str, text_b: str, at: int) -> str:
    if text_a == text_b:
        return "The prompts are the same."
    if at == min(len(text_a), len(text_b)):
        return "One prompt continues the other, which is the best case."
    if isinstance(a.content, Chat) and isinstance(b.content, Chat):
        if cause := _tools_cause(a.content.tools or [], b.content.tools or []):
            return cause
        if a.content.messages == b.content.messages:
            return "The messages are the same, and the template's options differ. Keep them fixed."
    if MEDIA_MARK in text_a[max(0, at - len(MEDIA_MARK) - 16) : at]:
        return "An image or other media part differs. Put it after the text that they share."
    start = max(0, at - _CONTEXT_CHARS)
    around = [text[start : at + _CONTEXT_CHARS] for text in (text_a, text_b)]
    for name, pattern in _VARYING.items():
        if all(
            any(m.start() <= at - start <= m.end() for m in pattern.finditer(t)) for t in around
        ):
            return f"They first differ in what looks like {name}. Move it after the shared text."
    if text_a.split() == text_b.split():
        return "Only white space differs. Make it the same."
    return "Their text differs from here. Put what they share first, and what varies last."


def _tools_cause(a: list[dict[str, Any]], b: list[dict[str, Any]]) -> str | None:
    if json.dumps(a) == json.dumps(b):
        return None
    if a == b:
        return "The keys inside a tool's schema are in another order. Serialise them the same way."
    if len(a) == len(b) and all(tool in b for tool in a):
        return "The same tools come in another order. Sort them."
    return "The tools differ, and templates put them near the start. Send one fixed list."
