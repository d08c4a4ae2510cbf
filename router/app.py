"""The one place where the parts are wired together, started and stopped."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import AsyncIterator, Coroutine, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import aiohttp

from router.admin import fleet_view
from router.admin.app import Admin
from router.admin.gauges import export_front_door, export_gauges, export_savings
from router.admin.status.page import StatusPage
from router.api.surface import Surface
from router.config.base import ConfigError
from router.config.settings import Settings
from router.decision.admission import Admission
from router.decision.background import Background
from router.decision.buffers import BodyBuffers
from router.decision.decider import Decider
from router.decision.holding import holding_for
from router.decision.limits import TenantLimits
from router.decision.offload import Offload
from router.decision.retries import Retries
from router.decision.standby import Standby
from router.decision.transfers import Transfers
from router.edits import Edits
from router.fleet.canary import Canary
from router.fleet.dns import follow_dns
from router.fleet.fleet import Fleet
from router.fleet.kubernetes import discoveries
from router.fleet.monitor import Monitor
from router.fleet.server import Endpoint, Server, endpoint_name
from router.fleet.session import ReplicaSession
from router.fleet.tokenizer_loader import TokenizerLoader
from router.fleet.transfer_canary import TransferCanary
from router.hints.limits import LimitSharing
from router.hints.sharing import Sharing
from router.prompt.encoder import Encoders
from router.proxy.connections import IDLE_S, Connections
from router.proxy.forwarding import Forwarder
from router.proxy.handler import Proxy
from router.proxy.reply import ReplyOptions
from router.proxy.watchdog import Watchdog
from router.proxy.wire.listener import Handler, Listener
from router.readiness import Readiness
from router.routing.dispatch import Dispatcher
from router.routing.placement import Placer
from router.telemetry.metrics import Metrics
from router.telemetry.recorder import TraceRecorder
from router.telemetry.reporter import Reporter
from router.telemetry.usage_log import UsageLog
from router.tenancy.provider import follow_provider
from router.tenancy.reloading import Tenants
from router.tenancy.roster import Source
from router.tls import ServerTls, UpstreamTls

if TYPE_CHECKING:
    from router.picker.server import PickerServer
    from router.telemetry.tracing import Tracing

log = logging.getLogger(__name__)

KUBERNETES_SHUTDOWN_DELAY_S = 5.0  # for every node to stop sending new connections here

_CLOSING_S = 0.5  # for the last errors to reach their clients


class Router:
    def __init__(self, settings: Settings, tenants: Tenants | None, env: Mapping[str, str]) -> None:
        self.settings = settings
        self.tenants = tenants or Tenants(Source(settings, {}, env))
        key = settings.upstream_api_key
        self._key = key.get_secret_value() if key else ""
        in_pod = "KUBERNETES_SERVICE_HOST" in env
        delay = settings.shutdown.delay_s
        self._delay_s = KUBERNETES_SHUTDOWN_DELAY_S * in_pod if delay is None else delay

        self.signing_keys = self.tenants.signing_keys
        self.metrics = Metrics()
        self.usage_log = UsageLog(settings.usage_log) if settings.usage_log else None
        self.reporter = Reporter(self.metrics, self.usage_log)
        self.placer = Placer(settings.policy, settings.routing.tuning())
        self.fleet = Fleet(settings, self.placer, time.monotonic)
        self.dispatcher = Dispatcher(
            self.placer, settings.queue.limits(), self.fleet.candidates, self.fleet.may_return
        )
        encoders = Encoders()
        self.tokenizers = TokenizerLoader(settings, self.fleet, encoders)
        self.holding = holding_for(settings, self.fleet)
        hold = self.holding.hold if self.holding else None
        self.sharing = (
            Sharing(settings, self.fleet, self.dispatcher, self.metrics, hold)
            if settings.redis
            else None
        )
        self.watches = discoveries(settings.kubernetes, env, self.fleet)
        wait_s = settings.queue.wait_for_replica_s
        self.standby = Standby(self.fleet, wait_s, settings) if wait_s else None
        self._upstream_tls = UpstreamTls(settings.upstream_tls)
        self._session = ReplicaSession(self._key, self._upstream_tls, self.fleet.pacer, IDLE_S)
        self.decider = Decider(
            fleet=self.fleet,
            tenants=self.tenants,
            limits=TenantLimits(),
            buffers=BodyBuffers(settings.limits),
            offload=Offload(encoders, settings.routing.window_tokens),
            admission=Admission(self.fleet, self.dispatcher),
            reporter=self.reporter,
            background=Background(self._session.get, self.reporter, settings.timeouts.first_byte_s),
            holding=self.holding,
            standby=self.standby,
        )
        self.surface = Surface(settings, self.why_unready, self._engine_version)
        self.edits = Edits(
            settings, self.tenants, self.fleet, self.decider.buffers, self.surface, _listed_in
        )
        self.limit_sharing = (
            LimitSharing(settings, self.decider.limits.ledger, lambda: self.tenants.have_rates)
            if settings.redis
            else None
        )
        self.retries = Retries(self.fleet, self.decider.admission, self.metrics, settings.retries)
        self.transfers = Transfers(self.fleet, settings, self.metrics)
        self._transfer_canary = TransferCanary(
            self.fleet, settings, lambda: self.tenants.are_configured
        )

        self._is_draining = False
        self._tls = ServerTls(settings.tls) if settings.tls else None
        self.connections = Connections(settings.timeouts.connect_s, self._upstream_tls)
        self.forwarder = Forwarder(
            self.retries, self.transfers, self.connections, self._key.encode()
        )
        self.proxy = Proxy(
            decider=self.decider,
            forwarder=self.forwarder,
            reporter=self.reporter,
            surface=self.surface,
            options=ReplyOptions(settings.decision_headers, lambda: self._is_draining),
            router_key=self._key.encode(),
            upload_timeout_s=settings.timeouts.upload_s,
            tracing=_tracing(settings.otlp_endpoint) if settings.otlp_endpoint else None,
            recorder=TraceRecorder(settings.record_trace, self.fleet.models)
            if settings.record_trace
            else None,
        )
        self.picker = None if settings.picker.port is None else self._picker()
        export_gauges(self.metrics, self.decider, self.watches, self.sharing)
        attempts = self.forwarder.attempts
        self.status = StatusPage(self, lambda: [attempt.reply.record for attempt in attempts])
        export_savings(self.metrics, self.status.engines)
        export_front_door(self.metrics, self.decider, lambda: self.edits.problem)
        self._tasks: set[asyncio.Task[None]] = set()
        self._readiness = Readiness(
            *(settings, self.fleet, self.tenants, self.tokenizers, self._transfer_canary),
            *(self.sharing, self.limit_sharing),
        )
        self.fault: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.port = self.admin_port = 0

    def why_unready(self) -> str:
        return "shutting down" if self._is_draining else self._readiness.why_not()

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        settings = self.settings
        async with contextlib.AsyncExitStack() as stack:
            http = await stack.enter_async_context(self._session.open())
            stack.push_async_callback(self._stop_background_work)
            token = settings.admin_token.get_secret_value() if settings.admin_token else ""
            admin = Admin(
                token, self.why_unready, self._metrics_page, self._fleet_view, self.status
            )
            _, self.admin_port = await self._listen(
                stack, admin, settings.admin_host or settings.host, settings.admin_port
            )
            self._api, self.port = await self._listen(
                stack, self.proxy, settings.host, settings.port, self._tls
            )
            if self.picker:
                await stack.enter_async_context(self.picker.listening())
                self._spawn(self.picker.run())
            self._start_background_work(http)
            log.info(
                "serving on %s:%d, admin on port %d", settings.host, self.port, self.admin_port
            )
            if not self.tenants.are_configured:
                log.warning(
                    "no tenants are configured, so callers are NOT isolated from each other: "
                    "credentials and cache_salt pass through as they are sent"
                )
            if self.tenants.warning:
                log.warning("%s", self.tenants.warning)
            yield

    async def drain(self) -> None:
        """Goes unready, keeps accepting for the delay, then lets requests finish."""
        self._is_draining = True
        if self.holding:
            self.holding.drain()
        await asyncio.sleep(self._delay_s)
        self._api.stop_accepting()
        if self.picker:
            self.picker.stop_accepting()
        if self.standby is not None:
            self.standby.close()
        deadline = time.monotonic() + self.settings.shutdown.deadline_s
        while self.decider.limits.in_flight and time.monotonic() < deadline:
            await asyncio.sleep(0.05)
        self.dispatcher.refuse_all("shutting_down")
        for attempt in self.forwarder.attempts:
            attempt.abort("shutdown")
        if self.sharing:
            await self.sharing.flush()
        if self.limit_sharing:
            await self.limit_sharing.flush()

    def _picker(self) -> "PickerServer":
        from router.picker.handler import Picker
        from router.picker.server import PickerServer

        reports = self.proxy.tracing, self.proxy.recorder
        picker = Picker(
            self.settings, self.decider, self.retries, self.surface, self.watches, *reports
        )
        return PickerServer(self.settings, picker, self.why_unready)

    def _engine_version(self) -> str:
        """The oldest, since a client can rely only on what all the replicas have."""
        versions = [server.version for server in self.fleet.servers.values() if server.version]
        return ".".join(map(str, min(versions))) if versions else "unknown"

    async def _listen(
        self,
        stack: contextlib.AsyncExitStack,
        handler: Handler,
        host: str,
        port: int,
        tls: ServerTls | None = None,
    ) -> tuple[Listener, int]:
        limits, timeout_s = self.settings.limits, self.settings.timeouts.upload_s
        listener = Listener(handler, limits.header_bytes, limits.body_bytes, timeout_s)
        try:
            port = await listener.open(
                None if host == "*" else host, port, tls.for_listening if tls else None
            )
        except OSError as error:
            cause = error.strerror or error
            raise ConfigError(
                f"cannot listen on {host}:{port} ({cause}); change --host, --port, --admin-host or --admin-port"
            ) from None
        stack.push_async_callback(listener.close, _CLOSING_S)
        self._spawn(listener.run())
        return listener, port

    def _start_background_work(self, http: aiohttp.ClientSession) -> None:
        settings, fleet = self.settings, self.fleet

        def reloaded() -> None:
            self.edits.apply()
            for server in fleet.servers.values():
                if not server.canary_has_run:
                    server.ask_for_canary()

        def watch(server: Server) -> None:
            self.edits.check_drain(server)
            self._spawn(Monitor(server, fleet, http, settings.health).run())
            canary = Canary(server, http, settings.canary.trust_routes)
            self._spawn(canary.run(is_needed=lambda: self.tenants.are_configured))

        fleet.on_join, self.tenants.on_reload = watch, reloaded
        self.edits.start()
        for url in settings.dns:
            self._spawn(follow_dns(url, fleet))
        for url in settings.prefill_dns:
            self._spawn(follow_dns(url, fleet, "prefill"))
        watchdog = Watchdog(
            settings, fleet, self.retries, self.forwarder.attempts, self.connections
        )
        self._spawn(self.tokenizers.run(http))
        self._spawn(self._transfer_canary.run(http))
        self._spawn(follow_provider(self.signing_keys))
        always = fleet, watchdog, self.transfers, self.status, self.tenants, self.edits
        optional = self.holding, self.sharing, self.limit_sharing, self.usage_log, self.standby
        for part in (*always, *optional, self._tls, self._upstream_tls, *self.watches):
            if part is not None:
                self._spawn(part.run())

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        """A fault in background work stops the router: limping on would hide it from probes."""

        def ended(task: asyncio.Task[None]) -> None:
            self._tasks.discard(task)
            if not task.cancelled() and task.exception() and not self.fault.done():
                log.error("background work failed", exc_info=task.exception())
                self.fault.set_result(None)

        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(ended)

    async def _stop_background_work(self) -> None:
        while self._tasks:
            for task in self._tasks:
                task.cancel()
            await asyncio.wait(self._tasks, timeout=0.5)
        self.connections.close_idle(math.inf)
        await self.decider.offload.close()
        await self.decider.background.close()
        if self.usage_log:
            await asyncio.to_thread(self.usage_log.close)
        if self.proxy.recorder:
            self.proxy.recorder.close()
        if self.proxy.tracing:
            await asyncio.to_thread(self.proxy.tracing.close)

    def _metrics_page(self) -> Iterator[bytes]:
        self.metrics.forget_replicas_except(self.placer.replicas)
        return self.metrics.page_parts()

    def _fleet_view(self) -> Iterator[bytes]:
        redis = "off" if self.sharing is None else "up" if self.sharing.is_up else "away"
        summary = {"policy": self.settings.policy, "unready": self.why_unready(), "redis": redis}
        return fleet_view.describe(summary, self.fleet, self.dispatcher, self.reporter)


def _listed_in(settings: Settings) -> list[Endpoint]:
    return [
        Endpoint(
            endpoint_name(r.url),
            r.url,
            weight=r.weight,
            cache_tokens=r.cache_tokens,
            role=r.role,
            pull_address=r.pull_address,
            offload_tokens=r.offload_tokens,
        )
        for r in settings.replicas
    ]


def _tracing(endpoint: str) -> "Tracing":
    from router.telemetry.tracing import Tracing

    return Tracing(endpoint)
