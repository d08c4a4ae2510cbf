"""Tells how lately a server has shown that it is running, more finely than the monitor can.

Only servers that a KV transfer is waiting for are asked, and only when nothing else is heard of them.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Literal
from weakref import WeakKeyDictionary

from router.fleet.server import Server

Ping = Callable[[Server], Awaitable[Literal["answered", "refused", "silent"]]]


class Pulse:
    def __init__(self, every_s: float) -> None:
        self._every_s = every_s
        self._answered_at: WeakKeyDictionary[Server, float] = WeakKeyDictionary()
        self._refused_at: WeakKeyDictionary[Server, float] = WeakKeyDictionary()
        self._asked_at: dict[Server, float] = {}  # until it answers
        self._wanted: asyncio.Queue[Server] = asyncio.Queue()

    def heard_at(self, server: Server) -> float:
        return max(server.progress_at, self._answered_at.get(server, 0.0))

    def refused_at(self, server: Server) -> float:
        return self._refused_at.get(server, 0.0)

    def unanswered_s(self, server: Server, now: float) -> float:
        """For how long it has been silent with a question before it."""
        asked_at = self._asked_at.get(server)
        return 0.0 if asked_at is None else now - max(asked_at, server.progress_at)

    def ask_if_quiet(self, server: Server, now: float) -> None:
        if server not in self._asked_at and now - self.heard_at(server) >= self._every_s:
            self._asked_at[server] = now
            self._wanted.put_nowait(server)

    async def run(self, ping: Ping) -> None:
        async with asyncio.TaskGroup() as tasks:
            while True:
                tasks.create_task(self._ask(await self._wanted.get(), ping))

    async def _ask(self, server: Server, ping: Ping) -> None:
        """A refusal is an answer too: a dead server fails a transfer at once, and only a frozen one
        can spoil it. One that stays silent until the ping gives up is left to the monitor."""
        result = await ping(server)
        del self._asked_at[server]
        if result != "silent":
            self._answered_at[server] = time.monotonic()
        if result == "refused":
            self._refused_at[server] = time.monotonic()
