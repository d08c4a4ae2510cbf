"""Keeps connections to replicas alive between requests."""

import asyncio
import logging
import math
import resource
import time
from collections import deque

from router.api.errors import ApiError
from router.fleet.health.shortage import OUT_OF_FILES, shortage_in
from router.fleet.server import Server
from router.proxy.wire.upstream import Connection
from router.tls import UpstreamTls

log = logging.getLogger(__name__)

IDLE_S = 3.0  # vLLM closes idle connections at 5 s

_WAITS_FOR_A_FILE_S = 1.0
_OWN_FILES = 32  # for logs, probes, Redis and helper processes


class Connections:
    def __init__(self, connect_timeout_s: float, tls: UpstreamTls) -> None:
        self._connect_timeout_s, self._tls = connect_timeout_s, tls
        self._idle: dict[Server, deque[tuple[Connection, float]]] = {}
        self._warned_at = -math.inf

    def check_files(self, in_use: int) -> None:
        """Each request takes two sockets. Some files are kept back, since without one a new client
        cannot even be told why it is refused."""
        if 4 * in_use > _OWN_FILES:
            limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
            if 0 < limit < 2 * in_use + _OWN_FILES + limit // 10:
                raise self._exhausted(OUT_OF_FILES)

    def reuse(self, server: Server) -> Connection | None:
        idle = self._idle.get(server)
        while idle:
            connection = idle.pop()[0]
            if not connection.transport.is_closing():
                return connection
        return None

    async def open(self, server: Server) -> Connection:
        """Raises `ApiError` if it is the router that lacks something, and else `OSError`."""
        # In a burst, those that are refused free their clients' sockets a moment later.
        give_up_at = time.monotonic() + _WAITS_FOR_A_FILE_S
        while True:
            try:
                return await self._connect(server)
            except OSError as error:
                if not (lacking := shortage_in(error)):
                    raise
            self.close_idle(math.inf)
            if time.monotonic() > give_up_at:
                raise self._exhausted(lacking)
            await asyncio.sleep(0.02)

    def _exhausted(self, lacking: str) -> ApiError:
        if time.monotonic() > self._warned_at + 60:
            self._warned_at = time.monotonic()
            log.error("requests are refused, as the router is out of %s", lacking)
        return ApiError(503, "router_exhausted", f"The router is out of {lacking}.")

    async def _connect(self, server: Server) -> Connection:
        loop, url, connection = asyncio.get_running_loop(), server.url, Connection()
        assert url.raw_host and url.port
        tls = self._tls.options_for(url)
        async with asyncio.timeout(self._connect_timeout_s):
            await loop.create_connection(lambda: connection, url.raw_host, url.port, **tls)
        return connection

    def give_back(self, server: Server, connection: Connection, now: float) -> None:
        if not connection.is_reusable:
            connection.abort()
        elif server in self._idle:
            self._idle[server].append((connection, now))
        else:
            self._idle[server] = deque([(connection, now)])

    def close_idle(self, now: float) -> None:
        for server, idle in list(self._idle.items()):
            while idle and idle[0][1] < now - IDLE_S:
                idle.popleft()[0].close()
            if not idle:
                del self._idle[server]
