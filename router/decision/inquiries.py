"""Rations the requests that go to replicas under a name that none of them lists.

vLLM can load an adapter on its first use, so such a name may well be served, and only a replica can
say. But most are mistakes, which must neither flood the fleet nor leave anything behind here.
"""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Callable, Sized

from router.prompt.chain import digest

_AT_ONCE = 8
_PROMPT_REFUSAL_S = 0.075  # a replica that takes longer than this is serving the request
_REMEMBERED_FOR_S, _REMEMBERED_NAMES = 2.0, 1024
_MISSES_PER_S, _MISSES_IN_A_BURST = 2, 16  # for each tenant

Answered = Callable[[bool], None]


class Inquiries:
    def __init__(self) -> None:
        self._turns = asyncio.Semaphore(_AT_ONCE)
        # By digest of the name: whether it was served, and when that was found.
        self._answers: OrderedDict[int, tuple[bool, float]] = OrderedDict()
        self._paid_until: dict[str, float] = {}  # by tenant; each miss moves it on

    async def begin(self, tenant: str, name: str, tried: Sized) -> Answered | None:
        """None if the fleet must not be asked. Otherwise, tell the result whether a replica knew.
        `tried` grows with each replica that the request is sent to."""
        key, loop = digest(name), asyncio.get_running_loop()
        turn: asyncio.Future[None] = loop.create_future()

        def answered(is_served: bool) -> None:
            if not is_served:
                paid_until = max(time.monotonic(), self._paid_until.get(tenant, 0))
                self._paid_until[tenant] = paid_until + 1 / _MISSES_PER_S
            self._remember(key, is_served)
            turn.cancel()

        def not_refused(tried_before: int) -> None:
            if len(tried) > tried_before:
                loop.call_later(_PROMPT_REFUSAL_S, not_refused, len(tried))
            elif turn.cancel():
                self._remember(key, is_served=True)

        if (may_ask := self._foregone(tenant, key)) is None:
            await self._turns.acquire()
            turn.add_done_callback(lambda _: self._turns.release())
            if (may_ask := self._foregone(tenant, key)) is None:
                loop.call_later(_PROMPT_REFUSAL_S, not_refused, 1)
                return answered
            turn.cancel()
        return answered if may_ask else None

    def _foregone(self, tenant: str, key: int) -> bool | None:
        """Whether the request may go, if that is settled without its waiting for a turn."""
        now = time.monotonic()
        is_served, found_at = self._answers.get(key, (False, -_REMEMBERED_FOR_S))
        if now < found_at + _REMEMBERED_FOR_S:
            return is_served
        has_credit = self._paid_until.get(tenant, 0) - now < _MISSES_IN_A_BURST / _MISSES_PER_S
        return None if has_credit else False

    def _remember(self, key: int, is_served: bool) -> None:
        self._answers.pop(key, None)
        self._answers[key] = is_served, time.monotonic()
        if len(self._answers) > _REMEMBERED_NAMES:
            self._answers.popitem(last=False)
