"""Polls one server for its health, models and metrics, for as long as it matters."""

import asyncio
import json
import logging
import random
import time

import aiohttp

from router.config.settings import HealthSettings
from router.fleet.fleet import Fleet
from router.fleet.metrics_page import parse_metrics
from router.fleet.server import Server

log = logging.getLogger(__name__)

_MODELS_EVERY_S = 5.0
_SCRAPES_PER_S = 100  # over the whole fleet; a large one is polled less often
_MAX_PAGE_BYTES = 16 << 20


class ProbeFailed(Exception):
    def __init__(self, cause: str, status: int = 0, timed_out: bool = False) -> None:
        super().__init__(cause)
        self.status, self.timed_out = status, timed_out


class Monitor:
    def __init__(
        self, server: Server, fleet: Fleet, http: aiohttp.ClientSession, settings: HealthSettings
    ) -> None:
        self._server, self._fleet, self._http, self._settings = server, fleet, http, settings
        self._timeouts = 0
        self._models_at = 0.0
        self._scrape_failing = False

    async def run(self) -> None:
        # Apart, so that a hung metrics page cannot delay a health check.
        await asyncio.gather(self._watch_health(), self._watch_metrics())

    def _matters(self) -> bool:
        """A server that has left is watched until its streams end, in case it freezes."""
        return not self._server.has_left or any(r.own.requests for r in self._server.replicas)

    async def _pause(self) -> None:
        interval = max(self._settings.interval_s, len(self._fleet.servers) / _SCRAPES_PER_S)
        await asyncio.sleep(interval * random.uniform(0.9, 1.1))

    async def _watch_health(self) -> None:
        while self._matters():
            try:
                await self._check()
                self._timeouts = 0
            except ProbeFailed as failure:
                # One slow answer is forgiven: a busy API server gives those.
                self._timeouts = self._timeouts + 1 if failure.timed_out else 0
                if self._timeouts != 1:
                    self._server.note_down(str(failure), frozen=failure.timed_out)
            await self._pause()

    async def _watch_metrics(self) -> None:
        while self._matters():
            await self._pause()
            if self._server.health == "up":
                await self._scrape()

    async def _check(self) -> None:
        server = self._server
        try:
            await self._get("/health")
        except ProbeFailed as failure:
            if not 400 <= failure.status < 500:  # a proxy in front may not pass this route
                raise
        if server.health != "up":
            await self._scrape()
            await self._list_models()
            server.note_up(time.monotonic(), self._fleet.is_busy)
        elif time.monotonic() > self._models_at + _MODELS_EVERY_S:
            await self._list_models()

    async def _list_models(self) -> None:
        server = self._server
        hidden = False
        try:
            cards = json.loads(await self._get("/v1/models"))["data"]
            models = {card["id"]: card for card in cards if isinstance(card["id"], str)}
        except (ValueError, LookupError, TypeError, RecursionError):
            raise ProbeFailed("/v1/models did not answer with a list of models") from None
        except ProbeFailed as failure:
            if failure.status not in (401, 403):
                raise
            # Callers may hold the key that we lack, so the server is still used.
            hidden, name = True, server.page.model_name
            models = {name: {"id": name, "root": name}} if name else {}
        if hidden and not server.hides_models:
            log.warning(
                "replica %s refuses /v1/models, so it is sent requests for any model; "
                "set WARMROUTE_UPSTREAM_API_KEY to its --api-key",
                server.name,
            )
        if not models and not hidden:
            raise ProbeFailed("/v1/models lists no model")
        self._models_at = time.monotonic()
        server.note_models(models, hidden)

    async def _scrape(self) -> None:
        server = self._server
        booked = {rank: engine.booked() for rank, engine in server.engines.items()}
        try:
            page = parse_metrics((await self._get("/metrics")).decode(errors="replace"))
        except ProbeFailed as failure:
            if not self._scrape_failing:
                log.warning("replica %s is used without its metrics: %s", server.name, failure)
            self._scrape_failing = True
            server.note_no_metrics()
            return
        self._scrape_failing, life = False, server.life
        server.note_metrics(page, booked, time.monotonic())
        if server.life != life:
            self._models_at = 0.0  # it has restarted, perhaps with other models

    async def _get(self, path: str) -> bytes:
        url = self._server.endpoint.url + path
        try:
            async with (
                asyncio.timeout(self._settings.timeout_s),
                self._http.get(url, allow_redirects=False) as reply,
            ):
                if reply.status != 200:
                    raise ProbeFailed(f"{path} answered {reply.status}", reply.status)
                page = bytearray()
                while len(page) < _MAX_PAGE_BYTES and (chunk := await reply.content.readany()):
                    page += chunk
                return bytes(page)
        except TimeoutError:
            raise ProbeFailed(f"{path} did not answer in time", timed_out=True) from None
        except aiohttp.ClientConnectorError as error:
            raise ProbeFailed(f"cannot connect: {error.os_error.strerror or error}") from None
        except aiohttp.ClientError as error:
            raise ProbeFailed(f"{path} failed: {type(error).__name__}") from None
