"""Rations the requests that go to replicas under a name that none of them lists.

vLLM can load an adapter on its first use, so such a name may well be served, and only a replica can
say. But most are mistakes, which must neither flood the fleet nor leave anything behind here.
"""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Callable

from router.prompt.chain import digest

_AT_ONCE = 8
_PROMPT_REFUSAL_S = 0.25  # a replica that takes longer than this is serving the request
_REMEMBERED_FOR_S, _REMEMBERED_NAMES = 2.0, 1024
_MISSES_PER_S, _MISSES_IN_A_BURST = 2, 16  # for each tenant


class Inquiries:
    def __init__(self) -> None:
        self._turns = asyncio.Semaphore(_AT_ONCE)
        self._missed_at: OrderedDict[int, float] = OrderedDict()  # by digest of the name
        self._paid_until: dict[str, float] = {}  # by tenant; each miss moves it on

    async def begin(self, tenant: str, name: str) -> Callable[[], None] | None:
        """None if the fleet must not be asked. Otherwise, call the result if no replica knew."""
        key = digest(name)
        if not self._may_ask(tenant, key):
            return None
        await self._turns.acquire()
        if not self._may_ask(tenant, key):
            self._turns.release()
            return None
        loop = asyncio.get_running_loop()
        turn: asyncio.Future[None] = loop.create_future()
        turn.add_done_callback(lambda _: self._turns.release())
        loop.call_later(_PROMPT_REFUSAL_S, turn.cancel)

        def missed() -> None:
            now = time.monotonic()
            self._paid_until[tenant] = max(now, self._paid_until.get(tenant, 0)) + 1 / _MISSES_PER_S
            self._missed_at.pop(key, None)
            self._missed_at[key] = now
            if len(self._missed_at) > _REMEMBERED_NAMES:
                self._missed_at.popitem(last=False)
            turn.cancel()

        return missed

    def _may_ask(self, tenant: str, key: int) -> bool:
        now = time.monotonic()
        if key in self._missed_at and now < self._missed_at[key] + _REMEMBERED_FOR_S:
            return False
        return self._paid_until.get(tenant, 0) - now < _MISSES_IN_A_BURST / _MISSES_PER_S
