"""Keeps each turn of the event loop short, since every open stream waits for it."""

import asyncio
import gc
import sys
import time
from collections import OrderedDict, deque
from itertools import islice, zip_longest
from typing import Literal, get_args

Lane = Literal["requests", "queue", "probes", "pages", "canary", "chores"]

# The loop runs its ready callbacks twice between two looks at the sockets. Each time is a round.
_ROUND_S = 0.002
_UNPACED_S = 0.006  # of requests' work, after which further requests wait for their turns
_MOST_PER_ROUND = 8
_YOUNG_EVERY_S = 0.05
_FULL_EVERY_S = 600.0


class Pacer:
    """Spreads work that falls due together, such as hundreds of probes, over the loop's rounds.

    All such work shares one budget, since it is their sum that a stream waits for. Lanes take turns,
    and each is first come, first served.
    """

    def __init__(self) -> None:
        self.is_busy = False  # a request should wait for its turn, where it would rather not
        self._lanes: dict[Lane, OrderedDict[asyncio.Event, None]] = {
            lane: OrderedDict() for lane in get_args(Lane)
        }
        self._order = deque(self._lanes.values())
        self._is_planned = False
        # Of this round.
        self._spent_s = self._began_at = 0.0
        self._turns = 0

    def note_request(self, seconds: float) -> None:
        """Work is added up across rounds until it matters, which spares most rounds a callback."""
        self._spent_s += seconds
        if self._spent_s > _UNPACED_S / 4:
            self.is_busy |= self._spent_s > _UNPACED_S
            self._plan_round()

    async def turn(self, lane: Lane) -> None:
        """Returns when the loop has time for what the caller does up to its next wait."""
        waiting, woken = self._lanes[lane], asyncio.Event()
        waiting[woken] = None
        self._plan_round()
        try:
            while True:
                await woken.wait()
                if not self._turns:
                    self._began_at = time.monotonic()
                if not self._turns or time.monotonic() - self._began_at < _ROUND_S:
                    self._turns += 1
                    return
                woken.clear()
        finally:
            del waiting[woken]

    def _plan_round(self) -> None:
        if not self._is_planned:
            self._is_planned = True
            asyncio.get_running_loop().call_soon(self._begin_round)

    def _begin_round(self) -> None:
        """Wakes a few more than the last round had time for."""
        count, self._turns, self._spent_s = min(self._turns + 2, _MOST_PER_ROUND), 0, 0.0
        self._is_planned, self.is_busy = False, bool(self._lanes["requests"])
        if any(self._order):
            self._order.rotate()
            while not self._order[0]:
                self._order.rotate()
            in_turn = (woken for row in zip_longest(*self._order) for woken in row if woken)
            for woken in islice(in_turn, count):
                woken.set()
            self._plan_round()


async def collect_garbage(pacer: Pacer) -> None:
    """Runs the collector in small steps. A full collection stalls a large router for tenths of a
    second, so one runs only when memory has doubled since the last, and at most every ten minutes."""
    gc.freeze()
    gc.set_threshold(3000, 1, 1 << 30)
    blocks, full_at = sys.getallocatedblocks(), time.monotonic()
    while True:
        await asyncio.sleep(_YOUNG_EVERY_S)
        await pacer.turn("chores")
        gc.collect(1)
        if time.monotonic() > full_at + _FULL_EVERY_S:
            full_at = time.monotonic()
            if sys.getallocatedblocks() > 2 * blocks:
                gc.collect()
                blocks = sys.getallocatedblocks()
