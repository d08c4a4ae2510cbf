"""Follows a response that runs in the background until it ends, so that it is billed once.

Its client may fetch it many times, through any router, or never. So the router that sent it asks
the replica itself. Until then the request keeps its place in its tenant's limits.
"""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Mapping
from urllib.parse import quote

import msgspec

from router.api.usage import read_usage
from router.decision.decision import Decision
from router.fleet.server import Server
from router.telemetry.reporter import Reporter

FIRST_GAP_S, LONGEST_GAP_S = 0.1, 5.0

# Takes a path and headers. Gives the status and the body, or 0 if there is no answer.
Fetch = Callable[[Server, str, Mapping[str, str]], Awaitable[tuple[int, bytes]]]


class _Stored(msgspec.Struct):
    status: str = ""


class Background:
    def __init__(self, fetch: Fetch, reporter: Reporter, patience_s: float) -> None:
        self._fetch, self._reporter, self._patience_s = fetch, reporter, patience_s
        self._following: set[asyncio.Task[None]] = set()

    def follow(self, decision: Decision) -> None:
        def ended(task: asyncio.Task[None]) -> None:
            self._following.discard(task)
            decision.close_account()
            self._reporter.billed(decision.request.record)

        task = asyncio.create_task(self._await_usage(decision))
        self._following.add(task)
        task.add_done_callback(ended)

    async def close(self) -> None:
        """Those still running are billed by estimate."""
        for task in self._following:
            task.cancel()
        await asyncio.gather(*self._following, return_exceptions=True)

    async def _await_usage(self, decision: Decision) -> None:
        server, gap_s = decision.server, FIRST_GAP_S
        path = f"/v1/responses/{quote(decision.response_id, safe='')}"
        # With no tenants, the replica's key is the caller's to send.
        key = None if decision.caller.space else decision.request.headers.get("Authorization")
        with contextlib.suppress(TimeoutError, msgspec.DecodeError):
            async with asyncio.timeout(self._patience_s):
                while True:
                    await asyncio.sleep(gap_s)
                    gap_s = min(1.5 * gap_s, LONGEST_GAP_S)
                    status, body = await self._fetch(
                        server, path, {"Authorization": key} if key else {}
                    )
                    if status == 200 and _has_ended(body):
                        decision.saw_usage(read_usage(body))
                        return
                    if 400 <= status < 500 or (not status and server.has_left):
                        return


def _has_ended(body: bytes) -> bool:
    return msgspec.json.decode(body, type=_Stored).status not in ("queued", "in_progress")
