"""Finds the text and media in requests whose exact prompt we cannot make, so as to count them."""

from typing import Any

from router.prompt.body import Body
from router.prompt.inputs import NEWEST, Input, Tick, Version
from router.prompt.media import likely_tokens

_TEXT_FIELDS = ("messages", "input", "prompt", "instructions", "system", "content", "text",
                "output", "arguments")  # fmt: skip
_SCORE_SIDES = (
    ("query", "queries", "text_1", "data_1"),
    ("documents", "items", "text_2", "data_2"),
)


def read_loosely(body: Body, tick: Tick, vllm: Version = NEWEST) -> list[Input]:
    """For a body of any shape."""
    return [_gather([body.get(field) for field in _TEXT_FIELDS], tick)]


def read_scores(body: Body, tick: Tick, vllm: Version = NEWEST) -> list[Input]:
    """The engine reads a query once for each document. Equal sides are paired off."""
    queries, documents = (
        _each(next(filter(None, map(body.get, names)), []), tick) for names in _SCORE_SIDES
    )
    return (queries * len(documents) if len(queries) == 1 else queries) + documents


def read_cohere_embed(body: Body, tick: Tick, vllm: Version = NEWEST) -> list[Input]:
    images = [{"image_url": image} for image in body.get("images", ())]
    return _each(body.get("texts") or body.get("inputs") or images, tick)


def _each(items: Any, tick: Tick) -> list[Input]:
    return [_gather(item, tick) for item in (items if type(items) is list else [items])]


def _gather(value: Any, tick: Tick) -> Input:
    texts, media_tokens, pending = [], 0, [value]
    while pending:
        tick()
        if type(item := pending.pop()) is str:
            texts.append(item)
        elif type(item) is list:
            pending += item
        elif type(item) is dict and _is_media(item):
            media_tokens += likely_tokens(item)
        elif type(item) is dict:
            pending += [item[field] for field in _TEXT_FIELDS if field in item]
    return Input(" ".join(texts), media_tokens=media_tokens)


def _is_media(part: dict[str, Any]) -> bool:
    kind = part.get("type")
    names = kind if type(kind) is str else " ".join(part)
    return any(medium in names for medium in ("image", "audio", "video"))
