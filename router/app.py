"""The one place where the parts are wired together, started and stopped."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import AsyncIterator, Coroutine, Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import aiohttp

from router.admin import fleet_view
from router.admin.app import Admin
from router.admin.gauges import export_gauges
from router.admin.scaling import Scaling
from router.admin.status.page import StatusPage
from router.admin.status.parts import Parts
from router.api.surface import Surface
from router.config.base import ConfigError
from router.config.settings import Settings
from router.decision.background import Background
from router.decision.buffers import BodyBuffers
from router.decision.decider import Decider
from router.decision.diagnosis import Diagnoser
from router.decision.limits import TenantLimits
from router.decision.offload import Offload
from router.decision.retries import Retries
from router.decision.shell import Shell
from router.decision.transfers import Transfers
from router.decision.waiting import Waiting
from router.edits import Edits
from router.fleet.checks.canary import Canary
from router.fleet.checks.transfer_canary import TransferCanary
from router.fleet.discovery.dns import follow_dns
from router.fleet.discovery.kubernetes import discoveries
from router.fleet.fleet import Fleet
from router.fleet.health.monitor import Monitor
from router.fleet.session import ReplicaSession
from router.fleet.tokenizers.loader import TokenizerLoader
from router.hints.limits import LimitSharing
from router.hints.outbox import Outbox
from router.hints.sharing import Sharing
from router.prompt.encoder import Encoders
from router.proxy.connections import IDLE_S, Connections
from router.proxy.forwarding import Forwarder
from router.proxy.handler import Proxy
from router.proxy.reply import ReplyOptions
from router.proxy.resume.resumer import Resumer
from router.proxy.watchdog import Watchdog
from router.proxy.wire.listener import Handler, Listener
from router.readiness import Readiness
from router.routing.placement import Placer
from router.routing.scheduler import Scheduler
from router.telemetry.metrics import Metrics
from router.telemetry.recorder import TraceRecorder
from router.telemetry.reporter import Reporter
from router.telemetry.usage_log import UsageLog
from router.tenancy.provider import follow_provider
from router.tenancy.tenants import Tenants
from router.tenancy.watcher import ConfigWatcher
from router.tls import ServerTls, UpstreamTls

if TYPE_CHECKING:
    from router.picker.server import PickerServer
    from router.telemetry.tracing import Tracing

log = logging.getLogger(__name__)

KUBERNETES_SHUTDOWN_DELAY_S = 5.0  # for every node to stop sending new connections here

_CLOSING_S = 0.5  # for the last errors to reach their clients


class Router:
    def __init__(self, settings: Settings, watcher: ConfigWatcher, env: Mapping[str, str]) -> None:
        self.settings, self.watcher = settings, watcher
        self.tenants = tenants = Tenants(watcher.snapshot)
        key = settings.upstream_api_key.get_secret_value() if settings.upstream_api_key else ""
        in_pod, delay = "KUBERNETES_SERVICE_HOST" in env, settings.shutdown.delay_s
        self._delay_s = KUBERNETES_SHUTDOWN_DELAY_S * in_pod if delay is None else delay
        self.metrics = metrics = Metrics()
        self.usage_log = UsageLog(settings.usage_log) if settings.usage_log else None
        self.reporter = reporter = Reporter(metrics, self.usage_log)

        outbox, changed = Outbox(metrics.hints) if settings.redis else None, asyncio.Event()
        tuning = settings.routing.tuning()
        self.placer = Placer(settings.policy, tuning, listener=outbox, on_change=changed.set)
        self.fleet = fleet = Fleet(settings, self.placer, time.monotonic)
        self.scheduler = scheduler = Scheduler(self.placer, fleet, settings.queue.limits())
        diagnoser = Diagnoser(self.placer, outbox.named if outbox else None)
        self.sharing = (
            Sharing(settings, fleet, scheduler, outbox, metrics, diagnoser.history)
            if outbox
            else None
        )
        encoders = Encoders()
        self.tokenizers = TokenizerLoader(settings, fleet, encoders)
        self.watches = discoveries(settings.kubernetes, env, fleet)
        self._upstream_tls = UpstreamTls(settings.upstream_tls)
        self._session = ReplicaSession(key, self._upstream_tls, fleet.pacer, IDLE_S)
        self._transfer_canary = TransferCanary(fleet, settings, lambda: tenants.are_configured)

        self.waiting = Waiting(fleet, scheduler, changed, settings.queue)
        self.decider = decider = Decider(
            fleet=fleet,
            tenants=tenants,
            limits=TenantLimits(),
            buffers=BodyBuffers(settings.limits),
            offload=Offload(encoders, settings.routing.window_tokens),
            waiting=self.waiting,
            reporter=reporter,
            diagnoser=diagnoser,
            background=Background(self._session.get, reporter, settings.timeouts.first_byte_s),
        )
        self.limit_sharing = (
            LimitSharing(settings, decider.limits.ledger, lambda: tenants.have_rates)
            if settings.redis
            else None
        )
        self._readiness = readiness = Readiness(
            *(settings, fleet, tenants, self.tokenizers, self._transfer_canary),
            *(self.sharing, self.limit_sharing),
        )
        self.why_unready = readiness.why_not
        surface = Surface(settings, readiness.why_not, fleet.engine_version)
        self.edits = Edits(watcher, tenants, fleet, decider.buffers, surface)
        self.retries = Retries(fleet, scheduler, self.waiting, metrics, settings.retries)
        self.transfers = Transfers(fleet, scheduler, settings, metrics)

        tracing = _tracing(settings.otlp_endpoint) if settings.otlp_endpoint else None
        recorder = (
            TraceRecorder(settings.record_trace, fleet.models) if settings.record_trace else None
        )
        self._shell = Shell(decider, surface, reporter, tracing, recorder)
        self._tls = ServerTls(settings.tls) if settings.tls else None
        self.connections = Connections(settings.timeouts.connect_s, self._upstream_tls)
        resumer = Resumer(fleet, self.retries, metrics.cut_streams, settings.retries.resume_streams)
        self.forwarder = Forwarder(
            self.retries, self.transfers, resumer, self.connections, key.encode()
        )
        options = ReplyOptions(settings.decision_headers, lambda: readiness.is_draining)
        self.proxy = Proxy(
            self._shell, self.forwarder, options, key.encode(), settings.timeouts.upload_s
        )
        self.picker = None if settings.picker.port is None else self._picker(key)

        self.scaling = Scaling(fleet, scheduler)
        parts = Parts(
            *(settings, fleet, decider, scheduler, self.scaling, self.sharing, self.watches),
            *(self.usage_log, self.edits, readiness.why_not),
        )
        self.status = StatusPage(parts)
        export_gauges(metrics, parts, self.status.engines)
        self._admin = Admin(
            settings.admin_token.get_secret_value() if settings.admin_token else "",
            readiness.why_not,
            partial(_metrics_page, metrics, self.placer),
            partial(fleet_view.describe, parts),
            self.status,
        )
        self._tasks: set[asyncio.Task[None]] = set()
        self.fault: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.port = self.admin_port = 0

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        settings = self.settings
        async with contextlib.AsyncExitStack() as stack:
            http = await stack.enter_async_context(self._session.open())
            stack.push_async_callback(self._stop_background_work)
            _, self.admin_port = await self._listen(
                stack, self._admin, settings.admin_host or settings.host, settings.admin_port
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
            if warning := self.watcher.snapshot.warning:
                log.warning("%s", warning)
            yield

    async def drain(self) -> None:
        """Goes unready, keeps accepting for the delay, then lets requests finish."""
        self._readiness.is_draining = True
        self.scheduler.stop_holding(time.monotonic())
        await asyncio.sleep(self._delay_s)
        self._api.stop_accepting()
        if self.picker:
            self.picker.stop_accepting()
        if self.waiting.awaits_replicas:
            self.waiting.hand_back("no_replica")
        deadline = time.monotonic() + self.settings.shutdown.deadline_s
        while self.decider.limits.in_flight and time.monotonic() < deadline:
            await asyncio.sleep(0.05)
        self.waiting.hand_back()
        for attempt in self.forwarder.attempts:
            attempt.abort("shutdown")
        if self.sharing:
            await self.sharing.flush()
        if self.limit_sharing:
            await self.limit_sharing.flush()

    def _picker(self, key: str) -> "PickerServer":
        from router.picker.destinations import Destinations
        from router.picker.handler import Picker
        from router.picker.relay import Relay
        from router.picker.server import PickerServer

        settings, fleet, tenants, watches = self.settings, self.fleet, self.tenants, self.watches

        def fails_open() -> bool:
            return tenants.are_configured and any(watch.fails_open for watch in watches)

        destinations = Destinations(fleet, self.scheduler, settings.retries.attempts)
        relay = Relay(fleet, self.retries, destinations, key.encode(), settings.decision_headers)
        picker = Picker(settings, self._shell, relay, destinations, fails_open)
        return PickerServer(settings, picker, self.why_unready)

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
        self._spawn(self._watch_newcomers(http))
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
        self._spawn(follow_provider(self.tenants.signing_keys))
        always = (
            fleet,
            watchdog,
            self.transfers,
            self.status,
            self.waiting,
            self.edits,
            self.scaling,
        )
        optional = self.sharing, self.limit_sharing, self.usage_log
        for part in (*always, *optional, self._tls, self._upstream_tls, *self.watches):
            if part is not None:
                self._spawn(part.run())

    async def _watch_newcomers(self, http: aiohttp.ClientSession) -> None:
        settings, tenants = self.settings, self.tenants
        while True:
            server = await self.fleet.joined.get()
            self._spawn(Monitor(server, self.fleet, self.scheduler, http, settings.health).run())
            canary = Canary(server, http, settings.canary.trust_routes)
            self._spawn(canary.run(is_needed=lambda: tenants.are_configured))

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
        if self._shell.recorder:
            self._shell.recorder.close()
        if self._shell.tracing:
            await asyncio.to_thread(self._shell.tracing.close)


def _metrics_page(metrics: Metrics, placer: Placer) -> Iterator[bytes]:
    metrics.forget_replicas_except(placer.replicas)
    return metrics.page_parts()


def _tracing(endpoint: str) -> "Tracing":
    from router.telemetry.tracing import Tracing

    return Tracing(endpoint)
