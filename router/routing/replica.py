"""One prefix cache with an engine behind it, and the ledger of the load that it carries."""

from typing import NamedTuple

from router.routing.prices import LEAST_PRICE
from router.routing.slots import Slots

DEFAULT_CACHE_TOKENS = 262_144  # for a replica that does not report its cache size
DEFAULT_PREFILL_TOKENS_PER_S = 20_000.0  # until a replica has shown its own
UNKNOWN_SENDER = ""  # stands for all who reach an engine and are not routers that we hear from

_DEFAULT_REQUEST_S = 2.0
_RECENT_REQUESTS = 16


class Load(NamedTuple):
    requests: int = 0
    prefill: int = 0  # uncached tokens sent and not yet computed
    tokens: int = 0  # all tokens of the requests in flight


NO_LOAD = Load()


class Replica:
    __slots__ = (
        "_finished",
        "_others",
        "backlog",
        "block_tokens",
        "cache_tokens",
        "churn",
        "effective_weight",
        "has_adapters",
        "incarnation",
        "is_deferring",
        "is_shared",
        "load_price",
        "name",
        "prefill",
        "prefill_rate",
        "rank",
        "request_s",
        "requests",
        "slots",
        "tokens",
        "weight",
    )

    def __init__(
        self,
        name: str,
        cache_tokens: int = DEFAULT_CACHE_TOKENS,
        weight: float = 1.0,
    ) -> None:
        self.name = name
        self.weight = weight
        # Its server writes these.
        self.rank: int | None = None  # its X-data-parallel-rank; None if its server has one engine
        self.incarnation = ""  # changes when the engine restarts; empty if it does not say
        self.cache_tokens = cache_tokens
        self.block_tokens = 16  # a hit is a whole number of these
        self.has_adapters = False
        # These are learnt from its engine's reports.
        self.effective_weight = weight  # corrected for measured speed and a gradual start
        self.prefill_rate = DEFAULT_PREFILL_TOKENS_PER_S
        self.load_price = LEAST_PRICE  # the same for all replicas of a model
        self.churn = 0.0  # tokens that its cache has lately taken in, over or under its part
        self.is_deferring = False  # some requests wait in the engine, and none for capacity
        # Unknown senders have shown for two reports. Acting on the first would draw a whole queue to
        # the replicas whose reports come a moment later.
        self.is_shared = False
        self.slots = Slots()
        # The ledger: totals over this router, its peers and unknown senders.
        self.requests = self.prefill = self.tokens = 0
        self.backlog = 0  # the prefill that is known, and not just guessed, to be still to come
        self.request_s = _DEFAULT_REQUEST_S  # how long our recent requests here have taken
        self._finished = 0
        self._others: dict[str, Load] = {}

    def __repr__(self) -> str:
        return f"Replica({self.name!r})"

    def add(self, requests: int, prefill: int, tokens: int, backlog: int) -> None:
        self.requests += requests
        self.prefill += prefill
        self.tokens += tokens
        self.backlog += backlog

    def note_finished(self, seconds: float) -> None:
        if self._finished < _RECENT_REQUESTS:
            self._finished += 1
        self.request_s += (max(seconds, 0.001) - self.request_s) / self._finished

    def set_other(self, sender: str, load: Load) -> None:
        """Replaces the load that someone other than this router has put here."""
        old = self._others.pop(sender, NO_LOAD)
        if load.requests:
            self._others[sender] = load
        else:
            load = NO_LOAD
        prefill = load.prefill - old.prefill
        self.add(load.requests - old.requests, prefill, load.tokens - old.tokens, prefill)

    def other(self, sender: str) -> Load:
        return self._others.get(sender, NO_LOAD)

    @property
    def senders(self) -> int:
        """This router, and all others with requests here."""
        return 1 + len(self._others)

    @property
    def published(self) -> Load:
        """Our load as peers get it. It leaves out estimated prefill: if that were too high, other
        routers would queue requests for an idle replica."""
        own = self.own
        return own._replace(prefill=own.prefill - (self.prefill - self.backlog))

    @property
    def own(self) -> Load:
        requests, prefill, tokens = self.requests, self.prefill, self.tokens
        for load in self._others.values():
            requests -= load.requests
            prefill -= load.prefill
            tokens -= load.tokens
        return Load(requests, prefill, tokens)
