"""One prefix cache with an engine behind it, and the ledger of the load that it carries."""

from collections import Counter
from collections.abc import Hashable
from typing import NamedTuple

from router.routing.prices import LEAST_PRICE
from router.routing.slots import Slots
from router.routing.window import Window
from router.trailing import Trailing

DEFAULT_CACHE_TOKENS = 262_144  # for a replica that does not report its cache size
DEFAULT_PREFILL_TOKENS_PER_S = 20_000.0  # until some replica of the model has shown its own
UNKNOWN_SENDER = ""  # stands for all who reach an engine and are not routers that we hear from
DEFAULT_OFFLOAD_PRICE = 0.15  # 128 KB a token at 20 GB/s, against a prefill of 25,000 a second

_DEFAULT_REQUEST_S = 2.0
_RECENT_REQUESTS = 16
_LONG_ANSWER_STEPS = 4096
_JUST_ENDED_S = 0.25  # about one engine step that is full of prefill


class Load(NamedTuple):
    requests: int = 0
    prefill: int = 0  # uncached tokens sent and not yet computed
    tokens: int = 0  # all tokens of the requests in flight


NO_LOAD = Load()


class Replica:
    __slots__ = (
        "_finished",
        "_given_offload",
        "_others",
        "_sent",
        "adapter_requests",
        "backlog",
        "block_tokens",
        "cache_tokens",
        "capacity_tokens",
        "churn",
        "deferred_backlog",
        "effective_weight",
        "endings",
        "guessed",
        "has_adapters",
        "hides_senders",
        "hits_matter",
        "incarnation",
        "is_deferring",
        "is_shared",
        "kinds",
        "load_price",
        "most_steps",
        "name",
        "offload_is_assumed",
        "offload_price",
        "offload_tokens",
        "prefill",
        "prefill_rate",
        "rank",
        "request_s",
        "requests",
        "slots",
        "times_emptied",
        "tokens",
        "unknown_drift",
        "weight",
        "window",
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
        self.cache_tokens = cache_tokens  # on the GPU
        self.offload_tokens = self._given_offload = 0  # in CPU memory and below
        self.offload_is_assumed = False
        # The larger of the two. Blocks are offloaded when they are computed, so the tiers overlap.
        self.capacity_tokens = cache_tokens
        self.block_tokens = 16  # a hit is a whole number of these
        self.has_adapters = False
        # These are learnt from its engine's reports.
        self.effective_weight = weight  # corrected for measured speed and a gradual start
        self.prefill_rate = DEFAULT_PREFILL_TOKENS_PER_S
        self.load_price = LEAST_PRICE  # the same for all replicas of a model
        self.offload_price = DEFAULT_OFFLOAD_PRICE  # of loading a token, in tokens of prefill
        self.churn = 0.0  # tokens that its cache has lately taken in, over or under its part
        self.is_deferring = False  # some requests wait in the engine, and none for capacity
        self.deferred_backlog = 0  # the backlog at that report, which new requests would pass
        # Unknown senders have shown for two reports. Acting on the first would draw a whole queue to
        # the replicas whose reports come a moment later.
        self.is_shared = False
        self.hides_senders = False  # its reports come too late to show who else is sending
        # Their likely load, while it has no report. Health reads the ledger, so this stays out of it.
        self.guessed: Load | None = None
        self.unknown_drift = 0  # how much their requests have lately changed between two reports
        self.slots = Slots()
        self.window = Window()
        # These are learnt from its replies.
        self.hits_matter = True  # most of the time only misses do, which spares each hit a call
        self.times_emptied = 0
        # The ledger: totals over this router, its peers and unknown senders.
        self.requests = self.prefill = self.tokens = 0
        self.backlog = 0  # the prefill that is known, and not just guessed, to be still to come
        self.adapter_requests = 0  # of this router's own
        self.kinds: Counter[Hashable] = Counter()  # of those that are being split evenly
        self.endings: Trailing[Hashable] = Trailing(_JUST_ENDED_S, 0)  # those that have just ended
        self.request_s = _DEFAULT_REQUEST_S  # how long our recent requests here have taken
        self.most_steps = 0.0  # the mean limit on their answers; 0 until one has been sent
        self._sent = self._finished = 0
        self._others: dict[str, Load] = {}

    def __repr__(self) -> str:
        return f"Replica({self.name!r})"

    def resize(self, cache_tokens: int, offload_tokens: int = 0, is_assumed: bool = False) -> None:
        """An assumed size keeps its corrections for as long as the assumption stays the same."""
        if (offload_tokens, is_assumed) != (self._given_offload, self.offload_is_assumed):
            self.offload_tokens = self._given_offload = offload_tokens
        self.cache_tokens, self.offload_is_assumed = cache_tokens, is_assumed
        self.capacity_tokens = max(cache_tokens, self.offload_tokens)

    def correct_offload(self, tokens: int | None) -> None:
        """Changes an assumed size, up to what was first assumed. None goes back to that."""
        if self.offload_is_assumed:
            most = self._given_offload
            self.offload_tokens = min(
                most, max(1, self.cache_tokens, most if tokens is None else tokens)
            )
            self.capacity_tokens = max(self.cache_tokens, self.offload_tokens)

    def add(self, requests: int, prefill: int, tokens: int, backlog: int) -> None:
        self.requests += requests
        self.prefill += prefill
        self.tokens += tokens
        self.backlog += backlog

    def note_sent(self, most_steps: int) -> None:
        if self._sent < _RECENT_REQUESTS:
            self._sent += 1
        steps = most_steps if 0 < most_steps < _LONG_ANSWER_STEPS else _LONG_ANSWER_STEPS
        self.most_steps += (steps - self.most_steps) / self._sent

    def note_finished(self, seconds: float) -> None:
        self.window.note_finished()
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
