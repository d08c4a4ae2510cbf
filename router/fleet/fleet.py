"""The servers that exist, and the replicas that meet each constraint."""

import asyncio
import logging
from collections.abc import Callable, Iterable

from router.config.settings import Settings
from router.fleet.server import Endpoint, Server
from router.prompt.encoder import TokenizerSpec
from router.prompt.fingerprint import Model
from router.routing.constraint import Constraint
from router.routing.engine_stats import EngineStats, set_effective_weights
from router.routing.placement import Placer
from router.routing.replica import Replica

log = logging.getLogger(__name__)

UNLISTED_MODEL = "unlisted"  # stands for any name, on servers that hide their models
_MISSED_FOR_S = 600  # how long a model whose servers have left is 503, not 404
_TICK_S = 0.25


class Fleet:
    def __init__(self, settings: Settings, placer: Placer, clock: Callable[[], float]) -> None:
        self._settings = settings
        self._clock = clock
        self.placer = placer
        self.servers: dict[str, Server] = {}
        self.server_of: dict[Replica, Server] = {}
        self.models: dict[str, Model] = {}
        self.tokenizers: dict[str, TokenizerSpec] = {}  # by base model
        self.on_join: Callable[[Server], None] = lambda server: None
        self._found: dict[str, list[Endpoint]] = {}
        self._candidates: dict[Constraint, list[Replica]] = {}
        self._departed: dict[str, float] = {}

    async def run(self) -> None:
        """Ends ejections, and keeps weights in step with measured speeds and gradual starts."""
        while True:
            await asyncio.sleep(_TICK_S)
            for server in self.servers.values():
                server.readmit_if_due(self._clock())
            self._reweigh()

    def set_endpoints(self, source: str, endpoints: Iterable[Endpoint]) -> None:
        """Replaces what one source of discovery has found."""
        self._found[source] = list(endpoints)
        wanted = {e.name: e for found in self._found.values() for e in found}
        for name, server in list(self.servers.items()):
            if wanted.get(name) != server.endpoint:
                server.note_left()
                del self.servers[name]
                self._departed.update(dict.fromkeys(server.models, self._clock()))
                log.info("replica %s left the fleet", name)
        for name, endpoint in wanted.items():
            if name not in self.servers:
                self.servers[name] = Server(endpoint, self._settings.health.ejection(), self)
                self.on_join(self.servers[name])
        self._refresh()

    def set_tokenizer(self, base: str, spec: TokenizerSpec) -> None:
        self.tokenizers[base] = spec
        self._refresh()

    def server_changed(self, server: Server) -> None:
        self._refresh()

    def cache_emptied(self, server: Server) -> None:
        for replica in server.replicas:
            self.placer.void(replica)

    def candidates(self, constraint: Constraint) -> list[Replica]:
        found = self._candidates.get(constraint)
        if found is None:
            found = self._candidates[constraint] = self._meeting(constraint)
        return found

    def serving(self, model: str) -> list[Server]:
        """The servers of a model, in any state; all servers for the empty name."""
        servers = self.servers.values()
        return [s for s in servers if not model or model in s.models or s.hides_models]

    def is_expected(self, model: str) -> bool:
        """Whether a model that nobody lists may only be waiting for its servers."""
        left_at = self._departed.get(model)
        return not self.models or (left_at is not None and self._clock() < left_at + _MISSED_FOR_S)

    @property
    def is_busy(self) -> bool:
        """Only our own requests count: to a router that is starting, every replica is new."""
        return any(replica.own.requests for replica in self.server_of)

    def failed(self, server: Server, cause: str) -> None:
        if server.note_failure(self._clock()):
            self.eject(server, cause)

    def eject(self, server: Server, cause: str) -> bool:
        """Never takes out more than half of a model's live servers."""
        alike = [s for s in self.serving(next(iter(server.models), "")) if s.health == "up"]
        if server.ejected or 2 * (sum(s.ejected for s in alike) + 1) > len(alike):
            return False
        server.eject(cause, self._clock())
        return True

    def _refresh(self) -> None:
        self._candidates.clear()
        known = [server for server in self.servers.values() if server.models or server.hides_models]
        self.server_of = {replica: server for server in known for replica in server.replicas}
        self.placer.set_members(list(self.server_of))
        self.models = {}
        for server in known:
            for name, card in server.models.items():
                base = str(card.get("parent") or name)
                self.models[name] = Model(name, base, self.tokenizers.get(base))
            if server.hides_models:
                self.models[UNLISTED_MODEL] = Model(UNLISTED_MODEL, UNLISTED_MODEL)
        self._reweigh()

    def _reweigh(self) -> None:
        by_model: dict[str, list[EngineStats]] = {}
        for server in self.servers.values():
            if server.state == "up":
                model = next(iter(server.models), "")
                by_model.setdefault(model, []).extend(server.engines.values())
        for engines in by_model.values():
            set_effective_weights(engines, self._clock(), self._settings.routing.slow_start_s)

    def _meeting(self, constraint: Constraint) -> list[Replica]:
        model, route, rank, holder = constraint
        if route in self._settings.canary.trust_routes:
            route = ""
        able = [
            server
            for server in self.serving(model)
            if server.is_live and (not route or server.verdicts.get(route) == "isolated")
        ]
        # An ejected server is better than none.
        preferred = [server for server in able if not server.ejected] or able
        return [
            replica
            for server in preferred
            for replica in server.replicas
            if rank in (None, replica.rank or 0) and holder in ("", replica.name)
        ]
