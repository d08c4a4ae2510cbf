"""The servers that exist, and for each kind of request the replicas that may take it."""

import logging
from collections.abc import Callable, Iterable
from typing import NamedTuple

from router.config.settings import Settings
from router.fleet.server import Endpoint, Server
from router.prompt.encoder import TokenizerSpec
from router.prompt.fingerprint import Model
from router.routing.engine_stats import EngineStats, set_effective_weights
from router.routing.placement import Placer
from router.routing.queue import Pool
from router.routing.replica import Replica

log = logging.getLogger(__name__)

UNLISTED_MODEL = "unlisted"  # stands for any name, on servers that hide their models
_MISSED_FOR_S = 600  # how long a model whose servers have left is 503, not 404


class Seat(NamedTuple):
    server: Server
    rank: int | None


class Fleet:
    def __init__(self, settings: Settings, placer: Placer, clock: Callable[[], float]) -> None:
        self._settings = settings
        self._clock = clock
        self.placer = placer
        self.servers: dict[str, Server] = {}
        self.seats: dict[Replica, Seat] = {}
        self.models: dict[str, Model] = {}
        self.tokenizers: dict[str, TokenizerSpec] = {}  # by base model
        self.on_join: Callable[[Server], None] = lambda server: None
        self._found: dict[str, list[Endpoint]] = {}
        self._pools: dict[tuple[str, str], Pool] = {}
        self._departed: dict[str, float] = {}

    def set_endpoints(self, source: str, endpoints: Iterable[Endpoint]) -> None:
        """Replaces what one source of discovery has found."""
        self._found[source] = list(endpoints)
        wanted = {e.name: e for found in self._found.values() for e in found}
        for name, server in list(self.servers.items()):
            if wanted.get(name) != server.endpoint:
                server.has_left = True
                del self.servers[name]
                self._departed.update(dict.fromkeys(server.models, self._clock()))
                log.info("replica %s left the fleet", name)
        for name, endpoint in wanted.items():
            if name not in self.servers:
                self.servers[name] = Server(endpoint, self._settings.health.ejection())
                self.on_join(self.servers[name])
        self.refresh()

    def refresh(self) -> None:
        """Call after any change to a server's state, models or ranks."""
        known = [server for server in self.servers.values() if server.models or server.hides_models]
        self.seats = {
            engine.replica: Seat(server, rank)
            for server in known
            for rank, engine in server.ranks.items()
        }
        self.placer.set_members(list(self.seats))
        self.models = {}
        for server in known:
            for name, card in server.models.items():
                base = str(card.get("parent") or name)
                self.models[name] = Model(name, base, self.tokenizers.get(base))
            if server.hides_models:
                self.models[UNLISTED_MODEL] = Model(UNLISTED_MODEL, UNLISTED_MODEL)
        for (model, route), pool in list(self._pools.items()):
            pool.replicas = self._usable(model, route)
            if model not in self.models:
                del self._pools[model, route]
        self.reweigh()

    def reweigh(self) -> None:
        by_model: dict[str, list[EngineStats]] = {}
        for server in self.servers.values():
            if server.state == "up":
                model = next(iter(server.models), "")
                by_model.setdefault(model, []).extend(server.ranks.values())
        for engines in by_model.values():
            set_effective_weights(engines, self._clock(), self._settings.routing.slow_start_s)

    def pool(self, model: str, checked_route: str = "") -> Pool:
        """With `checked_route`, only servers that the canary has passed on that route."""
        pool = self._pools.get((model, checked_route))
        if pool is None:
            pool = self._pools[model, checked_route] = Pool(self._usable(model, checked_route))
        return pool

    def serving(self, model: str) -> list[Server]:
        """The servers of a model, in any state; all servers for the empty name."""
        servers = self.servers.values()
        return [s for s in servers if not model or model in s.models or s.hides_models]

    def is_expected(self, model: str) -> bool:
        """Whether a model that nobody lists may only be waiting for its servers."""
        left_at = self._departed.get(model)
        return not self.models or (left_at is not None and self._clock() < left_at + _MISSED_FOR_S)

    def failed(self, server: Server, cause: str) -> None:
        if server.outlier.failed(self._clock()):
            self.eject(server, cause)

    def eject(self, server: Server, cause: str) -> bool:
        """Never takes out more than half of a model's live servers."""
        peers = [s for s in self.serving(next(iter(server.models), "")) if s.health == "up"]
        if server.ejected or 2 * (sum(s.ejected for s in peers) + 1) > len(peers):
            return False
        seconds = server.outlier.eject(self._clock())
        server.ejected, server.problem = True, cause
        log.warning("replica %s is ejected for %.0f s: %s", server.name, seconds, cause)
        self.refresh()
        return True

    def readmit(self) -> None:
        for server in self.servers.values():
            if server.ejected and not server.outlier.is_ejected(self._clock()):
                server.ejected, server.problem = False, ""
                self.refresh()

    def mark_down(self, server: Server, cause: str, *, frozen: bool = False) -> None:
        was, server.health, server.problem = server.health, "frozen" if frozen else "down", cause
        # Whatever answers here next may be another version of vLLM.
        server.verdicts, server.canary_has_run = {}, False
        if was in ("up", "unknown"):
            log.warning("replica %s is down: %s", server.name, cause)
            self.refresh()

    def mark_up(self, server: Server) -> None:
        # Only our own requests count: to a router that is starting, every replica is new.
        if any(replica.own.requests for replica in self.seats):
            self.start_gradually(server)
        server.health, server.problem = "up", ""
        log.info("replica %s is up, serving %s", server.name, ", ".join(server.models))
        self.refresh()

    def start_gradually(self, server: Server) -> None:
        for engine in server.ranks.values():
            engine.joined_at = self._clock()

    def _usable(self, model: str, route: str) -> list[Replica]:
        if route in self._settings.canary.trust_routes:
            route = ""
        able = [
            server
            for server in self.serving(model)
            if server.state in ("up", "ejected")
            and (not route or server.verdicts.get(route) == "isolated")
        ]
        # An ejected server is better than none.
        preferred = [server for server in able if not server.ejected] or able
        return [replica for server in preferred for replica in server.replicas]
