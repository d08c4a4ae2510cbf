"""Judges each attempt: whether the request goes to another replica, and who is to blame.

An attempt ends in one of three ways short of an answer. A fault may have made the replica work, so
repeating it is rationed, and it may count against the replica. A decline says that this replica
cannot take the request now, or at all, though another might; it costs nothing and blames nobody.
Anything else is the caller's error.
"""

import asyncio
import re
import time
from typing import Literal

from router.api.errors import TOO_LONG
from router.config.settings import RetrySettings
from router.decision.decision import Decision
from router.decision.eligibility import not_offered, unknown_model
from router.decision.waiting import Waiting
from router.fleet.fleet import Fleet
from router.fleet.health.outliers import RetryBudget
from router.routing.replica import Replica
from router.routing.scheduler import Scheduler
from router.telemetry.metrics import Metrics

# Why an attempt got no answer, or only part of one. `stale` is a reset of a reused connection,
# `failed` an error event in a stream, and `stopped` an abort by a replica that is stopping.
Cause = Literal[
    "refused", "unreachable", "reset", "stale", "timeout", "frozen", "failed", "stopped", "shutdown"
]
Decline = Literal["refused", "busy", "not_served", "too_long"]

_SERVER_FAULTS = (500, 502, 503, 504)
_SDKS_RETRY = (408, 409, 429)  # and every 5xx
_MOST_DECLINES = 8
_BUSY = re.compile(rb"currently busy|backlog limit|try again later", re.IGNORECASE)
_PAUSED = re.compile(rb"is (?:paused|sleeping)", re.IGNORECASE)
_PAUSED_GAP_S = 0.1
_WORKING_FOR_S = 2.0  # after its last token or moving counter


