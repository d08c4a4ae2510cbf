"""Proves that a server can be a source of KV, before any request's comes from it.

A prompt is planted on the source under one salt, and a receiver is sent for it. Under that salt it
must hit, and under any other it must not. Prefillers and decoders must also render chats alike.
"""

import asyncio
import json
import math
import random
import re
import secrets
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, Literal
from weakref import WeakKeyDictionary

import aiohttp
from xxhash import xxh3_64_intdigest

from router.config.settings import Settings
from router.fleet.checks import prompt_check
from router.fleet.checks.salt_check import STORE_WRITE_S, Planted, SaltCheck, Undecided
from router.fleet.fleet import Fleet
from router.fleet.handover import NO_HANDOVER, PREFILL_PARAMS, handover_in
from router.fleet.server import Server
from router.fleet.sources import Kind

_ROUTE = "/v1/completions"
_TOKENS = re.compile(rb'"tokens": ?\[([\d, ]*)\]')
_LOOK_S = 0.1
_PING_S = 10.0
_FIRST_RETRY_S = 1.0
_RECHECK_S = 60.0  # also for renderings, which change with the date in some templates
_LEAKS = "a prompt that came from it was a cache hit under another salt"
_RENDERS_OTHERWISE = "no decoder renders chats as it does; give both the same template and kwargs"
_UNREADABLE = (
    "a replica that was sent to it for a prompt got none; check VLLM_P2P_SIDE_CHANNEL_HOST, "
    "kv_transfer.pull_port and its pull_address"
)

Fetch = Callable[[Planted, str], Awaitable[int | None]]  # gives the cached tokens under a salt


