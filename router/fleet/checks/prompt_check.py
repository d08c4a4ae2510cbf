"""Compares our rendering of a few chats with a replica's, and finds out why they differ.

A replica may have been started with a template or default kwargs of its own. Its render fingerprint
gives both. Without one, --enable-tokenizer-info-endpoint gives the template, and the usual kwargs
are tried.
"""

import asyncio
import contextlib
import json
import re
import secrets
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import aiohttp
import msgspec
from xxhash import xxh3_64_hexdigest

from router.api.usage import read_usage
from router.fleet.tokenizers.files import templates_in
from router.prompt.body import Body
from router.prompt.encoder import Encoder, Finding, TokenizerSpec
from router.prompt.inputs import Chat, Version, unlimited
from router.prompt.layouts import layouts_of
from router.prompt.openai_api import read_chat

_TIMEOUT_S = 5.0
_MAX_REPLY_BYTES = 1 << 20
_COUNT_TOLERANCE = 0.1
_USUAL_KWARGS: list[dict[str, Any]] = [
    *({name: value} for name in ("enable_thinking", "thinking") for value in (False, True)),
    *({"reasoning_effort": effort} for effort in ("none", "low", "medium", "high", "max")),
    {"preserve_thinking": True},
    {"clear_thinking": False},
]

_QUESTION = {"role": "user", "content": "Which of these two files is the longer, and by how much?"}
_TOOL = {
    "name": "count_lines",
    "description": "Counts the lines of a file.",
    "parameters": {
        "type": "object",
        "properties": {"path": {"type": "string", "description": "Where the file is"}},
        "required": ["path"],
    },
}
_CALL = {"name": "count_lines", "arguments": '{"path": "notes.txt"}'}
PROBES: list[dict[str, Any]] = [
    {"messages": [_QUESTION]},
    {
        "messages": [
            {"role": "system", "content": "Answer in one sentence."},
            _QUESTION,
            {"role": "assistant", "content": "The first, by a page.", "reasoning": "It looks so."},
            {"role": "user", "content": [{"type": "text", "text": t} for t in ("Thanks.", "Why?")]},
        ]
    },
    {
        "tools": [{"type": "function", "function": _TOOL}],
        "messages": [
            _QUESTION,
            {
                "role": "assistant",
                "content": "",
                "tool_calls": [{"id": "call00001", "type": "function", "function": _CALL}],
            },
            {"role": "tool", "tool_call_id": "call00001", "content": "Forty lines."},
        ],
    },
]


class Unanswered(Exception):
    """The replica is busy or out of reach, so the check has to be made again."""


@dataclass
class Sample:
    """What a replica made of one probe."""

    chat: Chat
    ids: list[int]
    text: str | None  # None if the replica cannot turn ids into text


class Prober:
    def __init__(self, http: aiohttp.ClientSession, url: str, model: str) -> None:
        self._http, self._url, self._model = http, url, model

    async def samples(self, vllm: Version) -> list[Sample]:
        """Leaves out the probes that the replica refuses, which is all if it has no /tokenize."""
        samples = []
        for probe in PROBES:
            ids = (await self._ask("/tokenize", probe)).get("tokens")
            if ids and isinstance(ids, list):
                text = (await self._ask("/detokenize", {"tokens": ids})).get("prompt")
                chat = read_chat(Body(json.dumps(probe).encode()), unlimited, vllm)[0].content
                assert isinstance(chat, Chat)
                samples.append(Sample(chat, ids, text if isinstance(text, str) else None))
        return samples

    async def settings(self) -> tuple[dict[str, str], dict[str, Any]]:
        """The replica's templates and default kwargs, as far as it tells."""
        manifest = (await self._ask("/inference/v1/render_fingerprint")).get("manifest")
        flags = _as_dict(_as_dict(manifest).get("flags"))
        template = flags.get("chat_template") or (await self._ask("/tokenizer_info")).get(
            "chat_template"
        )
        return templates_in(template), _as_dict(flags.get("default_chat_template_kwargs"))

    async def count(self, route: str, request: dict[str, Any]) -> int | None:
        """A request's prompt tokens. No route counts them on every replica, so it is answered."""
        fields = request | {"cache_salt": secrets.token_hex(16)}
        with contextlib.suppress(Unanswered):
            usage = read_usage(json.dumps(await self._ask(route, fields)).encode())
            return usage.prompt if usage else None
        return None

    async def _ask(self, path: str, fields: dict[str, Any] | None = None) -> dict[str, Any]:
        """The reply, or nothing if the replica refuses or is no vLLM."""
        method, body = ("POST", {"model": self._model, **fields}) if fields else ("GET", None)
        content = b""
        try:
            async with (
                asyncio.timeout(_TIMEOUT_S),
                self._http.request(
                    method, self._url + path, json=body, allow_redirects=False
                ) as reply,
            ):
                while len(content) < _MAX_REPLY_BYTES and (more := await reply.content.readany()):
                    content += more
        except (aiohttp.ClientError, TimeoutError) as error:
            raise Unanswered(f"{path} failed with {type(error).__name__}") from None
        if reply.status in (429, 500, 502, 503, 504):
            raise Unanswered(f"{path} answered {reply.status}")
        try:
            found = json.loads(content) if reply.status == 200 else {}
        except (ValueError, RecursionError):
            return {}
        return _as_dict(found)


