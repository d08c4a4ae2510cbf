"""One prefix cache with an engine behind it, and the ledger of the load that it carries."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from router.routing.checkpoints import Checkpoints

DEFAULT_CACHE_TOKENS = 262_144  # for a replica that does not report its cache size
DEFAULT_PREFILL_TOKENS_PER_S = 20_000.0  # until some replica of the model has shown its own
UNKNOWN_SENDER = ""  # stands for all who reach an engine and are not routers that we hear from
DEFAULT_OFFLOAD_PRICE = 0.15  # 128 KB a token at 20 GB/s, against a prefill of 25,000 a second

_LEAST_HELD = 0.2  # of the GPU's cache. Short prompts on a sliding-window model reach a quarter.


class Load(NamedTuple):
    requests: int = 0
    prefill: int = 0  # uncached tokens sent and not yet computed
    tokens: int = 0  # all tokens of the requests in flight


NO_LOAD = Load()


@dataclass(slots=True, eq=False, repr=False)
class Replica:
    # Its server writes these.
    name: str
    cache_tokens: int = DEFAULT_CACHE_TOKENS  # on the GPU
    weight: float = 1.0
    model: str = ""  # the base model
    is_prefiller: bool = False
    rank: int | None = None  # its X-data-parallel-rank; None if its server has one engine
    incarnation: str = ""  # changes when the engine restarts; empty if it does not say
    block_tokens: int = 16  # a hit is a whole number of these
    offload_tokens: int = 0  # in CPU memory and below
    offload_is_assumed: bool = False
    checkpoints: Checkpoints | None = None  # if its model is a hybrid
    # engine_stats.py learns these from its scrapes.
    speed: float = field(init=False)  # its weight, or its measured speed over its model's median
    prefill_rate: float = DEFAULT_PREFILL_TOKENS_PER_S  # in tokens a second, at best
    offload_price: float = DEFAULT_OFFLOAD_PRICE  # of loading a token, in tokens of prefill
    running: float = math.inf  # requests that it ran while it had a queue, or the most since
    has_queue: bool = False
    deferred_backlog: int = 0  # the part of `backlog` that waits for an adapter or a transfer
    # misses.py learns these from its replies.
    capacity_tokens: int = field(init=False)  # what it really holds, of `reported_tokens`
    replies_count_hits: bool = True  # the last one did
    hits_matter: bool = True  # most of the time only misses do, which spares each hit a call
    times_emptied: int = 0
    restarts: int = 0  # the times that it is known to have lost its cache
    # The ledger: totals over this router, its peers and unknown senders.
    requests: int = 0
    prefill: int = 0
    tokens: int = 0
    backlog: int = 0  # the prefill that is known, and not just guessed, to be still to come
    placed: int = 0  # a counter of this router's requests
    protected_tokens: int = 0  # see protection.py
    _others: dict[str, Load] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.capacity_tokens, self.speed = self.cache_tokens, self.weight

    def __repr__(self) -> str:
        return f"Replica({self.name!r})"

    @property
    def reported_tokens(self) -> int:
        """Blocks are offloaded when they are computed, so the tiers overlap."""
        return max(self.cache_tokens, self.offload_tokens)

    def resize(self, cache_tokens: int, offload_tokens: int = 0, is_assumed: bool = False) -> None:
        """What has been learnt holds for as long as the reported size stays the same."""
        if max(cache_tokens, offload_tokens) != self.reported_tokens:
            self.capacity_tokens = max(cache_tokens, offload_tokens)
        self.cache_tokens, self.offload_tokens = cache_tokens, offload_tokens
        self.offload_is_assumed = is_assumed

    def correct_capacity(self, tokens: int) -> None:
        least = 1 + int(_LEAST_HELD * (self.cache_tokens or self.offload_tokens))
        self.capacity_tokens = min(self.reported_tokens, max(least, tokens))
        self.hits_matter |= self.capacity_tokens < self.reported_tokens

    def add(self, requests: int, prefill: int, tokens: int, backlog: int) -> None:
        self.requests += requests
        self.prefill += prefill
        self.tokens += tokens
        self.backlog += backlog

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
    def booked(self) -> int:
        """The requests of this router and its peers."""
        return self.requests - self.other(UNKNOWN_SENDER).requests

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
