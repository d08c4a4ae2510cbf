"""One call to one replica: send the request, and read the reply."""

import time

from router.api.events import opening_error, split_comments
from router.decision.decision import Decision
from router.decision.metering import Metering
from router.decision.request import RANK_HEADER
from router.decision.retries import Cause
from router.proxy.connections import Connections
from router.proxy.headers import reply_headers
from router.proxy.reply import Reply
from router.proxy.resume.transcript import Transcript
from router.proxy.wire.splice import Splice
from router.proxy.wire.upstream import BROKEN, Connection, ReplyHead, Shortcut

HELD_REPLY_BYTES = 1 << 20  # a plain reply up to this size is read whole, so a cut one is retried

_ONE_WRITE_BYTES = 1 << 20
_LONGEST_ERROR_BYTES = 256 << 20
_CROSSING_S = 0.25  # a close that crossed our request on the wire arrives within this


class Attempt:
    __slots__ = (
        "_connection",
        "_pass_on",
        "_reads",
        "_reads_noticed",
        "_splice", "_transcript",
        "aborted",
        "active_at",
        "connections",
        "decision",
        "first",
        "head",
        "header_lines",
        "is_answering",
        "is_stream",
        "lease",
        "payload",
        "reply",
        "server",
        "target",
    )  # fmt: skip

    has_fallback = False  # giving it up leads to another attempt, whatever the fleet is like

    head: ReplyHead
    payload: Connection
    first: bytes  # what `start` has read of the reply's body
    is_stream: bool
    header_lines: list[bytes]

    def __init__(self, reply: Reply, decision: Decision, connections: Connections) -> None:
        self.reply, self.decision, self.server = reply, decision, decision.server
        self.lease, self.connections = decision.lease, connections
        self.target = ""  # the path to ask for, if not the client's
        self._connection: Connection | None = None
        self._splice: Splice | None = None
        self._transcript: Transcript | None = None
        self._pass_on: Shortcut | None = None
        self._reads = self._reads_noticed = 0
        self.active_at = time.monotonic()
        self.is_answering = False  # a token of its stream has come
        self.aborted: Cause | None = None

    @property
    def status(self) -> int:
        """A stream that opens with an error event has failed, whatever its head says."""
        return (self.is_stream and opening_error(self.first)) or self.head.code

    @property
    def is_relayed(self) -> bool:
        """Whether its reply has begun to go to the client, so that the request cannot move."""
        return self._reads > 0

    @property
    def chunks(self) -> int:
        return self._reads + (self._splice.events if self._splice else 0)

    async def start(self, header_lines: list[bytes]) -> Cause | None:
        """Gets the reply's head and first bytes, or says why not. Only comments reach the client."""
        reused, self.header_lines = self.connections.reuse(self.server), header_lines
        if reused is None or not await self._ask(reused, header_lines):
            # The replica may close an idle connection just as it is used, which is nobody's fault.
            # After longer than that takes, it may have begun the work.
            if reused is not None and time.monotonic() - self.active_at > _CROSSING_S:
                return self.aborted or "stale"
            if self.aborted:
                return self.aborted
            try:
                fresh = await self.connections.open(self.server)
            except TimeoutError:
                return "unreachable"
            except OSError:
                return "refused" if reused is None else "reset"
            if self.aborted or not await self._ask(fresh, header_lines):
                fresh.abort()
                return self.aborted or "reset"
        if self.decision.on_unknown_name and self.head.code == 200:
            self.decision.on_unknown_name(True)  # others for that name need not wait for a token
        content_type = self.head.headers.get(b"content-type", b"")
        self.is_stream = content_type.startswith(b"text/event-stream") and self.head.code < 300
        try:
            self.first = self.payload.read_nowait()
            if not (self.payload.at_eof() or self.is_stream):
                self.first = await self._read_plain()
        except BROKEN:
            return self.aborted or "reset"
        if self.is_stream:
            await self._await_first_event()
        if not self.aborted:
            self._reads += 1
        return self.aborted

    def began_answer(
        self, metering: Metering, transcript: Transcript | None, may_splice: bool
    ) -> None:
        """Call at a stream's first token. Later events may then go straight to the client."""
        self.is_answering, self._transcript = True, transcript
        self.decision.saw_first_token()
        if may_splice:
            marks = [self.decision.parsed.salt, metering.withheld]
            marks += transcript.marks if transcript else ()
            keep = transcript.keep if transcript else None
            self._splice = Splice(self.reply.http, tuple(filter(None, marks)), metering.note, keep)
            self._pass_on = self._splice.pass_on

    async def read(self, may_splice: bool = True) -> bytes:
        """The next bytes that are not spliced, or none at the end. `aborted` tells of a cut."""
        try:
            data = self.payload.read_nowait()
            if not data:
                if may_splice and self._pass_on and self._connection is not None:
                    self._connection.offer_reads_to(self._pass_on)
                data = await self.payload.readany()
        except BROKEN:
            self.abort("reset")
            return b""
        if not (self.is_stream and data.startswith(b":")) or split_comments(data)[1]:
            self._reads += 1
        return data

    def has_moved(self, now: float) -> bool:
        """Whether bytes came since the last call. Asking costs less than a timer for each chunk."""
        if (chunks := self.chunks) == self._reads_noticed:
            return False
        self._reads_noticed, self.active_at = chunks, now
        if self._transcript:
            self._transcript.pack()
        return True

    def abort(self, cause: Cause) -> None:
        self.aborted = self.aborted or cause
        if self._connection is not None:
            self._connection.abort()

    def close(self) -> None:
        """A connection with a reply still on it is dropped, which makes vLLM stop generating."""
        if (connection := self._connection) is not None:
            self._connection = None
            connection.offer_reads_to(None)
            if self._reads and self.payload.at_eof():
                self.connections.give_back(self.server, connection, time.monotonic())
            else:
                connection.abort()

    async def _ask(self, connection: Connection, header_lines: list[bytes]) -> bool:
        self._connection = connection
        in_turns = self.decision.body.size > _ONE_WRITE_BYTES
        try:
            self.head, self.payload = await connection.ask(self._request(header_lines), in_turns)
        except BROKEN:
            connection.abort()
            return False
        return True

    async def _read_plain(self) -> bytes:
        """An error is always read whole, since it has to be searched for secrets."""
        payload, parts, size = self.payload, [self.first], len(self.first)
        is_error = self.head.code >= 300
        while not payload.at_eof() and (is_error or size <= HELD_REPLY_BYTES):
            parts.append(await payload.readany())
            size += len(parts[-1])
            if size > _LONGEST_ERROR_BYTES:
                raise ConnectionAbortedError
        return b"".join(parts)

    async def _await_first_event(self) -> None:
        """Comments go on to the client, whose own proxies may need them."""
        while True:
            comments, self.first = split_comments(self.first)
            if comments and self.head.code == 200:
                await self.reply.keep_alive(comments, reply_headers(self.head))
            if (self.first and not self.first.startswith(b":")) or self.payload.at_eof():
                break
            try:
                self.first += await self.payload.readany()
            except BROKEN:
                self.abort("reset")
                break

    def _request(self, header_lines: list[bytes], body: list[bytes] | None = None) -> list[bytes]:
        decision, server = self.decision, self.server
        request, body = decision.request, body or decision.body_parts()
        target = server.base_path + (self.target or self.reply.http.rel_url.raw_path_qs)
        head = (
            f"{request.route.method} {target} HTTP/1.1\r\nHost: {server.authority}\r\n"
            f"X-Request-Id: {request.record.request_id}\r\n"
        )
        if (rank := self.lease.replica.rank) is not None:
            head += f"{RANK_HEADER}: {rank}\r\n"
        if request.route.method == "POST":
            kind = decision.parsed.content_type or "application/json"
            head += f"Content-Type: {kind}\r\nContent-Length: {sum(map(len, body))}\r\n"
        return [b"".join([head.encode(errors="surrogateescape"), *header_lines, b"\r\n"]), *body]
