"""One vLLM server as the router knows it. It has a replica for each data-parallel rank."""

from dataclasses import dataclass
from typing import Any, Literal

from yarl import URL

from router.fleet.metrics_page import MetricsPage
from router.routing.engine_stats import EngineStats
from router.routing.outliers import EjectionRules, Outlier
from router.routing.replica import Replica

Health = Literal["unknown", "up", "down", "frozen"]
Verdict = Literal["isolated", "absent", "ignores_salt", "leaks"]


@dataclass(frozen=True)
class Endpoint:
    """What discovery finds. If any field differs, it is another server."""

    name: str  # the same on every router: a pod's name, or host:port
    url: str
    uid: str = ""
    weight: float = 1.0
    cache_tokens: int | None = None


def endpoint_name(url: str) -> str:
    return url.partition("://")[2]


class Server:
    def __init__(self, endpoint: Endpoint, rules: EjectionRules) -> None:
        self.endpoint = endpoint
        self.name = endpoint.name
        self.url = URL(endpoint.url)
        self.authority = self.url.host_port_subcomponent
        self.base_path = self.url.raw_path.rstrip("/")
        self.health: Health = "unknown"
        self.problem = ""
        self.ejected = False
        self.has_left = False
        self.outlier = Outlier(rules)
        self.progress_at = 0.0  # when it last sent a byte or moved a counter
        self.models: dict[str, dict[str, Any]] = {}  # its /v1/models entries
        self.hides_models = False  # /v1/models wants a key that the router lacks
        self.page = MetricsPage()
        self.is_scraped = False  # the page is current, and has an engine's counters
        self.verdicts: dict[str, Verdict] = {}  # the canary's, by route
        self.canary_has_run = False
        self.ranks: dict[int | None, EngineStats] = {}
        self.set_ranks([0])

    @property
    def replicas(self) -> list[Replica]:
        return [engine.replica for engine in self.ranks.values()]

    @property
    def asleep(self) -> bool:
        return any(engine.asleep for engine in self.page.engines.values())

    @property
    def state(self) -> str:
        if self.has_left:
            return "leaving"
        if self.health != "up":
            return self.health
        return "asleep" if self.asleep else "ejected" if self.ejected else "up"

    def set_ranks(self, ranks: list[int]) -> None:
        """A lone engine is addressed without the rank header, whatever its number."""
        wanted: list[int | None] = [None] if len(ranks) < 2 else list(ranks)
        self.ranks = {rank: self.ranks.get(rank) or self._new_rank(rank) for rank in wanted}

    def _new_rank(self, rank: int | None) -> EngineStats:
        name = self.name if rank is None else f"{self.name}#{rank}"
        replica = Replica(name, weight=self.endpoint.weight)
        replica.cache_tokens = self.endpoint.cache_tokens or replica.cache_tokens
        return EngineStats(replica)
