"""The picker's gRPC ports: ext_proc for gateways, and health for them and for probes."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Callable
from ipaddress import ip_address
from typing import Any

import grpc
from yarl import URL

from router.config.base import ConfigError
from router.config.settings import Settings
from router.picker import messages
from router.picker.certificates import Certificates
from router.picker.handler import Picker
from router.picker.messages import EXT_PROC, HEALTH, Message

log = logging.getLogger(__name__)

_RELOAD_S = 10.0
_WATCH_S = 0.25
_NEED_READINESS = ("", "readiness", EXT_PROC, "inference-extension")
_PING_MS = 10_000
_OPTIONS = {
    "grpc.so_reuseport": 0,  # or a second router would silently share the port
    # A gateway that vanishes closes nothing, and its requests would stay booked for ever.
    "grpc.keepalive_time_ms": _PING_MS,
    "grpc.keepalive_timeout_ms": _PING_MS,
    "grpc.http2.ping_timeout_ms": _PING_MS,
    "grpc.http2.max_pings_without_data": 0,
    # A gateway's own pings, however frequent, must not cost it the connection.
    "grpc.keepalive_permit_without_calls": 1,
    "grpc.http2.max_ping_strikes": 0,
    # The router's queue does the shedding. By default gRPC drops calls in a burst of over 1,000.
    "grpc.server.max_pending_requests": 1 << 20,
    "grpc.server.max_pending_requests_hard_limit": 1 << 20,
}


def check_picker(settings: Settings) -> None:
    """Raises `ConfigError` for what would keep the picker from working."""
    for replica in settings.replicas:
        try:
            ip_address(URL(replica.url).host or "")
        except ValueError:
            raise ConfigError(
                f"replicas: a gateway takes only IP addresses; give one for {replica.url}, "
                "or list it under `dns`"
            ) from None
    if settings.picker.tls:
        Certificates(settings.picker)


class PickerServer:
    def __init__(self, settings: Settings, picker: Picker, why_unready: Callable[[], str]) -> None:
        self._settings, self._picker, self._why_unready = settings, picker, why_unready
        self._certificates = Certificates(settings.picker) if settings.picker.tls else None
        self._servers: list[grpc.aio.Server] = []
        self._stopping: asyncio.Task[None] | None = None
        self.port = self.health_port = 0

    @contextlib.asynccontextmanager
    async def listening(self) -> AsyncIterator[None]:
        settings = self._settings.picker
        health = grpc.method_handlers_generic_handler(HEALTH, {
            "Check": grpc.unary_unary_rpc_method_handler(self._check, *_HEALTH_CODEC),
            "Watch": grpc.unary_stream_rpc_method_handler(self._watch, *_HEALTH_CODEC),
        })  # fmt: skip
        process = grpc.method_handlers_generic_handler(EXT_PROC, {
            "Process": grpc.stream_stream_rpc_method_handler(self._picker.process, *_PROCESS_CODEC),
        })  # fmt: skip
        try:
            credentials = self._certificates.credentials() if self._certificates else None
            self.port = await self._listen("port", [process, health], credentials)
            if settings.health_port is not None:
                self.health_port = await self._listen("health_port", [health], None)
            log.info("picking endpoints on port %d, %s TLS", self.port, _WITH[settings.tls])
            yield
        finally:
            # The grace lets the last refusals out. A call that is cut fails at the gateway.
            await asyncio.gather(*(server.stop(0.5) for server in self._servers))
            if self._stopping:
                await self._stopping
            # They have been cancelled, and have yet to report their requests.
            if self._picker.calls:
                await asyncio.wait(self._picker.calls, timeout=1)

    async def run(self) -> None:
        settings = self._settings.picker
        while self._certificates and (settings.cert_file or settings.client_ca_file):
            await asyncio.sleep(_RELOAD_S)
            await asyncio.to_thread(self._certificates.reload)

    def stop_accepting(self) -> None:
        """Tells gateways to take new requests to another picker. Those under way go on."""
        grace_s = self._settings.shutdown.deadline_s + 5
        self._stopping = asyncio.create_task(self._servers[0].stop(grace_s))

    async def _listen(
        self, setting: str, handlers: list[Any], credentials: grpc.ServerCredentials | None
    ) -> int:
        host, port = self._settings.host, getattr(self._settings.picker, setting)
        address = f"{'[::]' if host == '*' else f'[{host}]' if ':' in host else host}:{port}"
        longest = min(self._settings.limits.body_bytes + (1 << 20), (1 << 31) - 1)
        options = {**_OPTIONS, "grpc.max_receive_message_length": max(longest, 16 << 20)}
        server = grpc.aio.server(handlers=handlers, options=list(options.items()))
        try:
            bound = (
                server.add_secure_port(address, credentials)
                if credentials
                else server.add_insecure_port(address)
            )
        except RuntimeError:
            raise ConfigError(f"cannot listen on {address}; change picker.{setting}") from None
        await server.start()
        self._servers.append(server)
        return bound

    def _health(self, service: str) -> int:
        if service == "liveness":
            return messages.SERVING
        if service not in _NEED_READINESS:
            return messages.SERVICE_UNKNOWN
        return messages.NOT_SERVING if self._why_unready() else messages.SERVING

    async def _check(self, request: Message, context: Any) -> Message:
        if (status := self._health(request.service)) == messages.SERVICE_UNKNOWN:
            await context.abort(grpc.StatusCode.NOT_FOUND, "ask for liveness or readiness")
        return messages.HealthCheckResponse(status=status)

    async def _watch(self, request: Message, context: Any) -> AsyncIterator[Message]:
        told = None
        while True:
            if (status := self._health(request.service)) != told:
                told = status
                yield messages.HealthCheckResponse(status=status)
            await asyncio.sleep(_WATCH_S)


_WITH = {True: "with", False: "without"}
_HEALTH_CODEC = (
    messages.HealthCheckRequest.FromString,
    messages.HealthCheckResponse.SerializeToString,
)
_PROCESS_CODEC = (
    messages.ProcessingRequest.FromString,
    messages.ProcessingResponse.SerializeToString,
)
