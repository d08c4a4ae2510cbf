"""Discovery in Kubernetes: by a Service's EndpointSlices, or by an InferencePool's selector."""

import asyncio
import logging
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from yarl import URL

from router.config.settings import KubernetesSettings
from router.fleet.discovery.kubernetes_api import Api, Item, Watch
from router.fleet.fleet import Fleet
from router.fleet.server import Endpoint
from router.routing.splitting import Role

log = logging.getLogger(__name__)

ROLE_LABEL = "llm-d.ai/role"

_ROLES: dict[str, Role] = {"prefill": "prefill", "decode": "decode"}


class _Pod(NamedTuple):
    uid: str
    address: str  # empty unless it is ready
    role: Role


class _Pool(NamedTuple):
    selector: str
    ports: tuple[int, ...]
    fails_open: bool


class Discovery:
    """One source of replicas."""

    name: str
    problem = ""  # what a person has to put right
    fails_open = False  # its gateway sends requests on by itself while the picker is away

    @property
    def is_connected(self) -> bool:
        raise NotImplementedError

    async def run(self) -> None:
        raise NotImplementedError


def discoveries(
    settings: KubernetesSettings, env: Mapping[str, str], fleet: Fleet
) -> list[Discovery]:
    if not settings.sources:
        return []
    api = Api(settings, env)
    found: list[Discovery] = [
        *(ServiceWatch(name, "both", settings, api, fleet) for name in settings.services),
        *(
            ServiceWatch(name, "prefill", settings, api, fleet)
            for name in settings.prefill_services
        ),
    ]
    if settings.inference_pool:
        found.append(PoolWatch(settings.inference_pool, settings, api, fleet))
    return found


class ServiceWatch(Discovery):
    def __init__(
        self, service: str, role: Role, settings: KubernetesSettings, api: Api, fleet: Fleet
    ) -> None:
        self._role, self._settings, self._fleet = role, settings, fleet
        self._namespace, service = api.locate(service)
        self.name = f"{self._namespace}/{service}"
        self.slices = Watch(
            api,
            f"apis/discovery.k8s.io/v1/namespaces/{self._namespace}/endpointslices",
            {"labelSelector": f"kubernetes.io/service-name={service}"},
            keep=lambda item: item,
            on_change=self._publish,
        )
        # A slice does not carry its pods' labels.
        self._labelled = _pods(api, self._namespace, ROLE_LABEL, self._publish)
        self._watches = [self.slices, self._labelled] if settings.pod_roles else [self.slices]

    @property
    def is_connected(self) -> bool:
        return all(watch.is_connected for watch in self._watches)

    async def run(self) -> None:
        await asyncio.gather(*(watch.run() for watch in self._watches))

    def _publish(self) -> None:
        """It waits for the roles, but serving without them is better than not serving."""
        if not self.slices.has_listed or not all(
            w.has_listed or w.has_failed for w in self._watches
        ):
            return
        # A dual-stack pod is in two slices. IPv4 sorts last here, so it wins.
        slices = sorted(self.slices.items.values(), key=lambda s: s["addressType"], reverse=True)
        pods = {endpoint.name: endpoint for s in slices for endpoint in self._endpoints(s)}
        self._fleet.set_endpoints(self.name, pods.values())
        problem = "" if slices else f"Service {self.name} has no EndpointSlice; is that its name?"
        for ports in filter(None, (item.get("ports") for item in slices)):
            if self._port(ports) is None:
                offered = ", ".join(f"{p.get('name')} ({p.get('port')})" for p in ports)
                problem = f"set kubernetes.port to one of {self.name}'s ports: {offered}"
        self.problem = _told_once(problem, self.problem)

    def _endpoints(self, item: Item) -> Iterable[Endpoint]:
        port = self._port(item.get("ports") or [])
        for entry in item.get("endpoints") or ():
            conditions, pod = entry.get("conditions") or {}, entry.get("targetRef") or {}
            wanted = conditions.get("ready") is not False and not conditions.get("terminating")
            if port and wanted and entry.get("addresses"):
                address = entry["addresses"][0]
                url = URL.build(scheme=self._settings.scheme, host=address, port=port)
                name = pod.get("name", address)
                labelled = self._labelled.items.get(name)
                role = labelled.role if labelled else self._role
                yield Endpoint(f"{self._namespace}/{name}", str(url), pod.get("uid", ""), role=role)

    def _port(self, ports: list[dict[str, Any]]) -> int | None:
        wanted = self._settings.port or "http"
        for port in ports:
            if wanted in (port.get("name"), str(port.get("port"))):
                return int(port["port"])
        return int(ports[0]["port"]) if len(ports) == 1 and not self._settings.port else None


