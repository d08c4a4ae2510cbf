"""Runs the hold for live requests: reads what a client says of itself, and makes turns wait."""

import asyncio
import contextlib
import math
import secrets
import time
from collections.abc import Mapping

from router.config.settings import Settings
from router.decision.decision import Decision
from router.fleet.fleet import Fleet
from router.prompt.chain import digest
from router.routing.bookings import Bookings
from router.routing.hold import TICK_S, Hold, Turn
from router.routing.patience import Patience
from router.routing.placement import Placer

SESSION_HEADER = "X-Session-ID"
# The Python SDKs send the first, and the TypeScript ones the second.
TIMEOUT_HEADERS = ("x-stainless-read-timeout", "x-stainless-timeout")
KEEP_ALIVE_S = 15.0


class Holding:
    def __init__(self, hold: Hold, patience: Patience, placer: Placer) -> None:
        self.hold = hold
        self._patience, self._placer = patience, placer
        self._is_draining = False

    def follow(self, decision: Decision) -> Turn | None:
        """If the turn `is_held`, the request must `wait` before it is placed."""
        if not self.hold.follows(decision.job):
            return None
        request, parsed = decision.request, decision.parsed
        streams = parsed.stream and request.keep_alive is not None
        longest_s = self._patience.longest_hold_s(
            client_timeout_s(request.headers), streams=streams
        )
        header = request.headers.get(SESSION_HEADER)
        hint = digest(header) if header else parsed.cache_key
        # The salt ties a hint to its caller, and keeps it from being guessed from what peers get.
        session = hint and digest(decision.caller.tenant, parsed.salt.decode(), str(hint))
        turn = self.hold.follow(
            decision.job, time.monotonic(), 0 if self._is_draining else longest_s, session
        )
        decision.followed = self.hold, turn
        return turn

    async def wait(self, decision: Decision, turn: Turn) -> float:
        """Gives the seconds waited. If it is cancelled, settling the decision takes the turn out of line."""
        request, began, resumed = decision.request, time.monotonic(), asyncio.Event()
        turn.resume = resumed.set
        try:
            while turn.is_held:
                try:
                    await asyncio.wait_for(resumed.wait(), KEEP_ALIVE_S)
                except TimeoutError:
                    if decision.parsed.stream and request.keep_alive:
                        await request.keep_alive()
        finally:
            request.record.hold_s = held_s = time.monotonic() - began
        return held_s

    async def run(self) -> None:
        while True:
            await asyncio.sleep(TICK_S)
            self.hold.release(time.monotonic())
            if len(self.hold.bookings.rooms) > len(self._placer.replicas):
                self.hold.bookings.drop_rooms_except(set(self._placer.replicas.values()))

    def drain(self) -> None:
        """A held turn must be answered before the router exits, so it goes on now."""
        self._is_draining = True
        self.hold.release_all()

    def running(self) -> int:
        """Conversations that have a place, on any router."""
        rooms = self.hold.bookings.rooms.values()
        return sum(c.placed_at is not None for room in rooms for c in room.booked)

    def held(self) -> int:
        """Turns held in this router."""
        return sum(turn is not None for turn in self.hold.held.values())

    def pressure(self) -> float:
        """The tokens that running and held conversations need, over the size of the caches."""
        needed = sum(room.tokens for room in self.hold.bookings.rooms.values())
        needed += sum(c.own_tokens for c in self.hold.held)
        capacity = sum(replica.capacity_tokens for replica in self._placer.replicas.values())
        return needed / capacity if capacity else 0


def holding_for(settings: Settings, fleet: Fleet) -> Holding | None:
    """None where nothing may wait, or where the policy does not follow the caches."""
    queue = settings.queue
    if settings.policy != "warm" or queue.max_hold_s == 0 or not queue.max_requests:
        return None
    bookings = Bookings(secrets.token_hex(8), fleet.placer.occupancy.stride)
    hold = Hold(bookings, fleet.candidates, queue.max_requests)
    return Holding(hold, queue.patience(), fleet.placer)


def client_timeout_s(headers: Mapping[str, str]) -> float | None:
    """The shortest limit that the client states. The SDKs also send words such as NOT_GIVEN."""
    shortest = math.inf
    for text in filter(None, map(headers.get, TIMEOUT_HEADERS)):
        with contextlib.suppress(ValueError):
            if 0 < float(text) < shortest:
                shortest = float(text)
    return shortest if shortest < math.inf else None
