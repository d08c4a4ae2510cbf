"""Holds requests for a model that has no replica, while an autoscaler starts one."""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

from router.api.errors import ApiError
from router.config.settings import Settings
from router.decision import eligibility
from router.decision.decision import Decision
from router.decision.holding import KEEP_ALIVE_S
from router.decision.parsing import UnknownModel
from router.fleet.fleet import UNLISTED_MODEL, Fleet
from router.routing.constraint import Constraint
from router.routing.dispatch import QueueLimits
from router.routing.queue import Job

_TICK_S = 0.1
_RELEASED_PER_TURN = 8


@dataclass
class _Line:
    label: str
    is_over: Callable[[], bool]
    waiting: dict[asyncio.Event, None] = field(default_factory=dict)  # first come first


class Standby:
    def __init__(self, fleet: Fleet, wait_s: float, settings: Settings) -> None:
        self._fleet, self._wait_s = fleet, wait_s
        self._most = settings.queue.max_requests or QueueLimits.max_requests
        # A model may be at zero for days, long after the fleet has stopped expecting it.
        self.models = set(settings.models)
        self._lines: dict[Hashable, _Line] = {}
        self._count = 0
        self._is_closed = False

    def __len__(self) -> int:
        return self._count

    def by_model(self) -> Counter[str]:
        """With a zero for each known model, so that an autoscaler's query always has an answer."""
        counts = Counter(dict.fromkeys(self.models, 0))
        for line in self._lines.values():
            counts[line.label] += len(line.waiting)
        return counts

    async def until_listed(self, decision: Decision, unknown: UnknownModel) -> None:
        """For a name that no replica lists."""
        fleet, name = self._fleet, unknown.name
        is_known = bool(unknown.alias) or name in self.models

        def is_over() -> bool:
            if name in fleet.models or UNLISTED_MODEL in fleet.models:
                return True
            return bool(fleet.models) and not (name and (is_known or fleet.is_expected(name)))

        if not is_over():
            label = name if is_known else UNLISTED_MODEL
            await self._wait(decision, (name, is_known), label, is_over, unknown.is_stream)

    async def job_for(self, decision: Decision) -> Job:
        """Waits if it is for want of a replica that the request has none."""
        try:
            return eligibility.job_for(self._fleet, decision)
        except ApiError as error:
            await self.until_served(decision, error)
        return eligibility.job_for(self._fleet, decision)

    async def until_served(self, decision: Decision, error: ApiError) -> None:
        """For a request that has met `error`, which is raised if waiting would not help."""
        fleet, parsed, route = self._fleet, decision.parsed, decision.request.route
        name = parsed.asked_model if parsed.asked_model in fleet.models else parsed.model
        any_replica = Constraint(name)
        proved = Constraint(name, route.path if decision.caller.space and route.read else "")

        def is_over() -> bool:
            is_closed = fleet.candidates(any_replica) and not fleet.may_return(proved)
            return bool(fleet.candidates(proved) or is_closed)

        # A stored response does not outlive its replica.
        if error.status != 503 or parsed.response_id or is_over():
            raise error
        await self._wait(decision, proved, parsed.model or UNLISTED_MODEL, is_over, parsed.stream)

    def close(self) -> None:
        """A router that is stopping hands its waiting requests back, for another to take."""
        self._is_closed = True
        for line in self._lines.values():
            for woken in line.waiting:
                woken.set()

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_TICK_S)
            lists = {server.models for server in self._fleet.servers.values()}
            self.models.update(card.name for listed in lists for card in listed.bases)
            for line in [line for line in self._lines.values() if line.is_over()]:
                for number, woken in enumerate(list(line.waiting), 1):
                    woken.set()
                    if number % _RELEASED_PER_TURN == 0:
                        await asyncio.sleep(0)

    async def _wait(
        self,
        decision: Decision,
        key: Hashable,
        label: str,
        is_over: Callable[[], bool],
        is_stream: bool,
    ) -> None:
        if self._count >= self._most:
            raise ApiError(429, "queue_full", "Too many requests wait for a replica to start.")
        request, began, woken = decision.request, time.monotonic(), asyncio.Event()
        waited_s = request.record.queue_s or 0.0
        line = self._lines.setdefault(key, _Line(label, is_over))
        line.waiting[woken] = None
        self._count += 1
        decision.body.on_drop = lambda error: woken.set()
        try:
            while not (woken.is_set() or self._is_closed):
                if (left_s := began + self._wait_s - waited_s - time.monotonic()) <= 0:
                    message = f"No replica of the model started within {self._wait_s:g} s."
                    raise ApiError(503, "no_replica", message)
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(min(left_s, KEEP_ALIVE_S)):
                        await woken.wait()
                if (
                    is_stream
                    and request.keep_alive
                    and left_s > KEEP_ALIVE_S
                    and not woken.is_set()
                ):
                    await request.keep_alive()
        finally:
            decision.body.on_drop = None
            request.record.queue_s = waited_s + time.monotonic() - began
            self._count -= 1
            del line.waiting[woken]
            if not line.waiting:
                del self._lines[key]
        decision.body.check_kept()
        if self._is_closed and not is_over():
            raise ApiError(503, "shutting_down", "The router is shutting down.")