class PoolWatch(Discovery):
    """Every target port of every ready pod that the pool selects is a server."""

    def __init__(self, pool: str, settings: KubernetesSettings, api: Api, fleet: Fleet) -> None:
        self._scheme, self._api, self._fleet = settings.scheme, api, fleet
        self._namespace, self._pool_name = api.locate(pool)
        self.name = f"{self._namespace}/inferencepool/{self._pool_name}"
        self._pools = Watch(
            api,
            f"apis/inference.networking.k8s.io/v1/namespaces/{self._namespace}/inferencepools",
            {"fieldSelector": f"metadata.name={self._pool_name}"},
            keep=_read_pool,
            on_change=self._pool_changed,
        )
        self._pool: _Pool | None = None
        self._pods: Watch | None = None
        self._selector_changed = asyncio.Event()

    @property
    def is_connected(self) -> bool:
        return self._pools.is_connected and (self._pods is None or self._pods.is_connected)

    async def run(self) -> None:
        await asyncio.gather(self._pools.run(), self._follow_pods())

    async def _follow_pods(self) -> None:
        while True:
            self._selector_changed.clear()
            async with asyncio.TaskGroup() as tasks:
                following = tasks.create_task(self._pods.run()) if self._pods else None
                await self._selector_changed.wait()
                if following:
                    following.cancel()

    def _pool_changed(self) -> None:
        if not self._pools.has_listed:
            return
        before, pool = self._pool, self._pools.items.get(self._pool_name)
        self._pool, self.fails_open = pool, bool(pool and pool.fails_open)
        if (before and before.selector) != (pool and pool.selector):
            self._pods = pool and _pods(self._api, self._namespace, pool.selector, self._publish)
            self._selector_changed.set()
        missing = f"InferencePool {self._namespace}/{self._pool_name} does not exist"
        self.problem = _told_once("" if pool else missing, self.problem)
        self._publish()

    def _publish(self) -> None:
        """After a change of selector, the old pods stay until the new ones are known."""
        if self._pool is None or self._pods is None:
            self._fleet.set_endpoints(self.name, ())
        elif self._pods.has_listed:
            self._fleet.set_endpoints(
                self.name, self._endpoints(self._pods.items, self._pool.ports)
            )

    def _endpoints(self, pods: Mapping[str, _Pod], ports: tuple[int, ...]) -> Iterable[Endpoint]:
        for name, pod in pods.items():
            for port in ports if pod.address else ():
                url = URL.build(scheme=self._scheme, host=pod.address, port=port)
                suffix = f":{port}" if len(ports) > 1 else ""
                yield Endpoint(
                    f"{self._namespace}/{name}{suffix}", str(url), pod.uid, role=pod.role
                )


def _pods(api: Api, namespace: str, selector: str, on_change: Callable[[], None]) -> Watch:
    path = f"api/v1/namespaces/{namespace}/pods"
    return Watch(api, path, {"labelSelector": selector}, _read_pod, on_change)


def _read_pod(item: Item) -> _Pod:
    metadata, status = item["metadata"], item.get("status") or {}
    conditions = {c["type"]: c["status"] for c in status.get("conditions") or ()}
    is_ready = conditions.get("Ready") == "True" and "deletionTimestamp" not in metadata
    role = _ROLES.get((metadata.get("labels") or {}).get(ROLE_LABEL, ""), "both")
    return _Pod(metadata["uid"], status.get("podIP", "") if is_ready else "", role)


def _read_pool(item: Item) -> _Pool:
    spec = item["spec"]
    labels = sorted(spec["selector"]["matchLabels"].items())
    return _Pool(
        ",".join(f"{label}={value}" for label, value in labels),
        tuple(port["number"] for port in spec["targetPorts"]),
        (spec.get("endpointPickerRef") or {}).get("failureMode") == "FailOpen",
    )


def _told_once(problem: str, before: str) -> str:
    if problem and problem != before:
        log.warning("%s", problem)
    return problem
