"""Carries out a decision: makes attempts until one is answered, and has that answer relayed."""

from aiohttp import web

from router.api.errors import ApiError
from router.decision.decision import Decision
from router.decision.retries import Cause, Retries
from router.proxy.attempt import Attempt
from router.proxy.connections import Connections
from router.proxy.relay import relay
from router.proxy.reply import Reply

_FAILURES: dict[Cause, tuple[int, str, str]] = {
    "refused": (503, "no_replica", "No replica of the model accepts connections."),
    "reset": (502, "upstream_failed", "The replica closed the connection without an answer."),
    "stale": (502, "upstream_failed", "The replica closed the connection without an answer."),
    "unreachable": (503, "no_replica", "No replica of the model accepts connections in time."),
    "timeout": (504, "upstream_timeout", "The replica did not begin its answer in time."),
    "frozen": (504, "upstream_timeout", "The replica stopped responding."),
    "shutdown": (503, "shutting_down", "The router is shutting down."),
}


class Forwarder:
    def __init__(self, retries: Retries, connections: Connections, router_key: bytes) -> None:
        self._retries, self._connections, self._router_key = retries, connections, router_key
        self.attempts: set[Attempt] = set()

    async def forward(
        self, reply: Reply, decision: Decision, header_lines: list[bytes]
    ) -> web.StreamResponse:
        retries = self._retries
        self._connections.check_files(len(self.attempts))
        retries.budget.earn(len(self.attempts))
        while True:
            attempt = Attempt(reply, decision, self._connections)
            self.attempts.add(attempt)
            try:
                cause = await attempt.start(header_lines)
                status, first = (0, b"") if cause else (attempt.status, attempt.first)
                if is_accepted := 0 < status < 400:
                    retries.accepted(decision)
                elif retries.move_on(decision, cause, status, first):
                    continue
                elif cause:
                    self.attempts.discard(attempt)
                    if await retries.wait_again(decision, cause):
                        continue
                    raise ApiError(*_FAILURES[cause])
                decision.answer_began()
                response = await relay(attempt, self._router_key)
                if is_accepted:
                    retries.ended(decision, attempt.aborted, reply.record.status)
                return response
            finally:
                self.attempts.discard(attempt)
                attempt.close()
