"""Ends attempts that will never finish. One sweep serves them all, in place of a timer each."""

import asyncio
import time

from router.config.settings import Settings
from router.fleet.fleet import Fleet
from router.proxy.attempt import Attempt
from router.proxy.connections import Connections
from router.proxy.wire.downstream import is_backed_up

_SWEEP_S = 0.25
_GRACE_S = 1.0  # bytes this recent show a server alive, whatever its health check says


class Watchdog:
    def __init__(
        self, settings: Settings, fleet: Fleet, attempts: set[Attempt], connections: Connections
    ) -> None:
        self._timeouts = settings.timeouts
        self._stalled_after_s = settings.health.stalled_after_s
        self._fleet, self._attempts, self._connections = fleet, attempts, connections

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_SWEEP_S)
            now = time.monotonic()
            quiet = []
            for attempt in self._attempts:
                if attempt.has_moved(now):
                    attempt.server.note_progress(now)
                else:
                    quiet.append(attempt)
            for attempt in quiet:
                if now - attempt.active_at > _SWEEP_S and not attempt.aborted:
                    self._judge(attempt, now)
            self._connections.close_idle(now)

    def _judge(self, attempt: Attempt, now: float) -> None:
        server, http, timeouts = attempt.server, attempt.http, self._timeouts
        waited = now - attempt.active_at
        if is_backed_up(http):
            # It is the client that has stopped, by not reading.
            if waited > timeouts.silence_s and http.transport:
                http.transport.abort()
            return
        if waited > (timeouts.silence_s if attempt.is_answering else timeouts.first_byte_s):
            attempt.abort("timeout")
            return
        still = min(waited, now - server.progress_at)
        unresponsive = (server.health == "frozen" or server.asleep) and still > _GRACE_S
        if unresponsive or (still > self._stalled_after_s and self._has_stalled(attempt, still)):
            attempt.abort("frozen")

    def _has_stalled(self, attempt: Attempt, still_s: float) -> bool:
        """Healthy by its own account, yet no byte and no counter has moved."""
        server, decision = attempt.server, attempt.decision
        replica = decision.lease.replica
        counters_would_move = server.is_scraped and decision.request.route.read is not None
        if server.health != "up" or not (decision.parsed.stream or counters_would_move):
            return False
        if still_s < self._stalled_after_s + replica.prefill / replica.prefill_rate:
            return False
        return server.ejected or self._fleet.eject(server, f"no progress for {still_s:.0f} s")
