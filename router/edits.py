"""Puts each snapshot of the config into force in a running router, and names what needs a restart."""

import asyncio
import logging
import time
from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel

from router.api.surface import Surface
from router.config.settings import Settings
from router.decision.buffers import BodyBuffers
from router.fleet.fleet import Fleet
from router.fleet.server import Endpoint, endpoint_name
from router.tenancy.tenants import Tenants
from router.tenancy.watcher import ConfigWatcher, Snapshot

log = logging.getLogger(__name__)

RELOADED = frozenset(
    ("replicas", "drain", "aliases", "tenants", "tenants_file", "tenant_defaults", "ingress", "oidc",
     "salt_secret", "previous_salt_secret", "cors_origins", "pass_routes", "log_level",
     "limits.body_bytes", "limits.buffered_bytes")
)  # fmt: skip

_SOURCE = "replicas"
_CHECK_S = 0.02


class Edits:
    def __init__(
        self,
        watcher: ConfigWatcher,
        tenants: Tenants,
        fleet: Fleet,
        buffers: BodyBuffers,
        surface: Surface,
    ) -> None:
        self._watcher = watcher
        self._tenants, self._fleet, self._buffers, self._surface = tenants, fleet, buffers, surface
        self._started = self.snapshot = watcher.snapshot
        self._listed = _listed_in(self.snapshot.settings)
        self._has_new_list = asyncio.Event()
        self._refused = ""

    @property
    def problem(self) -> str:
        """Why the files are not wholly in force."""
        return self.snapshot.problem or self._refused

    def start(self) -> None:
        self._fleet.set_drained(self.snapshot.settings.drain)
        self._fleet.set_endpoints(_SOURCE, self._listed)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._follow_list())
            async for snapshot in self._watcher.snapshots():
                self.apply(snapshot)

    def apply(self, snapshot: Snapshot) -> None:
        before, settings, servers = self.snapshot.settings, snapshot.settings, self._fleet.servers
        if snapshot is self.snapshot:
            return
        self.snapshot = snapshot
        self._tenants.update(snapshot)
        for server in servers.values():
            if not server.canary_has_run:
                server.ask_for_canary()
        if snapshot.problem:
            return
        refused = list(self._refusals(snapshot))
        if settings.replicas != before.replicas and settings.may_start:
            self._listed = _listed_in(settings)
            self._has_new_list.set()
        self._fleet.set_drained(settings.drain)
        known = {name for server in servers.values() for name in server.names}
        if unknown := set(settings.drain) - known - {endpoint.name for endpoint in self._listed}:
            log.warning(
                "drain: no replica is named %s; /fleet has their names", ", ".join(sorted(unknown))
            )
        self._buffers.limits = settings.limits
        self._surface.configure(settings)
        if settings.log_level != before.log_level:
            logging.getLogger("router").setLevel(settings.log_level.upper())
        self._refused = "; ".join(refused)
        if applied := [name for name in _differences(before, settings) if name in RELOADED]:
            log.info("the config was reloaded, with changes to %s", ", ".join(applied))
        if refused:
            log.error("an edit is NOT in force: %s", self._refused)

    async def _follow_list(self) -> None:
        """Replicas that are replaced stay until the new ones have been checked."""
        fleet, current = self._fleet, self._listed
        while True:
            await self._has_new_list.wait()
            self._has_new_list.clear()
            wanted = {endpoint.name: endpoint for endpoint in self._listed}
            added = wanted.keys() - fleet.servers.keys()
            fleet.set_endpoints(
                _SOURCE, [*(e for e in current if e.name not in wanted), *wanted.values()]
            )
            deadline = time.monotonic() + self._started.settings.timeouts.startup_s
            while time.monotonic() < deadline and any(map(self._is_unchecked, added)):
                await asyncio.sleep(_CHECK_S)
            fleet.set_endpoints(_SOURCE, current := list(wanted.values()))

    def _is_unchecked(self, name: str) -> bool:
        server = self._fleet.servers[name]
        awaits_canary = (
            self._tenants.are_configured and server.is_usable and not server.canary_has_run
        )
        return server.health == "unknown" or awaits_canary

    def _refusals(self, snapshot: Snapshot) -> Iterator[str]:
        started, settings = self._started.settings, snapshot.settings
        if names := [n for n in _differences(started, settings) if n not in RELOADED]:
            yield f"{', '.join(names)}: only a restart can change this"
        for name, (winner, in_file) in snapshot.overridden.items():
            if in_file != self._started.overridden[name][1]:
                yield f"{name}: the file does not count, since it is also set by {winner}"
        if started.may_start and not settings.may_start:
            yield "replicas: none would be left, so the list stays; use `drain` to stop them all"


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


def _differences(old: BaseModel, new: BaseModel, prefix: str = "") -> Iterator[str]:
    for name in type(old).model_fields:
        values: tuple[Any, Any] = getattr(old, name), getattr(new, name)
        if values[0] == values[1]:
            continue
        if name not in RELOADED and all(isinstance(value, BaseModel) for value in values):
            yield from _differences(*values, f"{prefix}{name}.")
        else:
            yield prefix + name
