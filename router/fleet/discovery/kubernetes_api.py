"""Follows objects of one kind in the Kubernetes API: list, then watch, and list again after any error."""

import asyncio
import json
import logging
import random
import ssl
from collections.abc import Callable, Mapping
from typing import Any

import aiohttp
from yarl import URL

from router.config.base import ConfigError
from router.config.loading import read_text
from router.config.settings import KubernetesSettings

log = logging.getLogger(__name__)

_WATCH_S = 60
_FIRST_RETRY_S, _LONGEST_RETRY_S = 0.2, 5.0
_PAGE = 25  # a pod is some 15 KB of JSON, and parsing hundreds at once would stall the streams

Item = dict[str, Any]


class _WatchFailed(Exception):
    pass


class _Expired(Exception):
    """410: the API server no longer has the version that we watch from."""


class Api:
    """Where the API server is, and who we are to it."""

    def __init__(self, settings: KubernetesSettings, env: Mapping[str, str]) -> None:
        self._settings, self.account = settings, settings.service_account_dir
        if settings.api_url:
            self.url = URL(settings.api_url)
        elif host := env.get("KUBERNETES_SERVICE_HOST"):
            port = int(env["KUBERNETES_SERVICE_PORT"])
            self.url = URL.build(scheme="https", host=host, port=port)
        else:
            source = "inference_pool" if settings.inference_pool else "services"
            raise ConfigError(f"kubernetes.{source}: this is not a pod; set kubernetes.api_url")

    def locate(self, reference: str) -> tuple[str, str]:
        """The namespace and name for `name` or `namespace/name`."""
        namespace, _, name = reference.rpartition("/")
        namespace = namespace or self._settings.namespace or read_text(self.account / "namespace")
        return namespace.strip(), name

    def session(self) -> aiohttp.ClientSession:
        authority = self.account / "ca.crt"
        tls = ssl.create_default_context(cafile=authority if authority.exists() else None)
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(ssl=tls),
            timeout=aiohttp.ClientTimeout(total=None, connect=5, sock_read=_WATCH_S + 15),
            read_bufsize=4 << 20,  # an event is one line, and holds a whole object
        )


class Watch:
    """`items` has what `keep` takes from each object, by name. It stays while the API is away."""

    def __init__(
        self,
        api: Api,
        path: str,
        selector: Mapping[str, str],
        keep: Callable[[Item], Any],
        on_change: Callable[[], None],
    ) -> None:
        self._api, self._selector, self._keep, self._on_change = api, selector, keep, on_change
        self._url = api.url / path
        self._subject = f"{self._url.name} in {self._url.parent.name}"
        self.items: dict[str, Any] = {}
        self.is_connected = self.has_listed = self.has_failed = False

    async def run(self) -> None:
        delay, reported = _FIRST_RETRY_S, False
        while True:
            try:
                async with self._api.session() as http:
                    version = await self._list(http)
                    if reported:
                        log.warning("the Kubernetes API answers again for %s", self._subject)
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
                    log.warning("cannot watch %s (%s); keeping the last pods", self._subject, cause)
                self.is_connected, self.has_failed, reported = False, True, True
                self._on_change()
            await asyncio.sleep(delay * random.uniform(0.5, 1))
            delay = min(2 * delay, _LONGEST_RETRY_S)

    async def _get(self, http: aiohttp.ClientSession, query: Item) -> aiohttp.ClientResponse:
        token = read_text(self._api.account / "token").strip()  # the kubelet rotates it
        reply = await http.get(
            self._url,
            params={**self._selector, **query},
            headers={"Authorization": f"Bearer {token}"},
        )
        if reply.status == 410:
            raise _Expired
        if reply.status == 403:
            raise _WatchFailed(f"403: the service account needs list and watch on {self._url.name}")
        if reply.status == 404:
            raise _WatchFailed("404: its CustomResourceDefinition is not installed")
        if reply.status != 200:
            raise _WatchFailed(f"the API answered {reply.status}")
        return reply

    async def _list(self, http: aiohttp.ClientSession) -> str:
        items: dict[str, Any] = {}
        query = {"limit": str(_PAGE)}
        while True:
            async with await self._get(http, query) as reply:
                page = await reply.json()
            items |= {item["metadata"]["name"]: self._keep(item) for item in page["items"] or ()}
            if not (rest := page["metadata"].get("continue")):
                break
            query["continue"] = rest
        self.items, self.has_listed = items, True
        self._on_change()
        return str(page["metadata"]["resourceVersion"])

    async def _watch(self, http: aiohttp.ClientSession, version: str) -> str:
        query = {"watch": "1", "allowWatchBookmarks": "true", "timeoutSeconds": str(_WATCH_S)}
        async with await self._get(http, {"resourceVersion": version, **query}) as reply:
            async for line in reply.content:
                event = json.loads(line)
                kind, item = event["type"], event["object"]
                if kind == "ERROR":
                    raise _Expired if item.get("code") == 410 else _WatchFailed(item.get("reason"))
                version = item["metadata"]["resourceVersion"]
                if kind == "DELETED":
                    self.items.pop(item["metadata"]["name"], None)
                elif kind != "BOOKMARK":
                    self.items[item["metadata"]["name"]] = self._keep(item)
                self._on_change()
                await asyncio.sleep(0)  # a burst of events is already in the buffer
        await asyncio.sleep(_FIRST_RETRY_S)  # a server that ends each watch at once is not hammered
        return version
