"""Ends attempts that will never finish. One sweep serves them all, in place of a timer each."""

import asyncio
import time

from router.config.settings import Settings
from router.fleet.fleet import Fleet
from router.gateway.exchange import Exchange
from router.gateway.upstream import Connections

_SWEEP_S = 0.25
_GRACE_S = 1.0  # bytes this recent show a server alive, whatever its health check says


class Watchdog:
    def __init__(
        self, settings: Settings, fleet: Fleet, exchanges: set[Exchange], connections: Connections
    ) -> None:
        self._timeouts = settings.timeouts
        self._stalled_after_s = settings.health.stalled_after_s
        self._fleet, self._exchanges, self._connections = fleet, exchanges, connections

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_SWEEP_S)
            now = time.monotonic()
            quiet = []
            for exchange in self._exchanges:
                if exchange.chunks == exchange.seen_chunks:
                    quiet.append(exchange)
                else:
                    exchange.seen_chunks = exchange.chunks
                    exchange.active_at = exchange.seat.server.progress_at = now
            for exchange in quiet:
                if now - exchange.active_at > _SWEEP_S and not exchange.aborted:
                    self._judge(exchange, now)
            self._connections.close_idle(now)
            self._fleet.readmit()
            self._fleet.reweigh()

    def _judge(self, exchange: Exchange, now: float) -> None:
        server, request = exchange.seat.server, exchange.call.request
        waited = now - exchange.active_at
        if request.protocol.writing_paused:
            # It is the client that has stopped, by not reading.
            if waited > self._timeouts.silence_s and request.transport:
                request.transport.abort()
            return
        answering = exchange.call.record.first_token_s is not None
        if waited > (self._timeouts.silence_s if answering else self._timeouts.first_byte_s):
            exchange.abort("timeout")
            return
        still = min(waited, now - server.progress_at)
        unresponsive = (server.health == "frozen" or server.asleep) and still > _GRACE_S
        if unresponsive or (still > self._stalled_after_s and self._has_stalled(exchange, still)):
            exchange.abort("frozen")

    def _has_stalled(self, exchange: Exchange, still_s: float) -> bool:
        """Healthy by its own account, yet no byte and no counter has moved."""
        server, replica = exchange.seat.server, exchange.lease.replica
        counters_would_move = server.is_scraped and exchange.call.route.read is not None
        if server.health != "up" or not (exchange.call.intake.stream or counters_would_move):
            return False
        if still_s < self._stalled_after_s + replica.prefill / replica.prefill_rate:
            return False
        return server.ejected or self._fleet.eject(server, f"no progress for {still_s:.0f} s")
