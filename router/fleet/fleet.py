"""The servers that exist, and the replicas that meet each constraint."""

import asyncio
import logging
from collections.abc import Callable, Hashable, Iterable

from router.config.settings import Settings
from router.fleet.catalog import UNLISTED_MODEL, Catalog
from router.fleet.checks.salt_versions import predates
from router.fleet.model_list import ModelList
from router.fleet.server import Endpoint, Server
from router.fleet.sources import Sources
from router.pacing import Pacer
from router.prompt.encoder import TokenizerSpec
from router.routing.constraint import Constraint
from router.routing.placement import Placer
from router.routing.replica import Replica

__all__ = ["UNLISTED_MODEL", "Fleet"]

log = logging.getLogger(__name__)

_MISSED_FOR_S = 600  # how long a model whose servers have left is 503, not 404
_READ_AFTER_LEAVING_S = 600  # at most; a server is forgotten as soon as it stops answering
_TICK_S = 0.25
_MOST_SCRAPES = 32  # at once
_MOST_SELECTIONS = 1024  # a gateway may name another subset with each request


class _Selection:
    """The replicas for one constraint, or for several that differ only in adapters which the same
    servers list. Each is found when it is first asked for after a change."""

    best: list[Replica] | None = None
    awaited: list[Replica] | None = None


