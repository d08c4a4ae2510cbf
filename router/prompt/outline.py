"""Hashes of a prompt's parts that do not depend on what comes before them.

A chain shows where a prompt parts from earlier ones, and nothing after that. The outline shows what
after that point had been sent before, and so was a hit that some change has spoilt. Every hash is
seeded by the cache salt, so one cache space's say nothing of another's.

Every request pays for this, so long texts are only sampled.
"""

from typing import Annotated

import msgspec
from xxhash import xxh3_64_intdigest

from router.prompt.inputs import Chat, Message

# The tokens that each stands for, and their hashes.
Pieces = tuple[Annotated[float, msgspec.Meta(ge=0, le=1e9)], list[int]]

_SAMPLE_CHARS = 128  # from the start of each block
_SYSTEM_CHARS = 1024  # from each end. A change between them is told by where the chain parts.
_BLOCK_CHARS, _MOST_BLOCKS = 256, 16  # blocks double until a text has no more than that
_PLAIN_BLOCKS = 4  # times as many, since a plain prompt has nothing else to go by
_MOST_HEADS = 1024
_HEAD_ROLES = ("system", "developer")

_encode = msgspec.json.Encoder().encode
_heads: dict[tuple[int, int], list[Pieces]] = {}  # most requests have a head that others had


class Outline(msgspec.Struct, array_like=True, gc=False):
    space: int
    model: int
    tools: int = 0
    system: int = 0
    turn: int = 0  # of a conversation's last two messages, which tell it from any other
    last_turn: int = 0  # what that was in the request before, if this one has an answer in it
    head: list[Pieces] = []  # the tools, and the blocks of the system prompt
    opening: list[Pieces] = []  # the blocks of a first message that has no answer yet

    @property
    def head_tokens(self) -> float:
        return sum(each * len(hashes) for each, hashes in self.head)


def outline_of(
    content: Chat | str | list[int], model: str, salt: str, tokens_per_char: float
) -> Outline | None:
    try:
        outline = Outline(xxh3_64_intdigest(salt.encode()), xxh3_64_intdigest(model.encode()))
        if isinstance(content, Chat):
            _read_chat(outline, content, tokens_per_char)
        elif isinstance(content, str):
            _read_plain(outline, content, tokens_per_char)
    except (UnicodeEncodeError, RecursionError, OverflowError, TypeError):
        return None
    return outline


def _read_chat(outline: Outline, chat: Chat, tokens_per_char: float) -> None:
    messages, space, first = chat.messages, outline.space, 0
    while first < len(messages) and messages[first]["role"] in _HEAD_ROLES:
        first += 1
    system = "".join(map(_text, messages[:first]))
    outline.system = _ends(system, _SYSTEM_CHARS, space)
    if chat.tools:
        outline.tools = xxh3_64_intdigest(_encode(chat.tools), space)
    if (head := _heads.get(key := (outline.tools, outline.system))) is None:
        if len(_heads) >= _MOST_HEADS:
            _heads.clear()
        head = _heads[key] = _tools(chat, space, tokens_per_char) + _blocks(
            system, space, tokens_per_char
        )
    outline.head, end = head, len(messages)
    outline.turn = _turn(messages[max(first, end - 2) :], space)
    while end > first and messages[end - 1]["role"] != "assistant":
        end -= 1
    while end > first and messages[end - 1]["role"] == "assistant":
        end -= 1
    if end > first:
        outline.last_turn = _turn(messages[max(first, end - 2) : end], space)
    elif first < len(messages):
        outline.opening = _blocks(_text(messages[first]), space, tokens_per_char)


def _read_plain(outline: Outline, text: str, tokens_per_char: float) -> None:
    """Its first block stands for a system prompt. It may change anywhere and grow at its end, so
    blocks end at line breaks, where two versions of it fall into step again."""
    outline.system = xxh3_64_intdigest(text[:_BLOCK_CHARS].encode(), outline.space)
    size, start, hashes = _block_size(len(text) // _PLAIN_BLOCKS), 0, []
    while start + size <= len(text):
        hashes.append(
            xxh3_64_intdigest(text[start : start + _SAMPLE_CHARS].encode(), outline.space)
        )
        start = text.rfind("\n", start, start + size) + 1 or start + size
    outline.opening = [(tokens_per_char * start / len(hashes), hashes)] if hashes else []


def _tools(chat: Chat, space: int, tokens_per_char: float) -> list[Pieces]:
    if not (tools := list(map(_encode, chat.tools or ()))):
        return []
    each = tokens_per_char * sum(map(len, tools)) / len(tools)
    return [(each, [xxh3_64_intdigest(tool, space) for tool in tools])]


def _blocks(text: str, space: int, tokens_per_char: float) -> list[Pieces]:
    """They are counted from the end, so that a change of length near the start does not shift them."""
    if len(text) < _BLOCK_CHARS:
        return []
    size = _block_size(len(text))
    starts = range(len(text) % size, len(text), size)
    hashes = [xxh3_64_intdigest(text[at : at + _SAMPLE_CHARS].encode(), space) for at in starts]
    return [(tokens_per_char * size, hashes)]


def _block_size(chars: int) -> int:
    return _BLOCK_CHARS << (chars // (_BLOCK_CHARS * _MOST_BLOCKS)).bit_length()


def _turn(messages: list[Message], space: int) -> int:
    for message in messages:
        seed = xxh3_64_intdigest(str(message.get("tool_call_id")).encode(), space)
        space = _ends(_text(message), _SAMPLE_CHARS, seed)
    return space


def _ends(text: str, chars: int, seed: int) -> int:
    return xxh3_64_intdigest((text[:chars] + text[-chars:]).encode(), seed ^ len(text))


def _text(message: Message) -> str:
    """The same whether it is a string or parts, and wherever a client puts `cache_control`."""
    if type(content := message.get("content")) is list:
        return "".join(part if type(part) is str else part.get("text") or "" for part in content)
    return content or ""
