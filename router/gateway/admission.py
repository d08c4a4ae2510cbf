"""Holds a request until the dispatcher gives it a replica."""

import asyncio
import time

from router.gateway.errors import ApiError
from router.routing.dispatch import Dispatcher
from router.routing.placement import Lease
from router.routing.queue import Job, Refusal

_TICK_S = 0.01
_REFUSALS: dict[Refusal, tuple[int, str]] = {
    "queue_full": (429, "Every replica is saturated, and the router's queue is full."),
    "queue_timeout": (503, "Every replica stayed saturated for as long as a request may wait."),
    "no_replica": (503, "The model's last replica went away while the request waited."),
    "shutting_down": (503, "The router is shutting down."),
}


class Admission:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self.dispatcher = dispatcher
        self._wake_up: asyncio.Handle | None = None
        self._is_soon = False
        dispatcher.placer.on_room = self.release_soon

    async def wait(self, job: Job) -> Lease:
        answer: asyncio.Future[Lease | Refusal] = asyncio.get_running_loop().create_future()

        def deliver(outcome: Lease | Refusal) -> None:
            if not answer.cancelled():
                answer.set_result(outcome)
            elif isinstance(outcome, Lease):
                outcome.close(arrived=False)

        job.deliver = deliver
        self.dispatcher.wait(job, time.monotonic())
        self._keep_ticking()
        try:
            outcome = await answer
        except asyncio.CancelledError:
            self.dispatcher.withdraw(job)
            if not answer.cancelled() and isinstance(lease := answer.result(), Lease):
                lease.close(arrived=False)
            raise
        finally:
            job.deliver = None
        if isinstance(outcome, Lease):
            return outcome
        status, message = _REFUSALS[outcome]
        raise ApiError(status, outcome, message)

    def release_soon(self) -> None:
        if self.dispatcher.queue and not self._is_soon:
            if self._wake_up:
                self._wake_up.cancel()
            self._is_soon = True
            self._wake_up = asyncio.get_running_loop().call_soon(self._release)

    def _release(self) -> None:
        self._wake_up, self._is_soon = None, False
        self.dispatcher.release(time.monotonic())
        self._keep_ticking()

    def _keep_ticking(self) -> None:
        if self.dispatcher.queue and not self._wake_up:
            self._wake_up = asyncio.get_running_loop().call_later(_TICK_S, self._release)
