"""Follows a replica's reply on its way through the gateway, and hands each chunk back."""

import json
import logging
import time
from collections.abc import Iterable

from router.api import events
from router.api.errors import ApiError
from router.api.redaction import check_for_secrets, withhold_echo
from router.api.surface import Headers
from router.api.usage import USAGE_HEADER
from router.decision.decision import Decision
from router.decision.metering import Metering
from router.decision.retries import Retries
from router.fleet.fleet import Fleet
from router.picker import messages
from router.picker.call import Call
from router.picker.destinations import Destinations, address_of, served_in
from router.picker.headers import reply_changes
from router.picker.messages import Message

log = logging.getLogger(__name__)

_BODY = "response_body"
_LONGEST_ERROR_BYTES = 256 << 20


class Relay:
    def __init__(
        self,
        fleet: Fleet,
        retries: Retries,
        destinations: Destinations,
        router_key: bytes,
        shows_decision: bool,
    ) -> None:
        self._fleet, self._retries, self._destinations = fleet, retries, destinations
        self._router_key, self._shows_decision = router_key, shows_decision
        self._has_warned = False

    async def run(self, call: Call, decision: Decision, own: Headers) -> Iterable[Message]:
        """Passes on all but the end of the reply, which it gives."""
        message = await call.read_headers("response_headers")
        headers = dict(messages.headers_in(message.response_headers))
        status, record = int(headers[":status"]), decision.request.record
        is_ours = self._follow(decision, served_in(message))
        if status >= 400:
            decision.attempt_failed(f"status {status}")
        # This is the one error whose status changes, and the status goes out before the body.
        await check_for_secrets(status, b"", decision.parsed.salt, self._router_key)
        changes = reply_changes(headers, own, record, self._shows_decision)
        head = messages.change_headers("response_headers", *changes)
        if has_body := call.has_body_to_come:
            await call.write(head)
        if status >= 300:
            last = await self._error(call, decision, status, is_ours)
        else:
            if is_ours:
                self._retries.accepted(decision)
            last = await self._answer(call, decision, status, headers)
        return call.body_messages(_BODY, last, is_last=True) if has_body else [head]

    def _follow(self, decision: Decision, served: str) -> bool:
        if served in ("", address_of(decision.server)):
            return True
        is_ours = self._destinations.follow(decision, served)
        if not is_ours and not self._has_warned:
            self._has_warned = True
            log.warning("the gateway used %r, which is not one of this router's replicas", served)
        return is_ours

    async def _answer(
        self, call: Call, decision: Decision, status: int, headers: dict[str, str]
    ) -> bytes:
        """Passes on all but the last chunk, which it gives."""
        api, salt, record = (
            decision.request.route.api,
            decision.parsed.salt,
            decision.request.record,
        )
        is_stream = headers.get("content-type", "").startswith("text/event-stream")
        metering = Metering(decision, is_stream, headers.get(USAGE_HEADER, "").encode())
        awaits_token, last, ended_with, cut = is_stream, b"", None, None
        try:
            while call.has_body_to_come:
                chunk = await call.read_chunk(_BODY)
                if salt and salt in chunk and (cut := withhold_echo(502, chunk, salt, b"")):
                    break
                if not chunk.startswith(b":"):
                    decision.server.note_progress(time.monotonic())
                if awaits_token and (news := events.split_comments(chunk)[1]):
                    if events.opening_error(news):
                        awaits_token = False
                        decision.attempt_failed("an error event")
                    elif events.has_token(api, news):
                        awaits_token = False
                        decision.saw_first_token()
                last = metering.feed(chunk)
                if call.has_body_to_come:
                    await call.write_body(_BODY, last, is_last=False)
            else:
                last, ended_with = last + metering.flush(), status
        finally:
            metering.end(ended_with)
        if cut and not is_stream:
            raise cut
        if cut:
            record.status, record.error = cut.status, cut.code
            last = b"\n\n" + cut.event(api)
        else:
            self._retries.ended(decision, None, record.status)
        return last

    async def _error(self, call: Call, decision: Decision, status: int, is_ours: bool) -> bytes:
        """An error is read whole, since it has to be searched for secrets."""
        record = decision.request.record
        record.status, parts, size = status, [], 0
        while call.has_body_to_come:
            parts.append(await call.read_chunk(_BODY))
            if (size := size + len(parts[-1])) > _LONGEST_ERROR_BYTES:
                raise ApiError(502, "upstream_failed", "The replica's error has no end.")
        body = b"".join(parts)
        try:
            if is_ours:
                self._judge(decision, status, body)
            await check_for_secrets(status, body, decision.parsed.salt, self._router_key)
        except ApiError as error:
            record.error = error.code
            body = json.dumps(error.body(decision.request.route.api)).encode()
        return body

    def _judge(self, decision: Decision, status: int, body: bytes) -> None:
        """The body is gone, so nothing moves on. With no retry to compare, a fault has to count."""
        self._retries.move_on(decision, None, status, body)
        for server, cause in decision.failures:
            self._fleet.failed(server, f"requests failed in a row, the last with {cause}")


async def pass_on(call: Call, headers: Message) -> None:
    """For a reply of the gateway's own, which the picker only has to hand back."""
    call.has_body_to_come = not headers.response_headers.end_of_stream
    await call.write(messages.change_headers("response_headers", (), ()))
    while call.has_body_to_come:
        chunk = await call.read_chunk(_BODY)
        await call.write_body(_BODY, chunk, is_last=not call.has_body_to_come)
