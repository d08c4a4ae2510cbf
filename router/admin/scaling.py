"""Keeps `warmroute_replicas_needed` current, for models with replicas and without."""

import asyncio
import time

from router.decision import standby
from router.fleet.demand import SAMPLE_S, Demand
from router.fleet.fleet import Fleet
from router.routing.scheduler import Scheduler


class Scaling:
    def __init__(self, fleet: Fleet, scheduler: Scheduler) -> None:
        self._fleet, self._queue, self._demand = fleet, scheduler.queue, Demand(scheduler)

    async def run(self) -> None:
        fleet = self._fleet
        while True:
            await fleet.pacer.turn("chores")
            up = [replica for replica, server in fleet.server_of.items() if server.state == "up"]
            self._demand.sample(time.monotonic(), up)
            await asyncio.sleep(SAMPLE_S)

    def by_model(self) -> dict[str, tuple[int, float]]:
        """The servers that are up, and that are needed."""
        fleet = self._fleet
        sizes = {model: (up, needed) for model, up, needed in self._demand.by_model()}
        for name, waiting in standby.by_model(fleet, self._queue).items():
            model = fleet.models[name].base if name in fleet.models else name
            up, needed = sizes.get(model, (0, 0))
            if waiting or not up:
                # What a first replica can carry is not known, and one that is down is no spare.
                sizes[model] = up, max(needed, min(1, waiting), len(fleet.serving(model)))
        return sizes
