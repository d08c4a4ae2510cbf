"""Keeps what a client has been sent of a stream, and holds back an ending that may be false.

vLLM closes an answer that it has cut short with the same events as a whole one, and says only in the
last of them what happened. So closing events wait for that one.
"""

import re
import sys
from typing import Any, Literal

import msgspec

from router.api import events
from router.api.routes import Api
from router.decision.buffers import BodyBuffer

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

Event = dict[str, Any]
Ending = Literal["aborted", "failed"]

# Bytes that hold neither mark are part of the answer, and need no closer look.
MARKS: dict[Api, tuple[bytes, bytes]] = {
    "openai": (b'"abort"', b'"error"'),
    "messages": (b"stop", b"error"),
    "responses": (b".done\n", b'"status":'),
}
_BAD_ENDINGS: dict[Api, re.Pattern[bytes]] = {
    "openai": re.compile(rb'"finish_reason": ?"abort"'),
    "messages": re.compile(rb'"message_delta", ?"delta": ?\{"stop_reason": ?null'),
    "responses": re.compile(
        rb'\A(?:\{|event: ?response\.(?:c[ao]|incom)).*"status": ?"cancelled"', re.DOTALL
    ),
}
_CLOSING = re.compile(rb"event: ?(?:content_block_stop|response\.\w+\.done)\b")
_EVENT = re.compile(rb".*?(?:\n\r?\n)", re.DOTALL)
_DATA = re.compile(rb"^data: ?(\{.*)", re.MULTILINE)
_compress = zstd.ZstdCompressor(1).compress
_PACKED_READS = 64  # events differ only in their text, so they pack to about a twentieth
_LONGEST_HELD = 4 << 20


def was_aborted(api: Api, whole_reply: bytes) -> bool:
    """For a reply that is no stream. The Messages API then leaves its stop reason out."""
    if api == "messages":
        return b'"stop_reason"' not in whole_reply and b'"assistant"' in whole_reply
    return (b"abort" if api == "openai" else b"cancelled") in whole_reply and _BAD_ENDINGS[
        api
    ].search(whole_reply) is not None


def events_in(data: bytes) -> list[Event]:
    return msgspec.json.decode(b"[%b]" % b",".join(_DATA.findall(data)), type=list[Event])


class Transcript:
    __slots__ = (
        "_api",
        "_body",
        "_packed",
        "_partial",
        "_recent",
        "ending",
        "held",
        "keep",
        "marks",
    )

    def __init__(self, api: Api, body: BodyBuffer | None) -> None:
        """What is kept is counted with `body`, and only for as long as that is kept."""
        self._api, self._body, self.marks = api, body, MARKS[api]
        self._recent: list[bytes] = []
        # For whole events that the client has been sent. HTTP's chunk sizes may lie between them.
        self.keep = self._recent.append
        self._packed: list[bytes] = []
        self._partial = self.held = b""
        self.ending: Ending | None = None

    @property
    def is_holding(self) -> bool:
        return bool(self._partial or self.held)

    def pack(self) -> None:
        """Call it several times a second while the stream moves."""
        if len(self._recent) >= _PACKED_READS:
            if self._body and not self._body.is_dropped:
                self._packed.append(
                    _compress(b"".join(self._recent), zstd.ZstdCompressor.FLUSH_FRAME)
                )
                self._body.count_spare(len(self._packed[-1]), self._packed.clear)
            self._recent.clear()

    def feed(self, chunk: bytes) -> bytes:
        """Gives the whole events that may be sent now."""
        data = self._partial + chunk
        end = events.end_of_events(data)
        if len(data) - end > _LONGEST_HELD:
            if self._body:
                self._body.drop()
            return self.release() + chunk
        data, self._partial = data[:end], data[end:]
        if self.held or self.marks[0] in data or self.marks[1] in data:
            data = b"".join(map(self._pass, _EVENT.findall(data)))
        self.keep(data)
        self.pack()
        return data

    def release(self) -> bytes:
        """Gives all that is held back, and forgets it."""
        held = self.held + self._partial
        self._partial = self.held = b""
        self.ending = None
        return held

    def sent_events(self) -> list[Event]:
        return events_in(b"".join([*map(zstd.decompress, self._packed), *self._recent]))

    def _pass(self, event: bytes) -> bytes:
        if _BAD_ENDINGS[self._api].search(event):
            self.ending = self.ending or "aborted"
        elif (events.closing_error(event) or 0) >= 500:
            self.ending = self.ending or "failed"
        self.held += event
        if self.ending or _CLOSING.match(event):
            return b""
        passed, self.held = self.held, b""
        return passed
