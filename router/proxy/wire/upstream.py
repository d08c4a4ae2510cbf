"""A connection to a replica, which carries one request at a time.

aiohttp's `ClientSession` costs more CPU per request than all the rest of the router, and does not
say whether a failed connection had been reused, which decides whether a retry is free.
"""

import asyncio
from collections.abc import Callable
from typing import cast

import httptools
import msgspec

READ_BUFFER_BYTES = 64 << 10  # reading pauses past this, which bounds a slow client's cost
EVENT_END = b"\n\n\r\n"  # of a server-sent event, and of the HTTP chunk around it
BROKEN = OSError  # raised by reading a reply

_JOINED_BYTES = 64 << 10  # copying so little costs less than the loop's path for several buffers
_LONGEST_HEAD_BYTES = 1 << 20

Shortcut = Callable[[bytes], bool]


class ReplyHead(msgspec.Struct, gc=False):
    code: int
    raw_headers: list[tuple[bytes, bytes]]  # as they came
    headers: dict[bytes, bytes]  # by their names in lower case

    @property
    def chunked(self) -> bool:
        return self.headers.get(b"transfer-encoding", b"").lower().endswith(b"chunked")

    @property
    def is_framed(self) -> bool:
        """If it is not, the body ends where the connection does."""
        return b"content-length" in self.headers or self.chunked


class Connection(asyncio.Protocol):
    """`ask` gives a reply's head, and the connection itself to read the body from."""

    transport: asyncio.Transport

    def __init__(self) -> None:
        self.writing_paused = False
        self._loop = asyncio.get_running_loop()
        self._waiter: asyncio.Future[None] | None = None
        self._shortcut: Shortcut | None = None
        self._is_between_events = self._is_paused = False
        self._error: OSError | None = None
        # Of the current reply.
        self._head: ReplyHead | None = None
        self._raw_headers: list[tuple[bytes, bytes]] = []
        self._headers: dict[bytes, bytes] = {}
        self._parts: list[bytes] = []
        self._unread_bytes = 0
        self._is_complete = self._keeps_alive = True
        self.on_body = self._parts.append
        self._parser = httptools.HttpResponseParser(self)
        self._parser.set_dangerous_leniencies(
            lenient_optional_cr_before_lf=True, lenient_spaces_after_chunk_size=True
        )

    @property
    def is_reusable(self) -> bool:
        transport = self.transport
        is_idle = self._is_complete and self._keeps_alive and not self._parts
        return is_idle and not (transport.is_closing() or transport.get_write_buffer_size())

    async def ask(self, parts: list[bytes], in_turns: bool) -> tuple[ReplyHead, "Connection"]:
        """Sends a request. This and each way of reading raise `BROKEN`."""
        if self.transport.is_closing():
            raise ConnectionResetError
        self._head, self._is_complete, self._unread_bytes = None, False, 0
        if in_turns:
            await self._send_in_turns(parts)
        elif sum(map(len, parts)) < _JOINED_BYTES:
            self.transport.write(b"".join(parts))
        else:
            self.transport.writelines(parts)
        while self._head is None:
            await self._news()
        return self._head, self

    def at_eof(self) -> bool:
        return self._is_complete and not self._parts

    def read_nowait(self) -> bytes:
        if self._error:
            raise self._error
        data = b"".join(self._parts)
        self._parts.clear()
        self._unread_bytes = 0
        if self._is_paused:
            self._is_paused = False
            if not self.transport.is_closing():
                self.transport.resume_reading()
        return data

    async def readany(self) -> bytes:
        """The next bytes of the body, or none at its end."""
        while not ((data := self.read_nowait()) or self._is_complete):
            await self._news()
        return data

    async def read(self) -> bytes:
        """The rest of the body."""
        parts = []
        while part := await self.readany():
            parts.append(part)
        return b"".join(parts)

    def offer_reads_to(self, shortcut: Shortcut | None) -> None:
        """`shortcut` gets each read in place of the parser, until it refuses one. It is ignored
        while the parser is inside a chunk, which the next read has to complete."""
        self._shortcut = shortcut if self._is_between_events else None

    def close(self) -> None:
        self.transport.close()

    def abort(self) -> None:
        """A read that is waiting raises."""
        self.transport.abort()

    # The event loop calls these.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast("asyncio.Transport", transport)

    def data_received(self, data: bytes) -> None:
        if self._shortcut and self._shortcut(data):
            return
        self._shortcut, self._is_between_events = None, data.endswith(EVENT_END)
        self._unread_bytes += len(data)
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self._fail(ConnectionAbortedError("the reply is not HTTP"))
        if self._unread_bytes > READ_BUFFER_BYTES:
            self._hold_back()
        if (waiter := self._waiter) and not waiter.done():
            waiter.set_result(None)

    def connection_lost(self, error: Exception | None) -> None:
        if self._head and not (error or self._error or self._head.is_framed):
            self._is_complete = True
        self._fail(ConnectionResetError())
        del self._parser  # it refers back to this, and only a full collection would free the two
        if (waiter := self._waiter) and not waiter.done():
            waiter.set_result(None)

    def pause_writing(self) -> None:
        self.writing_paused = True

    def resume_writing(self) -> None:
        self.writing_paused = False

    # The parser calls these, and `on_body`.

    def on_header(self, name: bytes, value: bytes) -> None:
        self._raw_headers.append((name, value))
        self._headers[name.lower()] = value

    def on_headers_complete(self) -> None:
        if self._is_complete:
            raise ConnectionAbortedError("a reply that nobody asked for")
        if (code := self._parser.get_status_code()) >= 200:
            self._head = ReplyHead(code, self._raw_headers, self._headers)
        self._raw_headers, self._headers = [], {}

    def on_message_complete(self) -> None:
        if self._raw_headers:  # they are trailers
            self._raw_headers, self._headers = [], {}
        if self._head:
            self._is_complete = True
            self._keeps_alive &= self._parser.should_keep_alive()

    def _news(self) -> asyncio.Future[None]:
        if self._error:
            raise self._error
        self._waiter = self._loop.create_future()
        return self._waiter

    def _fail(self, error: OSError) -> None:
        """A reply that is already whole can still be read."""
        if not self._is_complete:
            self._error = self._error or error
        self.transport.abort()

    def _hold_back(self) -> None:
        if self._head is None:
            if self._unread_bytes > _LONGEST_HEAD_BYTES:
                self._fail(ConnectionAbortedError("the reply's head has no end"))
        elif self._parts and not (self._is_paused or self.transport.is_closing()):
            self._is_paused = True
            self.transport.pause_reading()

    async def _send_in_turns(self, parts: list[bytes]) -> None:
        """One write of a large body would hold the loop for as long as the replica kept reading."""
        for part in parts:
            await asyncio.sleep(0)
            while self._is_asking() and self.writing_paused:
                await asyncio.sleep(0.002)
            if not self._is_asking():
                self._keeps_alive = False  # the rest of the body is never sent
                return
            self.transport.write(part)

    def _is_asking(self) -> bool:
        return self._head is None and not self.transport.is_closing()
