"""Passes a replica's reply to the client, chunk by chunk, as fast as the client takes it."""

from aiohttp import web

from router.api import events
from router.api.errors import ApiError, quoted_error
from router.api.redaction import check_for_secrets, withhold_echo
from router.api.usage import USAGE_HEADER
from router.decision.metering import Metering
from router.proxy.attempt import Attempt
from router.proxy.headers import reply_headers
from router.proxy.wire.upstream import EVENT_END

_USAGE_HEADER = USAGE_HEADER.encode()
_CUTS = {
    "reset": "The replica closed the connection before its answer was complete.",
    "timeout": "The replica sent nothing for too long, so its answer is incomplete.",
    "frozen": "The replica stopped responding before its answer was complete.",
    "shutdown": "The router is shutting down, so this answer is incomplete.",
}


async def relay(attempt: Attempt, router_key: bytes) -> web.StreamResponse:
    decision, reply, status, body = (
        attempt.decision,
        attempt.reply,
        attempt.head.code,
        attempt.first,
    )
    if status >= 300:
        await check_for_secrets(status, body, decision.parsed.salt, router_key)
    elif attempt.is_stream or not (attempt.payload.at_eof() or reply.stream is not None):
        return await _stream(attempt)
    if reply.stream is not None:
        raise quoted_error(status, body)
    reply.record.status = status
    if status < 300:
        decision.saw_reply(attempt.head.headers.get(_USAGE_HEADER) or body)
    return reply.whole(status, reply_headers(attempt.head), body)


async def _stream(attempt: Attempt) -> web.StreamResponse:
    decision, reply = attempt.decision, attempt.reply
    api, salt, head = decision.request.route.api, decision.parsed.salt, attempt.head
    headers = reply_headers(head)
    if not attempt.is_stream and (length := head.headers.get(b"content-length")):
        headers.append((b"Content-Length", length))
    response = await reply.open(head.code, headers)
    both_chunked = head.chunked and "Transfer-Encoding" in response.headers
    chunk, attempt.first = attempt.first, b""
    metering = Metering(decision, attempt.is_stream, head.headers.get(_USAGE_HEADER, b""))
    awaits_token = attempt.is_stream and not events.opening_error(chunk)
    cut: ApiError | None = None
    status = None
    try:
        while chunk:
            if salt and salt in chunk:
                cut = withhold_echo(502, chunk, salt, b"")
                break
            if passed := metering.feed(chunk):
                await response.write(passed)
            if awaits_token and events.has_token(api, chunk):
                awaits_token = False
                attempt.began_answer(metering, may_splice=both_chunked)
            chunk = await attempt.read()
        if _ends_early(attempt, metering):
            attempt.abort("reset")
        if attempt.aborted:
            cut = ApiError(502, "stream_cut", _CUTS[attempt.aborted])
        if rest := metering.flush():
            await response.write(rest)
        status = None if cut else head.code
    finally:
        metering.end(status)
    if cut is None:
        return response
    ending = metering.ending
    if attempt.is_stream and ending and not ending.endswith((b"\n\n", EVENT_END)):
        await response.write(b"\n\n")
    return await reply.refuse(cut, api)


def _ends_early(attempt: Attempt, metering: Metering) -> bool:
    """With neither a length nor chunking, only its last event shows that a stream is whole."""
    is_open_ended = attempt.is_stream and not attempt.head.is_framed
    return is_open_ended and not events.has_last_event(metering.ending)
