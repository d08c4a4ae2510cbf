"""Discovery by a Service's EndpointSlices: list, then watch, and list again after any error."""

import asyncio
import json
import logging
import random
import ssl
from collections.abc import Iterable, Mapping
from typing import Any

import aiohttp
from yarl import URL

from router.config.base import ConfigError
from router.config.loading import read_text
from router.config.settings import KubernetesSettings
from router.fleet.fleet import Fleet
from router.fleet.server import Endpoint

log = logging.getLogger(__name__)

_WATCH_S = 60
_FIRST_RETRY_S, _LONGEST_RETRY_S = 0.2, 5.0

Slice = dict[str, Any]


class _WatchFailed(Exception):
    pass


class _Expired(Exception):
    """410: the API server no longer has the version that we watch from."""


class ServiceWatch:
    def __init__(
        self, service: str, settings: KubernetesSettings, env: Mapping[str, str], fleet: Fleet
    ) -> None:
        self._settings, self._fleet = settings, fleet
        self._account = settings.service_account_dir
        if settings.api_url:
            api = URL(settings.api_url)
        elif host := env.get("KUBERNETES_SERVICE_HOST"):
            api = URL.build(scheme="https", host=host, port=int(env["KUBERNETES_SERVICE_PORT"]))
        else:
            raise ConfigError("kubernetes.services: this is not a pod; set kubernetes.api_url")
        namespace, _, self._service = service.rpartition("/")
        namespace = namespace or settings.namespace or read_text(self._account / "namespace")
        self._namespace = namespace.strip()
        self.name = f"{self._namespace}/{self._service}"
        self._url = api / "apis/discovery.k8s.io/v1/namespaces" / self._namespace / "endpointslices"
        self._slices: dict[str, Slice] = {}
        self._complained_of_port = False
        self.is_connected = False

    async def run(self) -> None:
        delay, reported = _FIRST_RETRY_S, False
        while True:
            try:
                async with self._session() as http:
                    version = await self._list(http)
                    if reported:
                        log.warning("the Kubernetes API answers again for %s", self.name)
                    self.is_connected, delay, reported = True, _FIRST_RETRY_S, False
                    while True:
                        version = await self._watch(http, version)
            except _Expired:
                pass
            except (
                _WatchFailed, ConfigError, aiohttp.ClientError, OSError, ValueError, KeyError
            ) as error:  # fmt: skip
                if not reported:
                    cause = str(error) or type(error).__name__
                    log.warning("cannot watch %s (%s); keeping its last pods", self.name, cause)
                self.is_connected, reported = False, True
            await asyncio.sleep(delay * random.uniform(0.5, 1))
            delay = min(2 * delay, _LONGEST_RETRY_S)

    def _session(self) -> aiohttp.ClientSession:
        authority = self._account / "ca.crt"
        tls = ssl.create_default_context(cafile=authority if authority.exists() else None)
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(ssl=tls),
            timeout=aiohttp.ClientTimeout(total=None, connect=5, sock_read=_WATCH_S + 15),
            read_bufsize=4 << 20,  # an event is one line, and holds a whole slice
        )

    async def _get(self, http: aiohttp.ClientSession, **query: str) -> aiohttp.ClientResponse:
        token = read_text(self._account / "token").strip()  # the kubelet rotates it
        reply = await http.get(
            self._url,
            params={"labelSelector": f"kubernetes.io/service-name={self._service}", **query},
            headers={"Authorization": f"Bearer {token}"},
        )
        if reply.status == 410:
            raise _Expired
        if reply.status == 403:
            raise _WatchFailed("403: the service account needs list and watch on endpointslices")
        if reply.status != 200:
            raise _WatchFailed(f"the API answered {reply.status}")
        return reply

    async def _list(self, http: aiohttp.ClientSession) -> str:
        async with await self._get(http) as reply:
            listing = await reply.json()
        self._slices = {item["metadata"]["name"]: item for item in listing["items"] or ()}
        if not self._slices:
            log.warning("Service %s has no EndpointSlice; is that its name?", self.name)
        self._publish()
        return str(listing["metadata"]["resourceVersion"])

    async def _watch(self, http: aiohttp.ClientSession, version: str) -> str:
        query = {"watch": "1", "allowWatchBookmarks": "true", "timeoutSeconds": str(_WATCH_S)}
        async with await self._get(http, resourceVersion=version, **query) as reply:
            async for line in reply.content:
                event = json.loads(line)
                kind, item = event["type"], event["object"]
                if kind == "ERROR":
                    raise _Expired if item.get("code") == 410 else _WatchFailed(item.get("reason"))
                version = item["metadata"]["resourceVersion"]
                if kind == "DELETED":
                    self._slices.pop(item["metadata"]["name"], None)
                elif kind != "BOOKMARK":
                    self._slices[item["metadata"]["name"]] = item
                self._publish()
        await asyncio.sleep(_FIRST_RETRY_S)  # a server that ends each watch at once is not hammered
        return version

    def _publish(self) -> None:
        # A dual-stack pod is in two slices. IPv4 sorts last here, so it wins.
        slices = sorted(self._slices.values(), key=lambda s: s["addressType"], reverse=True)
        pods = {endpoint.name: endpoint for s in slices for endpoint in self._endpoints(s)}
        self._fleet.set_endpoints(self.name, pods.values())

    def _endpoints(self, item: Slice) -> Iterable[Endpoint]:
        port = self._port(item.get("ports") or [])
        for entry in item.get("endpoints") or ():
            conditions, pod = entry.get("conditions") or {}, entry.get("targetRef") or {}
            wanted = conditions.get("ready") is not False and not conditions.get("terminating")
            if port and wanted and entry.get("addresses"):
                address = entry["addresses"][0]
                url = URL.build(scheme=self._settings.scheme, host=address, port=port)
                name = f"{self._namespace}/{pod.get('name', address)}"
                yield Endpoint(name, str(url), pod.get("uid", ""))

    def _port(self, ports: list[dict[str, Any]]) -> int | None:
        wanted = self._settings.port or "http"
        for port in ports:
            if wanted in (port.get("name"), str(port.get("port"))):
                return int(port["port"])
        if len(ports) == 1 and not self._settings.port:
            return int(ports[0]["port"])
        if ports and not self._complained_of_port:
            self._complained_of_port = True
            offered = ", ".join(f"{p.get('name')} ({p.get('port')})" for p in ports)
            log.error("set kubernetes.port to one of %s's ports: %s", self.name, offered)
        return None
