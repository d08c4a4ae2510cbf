"""Ends attempts that will never finish. One sweep serves them all, in place of a timer each.

Apart from the operator's timeouts, it ends an attempt only on evidence that the attempt is not
progressing, and only if something is gained: the request can move, or its client can retry on a
replica that works.
"""

import asyncio
import time
from collections.abc import AsyncIterator

from router.config.settings import Settings
from router.decision.retries import Retries
from router.fleet.fleet import Fleet
from router.fleet.server import Server
from router.proxy.attempt import Attempt
from router.proxy.connections import Connections
from router.proxy.wire.downstream import is_backed_up

_SWEEP_S = 0.25
_GRACE_S = 1.0  # bytes this recent show a server alive, whatever its probes say
# vLLM stops listening once its engine has gone, and may then leave its streams open for ever.
_STOPPED_AFTER_S = 3.0
_ATTEMPTS_PER_TURN = 500


class Watchdog:
    def __init__(
        self,
        settings: Settings,
        fleet: Fleet,
        retries: Retries,
        attempts: set[Attempt],
        connections: Connections,
    ) -> None:
        self._timeouts = settings.timeouts
        self._stalled_after_s = settings.health.stalled_after_s
        self._fleet, self._retries = fleet, retries
        self._attempts, self._connections = attempts, connections
        self._working: dict[str, set[Server]] = {}  # by model, for one sweep

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_SWEEP_S)
            quiet: list[Attempt] = []
            # All progress is noted first, since one attempt's speaks for the others on its server.
            async for attempts, now in self._in_turns(list(self._attempts)):
                for attempt in attempts:
                    if attempt.has_moved(now):
                        attempt.server.note_progress(now)
                    elif now - attempt.active_at > _SWEEP_S:
                        quiet.append(attempt)
            async for attempts, now in self._in_turns(quiet):
                for attempt in attempts:
                    is_open = attempt in self._attempts and not attempt.aborted
                    if is_open and not attempt.has_moved(now):
                        self._judge(attempt, now)
                        if attempt.aborted:
                            await asyncio.sleep(0)
            self._working.clear()
            self._connections.close_idle(time.monotonic())

    async def _in_turns(
        self, attempts: list[Attempt]
    ) -> AsyncIterator[tuple[list[Attempt], float]]:
        for start in range(0, len(attempts), _ATTEMPTS_PER_TURN):
            await self._fleet.pacer.turn("chores")
            yield attempts[start : start + _ATTEMPTS_PER_TURN], time.monotonic()

    def _judge(self, attempt: Attempt, now: float) -> None:
        http, timeouts = attempt.reply.http, self._timeouts
        waited = now - attempt.active_at
        if is_backed_up(http):
            # It is the client that has stopped, by not reading.
            if waited > timeouts.silence_s and http.transport:
                http.transport.abort()
        elif (server := attempt.server).is_paused and (
            server.is_awaited or not self._has_better_than(server, now)
        ):
            attempt.active_at = now  # the whole fleet has paused, which counts toward no timeout
        elif (
            server.refuses_connections
            and attempt.is_answering
            and (min(waited, now - server.progress_at) > _STOPPED_AFTER_S)
        ):
            attempt.abort("stopped")
        elif waited > (timeouts.silence_s if attempt.is_answering else timeouts.first_byte_s):
            attempt.abort("timeout")
        elif self._is_stuck(attempt, min(waited, now - attempt.server.progress_at), now) and (
            attempt.is_relayed or attempt.has_fallback or self._retries.can_move(attempt.decision)
        ):
            attempt.abort("frozen")

    def _is_stuck(self, attempt: Attempt, still_s: float, now: float) -> bool:
        server, decision = attempt.server, attempt.decision
        if server.is_paused:
            # One that came after the engine's last step has not begun, and loses nothing by moving.
            is_untouched = attempt.active_at > server.progress_at and not attempt.is_answering
            needed_s = _GRACE_S if is_untouched else self._stalled_after_s
        elif server.health == "frozen":
            # A stream with no token has shown that it loses little. Any other may be under way.
            is_untouched = decision.parsed.stream and not attempt.is_relayed
            needed_s = _GRACE_S if is_untouched else self._stalled_after_s
        elif server.is_scraped and decision.request.route.read:
            # Its counters can be read, and would move if its engine did anything at all.
            replica = attempt.lease.replica
            needed_s = self._stalled_after_s + replica.prefill / replica.prefill_rate
        elif server.health == "down":
            needed_s = self._stalled_after_s if attempt.is_answering else float("inf")
        else:
            return False
        if still_s <= needed_s or not self._has_better_than(server, now):
            return False
        if server.state == "up":
            return self._fleet.eject(server, f"no progress for {still_s:.0f} s")
        return True

    def _has_better_than(self, server: Server, now: float) -> bool:
        """If the whole fleet has paused, as for new weights, waiting is all that can be done."""
        model = server.models.base
        if model not in self._working:
            self._working[model] = {
                other
                for other in self._fleet.serving(model)
                if other.state == "up"
                and (
                    now - other.progress_at < self._stalled_after_s
                    or not any(replica.requests for replica in other.replicas)
                )
            }
        return len(self._working[model]) > (server in self._working[model])
