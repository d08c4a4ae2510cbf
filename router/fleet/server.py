"""One vLLM server as the router knows it. It has a replica for each data-parallel rank.

Only the server writes its own state. The monitor, the canary, the fleet and attempts tell it what
they have seen, through the `note_` methods, and it tells the fleet when that changes which requests
it can take.

Health follows evidence. A token or a moving counter outranks a slow probe, and a server that has
only just begun to fail its probes is in doubt: it is still used where there is no other.
"""

import asyncio
import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal, Protocol

from yarl import URL

from router.config.settings import HealthSettings, ModelSettings
from router.fleet.cache_sizes import GivenSizes, sizes_of
from router.fleet.health.outliers import Outlier
from router.fleet.metrics_page import EnginePage, MetricsPage, has_restarted
from router.fleet.model_list import NO_MODELS, ModelList
from router.prompt.chain import STRIDE
from router.routing.checkpoints import Checkpoints
from router.routing.replica import DEFAULT_CACHE_TOKENS, Replica
from router.routing.splitting import Role

log = logging.getLogger(__name__)

Health = Literal["unknown", "up", "down", "frozen"]
Readiness = Literal["ready", "paused", "unready"]  # the last is stopping, or its engine is stuck
Verdict = Literal["isolated", "absent", "ignores_salt", "leaks", "unsalted"]

_PROGRESS = ("generation_tokens_total", "prompt_tokens_total", "kv_cache_usage_perc")
_IN_DOUBT_FOR_S = 10.0  # after the first failed health check
_AWAITED_FOR_S = 10.0  # a trainer resumes its engines some seconds apart
_BLOCKS_BY_RANK_SINCE = (0, 21)  # earlier versions give every rank the sum over all of them


@dataclass(frozen=True)
class Endpoint:
    """What discovery finds. If more than its weight and cache size differ, it is another server."""

    name: str  # the same on every router: a pod's name, or host:port
    url: str
    uid: str = ""
    weight: float = 1.0
    cache_tokens: int | None = None
    role: Role = "both"
    pull_address: str | None = None  # of its peer tier, if not its host and the usual port
    offload_tokens: int | None = None

    def is_same_server(self, other: "Endpoint") -> bool:
        return self == replace(other, weight=self.weight, cache_tokens=self.cache_tokens)


def endpoint_name(url: str) -> str:
    return url.partition("://")[2]


class Listener(Protocol):
    def server_changed(self, server: "Server") -> None: ...
    def server_reshaped(self, server: "Server") -> None: ...
    def cache_emptied(self, server: "Server") -> None: ...
    def pause_changed(self, server: "Server") -> None: ...


