"""Passes a replica's reply to the client, chunk by chunk, as fast as the client takes it."""

import contextlib

from aiohttp import web

from router.api import events
from router.api.errors import ApiError, quoted_error
from router.api.redaction import check_for_secrets, withhold_echo
from router.api.usage import USAGE_HEADER
from router.decision.metering import Metering
from router.proxy.attempt import Attempt
from router.proxy.headers import reply_headers
from router.proxy.resume.endings import cause_of_cut
from router.proxy.resume.progress import PROGRESS, CannotResume
from router.proxy.resume.resumer import Resumer
from router.proxy.resume.transcript import Transcript
from router.proxy.wire.upstream import EVENT_END

_USAGE_HEADER = USAGE_HEADER.encode()
_CUTS = {
    "reset": "The replica closed the connection before its answer was complete.",
    "timeout": "The replica sent nothing for too long, so its answer is incomplete.",
    "frozen": "The replica stopped responding before its answer was complete.",
    "stopped": "The replica was stopped before its answer was complete.",
    "shutdown": "The router is shutting down, so this answer is incomplete.",
}


async def relay(attempt: Attempt, resumer: Resumer, router_key: bytes) -> web.StreamResponse:
    decision, reply, status, body = (
        attempt.decision,
        attempt.reply,
        attempt.head.code,
        attempt.first,
    )
    is_guarded = attempt.is_stream and decision.request.route.path in PROGRESS
    decision.answer_began(may_resume=is_guarded and resumer.is_on)
    if status >= 300:
        await check_for_secrets(status, body, decision.parsed.salt, router_key)
    elif attempt.is_stream or not (attempt.payload.at_eof() or reply.stream is not None):
        transcript = Transcript(decision.request.route.api, decision.body) if is_guarded else None
        return await _stream(attempt, transcript, resumer)
    if reply.stream is not None:
        raise quoted_error(status, body)
    reply.record.status = status
    if status < 300:
        decision.saw_reply(attempt.head.headers.get(_USAGE_HEADER) or body)
        body = decision.diagnosed(body, is_stream=False)
    return reply.whole(status, reply_headers(attempt.head), body)


async def _stream(
    attempt: Attempt, transcript: Transcript | None, resumer: Resumer
) -> web.StreamResponse:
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
            if passed := metering.feed(transcript.feed(chunk) if transcript else chunk):
                await response.write(decision.diagnosed(passed, is_stream=True))
            if awaits_token and events.has_token(api, chunk):
                awaits_token = False
                attempt.began_answer(metering, transcript, may_splice=both_chunked)
            chunk = await attempt.read(may_splice=not (transcript and transcript.is_holding))
        if _ends_early(attempt, metering):
            attempt.abort("reset")
        if transcript and not cut and (attempt.aborted or transcript.is_holding):
            cut = await _end_or_resume(attempt, transcript, metering, resumer)
        elif attempt.aborted:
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


async def _end_or_resume(
    attempt: Attempt, transcript: Transcript, metering: Metering, resumer: Resumer
) -> ApiError | None:
    """Gives the error that the stream has to end with, if any."""
    response, salt = attempt.reply.stream, attempt.decision.parsed.salt
    assert response is not None
    cause, held = await cause_of_cut(attempt, transcript), transcript.release()
    if cause and events.has_last_event(metering.ending):
        return None
    if cause and cause != "shutdown" and resumer.is_on:
        with contextlib.suppress(CannotResume):
            async with contextlib.aclosing(resumer.rest_of(attempt, transcript, cause)) as rest:
                async for data in rest:
                    if salt and salt in data:
                        return withhold_echo(502, data, salt, b"")
                    transcript.keep(data)
                    transcript.pack()
                    await response.write(attempt.decision.diagnosed(metering.feed(data), True))
            attempt.aborted = None
            return None
    if cause and cause != "failed":
        return ApiError(502, "stream_cut", _CUTS[cause])
    await response.write(metering.feed(held))  # the replica's own error, or an abort
    return None


def _ends_early(attempt: Attempt, metering: Metering) -> bool:
    """With neither a length nor chunking, only its last event shows that a stream is whole."""
    is_open_ended = attempt.is_stream and not attempt.head.is_framed
    return is_open_ended and not events.has_last_event(metering.ending)
