"""The router's own calls to replicas, such as scrapes and the canary."""

from collections.abc import Mapping
from typing import Any

import aiohttp
from yarl import URL

from router.fleet.server import Server
from router.pacing import Pacer
from router.tls import UpstreamTls


class ReplicaSession:
    http: aiohttp.ClientSession  # while it is open

    def __init__(self, key: str, tls: UpstreamTls, pacer: Pacer, idle_s: float) -> None:
        self._key, self._tls, self._pacer, self._idle_s = key, tls, pacer, idle_s

    def open(self) -> aiohttp.ClientSession:
        tls = self._tls

        class Request(aiohttp.ClientRequest):
            def __init__(self, method: str, url: URL, **options: Any) -> None:
                super().__init__(method, url, **options | tls.options_for(url))

        self.http = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=self._idle_s),
            headers={"Authorization": f"Bearer {self._key}"} if self._key else None,
            cookie_jar=aiohttp.DummyCookieJar(),
            request_class=Request,
            middlewares=[self._paced],
        )
        return self.http

    async def get(self, server: Server, path: str, headers: Mapping[str, str]) -> tuple[int, bytes]:
        """The status is 0 if there is no answer."""
        url = server.endpoint.url + path
        try:
            async with self.http.get(url, headers=headers, allow_redirects=False) as reply:
                return reply.status, await reply.read()
        except (aiohttp.ClientError, TimeoutError):
            return 0, b""

    async def _paced(
        self, request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
    ) -> aiohttp.ClientResponse:
        """Paces the canary. The monitor paces itself, before its timeouts begin to run."""
        if request.method == "POST":
            await self._pacer.turn("canary")
        return await send(request)
