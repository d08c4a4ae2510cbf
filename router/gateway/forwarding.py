"""Tries replicas in the policy's order until one answers. Retries stop at the first byte sent."""

import time

from aiohttp import web

from router.config.settings import RetrySettings
from router.fleet.fleet import Fleet
from router.fleet.server import Server
from router.gateway.call import Call
from router.gateway.errors import ApiError
from router.gateway.exchange import Cause, Exchange
from router.gateway.relay import Relay
from router.gateway.upstream import Connections
from router.routing.dispatch import Dispatcher
from router.routing.outliers import RetryBudget
from router.routing.placement import Lease
from router.telemetry.metrics import Metrics

_RETRIED_STATUSES = (500, 502, 503, 504)
_FAILURES: dict[Cause, tuple[int, str, str]] = {
    "refused": (503, "no_replica", "No replica of the model accepts connections."),
    "reset": (502, "upstream_failed", "The replica closed the connection without an answer."),
    "timeout": (504, "upstream_timeout", "The replica did not begin its answer in time."),
    "frozen": (504, "upstream_timeout", "The replica stopped responding."),
    "shutdown": (503, "shutting_down", "The router is shutting down."),
}


class Forwarder:
    def __init__(
        self,
        fleet: Fleet,
        dispatcher: Dispatcher,
        connections: Connections,
        relay: Relay,
        metrics: Metrics,
        settings: RetrySettings,
    ) -> None:
        self._fleet, self._dispatcher, self._connections = fleet, dispatcher, connections
        self._relay, self._metrics = relay, metrics
        self._attempts = settings.attempts
        self._budget = RetryBudget(settings.budget_ratio, settings.budget_reserve)
        self.exchanges: set[Exchange] = set()

    async def forward(self, call: Call, lease: Lease) -> web.StreamResponse:
        self._budget.earn(len(self.exchanges))
        tried: list[Server] = []
        suspects: list[tuple[Server, str]] = []
        while True:
            exchange = self._begin(call, lease)
            server = exchange.seat.server
            tried.append(server)
            arrived = True
            try:
                cause = await exchange.start()
                status = 0 if cause else exchange.status
                arrived = 0 < status < 400
                if cause == "refused":
                    self._fleet.mark_down(server, "it refused a connection")
                elif cause or status in _RETRIED_STATUSES:
                    suspects.append((server, cause or f"status {status}"))
                elif arrived:
                    # Another replica has served it, so the request was not to blame.
                    self._blame(suspects)
                if not arrived:
                    lease.close(arrived=False)
                    if retry := self._retry(call, cause, status, tried, suspects):
                        lease = retry
                        continue
                if cause:
                    raise ApiError(*_FAILURES[cause])
                return await self._answer(exchange)
            finally:
                self.exchanges.discard(exchange)
                now = time.monotonic()
                if exchange.chunks and not exchange.aborted and arrived:
                    server.progress_at = now
                exchange.close(now)
                exchange.lease.close(arrived=arrived, output_tokens=call.record.output)

    def _begin(self, call: Call, lease: Lease) -> Exchange:
        record = call.record
        record.replica, record.reason = lease.replica.name, lease.reason
        record.predicted = lease.cached
        record.attempts += 1
        exchange = Exchange(call, lease, self._fleet.seats[lease.replica], self._connections)
        self.exchanges.add(exchange)
        return exchange

    async def _answer(self, exchange: Exchange) -> web.StreamResponse:
        exchange.call.upload.release()
        server, response = exchange.seat.server, None
        succeeded = exchange.status < 400
        if exchange.head.code < 300 and (exchange.is_stream or not exchange.payload.at_eof()):
            response = await self._relay.stream(exchange)
        if exchange.aborted in ("reset", "timeout"):
            self._fleet.failed(server, "it cut streams short")
        elif succeeded and not exchange.aborted:
            server.outlier.succeeded(exchange.active_at)
        return self._relay.whole(exchange) if response is None else response

    def _retry(
        self,
        call: Call,
        cause: Cause | None,
        status: int,
        tried: list[Server],
        suspects: list[tuple[Server, str]],
    ) -> Lease | None:
        # These two made no replica work, so they are outside the budget.
        is_free = cause == "refused" or (status == 404 and call.searching)
        if cause == "shutdown" or not (is_free or cause or status in _RETRIED_STATUSES):
            return None
        seats = self._fleet.seats
        untried = [r for r in call.job.pool.replicas if r in seats and seats[r].server not in tried]
        if not untried or (not is_free and len(suspects) >= self._attempts):
            return None
        if not is_free and not self._budget.spend():
            self._blame(suspects)  # with no retry to compare, the failure has to count
            return None
        if cause or status != 404:
            self._metrics.retries[cause or "status",] += 1
        return self._dispatcher.place(call.job, untried, time.monotonic())

    def _blame(self, suspects: list[tuple[Server, str]]) -> None:
        for server, cause in suspects:
            self._fleet.failed(server, f"requests failed in a row, the last with {cause}")
