"""Keeps connections to replicas alive between requests."""

import asyncio
import ssl
from collections import deque
from functools import cached_property

from router.fleet.server import Server
from router.proxy.wire.upstream import Connection

IDLE_S = 3.0  # vLLM closes idle connections at 5 s


class Connections:
    def __init__(self, connect_timeout_s: float) -> None:
        self._connect_timeout_s = connect_timeout_s
        self._idle: dict[Server, deque[tuple[Connection, float]]] = {}

    def reuse(self, server: Server) -> Connection | None:
        idle = self._idle.get(server)
        while idle:
            connection = idle.pop()[0]
            if connection.is_reusable:
                return connection
            connection.close()
        return None

    async def open(self, server: Server) -> Connection:
        loop, url, connection = asyncio.get_running_loop(), server.url, Connection()
        assert url.raw_host and url.port
        tls = self._tls if url.scheme == "https" else None
        async with asyncio.timeout(self._connect_timeout_s):
            await loop.create_connection(lambda: connection, url.raw_host, url.port, ssl=tls)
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

    @cached_property
    def _tls(self) -> ssl.SSLContext:
        return ssl.create_default_context()