def _as_dict(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def agrees(encoder: Encoder, samples: list[Sample], kwargs: dict[str, Any] | None = None) -> bool:
    for sample in samples:
        variables = sample.chat.variables | (kwargs or {})
        chat = msgspec.structs.replace(sample.chat, variables=variables)
        try:
            text = encoder.render(chat)
        except Exception:  # noqa: BLE001 - a template can raise anything
            return False
        ids = encoder.resuming.ids(text.encode(errors="replace"))
        if abs(len(ids) - len(sample.ids)) > _COUNT_TOLERANCE * len(sample.ids):
            return False
        # A built-in layout aims at the count alone.
        if ids != sample.ids and not encoder.layout and not _reads_alike(encoder, ids, sample):
            return False
    return True


def _reads_alike(encoder: Encoder, ids: list[int], sample: Sample) -> bool:
    """Decoders differ in their spaces, and a template may print the replica's own clock."""
    ours = encoder.tokenizer.decode(ids, skip_special_tokens=False)
    ignored = r"[ \d]" if encoder.prints_time else " "
    return sample.text is not None and re.sub(ignored, "", ours) == re.sub(ignored, "", sample.text)


def explain_difference(
    model: str,
    spec: TokenizerSpec,
    ours: Encoder,
    samples: list[Sample],
    templates: dict[str, str],
    given_kwargs: dict[str, Any],
) -> TokenizerSpec:
    """The spec to use where `ours` does not agree. It compiles templates, which takes a while."""
    setting = f"models.{model}"
    for candidate, causes in _candidates(spec, samples, templates, setting):
        try:
            encoder = Encoder(candidate, shared=ours.resuming)
        except Exception:  # noqa: BLE001 - the replica's template may be any text
            continue
        for kwargs in (given_kwargs, *_USUAL_KWARGS):
            if agrees(encoder, samples, kwargs):
                if kwargs:
                    causes.append(
                        "it has other default kwargs, so set "
                        f"{setting}.chat_template_kwargs to {json.dumps(kwargs)}"
                    )
                variables = candidate.variables | kwargs
                digest = xxh3_64_hexdigest(json.dumps([candidate.templates, kwargs]).encode())
                finding = Finding("adopted", "; ".join(causes))
                return replace(candidate, variables=variables, adopted=digest, finding=finding)
    if _tokenizes_otherwise(ours, samples):
        advice = f"it has another tokenizer, so set --tokenizer or {setting}.tokenizer"
    else:
        advice = (
            f"set --chat-template or {setting}.chat_template to its --chat-template, and "
            f"{setting}.chat_template_kwargs to its --default-chat-template-kwargs. A replica "
            "with --enable-scale-out gives the router both"
        )
    return replace(spec, differs=True, finding=Finding("differs", advice))


def _candidates(
    spec: TokenizerSpec, samples: list[Sample], templates: dict[str, str], setting: str
) -> Iterator[tuple[TokenizerSpec, list[str]]]:
    """Other ways to render, the likeliest first, each with what it would say of the replica."""
    bases: list[tuple[TokenizerSpec, list[str]]] = [(spec, [])]
    if templates and (templates != spec.templates or spec.layout):
        cause = f"it has another chat template, so set --chat-template or {setting}.chat_template"
        bases.insert(0, (replace(spec, templates=templates, layout=None), [cause]))
    yield from ((base, [*causes]) for base, causes in bases)
    for (base, causes), as_parts in product(bases, (False, True)):
        cause = f"it has --chat-template-content-format {'openai' if as_parts else 'string'}"
        yield replace(base, content_as_parts=as_parts), [*causes, cause]
    for layout in layouts_of(samples[0].text or ""):
        yield replace(spec, layout=layout), [f"it renders in code, as {layout}"]


def _tokenizes_otherwise(ours: Encoder, samples: list[Sample]) -> bool:
    ids, text = samples[0].ids, samples[0].text
    # Whatever the template, most of the replica's ids should be what we make of its text.
    shared = set(ours.resuming.ids(text.encode(errors="replace"))) if text else set(ids)
    return sum(token in shared for token in ids if isinstance(token, int)) < len(ids) / 2
