"""A listening port on which a caller with no credential can cost next to nothing.

A connection is a stranger's until the handler vouches for it. A stranger gets one reply, and its
body is never parsed or decompressed. Strangers and unfinished headers share one budget of memory. When that
is spent, headers of an unusual size are refused, and for others the oldest connection is closed.
"""

import asyncio
import logging
import socket
import ssl
import time
from collections.abc import Awaitable, Callable
from typing import Any, cast

from aiohttp import EMPTY_PAYLOAD, StreamReader, web

BUDGET_BYTES = 16 << 20
CONNECTION_BYTES = 1 << 10  # charged for each stranger, which bounds their number
USUAL_HEADERS_BYTES = 64 << 10
STRANGERS_BODY_BYTES = 16 << 20

_KEEP_ALIVE_S = 650.0  # longer than the usual balancers' in front, so that they close first
_TCP_KEEP_ALIVE_S = 45
_BACKLOG = 4096
_HANDSHAKE_S = 10.0
_HEADERS_END = b"\r\n\r\n"
_HELD_BYTES = 16 << 10  # reading pauses past this

Handler = Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]


def is_strangers(request: web.BaseRequest) -> bool:
    return cast("_Connection", request.protocol).is_stranger


def vouch_for(request: web.BaseRequest) -> None:
    connection = cast("_Connection", request.protocol)
    if connection.is_stranger:
        connection.vouch()


class Listener(web.Server):
    def __init__(
        self, handler: Handler, header_bytes: int, body_bytes: int, headers_timeout_s: float
    ) -> None:
        super().__init__(handler, handler_cancellation=True)
        self.body_bytes = body_bytes
        self._header_bytes, self._timeout_s = header_bytes, headers_timeout_s
        self._charged: dict[_Connection, tuple[float, int]] = {}  # since when, and the bytes
        self._bytes = 0
        self._unheard = logging.Logger("unheard", logging.CRITICAL)  # bad HTTP is no error of ours

    def __call__(self) -> web.RequestHandler:
        return _Connection(
            self,
            loop=asyncio.get_running_loop(),
            logger=self._unheard,
            access_log=None,
            auto_decompress=False,
            keepalive_timeout=_KEEP_ALIVE_S,
            max_line_size=self._header_bytes,
            max_field_size=self._header_bytes,
        )

    async def open(self, host: str | None, port: int, tls: ssl.SSLContext | None = None) -> int:
        """Gives the port that it has bound."""
        self._sockets = await asyncio.get_running_loop().create_server(
            self,
            host,
            port,
            backlog=_BACKLOG,
            ssl=tls,
            ssl_handshake_timeout=_HANDSHAKE_S if tls else None,
        )
        # A reply can be silent for minutes, and a NAT or cloud balancer drops idle flows unannounced.
        for each in self._sockets.sockets if hasattr(socket, "TCP_KEEPIDLE") else ():
            each.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _TCP_KEEP_ALIVE_S)
        return int(self._sockets.sockets[0].getsockname()[1])

    def stop_accepting(self) -> None:
        self._sockets.close()

    async def close(self, grace_s: float) -> None:
        self.stop_accepting()
        await asyncio.sleep(0)  # for requests that have just been accepted to begin
        self.pre_shutdown()
        await self.shutdown(grace_s)

    async def run(self) -> None:
        """Closes connections that never finish their headers."""
        while True:
            await asyncio.sleep(min(self._timeout_s, 2))
            overdue = time.monotonic() - self._timeout_s
            for connection in [c for c, (since, _) in self._charged.items() if since < overdue]:
                if not connection.is_busy:
                    self._drop(connection)

    def charge(self, connection: "_Connection", size: int) -> bool:
        """False if that has closed the connection."""
        since, before = self._charged.get(connection) or (time.monotonic(), 0)
        self._charged[connection] = since, before + size
        self._bytes += size
        while self._bytes > BUDGET_BYTES:
            is_unusual = before + size > USUAL_HEADERS_BYTES and connection in self._charged
            self._drop(connection if is_unusual else next(iter(self._charged)))
        return connection in self._charged

    def release(self, connection: "_Connection") -> None:
        if charged := self._charged.pop(connection, None):
            self._bytes -= charged[1]

    def _drop(self, connection: "_Connection") -> None:
        self.release(connection)
        connection.abort()


