"""Passes a replica's reply to the client, chunk by chunk, as fast as the client takes it."""

import time
from collections import deque

from aiohttp import web
from multidict import CIMultiDict

from router.fleet.probes import read_usage
from router.gateway.errors import ApiError
from router.gateway.exchange import BROKEN, Exchange
from router.gateway.headers import reply_headers
from router.gateway.redaction import withhold_echo
from router.gateway.splice import Splice
from router.gateway.upstream import EVENT_END
from router.gateway.whole_reply import SENT, send_ok

_LAST_EVENTS = (b"[DONE]", b"message_stop", b"response.completed", b"response.incomplete",
                b"response.failed")  # fmt: skip
_CUTS = {
    "reset": "The replica closed the connection before its answer was complete.",
    "timeout": "The replica sent nothing for too long, so its answer is incomplete.",
    "frozen": "The replica stopped responding before its answer was complete.",
    "shutdown": "The router is shutting down, so this answer is incomplete.",
}


class Relay:
    def __init__(self, decision_headers: bool, router_key: bytes) -> None:
        self._decision_headers = decision_headers
        self._router_key = router_key
        self.draining = False

    def whole(self, exchange: Exchange) -> web.StreamResponse:
        """For a reply that is already complete, and for any error."""
        call, status, body = exchange.call, exchange.head.code, exchange.first
        call.record.status = status
        if status < 300:
            _note_usage(exchange, body)
        elif salt := call.intake.salt:
            if status == 401:
                raise ApiError(502, "upstream_key", "The replica refused the router's own key.")
            if error := withhold_echo(status, body, salt, self._router_key):
                raise error
        if status == 200 and not self.draining:
            lines = b"".join([b"%b: %b\r\n" % header for header in self._raw_headers(exchange)])
            if send_ok(call.request, lines, body):
                return SENT
        headers = self._headers(exchange)
        if status == 503:
            headers.setdefault("Retry-After", "1")
        return web.Response(status=status, headers=headers, body=body)

    async def stream(self, exchange: Exchange) -> web.StreamResponse:
        call, record = exchange.call, exchange.call.record
        response = web.StreamResponse(status=exchange.head.code, headers=self._headers(exchange))
        response.headers["X-Accel-Buffering"] = "no"
        if self.draining:
            response.force_close()  # or a busy client would keep this router until its deadline
        writer = await response.prepare(call.request)
        assert writer
        # The Responses API opens its stream before prefill; the others with the first token.
        first_token_mark = b".delta" if call.route.api == "responses" else b""
        waiting, salt = exchange.is_stream, call.intake.salt
        chunk, exchange.first = exchange.first, b""
        recent: deque[bytes] = deque(maxlen=3)  # enough to hold the usage
        both_chunked = exchange.head.chunked and "Transfer-Encoding" in response.headers
        shortcut = Splice(exchange, recent).pass_on if exchange.is_stream and both_chunked else None
        cut: ApiError | None = None
        while chunk:
            if salt and salt in chunk:
                cut = withhold_echo(502, chunk, salt, b"")
                break
            await writer.write(chunk)
            if waiting and first_token_mark in chunk:
                waiting = False
                record.first_token_s = time.monotonic() - record.started_at
                exchange.lease.prefilled()
            recent.append(chunk)
            try:
                chunk = await exchange.read(None if waiting else shortcut)
            except BROKEN:
                exchange.aborted = exchange.aborted or "reset"
                break
        ending = b"".join(recent)
        if not exchange.aborted and _ends_early(exchange, ending):
            exchange.aborted = "reset"
        if exchange.aborted:
            cut = ApiError(502, "stream_cut", _CUTS[exchange.aborted])
        record.output = exchange.chunks
        if cut is None:
            record.status = exchange.head.code
            _note_usage(exchange, ending)
            return response
        record.status, record.error = cut.status, cut.code
        if exchange.is_stream:
            gap = b"" if not ending or ending.endswith((b"\n\n", EVENT_END)) else b"\n\n"
            await writer.write(gap + cut.event(call.route.api))
        elif call.request.transport:
            call.request.transport.abort()  # JSON has no way to say so
        return response

    def _headers(self, exchange: Exchange) -> CIMultiDict[str]:
        raw = self._raw_headers(exchange)
        return CIMultiDict((name.decode(), value.decode(errors="replace")) for name, value in raw)

    def _raw_headers(self, exchange: Exchange) -> list[tuple[bytes, bytes]]:
        headers, record = reply_headers(exchange.head), exchange.call.record
        headers.append((b"X-Request-Id", record.request_id.encode()))
        if self._decision_headers:
            headers += (
                (b"X-Warmroute-Replica", record.replica.encode()),
                (b"X-Warmroute-Reason", record.reason.encode()),
                (b"X-Warmroute-Predicted-Cached-Tokens", b"%d" % record.predicted),
            )
        return headers


def _ends_early(exchange: Exchange, ending: bytes) -> bool:
    """With neither a length nor chunking, only its last event shows that a stream is whole."""
    head = exchange.head
    framed = head.chunked or "Content-Length" in head.headers
    return exchange.is_stream and not framed and not any(last in ending for last in _LAST_EVENTS)


def _note_usage(exchange: Exchange, ending: bytes) -> None:
    if usage := read_usage(ending):
        record = exchange.call.record
        record.reported_tokens, record.cached, record.output = usage
