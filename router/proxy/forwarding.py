"""Carries out a decision: makes attempts until one is answered, and has that answer relayed."""

from aiohttp import web

from router.api.errors import ApiError
from router.decision.decision import Decision
from router.decision.retries import Cause, Retries
from router.proxy.attempt import Attempt
from router.proxy.connections import Connections
from router.proxy.relay import Relay

_FAILURES: dict[Cause, tuple[int, str, str]] = {
    "refused": (503, "no_replica", "No replica of the model accepts connections."),
    "reset": (502, "upstream_failed", "The replica closed the connection without an answer."),
    "timeout": (504, "upstream_timeout", "The replica did not begin its answer in time."),
    "frozen": (504, "upstream_timeout", "The replica stopped responding."),
    "shutdown": (503, "shutting_down", "The router is shutting down."),
}


class Forwarder:
    def __init__(self, retries: Retries, connections: Connections, relay: Relay) -> None:
        self._retries, self._connections, self._relay = retries, connections, relay
        self.attempts: set[Attempt] = set()

    async def forward(
        self, http: web.BaseRequest, decision: Decision, header_lines: list[bytes]
    ) -> web.StreamResponse:
        retries = self._retries
        retries.budget.earn(len(self.attempts))
        while True:
            attempt = Attempt(http, decision, self._connections)
            self.attempts.add(attempt)
            try:
                cause = await attempt.start(header_lines)
                status = 0 if cause else attempt.status
                if is_accepted := 0 < status < 400:
                    retries.accepted(decision)
                elif retries.move_on(decision, cause, status):
                    continue
                elif cause:
                    raise ApiError(*_FAILURES[cause])
                decision.answer_began()
                if attempt.head.code < 300 and (attempt.is_stream or not attempt.payload.at_eof()):
                    response = await self._relay.stream(attempt)
                else:
                    response = self._relay.whole(attempt)
                if is_accepted:
                    retries.ended(decision, attempt.aborted)
                return response
            finally:
                self.attempts.discard(attempt)
                attempt.close()
