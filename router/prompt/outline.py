"""Hashes of a prompt's parts that do not depend on what comes before them.

A chain shows where a prompt parts from earlier ones, and nothing after that. The outline shows what
after that point had been sent before, and so was a hit that some change has spoilt. Every hash is
seeded by the cache salt, so one cache space's say nothing of another's.
"""

from typing import Any

import msgspec
from xxhash import xxh3_64_intdigest

from router.prompt.inputs import Chat, Message

_BLOCK_CHARS, _MOST_BLOCKS = 256, 32  # blocks double until a text has no more than that
_TURN_MESSAGES = 2  # an answer and what follows it tell a conversation from any other
_HEAD_ROLES = ("system", "developer")

_encode = msgspec.json.Encoder().encode


class Outline(msgspec.Struct, array_like=True, gc=False):
    space: int
    model: int
    tools: int = 0
    system: int = 0
    turn: int = 0  # of a conversation's last messages
    last_turn: int = 0  # what that was in the request before, if this one has an answer in it
    # Each tool, and the blocks of the system prompt and the first message, with the tokens of each.
    pieces: list[tuple[float, list[int]]] = []


def outline_of(
    content: Chat | str | list[int], model: str, salt: str, tokens_per_char: float
) -> Outline | None:
    try:
        space = xxh3_64_intdigest(salt.encode())
        outline = Outline(space, xxh3_64_intdigest(model.encode()))
        if isinstance(content, Chat):
            _read_chat(outline, content, tokens_per_char)
        elif isinstance(content, str):
            _read_plain(outline, content.encode(), tokens_per_char)
    except (UnicodeEncodeError, RecursionError, OverflowError, TypeError):
        return None
    return outline


def _read_chat(outline: Outline, chat: Chat, tokens_per_char: float) -> None:
    messages, space, first = chat.messages, outline.space, 0
    while first < len(messages) and messages[first]["role"] in _HEAD_ROLES:
        first += 1
    if chat.tools:
        tools = list(map(_encode, chat.tools))
        hashes = [xxh3_64_intdigest(tool, space) for tool in tools]
        outline.tools = xxh3_64_intdigest(_encode(hashes))
        outline.pieces.append((tokens_per_char * sum(map(len, tools)) / len(tools), hashes))
    system = _texts(messages[:first])
    outline.system = xxh3_64_intdigest(system, space)
    # Blocks are counted from the end, so that a change of length near the start does not shift them.
    for text in (system, _texts(messages[first : first + 1])):
        if len(text) >= _BLOCK_CHARS:
            outline.pieces.append(_blocks(text, space, tokens_per_char))
    outline.turn = _turn(messages, first, len(messages), space)
    end = len(messages)
    while end > first and messages[end - 1]["role"] != "assistant":
        end -= 1
    while end > first and messages[end - 1]["role"] == "assistant":
        end -= 1
    outline.last_turn = _turn(messages, first, end, space) if end > first else 0


def _read_plain(outline: Outline, text: bytes, tokens_per_char: float) -> None:
    """Its first block stands for a system prompt. It may change anywhere and grow at its end, so
    blocks end at line breaks, where two versions of it fall into step again."""
    outline.system = xxh3_64_intdigest(text[:_BLOCK_CHARS], outline.space)
    size, start, hashes = 2 * _block_size(len(text) // 8), 0, []
    while start + size <= len(text):
        end = text.rfind(b"\n", start, start + size) + 1 or start + size
        hashes.append(xxh3_64_intdigest(text[start:end], outline.space))
        start = end
    outline.pieces = [(tokens_per_char * start / len(hashes), hashes)] if hashes else []


def _block_size(chars: int) -> int:
    return _BLOCK_CHARS << (chars // (_BLOCK_CHARS * _MOST_BLOCKS)).bit_length()


def _blocks(text: bytes, space: int, tokens_per_char: float) -> tuple[float, list[int]]:
    size = _block_size(len(text))
    starts = range(len(text) % size, len(text), size)
    return tokens_per_char * size, [xxh3_64_intdigest(text[at : at + size], space) for at in starts]


def _turn(messages: list[Message], first: int, end: int, space: int) -> int:
    last = messages[max(first, end - _TURN_MESSAGES) : end]
    return xxh3_64_intdigest(_texts(last) + _encode([m.get("tool_call_id") for m in last]), space)


def _texts(messages: list[Message]) -> bytes:
    """The same whether a text is a string or parts, and wherever a client puts `cache_control`."""
    texts: list[Any] = []
    for message in messages:
        if type(content := message.get("content")) is list:
            texts += [part if type(part) is str else part.get("text") or "" for part in content]
        elif content:
            texts.append(content)
    return "".join(texts).encode()
