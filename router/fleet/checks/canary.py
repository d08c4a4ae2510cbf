"""Proves, route by route, that a server honours the salt before any tenant is sent to it."""

import asyncio
import contextlib
import logging
import random
import time
from collections.abc import Awaitable, Callable

import aiohttp

from router.fleet.checks.probes import CHECKED_ROUTES
from router.fleet.checks.salt_check import Finding, Planted, SaltCheck, Undecided
from router.fleet.server import Server

log = logging.getLogger(__name__)

_FIRST_RETRY_S, _LONGEST_RETRY_S = 1.0, 8.0
_RECHECK_S = 60.0  # for routes that are absent or closed, in case that has been put right


class Canary:
    def __init__(self, server: Server, http: aiohttp.ClientSession, trusted: list[str]) -> None:
        self._server, self._check = server, SaltCheck(server, http)
        self._routes = [route for route in CHECKED_ROUTES if route not in trusted]
        self._complained: set[str] = set()
        self._by_replies: dict[str, Finding] = {}  # by route, in the server's present life

    async def run(self, is_needed: Callable[[], bool]) -> None:
        """Sleeps until a check is due, or the server says that one is wanted."""
        server, recheck_at, pause_s = self._server, 0.0, _FIRST_RETRY_S
        while not server.has_left:
            server.canary_wanted.clear()
            if not (is_needed() and server.is_usable) or server.is_paused:
                await self._sleep(_FIRST_RETRY_S if server.is_paused else None)
                continue
            if not server.canary_has_run:
                pause_s, self._by_replies = _FIRST_RETRY_S, {}
            due = self._undecided()
            if time.monotonic() >= recheck_at:
                due = [route for route in self._routes if server.verdicts.get(route) != "isolated"]
                # Servers that were found together would otherwise be checked together for ever.
                recheck_at = time.monotonic() + _RECHECK_S * random.uniform(0.5, 1.5)
            await self._round(due, server.life)
            await self._sleep(pause_s if self._undecided() else recheck_at - time.monotonic())
            pause_s = min(2 * pause_s, _LONGEST_RETRY_S)

    def _undecided(self) -> list[str]:
        return [route for route in self._routes if route not in self._server.verdicts]

    async def _sleep(self, seconds: float | None) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._server.canary_wanted.wait()

    async def _round(self, routes: list[str], life: int) -> None:
        checks = (self._settle(route, life, self._check.by_replies(route)) for route in routes)
        found = dict(zip(routes, await asyncio.gather(*checks), strict=True))
        self._by_replies |= {r: result for r, result in found.items() if type(result) is Finding}
        for route, planted in found.items():
            if isinstance(planted, Planted):
                known = list(self._by_replies.values())
                await self._settle(route, life, self._check.by_counters(planted, known))
        self._server.note_canary_ran(life)

    async def _settle(
        self, route: str, life: int, check: Awaitable[Finding | Planted]
    ) -> Finding | Planted | None:
        name = self._server.name
        try:
            result = await check
        except Undecided as cause:
            if route not in self._complained:
                self._complained.add(route)
                log.warning("replica %s does not serve tenants on %s yet: %s", name, route, cause)
            return None
        if isinstance(result, Finding):
            is_news = self._server.note_verdict(life, route, result.verdict)
            if is_news and result.cause:
                log.error(
                    "%s is closed to tenants on replica %s: %s. Upgrade it, or accept the leak by "
                    "listing the route in canary.trust_routes",
                    *(route, name, result.cause),
                )
        return result
