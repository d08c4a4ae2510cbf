"""Gives a decision its lease, at once or when its turn comes, and keeps its client meanwhile.

There is one wait, whatever the scheduler's reason: no replica, no cache room, or saturation.
"""

import asyncio
import contextlib
import math
import time
from collections.abc import Callable, Mapping

from router.api.errors import ApiError
from router.config.settings import QueueSettings
from router.decision.decision import Decision
from router.fleet.fleet import Fleet
from router.prompt.chain import Prompt
from router.routing.constraint import Constraint
from router.routing.job import Job, Wait
from router.routing.placement import Lease
from router.routing.queue import Answer
from router.routing.scheduler import Scheduler

# The Python SDKs send the first, and the TypeScript ones the second.
TIMEOUT_HEADERS = ("x-stainless-read-timeout", "x-stainless-timeout")
KEEP_ALIVE_S = 15.0

_QUICK_TICK_S = 0.001  # after a longer tick, the next waits for its turn
_REFUSALS = {
    "queue_full": (429, "Too many requests are waiting: the router's queue is full."),
    "queue_timeout": (503, "Every replica stayed saturated for as long as a request may wait."),
    "no_replica": (503, "No replica of the model was up within {:.0f} s."),
    "shutting_down": (503, "The router is shutting down."),
}


class Waiting:
    def __init__(
        self, fleet: Fleet, scheduler: Scheduler, changed: asyncio.Event, settings: QueueSettings
    ) -> None:
        """`changed` is set by the placer's `on_change`."""
        self._fleet, self._scheduler, self._changed = fleet, scheduler, changed
        self._patience = settings.patience()
        self.awaits_replicas = settings.wait_for_replica_s > 0  # for scaling from zero
        self._has_jobs = asyncio.Event()
        self._is_closed = False

    def submit(self, decision: Decision) -> Answer | None:
        """Unless the decision now has a lease, pass the result to `wait` at once."""
        scheduler, job, request = self._scheduler, decision.job, decision.request
        answer: Answer | None
        if request.route.read is None or decision.on_unknown_name:
            # Tokenizing routes and unknown models skip the line.
            if candidates := self._fleet.candidates(job.constraint):
                answer = scheduler.place(job, candidates, time.monotonic())
                decision.take(answer, self._fleet.server_of[answer.replica])
                return answer
        elif scheduler.may_hold and not decision.leases:
            streams = decision.parsed.stream and request.keep_alive is not None
            timeout_s = client_timeout_s(request.headers)
            job.max_hold_s = self._patience.longest_hold_s(timeout_s, streams=streams)
        answer = scheduler.submit(job, time.monotonic())
        if isinstance(answer, Lease):
            decision.take(answer, self._fleet.server_of[answer.replica])
        return answer

    async def wait(self, decision: Decision, answer: Answer | None) -> None:
        while True:
            lease = await self._answer(decision, decision.job, answer, decision.parsed.stream)
            assert lease
            # The replica can leave between the grant of the lease and this task's next turn.
            if server := self._fleet.server_of.get(lease.replica):
                decision.take(lease, server)
                return
            decision.give_back(lease)
            answer = self._scheduler.submit(decision.job, time.monotonic())

    async def place_again(self, decision: Decision) -> None:
        """For a request whose last replica has refused its connection."""
        decision.job.max_hold_s = 0
        if not isinstance(answer := self.submit(decision), Lease):
            await self.wait(decision, answer)

    async def until(
        self, decision: Decision, model: str, is_ready: Callable[[], bool], streams: bool
    ) -> None:
        """For a request that cannot be read or checked before its model has a replica."""
        if not is_ready():
            job = Job(Prompt(), Constraint(model), decision.caller.flow, is_ready=is_ready)
            job.queued_s = decision.request.record.queue_s
            await self._answer(
                decision, job, self._scheduler.submit(job, time.monotonic()), streams
            )

    async def run(self) -> None:
        scheduler, tick_took_s, rest_s = self._scheduler, 0.0, 0.0
        while True:
            if not scheduler.queue.jobs:
                self._has_jobs.clear()
                await self._has_jobs.wait()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(max(scheduler.tick_s, 10 * rest_s)):
                    await self._changed.wait()
            await asyncio.sleep(rest_s if rest_s > _QUICK_TICK_S else 0)
            if tick_took_s > _QUICK_TICK_S:
                await self._fleet.pacer.turn("queue")
            self._changed.clear()
            began, waiting = time.monotonic(), len(scheduler.queue)
            scheduler.tick(began)
            tick_took_s = time.monotonic() - began
            rest_s = tick_took_s if len(scheduler.queue) == waiting else 0

    def hand_back(self, reason: Wait | None = None) -> None:
        """Refuses the requests that wait, or only those with this reason, for another router to take."""
        self._is_closed = True
        for job in list(self._scheduler.queue.jobs):
            if reason in (None, job.waits_for):
                self._scheduler.deliver(job, "shutting_down", time.monotonic())

    async def _answer(
        self, decision: Decision, job: Job, answer: Answer | None, streams: bool
    ) -> Lease | None:
        if answer is None:
            answer = await self._delivered(decision, job, streams)
        if isinstance(answer, Exception):
            raise answer
        if isinstance(answer, Lease) or answer == "ready":
            return None if isinstance(answer, str) else answer
        status, message = _REFUSALS[answer]
        raise ApiError(status, answer, message.format(job.queued_s or 0))

    async def _delivered(self, decision: Decision, job: Job, streams: bool) -> Answer:
        """On any exception, the job has left the line and holds no lease."""
        request, scheduler = decision.request, self._scheduler
        delivered: asyncio.Future[Answer] = asyncio.get_running_loop().create_future()

        def give_up(answer: Answer) -> None:
            if job.waits_for:
                scheduler.deliver(job, answer, time.monotonic())

        job.deliver, decision.body.on_drop = delivered.set_result, give_up
        self._has_jobs.set()
        if self._is_closed and job.waits_for == "no_replica":
            give_up("shutting_down")
        try:
            while not (await asyncio.wait([delivered], timeout=KEEP_ALIVE_S))[0]:
                if streams and request.keep_alive:
                    await request.keep_alive()
        except BaseException:
            give_up("shutting_down")
            if isinstance(lease := delivered.result(), Lease):
                decision.give_back(lease)
            raise
        finally:
            job.deliver = decision.body.on_drop = None
            request.record.hold_s, request.record.queue_s = job.held_s, job.queued_s
        return delivered.result()


def client_timeout_s(headers: Mapping[str, str]) -> float | None:
    """The shortest limit that the client states. The SDKs also send words such as NOT_GIVEN."""
    shortest = math.inf
    for text in filter(None, map(headers.get, TIMEOUT_HEADERS)):
        with contextlib.suppress(ValueError):
            if 0 < float(text) < shortest:
                shortest = float(text)
    return shortest if shortest < math.inf else None
