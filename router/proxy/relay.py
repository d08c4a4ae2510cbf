"""Passes a replica's reply to the client, chunk by chunk, as fast as the client takes it."""

from collections import deque
from collections.abc import Callable

from aiohttp import web
from multidict import CIMultiDict

from router.api import events
from router.api.errors import ApiError
from router.api.redaction import withhold_echo
from router.api.usage import read_usage
from router.proxy.attempt import Attempt
from router.proxy.headers import reply_headers
from router.proxy.wire.downstream import SENT, send_ok
from router.proxy.wire.upstream import EVENT_END

_CUTS = {
    "reset": "The replica closed the connection before its answer was complete.",
    "timeout": "The replica sent nothing for too long, so its answer is incomplete.",
    "frozen": "The replica stopped responding before its answer was complete.",
    "shutdown": "The router is shutting down, so this answer is incomplete.",
}


class Relay:
    def __init__(
        self, decision_headers: bool, router_key: bytes, is_draining: Callable[[], bool]
    ) -> None:
        self._decision_headers = decision_headers
        self._router_key = router_key
        self._is_draining = is_draining

    def whole(self, attempt: Attempt) -> web.StreamResponse:
        """For a reply that is already complete, and for any error."""
        decision, status, body = attempt.decision, attempt.head.code, attempt.first
        decision.request.record.status = status
        if status < 300:
            decision.saw_usage(read_usage(body))
        elif salt := decision.parsed.salt:
            if status == 401:
                raise ApiError(502, "upstream_key", "The replica refused the router's own key.")
            if error := withhold_echo(status, body, salt, self._router_key):
                raise error
        if status == 200 and not self._is_draining():
            lines = b"".join([b"%b: %b\r\n" % header for header in self._raw_headers(attempt)])
            if send_ok(attempt.http, lines, body):
                return SENT
        headers = self._headers(attempt)
        if status == 503:
            headers.setdefault("Retry-After", "1")
        return web.Response(status=status, headers=headers, body=body)

    async def stream(self, attempt: Attempt) -> web.StreamResponse:
        decision = attempt.decision
        api, record, salt = (
            decision.request.route.api,
            decision.request.record,
            decision.parsed.salt,
        )
        response = web.StreamResponse(status=attempt.head.code, headers=self._headers(attempt))
        response.headers["X-Accel-Buffering"] = "no"
        if self._is_draining():
            response.force_close()  # or a busy client would keep this router until its deadline
        await response.prepare(attempt.http)
        both_chunked = attempt.head.chunked and "Transfer-Encoding" in response.headers
        chunk, attempt.first = attempt.first, b""
        recent: deque[bytes] = deque(maxlen=3)  # enough to hold the usage
        cut: ApiError | None = None
        while chunk:
            if salt and salt in chunk:
                cut = withhold_echo(502, chunk, salt, b"")
                break
            await response.write(chunk)
            if attempt.is_stream and not attempt.is_answering and events.has_token(api, chunk):
                attempt.began_answer(recent, may_splice=both_chunked)
            recent.append(chunk)
            chunk = await attempt.read()
        ending = b"".join(recent)
        if _ends_early(attempt, ending):
            attempt.abort("reset")
        if attempt.aborted:
            cut = ApiError(502, "stream_cut", _CUTS[attempt.aborted])
        record.output = attempt.chunks
        if cut is None:
            record.status = attempt.head.code
            decision.saw_usage(read_usage(ending))
            return response
        record.status, record.error = cut.status, cut.code
        if attempt.is_stream:
            gap = b"" if not ending or ending.endswith((b"\n\n", EVENT_END)) else b"\n\n"
            await response.write(gap + cut.event(api))
        elif attempt.http.transport:
            attempt.http.transport.abort()  # JSON has no way to say so
        return response

    def _headers(self, attempt: Attempt) -> CIMultiDict[str]:
        raw = self._raw_headers(attempt)
        return CIMultiDict((name.decode(), value.decode(errors="replace")) for name, value in raw)

    def _raw_headers(self, attempt: Attempt) -> list[tuple[bytes, bytes]]:
        headers, record = reply_headers(attempt.head), attempt.decision.request.record
        headers.append((b"X-Request-Id", record.request_id.encode()))
        if self._decision_headers:
            headers += (
                (b"X-Warmroute-Replica", record.replica.encode()),
                (b"X-Warmroute-Reason", record.reason.encode()),
                (b"X-Warmroute-Predicted-Cached-Tokens", b"%d" % record.predicted),
            )
        return headers


def _ends_early(attempt: Attempt, ending: bytes) -> bool:
    """With neither a length nor chunking, only its last event shows that a stream is whole."""
    framed = attempt.head.chunked or "Content-Length" in attempt.head.headers
    return attempt.is_stream and not framed and not events.has_last_event(ending)
