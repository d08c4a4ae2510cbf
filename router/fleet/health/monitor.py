"""Polls one server for its health, models and metrics, for as long as it matters.

A probe that is slow is not given up at `health.timeout_s`, since a late answer still shows that the
server is alive.
"""

import asyncio
import contextlib
import json
import logging
import os
import random
import re
import time

import aiohttp

from router.config.settings import HealthSettings
from router.fleet.fleet import Fleet
from router.fleet.health.shortage import shortage_in
from router.fleet.metrics_page import parse_metrics
from router.fleet.model_list import NO_MODELS, list_of, read_model_list
from router.fleet.reuse import pages_of
from router.fleet.server import Readiness, Server
from router.routing.scheduler import Scheduler

log = logging.getLogger(__name__)

_MODELS_EVERY_S = 5.0
_SCRAPES_PER_S, _LISTS_PER_S = 100, 25  # over the whole fleet; a large one is polled less often
_MOST_LISTINGS = 4
_SMALL_PAGE_BYTES = 16 << 10
_MAX_PAGE_BYTES = 16 << 20
_GIVE_UP_AFTER = 10  # times `timeout_s`
# A scrape costs vLLM's API server about 10 ms, so those that the queue asks for are rationed.
_EARLY_GAP_S, _EARLY_PER_S, _EARLY_BURST = 0.05, 2, 12
_RESUMED_GAP_S = 0.1  # between looks at a paused server, while requests wait for it
# The second is for older versions, which have it whenever they can be paused.
_READINESS_ROUTES = ("/health_generate", "/is_paused")
_IS_PAUSED = re.compile(rb'"is_paused": ?true')
_VERSION = re.compile(r"v?(\d{1,4})\.(\d{1,4})(?:\.(\d{1,4}))?")


class ProbeFailed(Exception):
    def __init__(
        self, cause: str, status: int = 0, is_conclusive: bool = True, page: bytes = b""
    ) -> None:
        """A timeout, or the router's own lack of files, says nothing certain of the server."""
        super().__init__(cause)
        self.status, self.is_conclusive, self.page = status, is_conclusive, page


