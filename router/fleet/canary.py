"""Proves, route by route, that a server honours the salt before any tenant is sent to it."""

import asyncio
import logging
import secrets
import time
from collections.abc import Callable
from typing import Any

import aiohttp

from router.api.usage import read_usage
from router.fleet.probes import GENERATION_PROBES, PROBES
from router.fleet.server import Server, Verdict

log = logging.getLogger(__name__)

_BLOCKS = 3
_RETRY_S = 1.0
_RECHECK_S = 60.0  # for routes that are absent or closed, in case that has been put right
_TIMEOUT_S = 120.0  # the probe may wait in a busy engine's queue
_WORDS = "and but for not you all can her was one our out day get has him his how man new".split()  # noqa: SIM905
_FINDINGS = {"ignores_salt": "ignores cache_salt", "leaks": "gives cache hits across salts"}


class _Undecided(Exception):
    """The server is busy or answered oddly, which proves nothing either way."""


class Canary:
    def __init__(self, server: Server, http: aiohttp.ClientSession, trusted: list[str]) -> None:
        self._server, self._http = server, http
        self._routes = [route for route in PROBES if route not in trusted]
        self._complained: set[str] = set()

    async def run(self, is_needed: Callable[[], bool]) -> None:
        server = self._server
        recheck_at = retry_at = 0.0
        while not server.has_left and not is_needed():
            await asyncio.sleep(_RETRY_S)
        while not server.has_left:
            now = time.monotonic()
            if server.is_live and (now > retry_at or not server.canary_has_run):
                settled = ("isolated",) if now > recheck_at else ("isolated", "absent", *_FINDINGS)
                due = [r for r in self._routes if server.verdicts.get(r) not in settled]
                life = server.life
                await asyncio.gather(*(self._settle(route, life) for route in due))
                server.note_canary_ran(life)
                retry_at = time.monotonic() + _RETRY_S
                recheck_at = now + _RECHECK_S if now > recheck_at else recheck_at
            await asyncio.sleep(0.1)

    async def _settle(self, route: str, life: int) -> None:
        name = self._server.name
        try:
            verdict = await self._judge(route)
        except _Undecided as cause:
            if route not in self._complained:
                self._complained.add(route)
                log.warning("replica %s does not serve tenants on %s yet: %s", name, route, cause)
            return
        if self._server.note_verdict(life, route, verdict) and verdict in _FINDINGS:
            log.error(
                "replica %s %s on %s, so that route is closed to tenants there. Upgrade vLLM, "
                "or accept the leak by listing the route in canary.trust_routes",
                *(name, _FINDINGS[verdict], route),
            )

    async def _judge(self, route: str) -> Verdict:
        status, reply = await self._send(route, "a", [1])
        if status in (404, 405, 501):
            return "absent"
        knows_field = status != 200 and b"cache_salt" in reply
        if route in GENERATION_PROBES and (seen := await self._watch_cache(route)):
            return seen
        if status == 200:
            return "ignores_salt"
        if knows_field or (await self._send(route, "a", "canary"))[0] == 200:
            return "isolated"
        raise _Undecided(f"it answers the canary with {status}, whatever the salt")

    async def _watch_cache(self, route: str) -> Verdict | None:
        """None if the replies show nothing: they lack the count, or caching is off."""
        block = max((e.block_tokens or 16 for e in self._server.page.engines.values()), default=16)
        text = " ".join(secrets.choice(_WORDS) for _ in range((_BLOCKS + 1) * block))
        own, other = secrets.token_hex(16), secrets.token_hex(16)
        cached = []
        for salt in (own, own, other):
            status, reply = await self._send(route, text, salt)
            usage = read_usage(reply) if status == 200 else None
            if usage is None or usage.cached is None:
                return None
            cached.append(usage.cached)
        _, hit, crossed = cached
        return "leaks" if crossed else "isolated" if hit else None

    async def _send(self, route: str, text: str, salt: Any) -> tuple[int, bytes]:
        server = self._server
        model = server.models.base or None
        body = {"model": model, **PROBES[route](text), "cache_salt": salt}
        rank = server.replicas[0].rank
        headers = {} if rank is None else {"X-data-parallel-rank": str(rank)}
        try:
            async with (
                asyncio.timeout(_TIMEOUT_S),
                self._http.post(
                    server.endpoint.url + route, json=body, headers=headers, allow_redirects=False
                ) as reply,
            ):
                status, content = reply.status, await reply.read()
        except (aiohttp.ClientError, TimeoutError) as error:
            raise _Undecided(f"the canary failed with {type(error).__name__}") from None
        if status in (401, 403):
            raise _Undecided("it refuses the router's key; set WARMROUTE_UPSTREAM_API_KEY")
        if status not in (200, 400, 404, 405, 422, 501):
            raise _Undecided(f"it answers {status}; the canary keeps trying")
        return status, content
