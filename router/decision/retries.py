"""Judges each attempt: whether the request goes to another replica, and who is to blame."""

import time
from typing import Literal

from router.config.settings import RetrySettings
from router.decision.decision import Decision
from router.fleet.fleet import Fleet
from router.routing.dispatch import Dispatcher
from router.routing.outliers import RetryBudget
from router.telemetry.metrics import Metrics

# Why an attempt got no answer, or only part of one.
Cause = Literal["refused", "reset", "timeout", "frozen", "shutdown"]

_SERVER_FAULTS = (500, 502, 503, 504)


class Retries:
    def __init__(
        self, fleet: Fleet, dispatcher: Dispatcher, metrics: Metrics, settings: RetrySettings
    ) -> None:
        self._fleet, self._dispatcher, self._metrics = fleet, dispatcher, metrics
        self._attempts = settings.attempts
        self.budget = RetryBudget(settings.budget_ratio, settings.budget_reserve)

    def accepted(self, decision: Decision) -> None:
        """A replica has taken the request, so those that failed it cannot blame the request."""
        if decision.failures:
            self._blame(decision)

    def move_on(self, decision: Decision, cause: Cause | None, status: int) -> bool:
        """For an attempt that failed. True if the decision now has another place to try."""
        decision.attempt_failed()
        is_fault = cause != "refused" and (cause is not None or status in _SERVER_FAULTS)
        if is_fault:
            decision.failures.append((decision.server, cause or f"status {status}"))
        elif cause:
            decision.server.note_down("it refused a connection")
        elif not (status == 404 and decision.job.is_pinned):
            return False
        if cause == "shutdown":
            return False
        server_of = self._fleet.server_of
        candidates = self._fleet.candidates(decision.job.constraint)
        untried = [replica for replica in candidates if server_of[replica] not in decision.tried]
        # An attempt that made no replica work is outside the limit and the budget.
        if not untried or (is_fault and not self._may_repeat_work(decision)):
            return False
        if cause or status != 404:
            self._metrics.retries[cause or "status",] += 1
        lease = self._dispatcher.place(decision.job, untried, time.monotonic())
        decision.take(lease, server_of[lease.replica])
        return True

    def ended(self, decision: Decision, cause: Cause | None) -> None:
        """For a reply that has been relayed; `cause` says why it was cut short, if it was."""
        now = time.monotonic()
        if cause is None:
            decision.server.note_success(now)
        elif cause in ("reset", "timeout"):
            self._fleet.failed(decision.server, "it cut streams short")

    def _may_repeat_work(self, decision: Decision) -> bool:
        if len(decision.failures) >= self._attempts:
            return False
        if self.budget.spend():
            return True
        self._blame(decision)  # with no retry to compare, the failure has to count
        return False

    def _blame(self, decision: Decision) -> None:
        for server, cause in decision.failures:
            self._fleet.failed(server, f"requests failed in a row, the last with {cause}")