class Monitor:
    def __init__(
        self,
        server: Server,
        fleet: Fleet,
        scheduler: Scheduler,
        http: aiohttp.ClientSession,
        settings: HealthSettings,
    ) -> None:
        self._server, self._fleet, self._http, self._settings = server, fleet, http, settings
        self._scheduler = scheduler
        self._check_s = 0.0  # how long the last health check took
        self._described_life = -1
        self._version_is_read = False
        self._listed_at = 0.0
        self._scrape_failing = False
        self._scraping: asyncio.Task[None] | None = None

    async def run(self) -> None:
        # A fleet that is found all at once is not probed all at once.
        await asyncio.sleep(random.uniform(0, (len(self._fleet.servers) - 1) / _SCRAPES_PER_S / 2))
        try:
            # Apart, so that a hung metrics page cannot delay a health check.
            await asyncio.gather(
                self._watch_health(), self._watch_metrics(), self._watch_readiness()
            )
        finally:
            if self._scraping:
                self._scraping.cancel()

    def _matters(self) -> bool:
        """A server that has left is watched until its streams end, in case it freezes."""
        return not self._server.has_left or any(r.own.requests for r in self._server.replicas)

    async def _pause(self, unless: asyncio.Event) -> None:
        interval = max(self._settings.interval_s, len(self._fleet.servers) / _SCRAPES_PER_S)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(interval * random.uniform(0.9, 1.1)):
                await unless.wait()

    async def _watch_health(self) -> None:
        server = self._server
        while self._matters():
            # It waits before its timeout begins, so a busy router does not time its replicas out.
            await self._fleet.pacer.turn("probes")
            try:
                await self._check()
            except ProbeFailed as failure:
                if failure.is_conclusive:
                    server.note_down(str(failure), time.monotonic() if failure.status else None)
            await self._pause(unless=server.models_wanted)
            if server.models_wanted.is_set():
                await asyncio.sleep(_EARLY_GAP_S)
                server.models_wanted.clear()
                self._listed_at = 0.0

    async def _watch_metrics(self) -> None:
        server, rationed_until = self._server, 0.0
        while self._matters():
            await self._pause(unless=server.metrics_wanted)
            if server.metrics_wanted.is_set():
                now, gap_s = time.monotonic(), max(1 / _EARLY_PER_S, len(self._fleet.servers) / 100)
                rationed_until = max(rationed_until, now - _EARLY_BURST / _EARLY_PER_S) + gap_s
                await asyncio.sleep(max(_EARLY_GAP_S, rationed_until - now))
            if server.health == "up" or server.is_usable:
                # A page that is known to hang must not keep the others waiting.
                async with (
                    contextlib.nullcontext() if self._scrape_failing else self._fleet.scrapes
                ):
                    await self._fleet.pacer.turn("probes")
                    await self._scrape()
            server.metrics_wanted.clear()

    async def _watch_readiness(self) -> None:
        """/health stays 200 while an engine is paused or stopping. These routes are answered between
        the engine's steps, so a slow answer is no sign of trouble."""
        server, life = self._server, -1
        routes: list[str] = []
        while self._matters():
            if life != server.life:
                life, routes = server.life, list(_READINESS_ROUTES)
            server.readiness_wanted.clear()
            while routes and server.health == "up":
                await self._fleet.pacer.turn("probes")
                asked_at = time.monotonic()
                try:
                    server.note_readiness(_readiness_in(await self._get(routes[0])), asked_at)
                except ProbeFailed as failure:
                    if 400 <= failure.status < 500:
                        del routes[0]
                        continue
                    if failure.status == 503:
                        server.note_readiness(
                            "paused" if b"sleeping" in failure.page else "unready", asked_at
                        )
                break
            if not routes:
                server.note_readiness(None)
            if server.is_paused and any(replica.own.requests for replica in server.replicas):
                server.ask_if_paused()
                await asyncio.sleep(_RESUMED_GAP_S)
            await self._pause(unless=server.readiness_wanted)

    async def _check(self) -> None:
        server = self._server
        try:
            await self._ask_health()
        except ProbeFailed as failure:
            if not 400 <= failure.status < 500:  # a proxy in front may not pass this route
                raise
        if self._described_life != server.life or server.health in ("unknown", "down"):
            await self._read_version()
            await self._scrape()
            await self._list_models()
            self._described_life = server.life
        if server.health != "up":
            server.note_up()
        if self._is_listing_due():
            self._fleet.listings += 1
            try:
                with contextlib.suppress(ProbeFailed):  # the last list is better than none
                    await self._list_models(self._patience_s)
            finally:
                self._fleet.listings -= 1
            if not self._version_is_read:
                await self._read_version()

    def _is_listing_due(self) -> bool:
        """While many lists are awaited, it is put off for a while. Waiting would delay health checks."""
        every_s = max(_MODELS_EVERY_S, len(self._fleet.servers) / _LISTS_PER_S)
        times = 1 if self._fleet.listings < _MOST_LISTINGS else 3
        return time.monotonic() > self._listed_at + times * every_s

    @property
    def _patience_s(self) -> float:
        return 2 * max(self._settings.timeout_s, self._check_s)

    async def _ask_health(self) -> None:
        """A server is frozen once it is quiet for much longer than its last check took."""
        server, began, patience_s = self._server, time.monotonic(), self._patience_s
        loop = asyncio.get_running_loop()
        timers = []

        def check_for_silence() -> None:
            if time.monotonic() - server.progress_at >= patience_s:
                server.note_frozen(time.monotonic())
            timers.append(loop.call_later(patience_s / 4, check_for_silence))

        timers.append(loop.call_later(patience_s, check_for_silence))
        try:
            await self._get("/health")
            self._check_s = time.monotonic() - began
        finally:
            timers[-1].cancel()

    async def _read_version(self) -> None:
        self._version_is_read = True
        try:
            page = await self._get("/version", self._patience_s)
            found = _VERSION.match(json.loads(page)["version"])
        except ProbeFailed as failure:
            found, self._version_is_read = None, 400 <= failure.status < 500
        except (ValueError, LookupError, TypeError, RecursionError):
            found = None
        self._server.note_version(tuple(int(n or 0) for n in found.groups()) if found else None)

    async def _list_models(self, timeout_s: float | None = None) -> None:
        server, hidden, self._listed_at = self._server, False, time.monotonic()
        try:
            models = read_model_list(await self._get("/v1/models", timeout_s))
        except ValueError:
            raise ProbeFailed("/v1/models did not answer with a list of models") from None
        except ProbeFailed as failure:
            if failure.status not in (401, 403):
                raise
            # Callers may hold the key that we lack, so the server is still used.
            hidden, name = True, server.page.model_name
            models = list_of({"id": name, "root": name}) if name else NO_MODELS
        if hidden and not server.hides_models:
            log.warning(
                "replica %s refuses /v1/models, so it is sent requests for any model; "
                "set WARMROUTE_UPSTREAM_API_KEY to its --api-key",
                server.name,
            )
        if not models.cards and not hidden:
            raise ProbeFailed("/v1/models lists no model")
        server.note_models(models, hidden)

    async def _scrape(self) -> None:
        """Waits `timeout_s` at most. A page that comes later is still read."""
        if self._scraping is None:
            self._scraping = asyncio.create_task(self._read_metrics())
        scraping = self._scraping
        await asyncio.wait([scraping], timeout=self._settings.timeout_s)
        if scraping.done():
            self._scraping = None
            scraping.result()
        else:
            self._lose_metrics("/metrics did not answer in time")

    async def _read_metrics(self) -> None:
        server, began = self._server, time.monotonic()
        booked = {replica: replica.booked for replica in server.replicas}
        try:
            page = parse_metrics((await self._get("/metrics")).decode(errors="replace"))
        except ProbeFailed as failure:
            self._lose_metrics(str(failure))
            return
        now = time.monotonic()
        server.note_metrics(page, now)
        for replica, engine in pages_of(server):
            report = engine.report(server.models.has_adapters)
            report.took_s = now - began
            self._scheduler.observe(replica, report, booked.get(replica, 0), now)
        if now - began > self._settings.timeout_s or not page.engines:
            self._forget_gauges()  # its counters are still good
        else:
            self._scrape_failing = False

    def _lose_metrics(self, cause: str) -> None:
        if not self._scrape_failing:
            log.warning("replica %s is used without its metrics: %s", self._server.name, cause)
        self._scrape_failing = True
        self._forget_gauges()

    def _forget_gauges(self) -> None:
        self._server.note_no_metrics()
        for replica in self._server.replicas:
            self._scheduler.observe(replica, None, 0, time.monotonic())

    async def _get(self, path: str, timeout_s: float | None = None) -> bytes:
        url = self._server.endpoint.url + path
        try:
            async with (
                asyncio.timeout(timeout_s or _GIVE_UP_AFTER * self._settings.timeout_s),
                self._http.get(url, allow_redirects=False) as reply,
            ):
                if reply.status != 200:
                    start = await reply.content.read(_SMALL_PAGE_BYTES)
                    raise ProbeFailed(f"{path} answered {reply.status}", reply.status, page=start)
                page = bytearray()
                while len(page) < _MAX_PAGE_BYTES and (chunk := await reply.content.readany()):
                    page += chunk
            if len(page) > _SMALL_PAGE_BYTES:
                await self._fleet.pacer.turn("pages")
            return bytes(page)
        except TimeoutError:
            raise ProbeFailed(f"{path} did not answer in time", is_conclusive=False) from None
        except aiohttp.ClientConnectorCertificateError as error:
            cause = getattr(error.certificate_error, "verify_message", "").rstrip(".")
            raise ProbeFailed(f"its certificate is refused ({cause}); see upstream_tls") from None
        except aiohttp.ClientConnectorError as error:
            cause = f"cannot connect: {error.os_error.strerror or error}"
            if "Connect call failed" in cause and error.errno:  # asyncio's words for every errno
                cause = f"cannot connect: {os.strerror(error.errno).lower()}"
            raise ProbeFailed(cause, is_conclusive=not shortage_in(error.os_error)) from None
        except aiohttp.ClientError as error:
            raise ProbeFailed(f"{path} failed: {type(error).__name__}") from None


def _readiness_in(page: bytes) -> Readiness:
    return "paused" if _IS_PAUSED.search(page) else "ready"
