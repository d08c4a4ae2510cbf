"""Carries out a decision: makes attempts until one is answered, and has that answer relayed."""

import contextlib
from collections.abc import Iterator

from aiohttp import web

from router.api.errors import ApiError
from router.decision.decision import Decision
from router.decision.retries import Cause, Retries
from router.decision.transfers import Transfer, Transfers
from router.proxy.attempt import Attempt
from router.proxy.connections import Connections
from router.proxy.relay import relay
from router.proxy.reply import Reply
from router.proxy.resume.endings import has_stopped
from router.proxy.resume.resumer import Resumer
from router.proxy.resume.transcript import was_aborted
from router.proxy.transfer_attempts import Prefill, Receive

_FAILURES: dict[Cause, tuple[int, str, str]] = {
    "refused": (503, "no_replica", "No replica of the model accepts connections."),
    "reset": (502, "upstream_failed", "The replica closed the connection without an answer."),
    "stale": (502, "upstream_failed", "The replica closed the connection without an answer."),
    "unreachable": (503, "no_replica", "No replica of the model accepts connections in time."),
    "timeout": (504, "upstream_timeout", "The replica did not begin its answer in time."),
    "frozen": (504, "upstream_timeout", "The replica stopped responding."),
    "stopped": (502, "upstream_failed", "The replica was stopped before its answer was complete."),
    "shutdown": (503, "shutting_down", "The router is shutting down."),
}


class Forwarder:
    def __init__(
        self,
        retries: Retries,
        transfers: Transfers,
        resumer: Resumer,
        connections: Connections,
        router_key: bytes,
    ) -> None:
        self._transfers, self._resumer = transfers, resumer
        self._retries, self._connections, self._router_key = retries, connections, router_key
        self.attempts = resumer.attempts

    async def forward(
        self, reply: Reply, decision: Decision, header_lines: list[bytes]
    ) -> web.StreamResponse:
        retries = self._retries
        self._connections.check_files(len(self.attempts))
        retries.budget.earn(len(self.attempts))
        while True:
            if decision.parsed.legs and (transfer := self._transfers.plan(decision)):
                try:
                    if (answered := await self._carry(reply, transfer, header_lines)) is not None:
                        return answered
                finally:
                    self._transfers.close(transfer)
            attempt = Attempt(reply, decision, self._connections)
            self.attempts.add(attempt)
            try:
                cause = await attempt.start(header_lines)
                if not cause and _is_aborted(attempt) and await has_stopped(attempt):
                    cause = "stopped"
                status, first = (0, b"") if cause else (attempt.status, attempt.first)
                if is_accepted := 0 < status < 400:
                    retries.accepted(decision)
                else:
                    self.attempts.discard(attempt)
                    if await retries.waits_for_resume(decision, status, first):
                        continue
                    if retries.move_on(decision, cause, status, first):
                        continue
                    if await retries.wait_again(decision, cause):
                        continue
                    if await retries.absorb(decision, cause, status):
                        continue
                    if cause:
                        raise ApiError(*_FAILURES[cause])
                    self.attempts.add(attempt)
                response = await relay(attempt, self._resumer, self._router_key)
                if is_accepted:
                    retries.ended(decision, attempt.aborted, reply.record.status)
                return response
            finally:
                self.attempts.discard(attempt)
                attempt.close()

    async def _carry(
        self, reply: Reply, transfer: Transfer, header_lines: list[bytes]
    ) -> web.StreamResponse | None:
        """None if the transfer has been given up, and the request is to be sent without it."""
        transfers, decision = self._transfers, transfer.decision
        if transfer.prefill:
            with self._making(Prefill(reply, transfer, self._connections)) as attempt:
                if not transfers.prefilled(transfer, *await _start(attempt, header_lines)):
                    return None
        with self._making(Receive(reply, transfer, self._connections, transfers)) as attempt:
            cause, status, _ = await _start(attempt, header_lines)
            if not 0 < status < 300:
                transfers.receiver_failed(transfer, cause, status)
                return None
            transfers.arrived(transfer)
            self._retries.accepted(decision)
            response = await relay(attempt, self._resumer, self._router_key)
            self._retries.ended(decision, attempt.aborted, reply.record.status)
            return response

    @contextlib.contextmanager
    def _making(self, attempt: Attempt) -> Iterator[Attempt]:
        self.attempts.add(attempt)
        try:
            yield attempt
        finally:
            self.attempts.discard(attempt)
            attempt.close()


def _is_aborted(attempt: Attempt) -> bool:
    route = attempt.decision.request.route
    is_answer = route.answer_limits and attempt.head.code == 200 and not attempt.is_stream
    return bool(is_answer) and was_aborted(route.api, attempt.first)


async def _start(attempt: Attempt, header_lines: list[bytes]) -> tuple[Cause | None, int, bytes]:
    cause = await attempt.start(header_lines)
    if cause == "shutdown":
        raise ApiError(*_FAILURES[cause])
    return (cause, 0, b"") if cause else (None, attempt.status, attempt.first)
