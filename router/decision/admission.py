"""Gives a decision its lease: at once if a replica has room, or else when its turn comes."""

import asyncio
import time

from router.api.errors import ApiError
from router.decision.decision import Decision
from router.fleet.fleet import Fleet
from router.routing.dispatch import Dispatcher
from router.routing.placement import Lease
from router.routing.queue import Answer, Job, Refusal

_TICK_S = 0.01
_QUICK_PASS_S = 0.001  # after a longer pass, the next waits for its turn
_REFUSALS: dict[Refusal, tuple[int, str]] = {
    "queue_full": (429, "Every replica is saturated, and the router's queue is full."),
    "queue_timeout": (503, "Every replica stayed saturated for as long as a request may wait."),
    "no_replica": (503, "The model's last replica went away while the request waited."),
    "shutting_down": (503, "The router is shutting down."),
}


class Admission:
    def __init__(self, fleet: Fleet, dispatcher: Dispatcher) -> None:
        self._fleet, self.dispatcher = fleet, dispatcher
        self.pacer = fleet.pacer
        self._wake_up: asyncio.Handle | asyncio.Task[None] | None = None
        self._is_soon = False
        self._pass_s = 0.0  # how long the last pass took
        self._rest_s = 0.0  # the same, if it found nothing
        dispatcher.placer.on_room = self.release_soon
        dispatcher.gate.ask_for_report = fleet.ask_for_report

    def place_now(self, decision: Decision) -> bool:
        """False if the request has to wait."""
        dispatcher, job, now = self.dispatcher, decision.job, time.monotonic()
        lease: Lease | None
        if decision.request.route.read is None or decision.on_unknown_name:
            # The first does not run the model, and the second most often does not either.
            lease = dispatcher.place(job, dispatcher.candidates(job.constraint), now)
        else:
            lease = dispatcher.submit(job, now)
        if lease:
            decision.take(lease, self._fleet.server_of[lease.replica])
        return lease is not None

    async def wait_for_place(self, decision: Decision) -> None:
        began, job = time.monotonic(), decision.job

        def give_up(error: ApiError) -> None:
            if job.waiting:
                self.dispatcher.deliver(job, error)

        decision.body.on_drop = give_up
        try:
            lease = await self._wait(job)
            # The replica can leave between the grant of the lease and this task's next turn.
            while lease.replica not in self._fleet.server_of:
                lease.close(arrived=False)
                lease = await self._wait(job)
        finally:
            decision.body.on_drop = None
            decision.request.record.queue_s = time.monotonic() - began
        decision.take(lease, self._fleet.server_of[lease.replica])

    def release_soon(self) -> None:
        if self.dispatcher.queue.jobs and not self._is_soon:
            if self._wake_up:
                self._wake_up.cancel()
            self._is_soon = True
            self._plan_pass(self._rest_s if self._rest_s > _QUICK_PASS_S else 0)

    async def _wait(self, job: Job) -> Lease:
        """On any exception, the job has left the queue and holds no lease."""
        delivered: asyncio.Future[Answer] = asyncio.get_running_loop().create_future()

        def deliver(answer: Answer) -> None:
            if not delivered.cancelled():
                delivered.set_result(answer)
            elif isinstance(answer, Lease):
                answer.close(arrived=False)

        job.deliver = deliver
        try:
            self.dispatcher.wait(job, time.monotonic())
            self._keep_ticking()
            answer = await delivered
        except BaseException:
            self.dispatcher.withdraw(job)
            is_answered = delivered.done() and not delivered.cancelled()
            if is_answered and isinstance(lease := delivered.result(), Lease):
                lease.close(arrived=False)
            raise
        finally:
            job.deliver = None
        if isinstance(answer, Lease):
            return answer
        if isinstance(answer, Exception):
            raise answer
        status, message = _REFUSALS[answer]
        raise ApiError(status, answer, message)

    def _plan_pass(self, after_s: float) -> None:
        loop = asyncio.get_running_loop()
        if self._pass_s > _QUICK_PASS_S:
            self._wake_up = loop.create_task(self._release_in_turn(after_s))
        elif after_s:
            self._wake_up = loop.call_later(after_s, self._release)
        else:
            self._wake_up = loop.call_soon(self._release)

    async def _release_in_turn(self, after_s: float) -> None:
        await asyncio.sleep(after_s)
        await self.pacer.turn("queue")
        self._release()

    def _release(self) -> None:
        self._wake_up, self._is_soon = None, False
        began, waiting = time.monotonic(), len(self.dispatcher.queue)
        try:
            self.dispatcher.release(began)
        finally:
            self._pass_s = time.monotonic() - began
            self._rest_s = self._pass_s * (len(self.dispatcher.queue) == waiting)
            self._keep_ticking()

    def _keep_ticking(self) -> None:
        if self.dispatcher.queue and not self._wake_up:
            self._plan_pass(max(_TICK_S, 10 * self._rest_s))
