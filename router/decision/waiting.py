"""Gives a decision its lease, at once or when its turn comes, and keeps its client meanwhile.

There is one wait, whatever the scheduler's reason: no replica, no cache room, or saturation.
"""

import asyncio
import contextlib
import time
from collections.abc import Callable

from router.api.errors import ApiError
from router.config.settings import QueueSettings
from router.decision.decision import Decision
from router.decision.hang_ups import NOTHING_LEARNT, HangUps
from router.decision.patience import KEEP_ALIVE_S, is_sdk, keep_alive_for, patience_of
from router.fleet.fleet import Fleet
from router.prompt.chain import Prompt
from router.routing.constraint import Constraint
from router.routing.job import Job, Wait
from router.routing.placement import Lease
from router.routing.queue import Answer
from router.routing.scheduler import Scheduler

_ESTIMATE_ERROR = 1.1  # of a prompt's length, where it was not tokenized whole
_BACK_OFF_S = 1.0
_LONGEST_PAUSE_S = 3600.0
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
        self._settings, self._hang_ups = settings, HangUps()
        self.awaits_replicas = settings.wait_for_replica_s > 0  # for scaling from zero
        self._has_jobs = asyncio.Event()
        self._is_closed = False
        self.jobs: dict[int, Job] = {}  # those in the line, by the `id` of their request's record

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
        elif not decision.leases:
            self._bound(decision)
        answer = scheduler.submit(job, time.monotonic())
        if isinstance(answer, Lease):
            decision.take(answer, self._fleet.server_of[answer.replica])
        return answer

    def _bound(self, decision: Decision) -> None:
        """Sets how long its job may wait."""
        job, parsed, request = decision.job, decision.parsed, decision.request
        caller, prompt = decision.caller, job.prompt
        max_hold_s, job.max_wait_s = self._settings.bounds(caller.max_hold_s, caller.max_wait_s)
        job.is_rollout = request.route.takes_ids
        learnt, job.waited_s = self._hang_ups.recall(decision, request.record.started_at)
        if not self._scheduler.could_hold(job):
            return
        # A refusal for length has to come with its status, since that makes an agent compact.
        tokens = int(prompt.tokens * (1 if prompt.exact else _ESTIMATE_ERROR))
        if not self._fleet.is_too_long(job.constraint.model, tokens + parsed.max_output_tokens):
            streams = parsed.stream and request.keep_alive is not None
            job.max_hold_s = patience_of(request, streams, max_hold_s, learnt).hold_s
            if job.max_wait_s:
                job.max_hold_s = min(job.max_hold_s, job.max_wait_s / 2)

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

    async def outlast_pause(self, decision: Decision) -> None:
        """Keeps a request back until its replica resumes, since a paused vLLM may refuse it. It goes
        elsewhere if the replica stays paused while others run."""
        job, record, began = decision.job, decision.request.record, time.monotonic()
        if not decision.on_wait_over:
            self._keep_client(decision, job, decision.parsed.stream)
        while (server := decision.server).is_paused:
            if decision.lease.replica not in self._fleet.candidates(job.constraint):
                decision.give_back(decision.lease)
                await self.place_again(decision)
                continue
            self.check_pause(decision)
            server.ask_if_paused()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_BACK_OFF_S):
                    await server.resumed.wait()
        record.queue_s = (record.queue_s or 0) + time.monotonic() - began

    def check_pause(self, decision: Decision) -> None:
        """Raises if the request cannot wait for a paused replica any longer."""
        if self._is_closed:
            raise ApiError(503, "shutting_down", _REFUSALS["shutting_down"][1])
        waited_s = time.monotonic() - decision.request.record.started_at
        if waited_s > (decision.job.max_wait_s or _LONGEST_PAUSE_S):
            raise ApiError(503, "no_replica", "The model's replicas are paused or asleep.")

    async def place_again(self, decision: Decision) -> None:
        """For a request that its replicas have turned away."""
        decision.job.max_hold_s = 0
        if not isinstance(answer := self.submit(decision), Lease):
            await self.wait(decision, answer)

    async def back_off(self, decision: Decision) -> bool:
        """Pauses as an SDK does between tries. False if the client can retry, or has no try left."""
        if not (decision.is_committed and decision.spare_tries) or self._is_closed:
            return False
        decision.spare_tries -= 1
        await asyncio.sleep(_BACK_OFF_S)
        return not decision.body.is_dropped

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
        if isinstance(answer, Lease):
            return answer
        if answer == "ready":
            return None
        if not job.is_ready and is_sdk(decision.request.headers) and await self.back_off(decision):
            answer = self._scheduler.submit(job, time.monotonic())
            return await self._answer(decision, job, answer, streams)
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
        self.jobs[id(request.record)] = job
        self._has_jobs.set()
        if self._is_closed and job.waits_for == "no_replica":
            give_up("shutting_down")
        try:
            if not decision.on_wait_over:
                self._keep_client(decision, job, streams)
            await asyncio.shield(delivered)
        except BaseException:
            give_up("shutting_down")
            if isinstance(lease := delivered.result(), Lease):
                decision.give_back(lease)
            raise
        finally:
            del self.jobs[id(request.record)]
            job.deliver = decision.body.on_drop = None
            request.record.hold_s, request.record.queue_s = job.held_s, job.queued_s
        return delivered.result()

    def _keep_client(self, decision: Decision, job: Job, streams: bool) -> None:
        """Until its answer begins, since the engine's queue may add to the wait."""
        request, handler, keeping = decision.request, asyncio.current_task(), None
        if streams and request.keep_alive:
            learnt = NOTHING_LEARNT
            if not job.is_ready:
                learnt, _ = self._hang_ups.recall(decision, request.record.started_at)
            after_s = patience_of(request, streams, None, learnt).keep_alive_after_s
            keeping = asyncio.create_task(_keep_alive(decision, after_s))

        def over() -> None:
            decision.on_wait_over = None
            if keeping:
                keeping.cancel()
            if handler and handler.cancelling() and not job.is_ready:
                self._hang_ups.note(decision, time.monotonic())

        decision.on_wait_over = over


async def _keep_alive(decision: Decision, after_s: float) -> None:
    request = decision.request
    assert request.keep_alive
    await asyncio.sleep(request.record.started_at + after_s - time.monotonic())
    decision.is_committed = True
    with contextlib.suppress(ConnectionError):
        while True:
            await request.keep_alive(keep_alive_for(request))
            await asyncio.sleep(min(after_s, KEEP_ALIVE_S))
