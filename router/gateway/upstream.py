"""Kept-alive connections to replicas, on aiohttp's client protocol.

A `ClientSession` costs more CPU per request than all the rest of the router, and does not say
whether a failed connection had been reused, which decides whether a retry is free.
"""

import asyncio
import ssl
from collections import deque
from collections.abc import Callable
from functools import cached_property

from aiohttp.client_proto import ResponseHandler

from router.fleet.server import Server

IDLE_S = 3.0  # vLLM closes idle connections at 5 s
READ_BUFFER_BYTES = 32 << 10  # reading pauses at twice this, which bounds a slow client's cost
EVENT_END = b"\n\n\r\n"  # of a server-sent event, and of the HTTP chunk around it

Shortcut = Callable[[bytes], bool]


class Connection(ResponseHandler):
    """Also a queue, and so falsy when idle: compare it with None."""

    is_answered = is_between_events = False
    shortcut: Shortcut | None = None  # is offered each read before the parser, until it refuses one
    _is_paused = False

    def data_received(self, data: bytes) -> None:
        if data:
            if self.shortcut and self.shortcut(data):
                return
            self.is_answered = True
            self.shortcut, self.is_between_events = None, data.endswith(EVENT_END)
        super().data_received(data)

    async def send_in_turns(self, parts: list[bytes]) -> None:
        """One write of a large body would hold the loop for as long as the replica kept reading."""
        self.is_answered = False
        for part in parts:
            await asyncio.sleep(0)
            while self._is_asking() and self.writing_paused:
                await asyncio.sleep(0.002)
            if not (self.transport and self._is_asking()):
                self.force_close()  # the rest of the body is never sent
                return
            self.transport.write(part)

    def _is_asking(self) -> bool:
        return self.is_connected() and not self.is_answered

    def pause_reading(self) -> None:
        self._is_paused = True
        super().pause_reading()

    def resume_reading(self, resume_parser: bool = True) -> None:
        """aiohttp asks for this after every read, and it runs the parser again."""
        if self._is_paused:
            self._is_paused = False
            super().resume_reading(resume_parser)


class Connections:
    def __init__(self, connect_timeout_s: float) -> None:
        self._connect_timeout_s = connect_timeout_s
        self._idle: dict[Server, deque[tuple[Connection, float]]] = {}

    def reuse(self, server: Server) -> Connection | None:
        idle = self._idle.get(server)
        while idle:
            connection = idle.pop()[0]
            if connection.is_connected() and not connection.should_close:
                return connection
            connection.close()
        return None

    async def open(self, server: Server) -> Connection:
        loop, url = asyncio.get_running_loop(), server.url
        assert url.raw_host and url.port
        connection = Connection(loop)
        connection.set_response_params(
            read_until_eof=True, auto_decompress=False, read_bufsize=READ_BUFFER_BYTES
        )
        tls = self._tls if url.scheme == "https" else None
        async with asyncio.timeout(self._connect_timeout_s):
            await loop.create_connection(lambda: connection, url.raw_host, url.port, ssl=tls)
        return connection

    def give_back(self, server: Server, connection: Connection, now: float) -> None:
        transport = connection.transport
        if transport is None or connection.should_close or transport.get_write_buffer_size():
            connection.abort()
        elif server in self._idle:
            self._idle[server].append((connection, now))
        else:
            self._idle[server] = deque([(connection, now)])

    def close_idle(self, now: float) -> None:
        for server, idle in list(self._idle.items()):
            while idle and idle[0][1] < now - IDLE_S:
                idle.popleft()[0].close()
            if not idle:
                del self._idle[server]

    @cached_property
    def _tls(self) -> ssl.SSLContext:
        return ssl.create_default_context()
