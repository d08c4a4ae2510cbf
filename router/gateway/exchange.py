"""One attempt on one replica: send the request, and read the reply until a retry is impossible."""

import re
import time
from typing import Literal

from aiohttp import ClientError, StreamReader
from aiohttp.http import HttpProcessingError, RawResponseMessage
from aiohttp.streams import EofStream

from router.fleet.fleet import Seat
from router.gateway.call import Call
from router.gateway.upstream import Connection, Connections, Shortcut
from router.routing.placement import Lease
from router.tenancy import response_ids

Cause = Literal["refused", "reset", "timeout", "frozen", "shutdown"]

HELD_REPLY_BYTES = 1 << 20  # a plain reply up to this size is read whole, so a cut one is retried
BROKEN = (ClientError, HttpProcessingError, EofStream, OSError)

_ONE_WRITE_BYTES = 1 << 20
_ERROR_EVENTS = (b'data: {"error"', b"event: error")
_CALLERS_FAULT = re.compile(rb'"code": ?4\d\d|invalid_request_error')


class Exchange:
    __slots__ = ("_connection", "_connections", "aborted", "active_at", "call", "chunks", "first",
                 "head", "is_stream", "lease", "payload", "seat", "seen_chunks")  # fmt: skip

    head: RawResponseMessage
    payload: StreamReader
    first: bytes
    is_stream: bool

    def __init__(self, call: Call, lease: Lease, seat: Seat, connections: Connections) -> None:
        self.call, self.lease, self.seat = call, lease, seat
        self._connections = connections
        self._connection: Connection | None = None
        self.aborted: Cause | None = None
        # The watchdog compares these, which costs less than a timer reset on every chunk.
        self.chunks = self.seen_chunks = 0
        self.active_at = time.monotonic()

    async def start(self) -> Cause | None:
        """Gets the reply's head and first bytes, or says why not. The client is sent nothing."""
        server = self.seat.server
        reused = self._connections.reuse(server)
        # The replica may close an idle connection just as it is used, which is nobody's fault.
        if reused is None or not await self._ask(reused):
            if self.aborted:
                return self.aborted
            try:
                fresh = await self._connections.open(server)
            except OSError:
                return "refused" if reused is None else "reset"
            if self.aborted or not await self._ask(fresh):
                fresh.abort()
                return self.aborted or "reset"
        self.is_stream = self.head.headers.get("Content-Type", "").startswith("text/event-stream")
        try:
            self.first = self.payload.read_nowait()
            if not self.payload.at_eof():
                self.first = await self._read_first()
        except BROKEN:
            return self.aborted or "reset"
        if not self.aborted:
            self.chunks += 1
        return self.aborted

    @property
    def status(self) -> int:
        """A stream that opens with an error event has failed, whatever its head says."""
        if self.is_stream and self.first.startswith(_ERROR_EVENTS):
            return 400 if _CALLERS_FAULT.search(self.first) else 500
        return self.head.code

    async def read(self, shortcut: Shortcut | None) -> bytes:
        """The next bytes that `shortcut` does not take, or none at the end of the reply."""
        data = self.payload.read_nowait()
        if not data:
            if self._connection is not None and self._connection.is_between_events:
                self._connection.shortcut = shortcut
            data = await self.payload.readany()
        self.chunks += 1
        return data

    def abort(self, cause: Cause) -> None:
        self.aborted = cause
        if self._connection is not None and self._connection.transport:
            self._connection.transport.abort()

    def close(self, now: float) -> None:
        """A connection with a reply still on it is dropped, which makes vLLM stop generating."""
        if (connection := self._connection) is not None:
            self._connection = connection.shortcut = None
            if self.chunks and self.payload.at_eof():
                self._connections.give_back(self.seat.server, connection, now)
            else:
                connection.abort()

    async def _ask(self, connection: Connection) -> bool:
        self._connection = connection
        transport = connection.transport
        if transport is None or transport.is_closing():
            return False
        if self.call.upload.size > _ONE_WRITE_BYTES:
            await connection.send_in_turns(self._request())
        else:
            transport.writelines(self._request())
        try:
            self.head, self.payload = await connection.read()
            while self.head.code < 200:
                self.head, self.payload = await connection.read()
        except BROKEN:
            connection.abort()
            return False
        return True

    async def _read_first(self) -> bytes:
        payload = self.payload
        parts = [self.first or await payload.readany()]
        size = len(parts[0])
        while not (self.is_stream or payload.at_eof() or size > HELD_REPLY_BYTES):
            parts.append(await payload.readany())
            size += len(parts[-1])
        return b"".join(parts)

    def _request(self) -> list[bytes]:
        call, (server, rank) = self.call, self.seat
        body = call.upload.chunks
        if call.intake.needs_id:
            name = self.lease.replica.name
            response_id = response_ids.mint(call.caller.secret, name, call.caller.owner)
            body = [*body, b'"request_id":"%b"}' % response_id.encode()]
        target = server.base_path + call.request.rel_url.raw_path_qs
        head = (
            f"{call.route.method} {target} HTTP/1.1\r\nHost: {server.authority}\r\n"
            f"X-Request-Id: {call.record.request_id}\r\n"
        )
        if rank is not None:
            head += f"X-data-parallel-rank: {rank}\r\n"
        if call.route.method == "POST":
            head += f"Content-Type: application/json\r\nContent-Length: {sum(map(len, body))}\r\n"
        return [
            b"".join([head.encode(errors="surrogateescape"), *call.header_lines, b"\r\n"]),
            *body,
        ]
