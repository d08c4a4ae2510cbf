"""A connection to a replica, on aiohttp's client protocol.

A `ClientSession` costs more CPU per request than all the rest of the router, and does not say
whether a failed connection had been reused, which decides whether a retry is free.
"""

import asyncio
from collections.abc import Callable

from aiohttp import ClientError, StreamReader
from aiohttp.client_proto import ResponseHandler
from aiohttp.http import HttpProcessingError, RawResponseMessage
from aiohttp.streams import EofStream

READ_BUFFER_BYTES = 32 << 10  # reading pauses at twice this, which bounds a slow client's cost
EVENT_END = b"\n\n\r\n"  # of a server-sent event, and of the HTTP chunk around it
BROKEN = (ClientError, HttpProcessingError, EofStream, OSError)  # raised by reading a reply

ReplyHead = RawResponseMessage
Shortcut = Callable[[bytes], bool]


class Connection(ResponseHandler):
    """Also a queue, and so falsy when idle: compare it with None."""

    _is_answered = _is_between_events = _is_paused = False
    _shortcut: Shortcut | None = None

    def __init__(self) -> None:
        super().__init__(asyncio.get_running_loop())
        self.set_response_params(
            read_until_eof=True, auto_decompress=False, read_bufsize=READ_BUFFER_BYTES
        )

    @property
    def is_reusable(self) -> bool:
        transport = self.transport
        if transport is None or transport.is_closing() or self.should_close:
            return False
        return not transport.get_write_buffer_size()

    async def ask(self, parts: list[bytes], in_turns: bool) -> tuple[ReplyHead, StreamReader]:
        """Sends a request, and gives its reply's head and body. Raises one of `BROKEN`."""
        transport = self.transport
        if transport is None or transport.is_closing():
            raise ConnectionResetError
        if in_turns:
            await self._send_in_turns(parts)
        else:
            transport.writelines(parts)
        head, payload = await self.read()
        while head.code < 200:
            head, payload = await self.read()
        return head, payload

    def offer_reads_to(self, shortcut: Shortcut | None) -> None:
        """`shortcut` gets each read in place of the parser, until it refuses one. It is ignored
        while the parser is inside a chunk, which the next read has to complete."""
        self._shortcut = shortcut if self._is_between_events else None

    def cut(self) -> None:
        """Unlike `abort`, this makes a read that is waiting raise."""
        if self.transport:
            self.transport.abort()

    def data_received(self, data: bytes) -> None:
        if data:
            if self._shortcut and self._shortcut(data):
                return
            self._is_answered = True
            self._shortcut, self._is_between_events = None, data.endswith(EVENT_END)
        super().data_received(data)

    def pause_reading(self) -> None:
        self._is_paused = True
        super().pause_reading()

    def resume_reading(self, resume_parser: bool = True) -> None:
        """aiohttp asks for this after every read, and it runs the parser again."""
        if self._is_paused:
            self._is_paused = False
            super().resume_reading(resume_parser)

    async def _send_in_turns(self, parts: list[bytes]) -> None:
        """One write of a large body would hold the loop for as long as the replica kept reading."""
        self._is_answered = False
        for part in parts:
            await asyncio.sleep(0)
            while self._is_asking() and self.writing_paused:
                await asyncio.sleep(0.002)
            if not (self.transport and self._is_asking()):
                self.force_close()  # the rest of the body is never sent
                return
            self.transport.write(part)

    def _is_asking(self) -> bool:
        return self.is_connected() and not self._is_answered