class Fleet:
    def __init__(self, settings: Settings, placer: Placer, clock: Callable[[], float]) -> None:
        self._settings = settings
        self._clock = clock
        self.placer = placer
        self.pacer = Pacer()  # for all work that grows with the fleet or comes in bursts
        # These are limited, or a pause in the network would have hundreds of pages read in one turn.
        self.scrapes = asyncio.Semaphore(_MOST_SCRAPES)
        self.listings = 0  # of models, under way
        self.catalog = Catalog()
        self.models = self.catalog.models
        self.servers: dict[str, Server] = {}
        self.server_of: dict[Replica, Server] = {}
        self.joined: asyncio.Queue[Server] = asyncio.Queue()  # and not yet watched
        # A model may be at zero for days, long after the fleet has stopped expecting it.
        self.known_models = set(settings.models)
        self._drained: frozenset[str] = frozenset()
        self.sources = Sources(settings.kv_transfer)
        self.has_prefillers = False
        self.transfers_began = asyncio.Event()  # for good, once there are roles or pulls
        # Replicas that get no more requests, and whose prefixes can still be pulled.
        self.leaving: dict[Replica, Server] = {}
        self._left_at: dict[Server, float] = {}
        self._found: dict[str, list[Endpoint]] = {}
        self._listed: dict[Server, ModelList] = {}  # as the catalog has them
        self._departed: dict[str, float] = {}
        # Models whose servers have loaded adapters while we watched.
        self._loading_bases: set[str] = set()
        # Both hold until a list of models changes.
        self._selections: dict[Hashable, _Selection] = {}
        self._selection_of: dict[Constraint, _Selection] = {}
        if (
            settings.kv_transfer.pulls
            or settings.prefill_dns
            or settings.kubernetes.prefill_services
        ):
            self._begin_transfers()

    @property
    def has_transfers(self) -> bool:
        return self.transfers_began.is_set()

    async def run(self) -> None:
        """Ends ejections, and forgets servers that have left."""
        while True:
            await asyncio.sleep(_TICK_S)
            await self.pacer.turn("chores")
            now = self._clock()
            for server in self.servers.values():
                server.note_time(now)
            if self._left_at:
                self._follow_leavers(now)

    def set_endpoints(self, source: str, endpoints: Iterable[Endpoint]) -> None:
        """Replaces what one source of discovery has found."""
        self._found[source] = list(endpoints)
        every = [endpoint for found in self._found.values() for endpoint in found]
        # A pod may be in a Service for prefillers and in one for all, which answer in any order.
        prefillers = {e.name: e for e in every if e.role == "prefill"}
        wanted = {e.name: e for e in every} | prefillers
        self.has_prefillers = bool(prefillers)
        if not self.has_transfers and any(e.role != "both" for e in every):
            self._begin_transfers()
        changed = [s for name, s in self.servers.items() if wanted.get(name) != s.endpoint]
        gone = [
            s
            for s in changed
            if not (s.name in wanted and wanted[s.name].is_same_server(s.endpoint))
        ]
        for server in gone:
            if self._settings.kv_transfer.pulls and server.is_live:
                self._left_at[server] = self._clock()
            server.note_left()
            del self.servers[server.name]
            self._unlist(server)
            log.info("replica %s left the fleet", server.name)
        for name, endpoint in wanted.items():
            if name not in self.servers:
                server = Server(endpoint, self._settings.health, self, self._settings.models)
                server.note_drained(not self._drained.isdisjoint(server.names))
                self.servers[name] = server
                self.joined.put_nowait(server)
            elif self.servers[name].endpoint != endpoint:
                self.servers[name].note_endpoint(endpoint)
        if self._left_at:  # one that is back has become another server
            urls = {endpoint.url for endpoint in every}
            self._left_at = {s: at for s, at in self._left_at.items() if s.endpoint.url not in urls}
        if gone or self.leaving:
            self._update_members()

    def set_drained(self, names: Iterable[str]) -> None:
        self._drained = frozenset(names)
        for server in self.servers.values():
            server.note_drained(not self._drained.isdisjoint(server.names))

    def engine_version(self) -> str:
        """The oldest, since a client can rely only on what all the replicas have."""
        versions = [server.version for server in self.servers.values() if server.version]
        return ".".join(map(str, min(versions))) if versions else "unknown"

    def set_tokenizer(self, base: str, spec: TokenizerSpec) -> None:
        self.catalog.set_tokenizer(base, spec)

    def server_changed(self, server: Server) -> None:
        """Its state has changed, which decides whether it is a candidate."""
        for selection in self._selections.values():
            selection.best = selection.awaited = None
        self.placer.on_change()

    def server_reshaped(self, server: Server) -> None:
        """Its models, its engines or their caches have changed."""
        if server.has_left or not (server.models.cards or server.hides_models):
            return
        if (before := self._listed.get(server)) is not server.models:
            self._listed[server] = server.models
            self.catalog.add(server.models)
            self.known_models.update(card.name for card in server.models.bases)
            if before:
                self.catalog.remove(before)
                if server.models.has_adapters and len(server.models.cards) > len(before.cards):
                    self._loading_bases.add(server.models.base)
        self._update_members()

    def cache_emptied(self, server: Server) -> None:
        for replica in server.replicas:
            self.placer.void(replica)

    def pause_changed(self, server: Server) -> None:
        """A trainer pauses its engines for new weights, and most often drops their caches too."""
        for replica in server.replicas:
            self.placer.doubt(replica)
        for other in () if server.is_paused else self.serving(server.models.base):
            other.note_sibling_resumed(self._clock())
        self.server_changed(server)

    def note_adapter_loaded(self, server: Server) -> None:
        """It has served a name that it did not list, so its like may do that too."""
        server.ask_for_models()
        server.note_adapter_tried(is_loaded=True)
        if server.models.base not in self._loading_bases:
            self._loading_bases.add(server.models.base)
            self._forget_selections()

    def ask_for_report(self, replica: Replica) -> None:
        if server := self.server_of.get(replica):
            server.ask_for_metrics()

    def candidates(self, constraint: Constraint) -> list[Replica]:
        """The replicas of the best standing among those that meet the constraint."""
        selection = self._selection_of.get(constraint) or self._select(constraint)
        if selection.best is None:
            selection.best = self._meeting(constraint, self._best)
        return selection.best

    def may_return(self, constraint: Constraint) -> bool:
        """Whether a replica that is out of service, or still to be proved, would meet it."""
        selection = self._selection_of.get(constraint) or self._select(constraint)
        if selection.awaited is None:
            selection.awaited = self._meeting(constraint, self._awaited)
        return bool(selection.awaited)

    def serving(self, model: str) -> list[Server]:
        """The servers that may serve a model, in any state; all servers for the empty name."""
        if not model:
            return list(self.servers.values())
        lists, base = self.catalog.lists_with(model), self._loading_base(model)
        servers = self.servers.values()
        return [
            s
            for s in servers
            if s.models in lists
            or s.hides_models
            or (s.models.base == base and s.may_load_adapters)
        ]

    def context_for(self, model: str, tokens: int) -> int:
        """The context length to ask for: 0 if all the model's servers fit that many tokens, else
        the shortest that does. If none does it is the longest, and that engine has the last word."""
        if len(lengths := self.catalog.context_lengths) < 2 or tokens <= lengths[0]:
            return 0
        own = sorted(
            {m.context_tokens for m in self.catalog.lists_with(self._loading_base(model) or model)}
            - {0}
        )
        fitting = next((length for length in own if length >= tokens), own[-1] if own else 0)
        return 0 if not own or fitting == own[0] else fitting

    def is_too_long(self, model: str, tokens: int) -> bool:
        """Whether no server of the model has room for such a prompt in its context."""
        if not (lengths := self.catalog.context_lengths) or tokens <= lengths[0]:
            return False
        lists = self.catalog.lists_with(model)
        return bool(lists) and not any(listed.fits(tokens) for listed in lists)

    def is_expected(self, model: str) -> bool:
        """Whether a model that no replica serves now may only be waiting for its servers."""
        if not self.models or model in self._settings.models:
            return True
        if any(not server.is_usable for server in self.serving(model) if model):
            return True
        return self._clock() < self._departed.get(model, -_MISSED_FOR_S) + _MISSED_FOR_S

    def failed(self, server: Server, cause: str) -> None:
        if server.note_failure(self._clock()):
            self.eject(server, cause)

    def eject(self, server: Server, cause: str) -> bool:
        """Never takes out more than half of a model's live servers."""
        alike = [s for s in self.serving(server.models.base) if s.health == "up"]
        if server.ejected or 2 * (sum(s.ejected for s in alike) + 1) > len(alike):
            return False
        server.eject(cause, self._clock())
        return True

    def _begin_transfers(self) -> None:
        self.transfers_began.set()
        allowed = self._settings.kv_transfer.allow_client_params
        self.catalog.set_transfers_by("either" if allowed else "router")

    def _follow_leavers(self, now: float) -> None:
        pulse, count = self.sources.pulse, len(self._left_at)
        for server, left_at in list(self._left_at.items()):
            pulse.ask_if_quiet(server, now)
            is_silent = now - max(left_at, pulse.heard_at(server)) > 2 * self.sources.silence_s
            if (
                is_silent
                or pulse.refused_at(server) > left_at
                or now > left_at + _READ_AFTER_LEAVING_S
            ):
                del self._left_at[server]
        if len(self._left_at) < count:
            self._update_members()

    def _unlist(self, server: Server) -> None:
        if models := self._listed.pop(server, None):
            now = self._clock()
            if names := self.catalog.remove(models):
                recent = {n: at for n, at in self._departed.items() if now < at + _MISSED_FOR_S}
                self._departed = recent | dict.fromkeys(names, now)

    def _update_members(self) -> None:
        listed = [server for server in self.servers.values() if server in self._listed]
        self.server_of = {replica: server for server in listed for replica in server.replicas}
        self.leaving = {replica: server for server in self._left_at for replica in server.replicas}
        self.placer.set_members(list(self.server_of), list(self.leaving))
        self.catalog.set_hidden(any(server.hides_models for server in listed))
        self._forget_selections()

    def _forget_selections(self) -> None:
        self._selections.clear()
        self._selection_of.clear()

    def _loading_base(self, name: str) -> str | None:
        """For an adapter, its base model, if that model's servers load adapters on first use."""
        model = self.models.get(name)
        is_adapter = model is not None and model.name != model.base
        return model.base if model and is_adapter and model.base in self._loading_bases else None

    def _select(self, constraint: Constraint) -> "_Selection":
        model = constraint.model
        key = model and (self.catalog.lists_with(model), self._loading_base(model)), constraint[1:]
        if key not in self._selections:
            if constraint.subset is not None and len(self._selections) >= _MOST_SELECTIONS:
                self._forget_selections()
            self._selections[key] = _Selection()
        self._selection_of[constraint] = self._selections[key]
        return self._selections[key]

    def _meeting(
        self, constraint: Constraint, select: Callable[[list[Server], str], list[Server]]
    ) -> list[Replica]:
        model, route, rank, holder, context_tokens, salted_since, subset, prefills = constraint
        if route in self._settings.canary.trust_routes:
            route, salted_since = "", ()
        servers = [
            server
            for server in self.serving(model)
            if server.models.fits(context_tokens)
            and not predates(server.version, salted_since)
            and (holder or not server.is_drained)
        ]
        if subset is not None:
            servers = [server for server in servers if (server.url.host, server.url.port) in subset]
        if prefills:
            servers = [s for s in servers if s.endpoint.role == "prefill" and s.state == "up"]

        def is_meant(replica: Replica) -> bool:
            return rank in (None, replica.rank or 0) and holder in ("", replica.name)

        if rank is None and not holder:
            return [replica for server in select(servers, route) for replica in server.replicas]
        servers = select([s for s in servers if any(map(is_meant, s.replicas))], route)
        return [replica for server in servers for replica in server.replicas if is_meant(replica)]

    @staticmethod
    def _best(servers: list[Server], route: str) -> list[Server]:
        """A prefiller, or a server that is ejected, paused or in doubt, is better than none."""
        able = [
            s for s in servers if s.is_usable and (not route or s.verdicts.get(route) == "isolated")
        ]
        live = [server for server in able if server.is_live or server.is_awaited]
        sound = [server for server in live if not server.ejected]
        best = sound or live or able
        return [server for server in best if server.endpoint.role != "prefill"] or best

    @staticmethod
    def _awaited(servers: list[Server], route: str) -> list[Server]:
        return [s for s in servers if not route or s.verdicts.get(route) in (None, "isolated")]
