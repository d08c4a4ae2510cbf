"""The four policies. Each names its first choice; asked again without it, it names the next."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import repeat
from operator import attrgetter
from typing import Literal, NamedTuple, Protocol

from router.prompt.chain import WIDTH, Prompt, fingerprint_at
from router.routing.loads import price_loads
from router.routing.occupancy import Match
from router.routing.replica import Replica
from router.routing.ring import Ring

PolicyName = Literal["warm", "prefix-hash", "least-load", "round-robin"]
Reason = Literal[
    "warm", "ring", "overload", "least_load", "no_prefix", "round_robin", "pinned",
    "admitted", "overdue",
]  # fmt: skip

# Per new token, how much more load a ring home may carry than the least loaded replica.
_HOME_SLACK = 0.1
# The most that churn can change a cost, per token of the prompt and again per new token. That is
# about the load of one such request, so churn breaks ties and cannot outweigh real load.
_MOST_CHURN = 0.15

_churn = attrgetter("churn")


@dataclass(frozen=True)
class Tuning:
    """Costs are in tokens of prefill. docs/benchmarks.md says where the defaults were measured."""

    miss_cost: float = 8.0  # a recomputed token also delays others and evicts their blocks
    # These two are learnt from the engines unless they are set.
    in_flight_cost: float | None = None  # per token of a request that is still running
    stall_cost: float | None = None  # per new token, for each request that its prefill holds up
    churn_cost: float = 0.4  # per token of a replica's churn
    hash_window_tokens: int = 512
    hash_load_factor: float = 1.25


class Choice(NamedTuple):
    replica: Replica
    reason: Reason
    is_common_hit: bool = False  # every candidate holds as much of the prompt on its GPU

    @property
    def is_movable(self) -> bool:
        """Another candidate would lose no hit that is worth waiting for."""
        return self.is_common_hit or self.reason in ("ring", "least_load", "no_prefix")


class Policy(Protocol):
    def __call__(self, prompt: Prompt, match: Match, candidates: Sequence[Replica]) -> Choice: ...


class RoundRobin:
    def __init__(self) -> None:
        self._last_turn: dict[str, int] = {}
        self._turn = 0

    def __call__(self, prompt: Prompt, match: Match, candidates: Sequence[Replica]) -> Choice:
        # Longest unused first, so that models which share the router do not skip each other's turn.
        replica = min(candidates, key=lambda candidate: self._last_turn.get(candidate.name, 0))
        self._turn += 1
        self._last_turn.pop(replica.name, None)
        self._last_turn[replica.name] = self._turn
        if len(self._last_turn) > 4096:
            del self._last_turn[next(iter(self._last_turn))]
        return Choice(replica, "round_robin")


class LeastLoad:
    def __init__(self, tuning: Tuning) -> None:
        self._tuning = tuning
        self._turn = 0

    def __call__(self, prompt: Prompt, match: Match, candidates: Sequence[Replica]) -> Choice:
        return Choice(self.cheapest(candidates, self.loads(candidates)), "least_load")

    def loads(
        self, candidates: Sequence[Replica], per_request: float = 0, is_cold: bool = True
    ) -> list[float]:
        if (per_token := self._tuning.in_flight_cost) is None:
            per_token = candidates[0].load_price
        return price_loads(candidates, per_token, per_request, is_cold)

    def cheapest(self, candidates: Sequence[Replica], costs: list[float]) -> Replica:
        lowest = min(costs)
        if costs.count(lowest) == 1:
            return candidates[costs.index(lowest)]
        tied = [replica for replica, cost in zip(candidates, costs, strict=True) if cost == lowest]
        self._turn += 1
        return tied[self._turn % len(tied)]


class PrefixHash:
    """A fixed leading window on the ring, with bounded load."""

    def __init__(self, tuning: Tuning, ring: Ring, stride: int) -> None:
        self._tuning, self._ring, self._stride = tuning, ring, stride
        self._least_load = LeastLoad(tuning)

    def __call__(self, prompt: Prompt, match: Match, candidates: Sequence[Replica]) -> Choice:
        reason: Reason = "no_prefix"
        if prompt.chain:
            window = max(1, self._tuning.hash_window_tokens // self._stride)
            key = fingerprint_at(prompt.chain, min(window, len(prompt.chain) // WIDTH) - 1)
            home = self._ring.home(key, candidates)
            fair = (sum(r.requests for r in candidates) + 1) / sum(
                r.effective_weight for r in candidates
            )
            if home.requests < self._tuning.hash_load_factor * fair * home.effective_weight:
                return Choice(home, "ring")
            reason = "overload"
        return Choice(self._least_load(prompt, match, candidates).replica, reason)


class Warm:
    """The least load plus the price of recomputing; a new prefix goes to its home on the ring."""

    def __init__(self, tuning: Tuning, ring: Ring, stride: int) -> None:
        self._tuning, self._ring, self._stride = tuning, ring, stride
        self._least_load = LeastLoad(tuning)
        self.peers_unheard = False  # other routers are placing requests that we do not hear of

    def __call__(self, prompt: Prompt, match: Match, candidates: Sequence[Replica]) -> Choice:
        if not prompt.chain:
            return Choice(self._least_load(prompt, match, candidates).replica, "no_prefix")
        held, popular, offloaded = match
        depths = list(map(held.get, candidates, repeat(0)))
        deepest, miss_cost = max(depths), self._tuning.miss_cost
        new_tokens = max(0, prompt.tokens - max(deepest, popular))
        stall_cost = self._tuning.stall_cost
        per_request = new_tokens * (candidates[0].load_price if stall_cost is None else stall_cost)
        is_cold = deepest <= popular or deepest == min(depths)
        loads = self._least_load.loads(candidates, per_request, is_cold)
        if any(map(_churn, candidates)):
            self._add_churn(loads, candidates, _MOST_CHURN * (prompt.tokens + new_tokens))
        if offloaded:
            _add_loading(loads, candidates, depths, popular, offloaded)
        if self.peers_unheard and deepest + 2 * self._stride <= prompt.opening_tokens:
            # A peer may have begun this conversation, and would have sent it to the same home.
            home = self._ring.home(prompt.opening, candidates)
            return self._home_within(miss_cost * new_tokens, home, candidates, loads)
        if is_cold:
            home = self._ring.home(self._ring_key(prompt, deepest), candidates)
            choice = self._home_within(_HOME_SLACK * new_tokens, home, candidates, loads)
            if deepest > popular and deepest >= new_tokens:
                return Choice(choice.replica, "warm", is_common_hit=not offloaded)
            return choice

        # A popular opening needs more holders, so missing it costs only this request's wait.
        costs = [
            load - (miss_cost * (depth - popular) if depth > popular else depth - popular)
            for load, depth in zip(loads, depths, strict=True)
        ]
        replica = self._least_load.cheapest(candidates, costs)
        return Choice(replica, "warm" if held.get(replica) == deepest else "overload")

    def _add_churn(self, loads: list[float], candidates: Sequence[Replica], most: float) -> None:
        for index, replica in enumerate(candidates):
            if replica.churn:
                loads[index] += max(-most, min(most, self._tuning.churn_cost * replica.churn))

    def _ring_key(self, prompt: Prompt, known_tokens: int) -> int:
        """The first fingerprint that nobody holds, unless later turns would change it."""
        if prompt.opening and known_tokens + self._stride > prompt.opening_tokens:
            return prompt.opening
        last = len(prompt.chain) // WIDTH - 1
        return fingerprint_at(prompt.chain, min(known_tokens // self._stride, last))

    def _home_within(
        self, slack: float, home: Replica, candidates: Sequence[Replica], loads: list[float]
    ) -> Choice:
        if loads[candidates.index(home)] <= min(loads) + slack:
            return Choice(home, "ring")
        return Choice(self._least_load.cheapest(candidates, loads), "least_load")


def _add_loading(
    loads: list[float],
    candidates: Sequence[Replica],
    depths: list[int],
    popular: int,
    offloaded: Mapping[Replica, int],
) -> None:
    """A hit below the GPU has to be loaded first. Unlike prefill, that holds up nobody else."""
    for index, replica in enumerate(candidates):
        if replica in offloaded and depths[index] > popular:
            tokens = min(offloaded[replica], depths[index] - popular)
            loads[index] += replica.offload_price * tokens


def make_policy(name: PolicyName, tuning: Tuning, ring: Ring, stride: int) -> Policy:
    match name:
        case "warm":
            return Warm(tuning, ring, stride)
        case "prefix-hash":
            return PrefixHash(tuning, ring, stride)
        case "least-load":
            return LeastLoad(tuning)
        case "round-robin":
            return RoundRobin()