class TransferCanary:
    def __init__(self, fleet: Fleet, settings: Settings, has_tenants: Callable[[], bool]) -> None:
        self._fleet, self._sources, self._has_tenants = fleet, fleet.sources, has_tenants
        self._pulls = settings.kv_transfer.pulls
        self._is_trusted = _ROUTE in settings.canary.trust_routes
        self._checking: set[Server] = set()
        self._begun: WeakKeyDictionary[Server, int] = WeakKeyDictionary()  # in which life
        self._pending: set[Server] = set()  # their first round is under way

    def awaits(self, server: Server) -> bool:
        """Whether the server has yet to finish its first round."""
        is_due = self._fleet.has_transfers and server.state == "up"
        return is_due and (self._begun.get(server) != server.life or server in self._pending)

    async def run(self, http: aiohttp.ClientSession) -> None:
        await self._fleet.transfers_began.wait()
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._sources.pulse.run(partial(_ping, http)))
            while True:
                for server in self._fleet.servers.values():
                    if server.is_live and server not in self._checking:
                        self._checking.add(server)
                        tasks.create_task(self._follow(server, http))
                await asyncio.sleep(_LOOK_S)

    async def _follow(self, server: Server, http: aiohttp.ClientSession) -> None:
        """Checks one life of the server."""
        life = self._begun[server] = server.life
        self._pending.add(server)
        passed: set[Kind] = set()
        due_at, pause_s, rendered_at = 0.0, _FIRST_RETRY_S, -math.inf
        try:
            while server.life == life and not server.has_left:
                if time.monotonic() > rendered_at + _RECHECK_S and await self._render(server, http):
                    rendered_at = time.monotonic()
                if time.monotonic() >= due_at and (kinds := self._kinds(server) - passed):
                    if not (receivers := self._receivers(server)):
                        if not self._may_get_receiver(server):
                            self._pending.discard(server)
                        await asyncio.sleep(_LOOK_S if server in self._pending else _FIRST_RETRY_S)
                        continue
                    for kind in kinds:
                        if await self._judge(kind, server, life, receivers, http):
                            passed.add(kind)
                    due_at, pause_s = time.monotonic() + pause_s, min(2 * pause_s, _RECHECK_S)
                self._pending.discard(server)
                await asyncio.sleep(_FIRST_RETRY_S)
        finally:
            self._pending.discard(server)
            self._checking.discard(server)

    def _kinds(self, server: Server) -> set[Kind]:
        if server.endpoint.role == "prefill":
            return {"split"}
        return {"pull"} if self._pulls else set()

    def _receivers(self, source: Server) -> list[Server]:
        return [
            server
            for server in self._fleet.serving(source.models.base)
            if server.state == "up"
            and server.endpoint.role != "prefill"
            and (server is not source or len(server.replicas) > 1)
            and (source.endpoint.role != "prefill" or self._sources.has_rendering(server))
        ]

    def _may_get_receiver(self, source: Server) -> bool:
        return any(
            server.health == "unknown"
            or (server.endpoint.role != "prefill" and self.awaits(server))
            for server in self._fleet.servers.values()
            if server is not source
        )

    async def _render(self, server: Server, http: aiohttp.ClientSession) -> bool:
        """False if it has to be asked again. Servers that refuse a chat alike count as alike."""
        if not self._fleet.has_prefillers:
            return False
        life, check, digests = server.life, SaltCheck(server, http), []
        try:
            for chat in prompt_check.PROBES:
                status, reply = await check.post("/tokenize", chat)
                if status == 429 or (status >= 500 and status != 501):
                    return False
                found = _TOKENS.search(reply) if status == 200 else None
                digests.append(xxh3_64_intdigest(found[1].replace(b" ", b"")) if found else None)
        except Undecided:
            return False
        self._sources.note_rendering(server, life, tuple(digests))
        return True

    async def _judge(
        self,
        kind: Kind,
        source: Server,
        life: int,
        receivers: list[Server],
        http: aiohttp.ClientSession,
    ) -> bool:
        """Says whether the source has passed for the rest of its life."""
        if kind == "split":
            receivers = [r for r in receivers if self._sources.render_alike(source, r)]
        try:
            if not receivers:
                cause = _RENDERS_OTHERWISE
            elif kind == "split" and not self._has_tenants():
                cause = ""
            else:
                cause = await self._probe(kind, source, random.choice(receivers), http)
        except Undecided as error:
            cause = f"it could not be checked, as {error}"
        self._sources.note_finding(source, life, kind, cause)
        return not cause

    async def _probe(
        self, kind: Kind, source: Server, receiver: Server, http: aiohttp.ClientSession
    ) -> str:
        # On a server with several ranks, the first is the source and the last the receiver.
        sending, receiving = SaltCheck(source, http), SaltCheck(receiver, http, last_rank=True)
        salt = secrets.token_hex(16)
        if not (planted := await sending.plant(_ROUTE, salt)):
            raise Undecided(f"it takes no prompt on {_ROUTE}")
        fetch: Fetch = partial(self._split, sending, receiving)
        if kind == "pull":
            fetch = partial(self._pull, source, receiving)
            await asyncio.sleep(STORE_WRITE_S / 4)
            # An engine describes its tiers only after its first step.
            source.ask_for_metrics()
        if await fetch(planted, salt) == 0 and kind == "pull":
            return _UNREADABLE
        if self._has_tenants() and not self._is_trusted:
            # The second guess would find what the transfer has left on the receiver.
            guesses = fetch, partial(_cached, receiving)
            for guess in guesses:
                if await guess(planted, secrets.token_hex(16)):
                    return _LEAKS
        return ""

    async def _pull(
        self, source: Server, receiving: SaltCheck, planted: Planted, salt: str
    ) -> int | None:
        params = self._sources.pull_params(source, source.replicas[0])
        return await _cached(receiving, planted, salt, kv_transfer_params=params)

    async def _split(
        self, sending: SaltCheck, receiving: SaltCheck, planted: Planted, salt: str
    ) -> int | None:
        asked = json.loads(PREFILL_PARAMS)
        _, reply = await sending.send(_ROUTE, planted.text, salt, kv_transfer_params=asked)
        if not (params := handover_in(reply)):
            raise Undecided(NO_HANDOVER)
        # The salt is never used again, so blocks that are read too late can reach nobody.
        return await _cached(receiving, planted, salt, kv_transfer_params=json.loads(params))


async def _cached(check: SaltCheck, planted: Planted, salt: str, **fields: Any) -> int | None:
    usage = await check.usage(planted, salt, **fields)
    return usage.cached if usage else None


async def _ping(
    http: aiohttp.ClientSession, server: Server
) -> Literal["answered", "refused", "silent"]:
    url = f"{server.endpoint.url}/health"
    try:
        async with asyncio.timeout(_PING_S), http.get(url, allow_redirects=False) as reply:
            await reply.read()
    except aiohttp.ClientConnectorError as error:
        return "refused" if isinstance(error.os_error, ConnectionRefusedError) else "silent"
    except (aiohttp.ClientError, TimeoutError):
        return "silent"
    return "answered"
