"""Keeps each turn of the event loop short, since every open stream waits for it."""

import asyncio
import gc
import sys
import time

_BUSY_S = 0.006  # of paced work in one turn
_YOUNG_EVERY_S = 0.05
_FULL_EVERY_S = 600.0


class Pacer:
    """Spreads work that falls due together, such as hundreds of probes, over the loop's turns."""

    def __init__(self, per_turn: int = 1) -> None:
        self._places = asyncio.Semaphore(per_turn)
        self._spent_s = 0.0
        self._waiting = 0
        self.is_busy = False  # work should wait for `turn`, where it would rather not

    def note_work(self, seconds: float) -> None:
        """Work is added up across turns until it matters, which spares most turns a callback."""
        before, self._spent_s = self._spent_s, self._spent_s + seconds
        if self._spent_s > _BUSY_S / 2:
            if before <= _BUSY_S / 2:
                asyncio.get_running_loop().call_soon(self._begin_turn)
            self._judge()

    async def turn(self) -> None:
        """Returns to `per_turn` callers in each turn of the loop, first come first served."""
        self._waiting += 1
        try:
            async with self._places:
                await asyncio.sleep(0)
        finally:
            self._waiting -= 1
            self._judge()

    def _begin_turn(self) -> None:
        self._spent_s = 0.0
        self._judge()

    def _judge(self) -> None:
        self.is_busy = self._spent_s > _BUSY_S or self._waiting > 0


async def collect_garbage() -> None:
    """Runs the collector in small steps. A full collection stalls a large router for tenths of a
    second, so one runs only when memory has doubled since the last, and at most every ten minutes."""
    gc.freeze()
    gc.set_threshold(3000, 1, 1 << 30)
    blocks, full_at = sys.getallocatedblocks(), time.monotonic()
    while True:
        await asyncio.sleep(_YOUNG_EVERY_S)
        gc.collect(1)
        if time.monotonic() > full_at + _FULL_EVERY_S:
            full_at = time.monotonic()
            if sys.getallocatedblocks() > 2 * blocks:
                gc.collect()
                blocks = sys.getallocatedblocks()
