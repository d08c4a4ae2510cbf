"""One prefix cache with an engine behind it, and the ledger of the load that it carries."""

from typing import NamedTuple

DEFAULT_CACHE_TOKENS = 262_144  # for a replica that does not report its cache size
DEFAULT_PREFILL_TOKENS_PER_S = 20_000.0  # until a replica has shown its own


class Load(NamedTuple):
    requests: int = 0
    prefill: int = 0  # uncached tokens sent and not yet computed
    tokens: int = 0  # all tokens of the requests in flight


NO_LOAD = Load()


class Replica:
    __slots__ = (
        "_others",
        "block_tokens",
        "cache_tokens",
        "churn",
        "effective_weight",
        "engine_had_queue",
        "engine_waiting",
        "guessed_prefill",
        "incarnation",
        "max_prompt_tokens",
        "name",
        "prefill",
        "prefill_rate",
        "rank",
        "requests",
        "tokens",
        "weight",
    )

    def __init__(
        self,
        name: str,
        cache_tokens: int = DEFAULT_CACHE_TOKENS,
        weight: float = 1.0,
        rank: int | None = None,
    ) -> None:
        self.name = name
        self.rank = rank  # its X-data-parallel-rank; None if its server has one engine
        self.incarnation = ""  # changes when the engine restarts; empty if it does not say
        self.cache_tokens = cache_tokens
        self.block_tokens = 16
        self.max_prompt_tokens: int | None = None
        self.weight = weight
        self.effective_weight = (
            weight  # the weight, corrected for measured speed and a gradual start
        )
        self.prefill_rate = DEFAULT_PREFILL_TOKENS_PER_S
        self.churn = 0.0  # tokens that its cache has lately taken in, over or under its part
        self.engine_waiting = 0  # requests in the engine's own queue, as far as we can tell
        self.engine_had_queue = False  # at the last scrape
        self.guessed_prefill = 0  # the part of our own that only the clock will release
        # Totals over this router, its peers and unknown senders.
        self.requests = self.prefill = self.tokens = 0
        self._others: dict[str, Load] = {}

    def __repr__(self) -> str:
        return f"Replica({self.name!r})"

    def note_finished(self) -> None:
        """A request has ended, which lets the engine start one that was waiting."""
        if self.engine_waiting:
            self.engine_waiting -= 1

    def note_engine_queue(self, waiting: int, had_queue: bool) -> None:
        self.engine_waiting, self.engine_had_queue = waiting, had_queue

    def add(self, requests: int, prefill: int, tokens: int, is_guessed: bool = False) -> None:
        self.guessed_prefill += prefill * is_guessed
        self.requests += requests
        self.prefill += prefill
        self.tokens += tokens

    def set_other(self, sender: str, load: Load) -> None:
        """Replaces the load that someone other than this router has put here."""
        old = self._others.pop(sender, NO_LOAD)
        if load.requests:
            self._others[sender] = load
        else:
            load = NO_LOAD
        self.add(load.requests - old.requests, load.prefill - old.prefill, load.tokens - old.tokens)

    def other(self, sender: str) -> Load:
        return self._others.get(sender, NO_LOAD)

    @property
    def published(self) -> Load:
        """Our load as peers get it. It leaves out estimated prefill: if that were too high, other
        routers would queue requests for an idle replica."""
        own = self.own
        return own._replace(prefill=own.prefill - self.guessed_prefill)

    @property
    def own(self) -> Load:
        requests, prefill, tokens = self.requests, self.prefill, self.tokens
        for load in self._others.values():
            requests -= load.requests
            prefill -= load.prefill
            tokens -= load.tokens
        return Load(requests, prefill, tokens)