class _Connection(web.RequestHandler):
    __slots__ = ("_body", "_held", "_skippable_bytes", "_tail", "is_stranger", "listener")

    def __init__(self, listener: Listener, **options: Any) -> None:
        super().__init__(listener, **options)
        self.listener, self.is_stranger = listener, True
        self._body: StreamReader = EMPTY_PAYLOAD  # of the latest request
        self._tail = b""  # of a stranger's headers so far, whose end may be split between reads
        self._held = b""  # what a stranger has sent after them
        self._skippable_bytes: int | None = None  # set once a reply has come before its body

    @property
    def is_busy(self) -> bool:
        return self._request_in_progress

    def abort(self) -> None:
        if self.transport:
            self.transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self.listener.charge(self, CONNECTION_BYTES)

    def connection_lost(self, exc: BaseException | None) -> None:
        self.listener.release(self)
        super().connection_lost(exc)

    def vouch(self) -> None:
        self.is_stranger = False
        self.listener.release(self)
        if held := self._take_held():
            self.data_received(held)

    def data_received(self, data: bytes) -> None:
        if self._skippable_bytes is not None:
            self._skippable_bytes -= len(data)
            if self._skippable_bytes < 0:
                self.abort()
        elif self.is_stranger:
            self._hold(data if self._request_count else self._parse_headers(data))
        else:
            is_headers = self._body.is_eof()
            if self._parse(data):
                self.listener.release(self)
            elif is_headers and data:
                self.listener.charge(self, len(data))

    def finish_response(  # type: ignore[override]  # awaiting it here would cost each request
        self, request: web.BaseRequest, resp: web.StreamResponse, start_time: float | None
    ) -> Awaitable[tuple[web.StreamResponse, bool]]:
        if self.is_stranger:
            resp.force_close()
        if request.content.is_eof():
            return super().finish_response(request, resp, start_time)
        return self._finish_before_body(request, resp, start_time)

    async def _finish_before_body(
        self, request: web.BaseRequest, resp: web.StreamResponse, start_time: float | None
    ) -> tuple[web.StreamResponse, bool]:
        """The SDKs read no reply until they have sent their body. So some of it is thrown away as
        it comes, for the ten seconds that aiohttp then keeps the connection."""
        resp.force_close()
        self._skippable_bytes = 2 * self.listener.body_bytes
        if self.is_stranger:
            self._skippable_bytes = STRANGERS_BODY_BYTES
            self._take_held()
        finished = await super().finish_response(request, resp, start_time)
        if (
            (transport := self.transport)
            and not transport.is_closing()
            and transport.can_write_eof()
        ):
            transport.write_eof()
        return finished

    def _parse(self, data: bytes) -> bool:
        """True if it has ended a request's headers."""
        requests = self._request_count
        super().data_received(data)
        if has_more := self._request_count > requests:
            self._body = self._messages[-1][1]
        return has_more

    def _parse_headers(self, data: bytes) -> bytes:
        """Gives what follows them."""
        data = data if self._tail else data.lstrip(b"\r\n")
        at = (self._tail + data).find(_HEADERS_END)
        end = len(data) if at < 0 else at + len(_HEADERS_END) - len(self._tail)
        self._tail = (self._tail + data[-3:])[-3:]
        if self.listener.charge(self, end):
            self._parse(data[:end])
        return data[end:]

    def _hold(self, data: bytes) -> None:
        self._held += data
        if len(self._held) > _HELD_BYTES and self.transport and not self.transport.is_closing():
            self.transport.pause_reading()

    def _take_held(self) -> bytes:
        held, self._held = self._held, b""
        if len(held) > _HELD_BYTES and self.transport and not self.transport.is_closing():
            self.transport.resume_reading()
        return held
