"""What the client is sent: a whole reply, a stream, or the router's own error."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from aiohttp import web
from multidict import CIMultiDict

from router.api.errors import ApiError
from router.api.headers import REQUEST_ID, is_codex
from router.api.routes import Api
from router.api.surface import Answer
from router.proxy.wire.downstream import SENT, reset, send_ok
from router.telemetry.record import Record

Headers = list[tuple[bytes, bytes]]

_STREAM_HEADERS = [(b"Content-Type", b"text/event-stream"), (b"Cache-Control", b"no-cache")]


@dataclass(frozen=True)
class ReplyOptions:
    decision_headers: bool
    is_draining: Callable[[], bool]


class Reply:
    """A stream can be opened with comments before any replica has answered. The request may still
    move then, but an error can only be told in an event."""

    __slots__ = ("_options", "cors", "http", "record", "stream")

    def __init__(
        self,
        http: web.BaseRequest,
        record: Record,
        options: ReplyOptions,
        cors: Sequence[tuple[bytes, bytes]],
    ) -> None:
        self.http, self.record, self._options, self.cors = http, record, options, cors
        self.stream: web.StreamResponse | None = None

    def whole(self, status: int, headers: Headers, body: bytes) -> web.StreamResponse:
        self._add_own(headers)
        if status == 200 and not self._options.is_draining():
            lines = b"".join(map(b"%b: %b\r\n".__mod__, headers))
            if send_ok(self.http, lines, body):
                return SENT
        response = web.Response(status=status, headers=_decoded(headers), body=body)
        if status in (429, 503):
            response.headers.setdefault("Retry-After", "1")
        return response

    async def open(self, status: int, headers: Headers) -> web.StreamResponse:
        if self.stream is None:
            self._add_own(headers)
            self.stream = stream = web.StreamResponse(status=status, headers=_decoded(headers))
            stream.headers["X-Accel-Buffering"] = "no"
            # HTTP/1.0 has no chunks, so only the close can end the reply. A router that is draining
            # closes too, or a busy client would keep it until its deadline.
            if self.http.version < (1, 1) or self._options.is_draining():
                stream.force_close()
            await stream.prepare(self.http)
        return self.stream

    async def keep_alive(self, comments: bytes, headers: Headers | None = None) -> None:
        await (await self.open(200, headers or _STREAM_HEADERS.copy())).write(comments)

    async def refuse(self, error: ApiError, api: Api) -> web.StreamResponse:
        self.record.status, self.record.error = error.status, error.code
        if api == "responses" and error.status in (429, 500) and is_codex(self.http.headers):
            await self.open(200, _STREAM_HEADERS.copy())  # it shows no reason for these statuses
        if self.stream is not None:
            if self.stream.content_type == "text/event-stream":
                await self.stream.write(error.event(api))
            else:
                reset(self.http)  # JSON has no way to say that it is incomplete
            return self.stream
        response = web.json_response(error.body(api), status=error.status, headers=error.headers)
        response.headers[REQUEST_ID] = self.record.request_id
        response.headers.extend(_decoded(self.cors))
        if error.closes_connection:
            response.force_close()
        return response

    def _add_own(self, headers: Headers) -> None:
        record = self.record
        headers.append((b"X-Request-Id", record.request_id.encode()))
        headers += record.limit_headers
        if self.cors:
            headers[:] = [h for h in headers if not h[0].lower().startswith(b"access-control-")]
            headers += self.cors
        if self._options.decision_headers and record.replica:
            headers += (
                (b"X-Warmroute-Replica", record.replica.encode()),
                (b"X-Warmroute-Reason", record.reason.encode()),
                (b"X-Warmroute-Predicted-Cached-Tokens", b"%d" % record.predicted),
            )


def own_response(answer: Answer) -> web.Response:
    return web.Response(status=answer.status, headers=_decoded(answer.headers), body=answer.body)


def _decoded(headers: Iterable[tuple[bytes, bytes]]) -> CIMultiDict[str]:
    return CIMultiDict((name.decode(), value.decode(errors="replace")) for name, value in headers)