class Server:
    def __init__(
        self,
        endpoint: Endpoint,
        settings: HealthSettings,
        listener: Listener,
        given: Mapping[str, ModelSettings] | None = None,
    ) -> None:
        """`given` is the `models` setting, which may say how large a model's caches are."""
        self.endpoint = endpoint
        self.name = endpoint.name
        self.url = URL(endpoint.url)
        self.authority = self.url.host_port_subcomponent
        self.base_path = self.url.raw_path.rstrip("/")
        self.health: Health = "unknown"
        self.problem = ""
        self.refuses_connections = False
        self.ejected = False
        self.has_left = False
        self.is_drained = (
            False  # by the operator; it gets only requests for responses that it holds
        )
        self.progress_at = 0.0  # when it last sent a byte or moved a counter
        self.version: tuple[int, ...] | None = None  # vLLM's, if it says
        self.models = NO_MODELS
        self.hides_models = False  # /v1/models wants a key that the router lacks
        self.may_load_adapters = True  # on their first use; until it has failed to
        self.page = MetricsPage()
        self.asleep = False  # by its metrics
        self.readiness: Readiness | None = None  # None if it has no route that tells
        self.engine_alive_at = 0.0  # when the last probe began that found it ready or paused
        self.is_awaited = False  # it is paused, and others that were have only just resumed
        self.resumed = asyncio.Event()
        self.is_scraped = False  # the page is current, and has an engine's counters
        self.life = 0  # rises whenever another process may have taken its address
        self.verdicts: dict[str, Verdict] = {}  # the canary's, by route, in this life
        self.canary_has_run = False
        self.engines: dict[int | None, Replica] = {}  # by the number in its metrics
        self.replicas: list[Replica] = []
        self.metrics_wanted, self.models_wanted = asyncio.Event(), asyncio.Event()  # ahead of time
        self.canary_wanted, self.readiness_wanted = asyncio.Event(), asyncio.Event()
        self._listener, self._given = listener, given or {}
        self._gpu_tokens: dict[int | None, int] = {}  # as each engine last showed it
        self._outlier = Outlier(settings)
        self._stalled_after_s = settings.stalled_after_s
        self._in_doubt_until: float | None = None
        self._awaited_until = 0.0
        self._set_engines([0])

    @property
    def state(self) -> str:
        if self.has_left:
            return "leaving"
        if self.health != "up":
            return self.health
        if self.is_paused:
            return "asleep" if self.asleep else "paused"
        if self.readiness == "unready":
            return "unready"
        return "drained" if self.is_drained else "ejected" if self.ejected else "up"

    @property
    def names(self) -> tuple[str, str]:
        """A pod has a name and an address."""
        return self.name, endpoint_name(self.endpoint.url)

    @property
    def is_paused(self) -> bool:
        """Or asleep. Its requests go on when it resumes."""
        return self.readiness == "paused" if self.readiness else self.asleep

    @property
    def is_live(self) -> bool:
        return self.state in ("up", "ejected", "drained")

    @property
    def is_usable(self) -> bool:
        """Whether it may be sent requests, if only for want of a better server."""
        return not self.has_left and (self.health == "up" or self._in_doubt_until is not None)

    def ask_for_metrics(self) -> None:
        self.metrics_wanted.set()

    def ask_for_models(self) -> None:
        self.models_wanted.set()

    def ask_for_canary(self) -> None:
        self.canary_wanted.set()

    def ask_for_health(self) -> None:
        self.models_wanted.set()  # a health check comes before the list
        self.readiness_wanted.set()

    def ask_if_paused(self) -> None:
        (self.readiness_wanted if self.readiness else self.metrics_wanted).set()

    def note_readiness(self, readiness: Readiness | None, asked_at: float = 0.0) -> None:
        if readiness in ("ready", "paused"):
            self.engine_alive_at = max(self.engine_alive_at, asked_at)
        if readiness != self.readiness:
            was_paused, self.readiness = self.is_paused, readiness
            self._follow_pause(was_paused)
            self._listener.server_changed(self)

    def note_sibling_resumed(self, now: float) -> None:
        """It keeps its share of new requests for a while, or the first to resume would get all."""
        if self.is_paused:
            self.is_awaited, self._awaited_until = True, now + _AWAITED_FOR_S

    def note_left(self) -> None:
        self.has_left = True
        self.ask_for_canary()  # so that it ends

    def note_endpoint(self, endpoint: Endpoint) -> None:
        """A new weight or cache size loses neither what it has cached nor what it has proved."""
        self.endpoint = endpoint
        for replica in self.replicas:
            replica.weight = endpoint.weight
        self._resize()
        self._listener.server_reshaped(self)

    def note_drained(self, is_drained: bool) -> None:
        if is_drained != self.is_drained:
            self.is_drained = is_drained
            log.info(
                "replica %s is %s", self.name, "drained" if is_drained else "no longer drained"
            )
            self._listener.server_changed(self)

    def note_up(self) -> None:
        self.health, self.problem, self._in_doubt_until = "up", "", None
        self.refuses_connections = False
        log.info("replica %s is up, serving %s", self.name, self.models.base)
        self.ask_for_canary()
        self._listener.server_changed(self)

    def note_down(self, cause: str, answered_at: float | None = None) -> None:
        """`answered_at` is given if something still answers at its address, with an error."""
        was = self.health, self.is_usable, bool(self.verdicts)
        self.refuses_connections = answered_at is None
        if answered_at is None:
            self._in_doubt_until = None
        elif self.health == "up":
            self._in_doubt_until = answered_at + _IN_DOUBT_FOR_S
        # Only its metrics can show that it is still the same process.
        if self._in_doubt_until is None or not self.is_scraped:
            self._begin_life()
        self._fall("down", cause)
        if was != (self.health, self.is_usable, bool(self.verdicts)):
            self._listener.server_changed(self)

    def note_frozen(self, now: float) -> None:
        if self.health in ("up", "unknown"):
            self._in_doubt_until = now + self._stalled_after_s if self.health == "up" else None
            self._fall("frozen", "/health did not answer in time")
            self._listener.server_changed(self)

    def note_time(self, now: float) -> None:
        """Ends an ejection, the benefit of the doubt or a wait for it, when its time is up."""
        if self.is_awaited and now > self._awaited_until:
            self.is_awaited = False
            self._listener.server_changed(self)
        if self.ejected and not self._outlier.is_ejected(now):
            self.ejected, self.problem = False, "" if self.health == "up" else self.problem
            self._listener.server_changed(self)
        if self._in_doubt_until is not None and now > self._in_doubt_until:
            self._in_doubt_until = None
            self._begin_life()
            self._listener.server_changed(self)

    def note_version(self, version: tuple[int, ...] | None) -> None:
        is_news, self.version = version != self.version, version
        if is_news and (self.verdicts or self.is_usable):
            self._begin_life()  # the canary judges by the version too
            self._listener.server_changed(self)

    def note_models(self, models: ModelList, hidden: bool) -> None:
        if models is not self.models or hidden != self.hides_models:
            self.models, self.hides_models = models, hidden
            for replica in self.replicas:
                replica.model = models.base
            self._resize()
            self._listener.server_reshaped(self)

    def note_adapter_tried(self, is_loaded: bool) -> None:
        """It has been asked for an adapter that it did not list."""
        if is_loaded != self.may_load_adapters:
            self.may_load_adapters = is_loaded
            self._listener.server_changed(self)

    def note_metrics(self, page: MetricsPage, now: float) -> None:
        shape = self._shape()
        before, self.page = self.page, page
        was_paused, was_asleep = self.is_paused, self.asleep
        self.asleep = any(engine.asleep for engine in page.engines.values())
        if self.asleep and not was_asleep:
            self._listener.cache_emptied(self)  # sleeping discards the cache
            self.ask_if_paused()
        self._follow_pause(was_paused)
        self.is_scraped = any("generation_tokens_total" in e.values for e in page.engines.values())
        if has_restarted(before, page):
            log.warning("replica %s has restarted; its cache is taken as empty", self.name)
            self._begin_life()
            self._listener.cache_emptied(self)
            self.ask_for_models()
        if self.health == "frozen" and self._in_doubt_until is not None:
            self._in_doubt_until = now + self._stalled_after_s  # only /health is silent
        if any(page.total(series) != before.total(series) for series in _PROGRESS):
            self.note_progress(now)
        if page.engines:
            self._set_engines(sorted(page.engines))
        for number, shown in page.engines.items():
            key = number if len(page.engines) > 1 else None
            replica = self.engines[key]
            replica.incarnation = self.endpoint.uid + page.started
            replica.block_tokens = shown.match_tokens or replica.block_tokens
            if not (spacing := shown.checkpoints):
                replica.checkpoints = replica.checkpoints if shown.caching is None else None
            elif not replica.checkpoints or replica.checkpoints.spacing != spacing:
                replica.checkpoints = Checkpoints(spacing, STRIDE)
        if page.engines:
            self._resize()
        if shape != self._shape():
            self._listener.server_reshaped(self)

    def note_no_metrics(self) -> None:
        self.is_scraped = False

    def note_verdict(self, life: int, route: str, verdict: Verdict) -> bool:
        """Says whether it is news. A verdict on an earlier life is dropped."""
        if life != self.life or self.verdicts.get(route) == verdict:
            return False
        self.verdicts[route] = verdict
        self._listener.server_changed(self)
        return True

    def note_canary_ran(self, life: int) -> None:
        self.canary_has_run = life == self.life

    def note_progress(self, now: float) -> None:
        self.progress_at = now
        if self.health == "frozen" and self._in_doubt_until is not None:
            self.note_up()

    def note_success(self, now: float) -> None:
        self.note_progress(now)
        self._outlier.succeeded(now)

    def note_failure(self, now: float) -> bool:
        """Says whether it now deserves ejection, which only the fleet can afford or not."""
        return self._outlier.failed(now)

    def eject(self, cause: str, now: float) -> None:
        seconds = self._outlier.eject(now)
        self.ejected, self.problem = True, cause
        log.warning("replica %s is ejected for %.0f s: %s", self.name, seconds, cause)
        self._listener.server_changed(self)

    def _follow_pause(self, was_paused: bool) -> None:
        if self.is_paused != was_paused:
            log.info("replica %s %s", self.name, "has resumed" if was_paused else "is paused")
            self.is_awaited = False
            (self.resumed.set if was_paused else self.resumed.clear)()
            self._listener.pause_changed(self)

    def _fall(self, health: Health, cause: str) -> None:
        if self.health in ("up", "unknown"):
            log.warning("replica %s is down: %s", self.name, cause)
        self.health, self.problem = health, cause

    def _resize(self) -> None:
        given = [GivenSizes(self.endpoint.cache_tokens, self.endpoint.offload_tokens)]
        if self._given:
            models = filter(None, (self._given.get(card.name) for card in self.models.bases))
            given += [GivenSizes(model.cache_tokens, model.offload_tokens) for model in models]
        lone = next(iter(self.page.engines.values()), EnginePage())
        for key, replica in self.engines.items():
            shown = lone if key is None else self.page.engines.get(key, lone)
            if tokens := self._cache_tokens(shown):
                self._gpu_tokens[key] = tokens
            replica.resize(*sizes_of(shown, self._gpu_tokens.get(key), *given))

    def _cache_tokens(self, shown: EnginePage) -> int | None:
        is_sum = shown.is_sized_by_blocks and (self.version or (0,)) < _BLOCKS_BY_RANK_SINCE
        return shown.cache_tokens and shown.cache_tokens // (len(self.engines) if is_sum else 1)

    def _begin_life(self) -> None:
        """Whatever answers here next may be another version of vLLM, so it must be proved anew."""
        self.life += 1
        self.verdicts, self.canary_has_run = {}, False
        self.ask_for_canary()

    def _shape(self) -> object:
        caches = [
            (r, r.cache_tokens, r.block_tokens, r.checkpoints, r.offload_tokens > 0)
            for r in self.replicas
        ]
        return self.life, caches

    def _set_engines(self, numbers: list[int]) -> None:
        """A lone engine is addressed without the rank header, whatever its number."""
        wanted: list[int | None] = [None] if len(numbers) < 2 else list(numbers)
        self.engines = {n: self.engines.get(n) or self._new_engine(n) for n in wanted}
        self.replicas = list(self.engines.values())
        # The header counts from this server's first engine. Under hybrid load balancing, the
        # metrics count from the first engine of all the servers.
        for rank, (number, replica) in enumerate(self.engines.items()):
            replica.rank = None if number is None else rank

    def _new_engine(self, number: int | None) -> Replica:
        name, endpoint = self.name if number is None else f"{self.name}#{number}", self.endpoint
        size, is_prefiller = (
            endpoint.cache_tokens or DEFAULT_CACHE_TOKENS,
            endpoint.role == "prefill",
        )
        return Replica(name, size, endpoint.weight, self.models.base, is_prefiller)
