"""TLS contexts that follow their files, so that a renewed certificate needs no restart."""

import asyncio
import logging
import ssl
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from yarl import URL

from router.config.base import ConfigError, Section
from router.config.loading import read_bytes
from router.config.tls import TlsSettings, UpstreamTlsSettings

log = logging.getLogger(__name__)

POLL_S = 1.0


class Renewing:
    """`context` is for each new connection. It keeps the last files that could be used."""

    def __init__(self, name: str, settings: Section, build: Callable[[], ssl.SSLContext]) -> None:
        self._name, self._build = name, build
        self._paths = {field: path for field, path in settings if isinstance(path, Path)}
        self._contents = self._read()
        if self._paths:
            self.context = build()

    @cached_property
    def context(self) -> ssl.SSLContext:
        """Loading the system's authorities takes a while, and most routers never need them."""
        return self._build()

    async def run(self) -> None:
        problem = ""
        while self._paths:
            await asyncio.sleep(POLL_S)
            try:
                if (contents := await asyncio.to_thread(self._read)) != self._contents:
                    self.context, self._contents = await asyncio.to_thread(self._build), contents
                    log.info("%s: the renewed files are in use", self._name)
                problem = ""
            except ConfigError as error:
                if problem != (problem := str(error)):
                    log.warning("%s; keeping the last certificate", problem)

    def _read(self) -> list[bytes]:
        contents = []
        for field, path in self._paths.items():
            try:
                contents.append(read_bytes(path))
            except ConfigError as error:
                raise ConfigError(f"{self._name}.{field}: {error}") from None
        return contents


class ServerTls(Renewing):
    def __init__(self, settings: TlsSettings) -> None:
        super().__init__("tls", settings, partial(_server_context, settings))
        # A port keeps the context that it was opened with, but a handshake can change to another.
        self.for_listening = self.context
        self.for_listening.sni_callback = lambda peer, *_: setattr(peer, "context", self.context)


class UpstreamTls(Renewing):
    def __init__(self, settings: UpstreamTlsSettings) -> None:
        super().__init__("upstream_tls", settings, partial(_client_context, settings))
        self._server_name = settings.server_name

    def options_for(self, url: URL) -> dict[str, Any]:
        """For a connection of asyncio's or a request of aiohttp's."""
        if url.scheme != "https":
            return {}
        return {"ssl": self.context, "server_hostname": self._server_name}


def load_identity(context: ssl.SSLContext, name: str, certificate: Path, key: Path | None) -> None:
    try:
        context.load_cert_chain(certificate, key, password=b"")
    except OSError:
        raise ConfigError(
            f"{name}.cert_file: it and key_file must be a PEM certificate and its unencrypted key"
        ) from None


def trusting(field: str, authorities: Path | None) -> ssl.SSLContext:
    try:
        return ssl.create_default_context(cafile=authorities)
    except OSError:
        raise ConfigError(f"{field}: it must hold PEM certificates") from None


def _server_context(settings: TlsSettings) -> ssl.SSLContext:
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.options |= ssl.OP_NO_RENEGOTIATION
    context.set_alpn_protocols(["http/1.1"])
    load_identity(context, "tls", settings.cert_file, settings.key_file)
    return context


def _client_context(settings: UpstreamTlsSettings) -> ssl.SSLContext:
    context = trusting("upstream_tls.ca_file", settings.ca_file)
    if settings.cert_file:
        load_identity(context, "upstream_tls", settings.cert_file, settings.key_file)
    return context