class Retries:
    def __init__(
        self,
        fleet: Fleet,
        scheduler: Scheduler,
        waiting: Waiting,
        metrics: Metrics,
        settings: RetrySettings,
    ) -> None:
        self._fleet, self._scheduler, self._metrics = fleet, scheduler, metrics
        self._waiting = waiting
        self._attempts = settings.attempts
        self.budget = RetryBudget(settings.budget_ratio, settings.budget_reserve)

    def accepted(self, decision: Decision) -> None:
        """A replica has taken the request, so those that failed it cannot blame the request."""
        if decision.failures:
            self._blame(decision)
        if decision.on_accepted:
            decision.on_accepted()
        if decision.on_unknown_name and not decision.server.hides_models:
            self._fleet.note_adapter_loaded(decision.server)

    async def waits_for_resume(self, decision: Decision, status: int, reply: bytes) -> bool:
        """For an attempt that failed. True if the engine was paused, and now has resumed."""
        if not (status == 503 and _PAUSED.search(reply, 0, 4096)) or decision.body.is_dropped:
            return False
        self._waiting.check_pause(decision)
        decision.server.note_readiness("paused")
        await asyncio.sleep(_PAUSED_GAP_S)  # no probe may be able to tell when it resumes
        await self._waiting.outlast_pause(decision)
        return True

    def move_on(
        self, decision: Decision, cause: Cause | None, status: int, reply: bytes = b""
    ) -> bool:
        """For an attempt that failed. True if the decision now has another place to try.

        Raises `ApiError` if the replicas have been asked for a name that none of them knows.
        """
        decline = self._decline(decision, cause, status, reply[:4096])
        decision.attempt_failed(decline or cause or f"status {status}")
        if decline:
            choices = self._after_decline(decision, decline)
        elif cause != "shutdown" and (cause or status in _SERVER_FAULTS):
            decision.failures.append((decision.server, cause or f"status {status}"))
            choices = self._after_fault(decision, cause)
        else:
            return False
        if not choices:
            if status == 404 and decision.on_unknown_name:
                decision.on_unknown_name(False)
                raise unknown_model(self._fleet, decision.caller, decision.parsed.asked_model)
            if decision.request.route.lacks_flag(status, reply):
                raise not_offered(decision.request.route)
            return False
        if not (decline == "not_served" and decision.job.is_pinned):
            self._metrics.retries[
                decline or ("reset" if cause == "stale" else cause) or "status",
            ] += 1
        lease = self._scheduler.place(decision.job, choices, time.monotonic())
        decision.take(lease, self._fleet.server_of[lease.replica])
        return True

    async def wait_again(self, decision: Decision, cause: Cause | None) -> bool:
        """A request whose turn came just as the last replica died goes back into the line, as
        does any request in a pool that scales from zero."""
        may_wait = (
            decision.job.work or self._waiting.awaits_replicas
        ) and not decision.body.is_dropped
        if cause not in ("refused", "unreachable") or not may_wait or self._candidates(decision):
            return False
        await self._waiting.place_again(decision)
        return True

    async def absorb(self, decision: Decision, cause: Cause | None, status: int) -> bool:
        """Retries what an SDK would have, for a client that our keep-alive has told 200."""
        is_passing = cause != "shutdown" and (cause or status >= 500 or status in _SDKS_RETRY)
        if not (is_passing and await self._waiting.back_off(decision)):
            return False
        self._metrics.retries["absorbed",] += 1
        await self._waiting.place_again(decision)
        return True

    def can_move(self, decision: Decision) -> bool:
        """Whether giving up the current attempt would lead to another."""
        has_tries = len(decision.failures) + 1 < self._attempts and self.budget.has_any
        return has_tries and any(self._fleet.server_of[r].is_live for r in self._untried(decision))

    def ended(self, decision: Decision, cause: Cause | None, status: int) -> None:
        """For a reply that has been relayed. `status` is that of its error event, if it had one."""
        if decision.request.record.resumes:
            return  # its attempts have been judged one by one
        if cause in ("reset", "timeout") or (cause is None and status in _SERVER_FAULTS):
            self._fleet.failed(decision.server, "it cut streams short")
        elif cause is None and status < 400:
            decision.server.note_success(time.monotonic())

    def _decline(
        self, decision: Decision, cause: Cause | None, status: int, reply: bytes
    ) -> Decline | None:
        server = decision.server
        is_working = time.monotonic() - server.progress_at < _WORKING_FOR_S
        if cause == "refused" or (cause == "unreachable" and not is_working):
            server.note_down("it does not accept connections")
            return "refused"
        if cause == "unreachable" or status == 429:
            return "busy"
        if status == 503:
            # A proxy in front has its own words, but a replica that is serving others is not broken.
            is_serving_others = is_working and decision.lease.replica.requests > 1
            return "busy" if is_serving_others or _BUSY.search(reply) else None
        if status in (404, 501) or decision.request.route.lacks_flag(status, reply):
            name = decision.parsed.asked_model
            if status == 404 and name in self._fleet.models and name not in server.models.cards:
                server.note_adapter_tried(is_loaded=False)
            return "not_served"
        return "too_long" if status == 400 and TOO_LONG.search(reply) else None

    def _after_decline(self, decision: Decision, decline: Decline) -> list[Replica]:
        server_of, declining = self._fleet.server_of, decision.server
        untried, name = self._untried(decision), decision.parsed.asked_model
        if decline == "too_long":
            length = declining.models.context_tokens
            return [r for r in untried if not 0 < server_of[r].models.context_tokens <= length]
        if decline == "busy" and declining in self._fleet.servers.values():
            # Each rank of a data-parallel server has a queue of its own.
            used = {lease.replica for lease in decision.leases}
            untried = [r for r in self._candidates(decision) if r not in used]
        if decline == "refused" or decision.job.is_pinned:
            return untried
        if len(decision.tried) >= _MOST_DECLINES:
            return []
        if decline == "busy":
            return untried
        # Those that list the name are likeliest, and then those that are unlike the ones asked.
        asked = {server.models.base for server in decision.tried}
        listing = [r for r in untried if name in server_of[r].models.cards]
        return listing or [r for r in untried if server_of[r].models.base not in asked] or untried

    def _after_fault(self, decision: Decision, cause: Cause | None) -> list[Replica]:
        choices = self._untried(decision)
        if not choices and cause == "stale":
            choices = self._candidates(decision)  # a new connection may do
        if not choices or len(decision.failures) >= self._attempts:
            return []
        if self.budget.spend():
            return choices
        self._blame(decision)  # with no retry to compare, the failure has to count
        return []

    def _candidates(self, decision: Decision) -> list[Replica]:
        return [] if decision.body.is_dropped else self._fleet.candidates(decision.job.constraint)

    def _untried(self, decision: Decision) -> list[Replica]:
        server_of = self._fleet.server_of
        return [r for r in self._candidates(decision) if server_of[r] not in decision.tried]

    def _blame(self, decision: Decision) -> None:
        for server, cause in decision.failures:
            self._fleet.failed(server, f"requests failed in a row, the last with {cause}")
