"""A decider over a fleet that is never contacted, with no HTTP on either side."""

import asyncio
import json
import time

from router.api.routes import ROUTES
from router.app import Router
from router.config.settings import Settings
from router.decision.request import Request
from router.fleet.metrics_page import EnginePage, MetricsPage
from router.fleet.model_list import list_of
from router.fleet.server import Endpoint
from router.startup import watch_config
from router.telemetry.record import Record
from tests.rig.stack import CHAT, MODEL


class Decisions:
    """The router's own wiring, with only its line running."""

    def __init__(self, **settings):
        settings = Settings.model_validate(settings)
        self.router = Router(settings, watch_config(settings, None, {}, {}), {})
        self.fleet, self.decider = self.router.fleet, self.router.decider
        self._ticking = asyncio.create_task(self.router.waiting.run())
        self.replicas = set()  # all that there have ever been

    def set_servers(self, **engine_counts):
        self.fleet.set_endpoints("", [Endpoint(name, f"http://{name}") for name in engine_counts])
        for name, count in engine_counts.items():
            server = self.fleet.servers[name]
            server.note_metrics(MetricsPage(engines={n: EnginePage() for n in range(count)}), 0)
            server.note_models(list_of({"id": MODEL}), hidden=False)
            server.note_up()
        self.replicas |= set(self.fleet.server_of)

    async def decide(self, body, headers=None, path=CHAT):
        async def read_body(buffer):
            buffer.add(body if isinstance(body, bytes) else json.dumps(body).encode())

        record = Record("id", time.monotonic())
        return await self.decider.decide(Request(ROUTES[path], headers or {}, read_body, record))

    def held(self):
        """Everything that a request can hold; all zero when none is under way."""
        load = sum(abs(number) for replica in self.replicas for number in replica.own)
        queued = len(self.router.scheduler.queue)
        return load, queued, self.decider.limits.in_flight, self.decider.buffers.bytes
