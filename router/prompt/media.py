"""Stands in for images, audio and video with text of about as many tokens. Nothing is fetched.

A stand-in depends on the request alone, so every router makes the same chain of it. What a model
really charges is learned from its replies; see calibration.py.
"""

import binascii
import struct
from typing import Any

import msgspec
from xxhash import xxh3_64_hexdigest

from router.prompt.inputs import TEXT_KEYS, Media, MediaKind, Message, Tick, filler

MEDIA_MARK = "<media "

# The defaults follow Qwen2-VL and Qwen2-Audio, which are in the middle of the range.
_PIXELS_PER_TOKEN = 28 * 28
_AUDIO_CHARS_PER_TOKEN = 1700  # of base64; 25 tokens a second of 16-bit sound at 16 kHz
_UNKNOWN_SIZE_TOKENS: dict[MediaKind, int] = {"image": 1000, "audio": 750, "video": 4096}
_MIN_TOKENS, _MAX_TOKENS = 256, 4096
_MAX_FILLER_TOKENS = 131_072  # for a whole request, or tiny parts could make a huge text

_JPEG_FRAMES = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_MAX_JPEG_SEGMENTS = 64


def with_stand_ins(messages: list[Message], tick: Tick) -> tuple[list[Message], list[Media]]:
    """The messages with text in place of their media, and what was replaced."""
    found: list[Media] = []
    replaced, room = messages, _MAX_FILLER_TOKENS
    for index, message in enumerate(messages):
        if type(content := message.get("content")) is not list:
            continue
        parts = content
        for at, part in enumerate(content):
            tick()
            if type(part) is str or part.get("type") in TEXT_KEYS:
                continue
            kind, tokens, is_sized = _estimate(part)
            found.append(Media(kind, tokens, is_sized, filled := min(tokens, room)))
            room -= filled
            # The body may be sent on, so it is copied before the first change.
            if parts is content:
                replaced = list(messages) if replaced is messages else replaced
                replaced[index] = {**message, "content": (parts := list(content))}
            text = f"{MEDIA_MARK}{_digest(part)}>{filler(filled)}"
            parts[at] = {"type": "text", "text": text, "is_media": True}
    return replaced, found


def likely_tokens(part: dict[str, Any]) -> int:
    return _estimate(part)[1]


def _digest(part: dict[str, Any]) -> str:
    identity = part.get("uuid") or {k: v for k, v in part.items() if k != "cache_control"}
    return xxh3_64_hexdigest(msgspec.json.encode(identity, order="sorted"))


def _estimate(part: dict[str, Any]) -> tuple[MediaKind, int, bool]:
    """The part's kind and likely tokens, and whether those come from its size."""
    names = str(part.get("type") or " ".join(part))
    kind: MediaKind = "video" if "video" in names else "audio" if "audio" in names else "image"
    source = part.get("image_url") or part.get("audio_url") or part.get("input_audio")
    if isinstance(source, dict):
        source = source.get("url") or source.get("data")
    tokens = 0
    if isinstance(source, str):
        start = source.find(";base64,", 0, 128) + 8 if source.startswith("data:") else 0
        if kind == "image" and start:
            tokens = -(-_pixels(source, start) // _PIXELS_PER_TOKEN)
        elif kind == "audio" and (start or "input_audio" in part):
            tokens = 1 + len(source) // _AUDIO_CHARS_PER_TOKEN
    if not tokens:
        return kind, _UNKNOWN_SIZE_TOKENS[kind], False
    return kind, min(max(tokens, _MIN_TOKENS), _MAX_TOKENS), True


def _pixels(data: str, start: int) -> int:
    """From the header of a PNG, GIF, WebP or JPEG in base64, or 0. The rest is not decoded."""

    def read(offset: int, size: int) -> bytes:
        first = start + offset // 3 * 4
        return binascii.a2b_base64(data[first : first + (size // 3 + 2) * 4])[offset % 3 :][:size]

    width = height = 0
    try:
        head = read(0, 30)
        if head.startswith(b"\x89PNG"):
            width, height = struct.unpack_from(">II", head, 16)
        elif head.startswith(b"GIF8"):
            width, height = struct.unpack_from("<HH", head, 6)
        elif head[8:16] == b"WEBPVP8 ":
            width, height = (side & 0x3FFF for side in struct.unpack_from("<HH", head, 26))
        elif head[8:16] == b"WEBPVP8L":
            (bits,) = struct.unpack_from("<I", head, 21)
            width, height = (bits & 0x3FFF) + 1, (bits >> 14 & 0x3FFF) + 1
        elif head[8:16] == b"WEBPVP8X":
            width, height = (int.from_bytes(head[at : at + 3], "little") + 1 for at in (24, 27))
        elif head.startswith(b"\xff\xd8"):
            offset = 2
            for _ in range(_MAX_JPEG_SEGMENTS):
                marker, length, *sides = struct.unpack(">xBHxHH", read(offset, 9))
                if marker in _JPEG_FRAMES:
                    height, width = sides
                    break
                offset += 2 + length
    except (ValueError, struct.error):
        return 0
    return width * height
