"""Puts an edited config into force in a running router, and names what needs a restart.

`Tenants` watches the files, and takes over the tenants and aliases itself.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Iterator
from typing import Any

from pydantic import BaseModel

from router.api.surface import Surface
from router.config.settings import Settings
from router.decision.buffers import BodyBuffers
from router.fleet.fleet import Fleet
from router.fleet.server import Endpoint, Server
from router.tenancy.reloading import Tenants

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
        settings: Settings,
        tenants: Tenants,
        fleet: Fleet,
        buffers: BodyBuffers,
        surface: Surface,
        listed_in: Callable[[Settings], list[Endpoint]],
    ) -> None:
        self._tenants, self._fleet, self._buffers, self._surface = tenants, fleet, buffers, surface
        self._listed_in, self._listed = listed_in, listed_in(settings)
        self._started, self._overridden = tenants.settings, tenants.overridden
        self._in_force = tenants.settings
        self._drain = frozenset(settings.drain)
        self._has_new_list = asyncio.Event()
        self._refused = ""

    @property
    def problem(self) -> str:
        """Why the files are not wholly in force."""
        return self._tenants.problem or self._refused

    def start(self) -> None:
        self._fleet.set_endpoints(_SOURCE, self._listed)

    def check_drain(self, server: Server) -> None:
        server.note_drained(not self._drain.isdisjoint(_names_of(server)))

    def apply(self) -> None:
        """Call after each reload."""
        if self._tenants.problem:
            return
        before, settings = self._in_force, self._tenants.settings
        self._in_force = settings
        refused = list(self._refusals(settings))
        if settings.replicas != before.replicas and settings.may_start:
            self._listed = self._listed_in(settings)
            self._has_new_list.set()
        self._drain = frozenset(settings.drain)
        for server in self._fleet.servers.values():
            self.check_drain(server)
        known = {name for server in self._fleet.servers.values() for name in _names_of(server)}
        if unknown := self._drain - known - {endpoint.name for endpoint in self._listed}:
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

    async def run(self) -> None:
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
            deadline = time.monotonic() + self._started.timeouts.startup_s
            while time.monotonic() < deadline and any(map(self._is_unchecked, added)):
                await asyncio.sleep(_CHECK_S)
            fleet.set_endpoints(_SOURCE, current := list(wanted.values()))

    def _is_unchecked(self, name: str) -> bool:
        server = self._fleet.servers[name]
        awaits_canary = (
            self._tenants.are_configured and server.is_usable and not server.canary_has_run
        )
        return server.health == "unknown" or awaits_canary

    def _refusals(self, settings: Settings) -> Iterator[str]:
        if names := [n for n in _differences(self._started, settings) if n not in RELOADED]:
            yield f"{', '.join(names)}: only a restart can change this"
        for name, (winner, in_file) in self._tenants.overridden.items():
            if in_file != self._overridden[name][1]:
                yield f"{name}: the file does not count, since it is also set by {winner}"
        if self._started.may_start and not settings.may_start:
            yield "replicas: none would be left, so the list stays; use `drain` to stop them all"


def _names_of(server: Server) -> tuple[str, str]:
    """A pod has a name and an address."""
    return server.name, server.endpoint.url.partition("://")[2]


def _differences(old: BaseModel, new: BaseModel, prefix: str = "") -> Iterator[str]:
    for name in type(old).model_fields:
        values: tuple[Any, Any] = getattr(old, name), getattr(new, name)
        if values[0] == values[1]:
            continue
        if name not in RELOADED and all(isinstance(value, BaseModel) for value in values):
            yield from _differences(*values, f"{prefix}{name}.")
        else:
            yield prefix + name
