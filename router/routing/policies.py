"""The four policies. Each names its first choice; asked again without it, it names the next."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import repeat
from typing import Literal, NamedTuple, Protocol

from router.prompt.chain import WIDTH, Prompt, fingerprint_at
from router.routing.occupancy import Match
from router.routing.replica import Replica
from router.routing.ring import Ring

PolicyName = Literal["warm", "prefix-hash", "least-load", "round-robin"]
Reason = Literal[
    "warm", "ring", "overload", "least_load", "no_prefix", "round_robin", "pinned",
    "admitted", "overdue",
]  # fmt: skip

_REQUEST_COST = 500  # however short it is, a request takes a slot and a share of each step
_HOME_DISCOUNT = 0.1  # per new token


@dataclass(frozen=True)
class Tuning:
    """Costs are in tokens of prefill. docs/benchmarks.md says where the defaults were measured."""

    miss_cost: float = 8.0  # a recomputed token also delays others and evicts their blocks
    in_flight_cost: float = 0.2  # per token of a request that is still running
    stall_cost: float = 0.1  # per new token, for each request that its prefill holds up
    hash_window_tokens: int = 512
    hash_load_factor: float = 1.25


class Score(NamedTuple):
    """How one replica stood, for the log."""

    name: str
    load: float
    held: int
    cost: float


class Choice(NamedTuple):
    replica: Replica
    reason: Reason
    held: int  # tokens of the prompt
    scores: tuple[Score, ...] = ()  # its own, and the next cheapest's
    popular: int = 0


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
        return Choice(replica, "round_robin", match.held.get(replica, 0))


class LeastLoad:
    def __init__(self, tuning: Tuning) -> None:
        self._tuning = tuning
        self._turn = 0

    def __call__(self, prompt: Prompt, match: Match, candidates: Sequence[Replica]) -> Choice:
        replica = candidates[self.cheapest(self.loads(candidates))]
        return Choice(replica, "least_load", match.held.get(replica, 0))

    def loads(self, candidates: Sequence[Replica], new_tokens: int = 0) -> list[float]:
        per_token = self._tuning.in_flight_cost
        per_request = _REQUEST_COST + self._tuning.stall_cost * new_tokens
        return [
            (r.prefill + per_token * r.tokens + per_request * r.requests) / r.speed
            for r in candidates
        ]

    def cheapest(self, costs: list[float]) -> int:
        """Gives an index. Ties take turns."""
        lowest = min(costs)
        if costs.count(lowest) == 1:
            return costs.index(lowest)
        tied = [index for index, cost in enumerate(costs) if cost == lowest]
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
            fair = (sum(r.requests for r in candidates) + 1) / sum(r.speed for r in candidates)
            if home.requests < self._tuning.hash_load_factor * fair * home.speed:
                return Choice(home, "ring", match.held.get(home, 0))
            reason = "overload"
        return self._least_load(prompt, match, candidates)._replace(reason=reason)


class Warm:
    """The least cost, where a replica's cost is

        its load + miss_cost x the tokens that it would compute + the price of those it would load

    A popular opening counts as cached everywhere, since it needs more holders. If no replica has
    more of the prompt than the others, its home on the ring gets a discount.
    """

    def __init__(self, tuning: Tuning, ring: Ring, stride: int) -> None:
        self._tuning, self._ring, self._stride = tuning, ring, stride
        self._least_load = LeastLoad(tuning)
        self.peers_unheard = False  # other routers are placing requests that we do not hear of

    def __call__(self, prompt: Prompt, match: Match, candidates: Sequence[Replica]) -> Choice:
        if not prompt.chain:
            return self._least_load(prompt, match, candidates)._replace(reason="no_prefix")
        held, popular, offloaded = match
        depths = list(map(held.get, candidates, repeat(0)))
        deepest, miss_cost = max(depths), self._tuning.miss_cost
        new_tokens = max(0, prompt.tokens - max(deepest, popular))
        loads = self._least_load.loads(candidates, new_tokens)
        costs = [
            load + miss_cost * (prompt.tokens - (depth if depth > popular else popular))
            for load, depth in zip(loads, depths, strict=True)
        ]
        if offloaded:
            for index, replica in enumerate(candidates):
                if replica in offloaded and depths[index] > popular:
                    tokens = min(offloaded[replica], depths[index] - popular)
                    costs[index] += replica.offload_price * tokens
        home, discount = None, _HOME_DISCOUNT
        if self.peers_unheard and deepest + 2 * self._stride <= prompt.opening_tokens:
            # A peer may have begun this conversation, and would have sent it to the same home.
            home, discount = self._ring.home(prompt.opening, candidates), miss_cost
        elif deepest <= popular or deepest == min(depths):
            home = self._ring.home(self._ring_key(prompt, deepest), candidates)
        if home:
            costs[candidates.index(home)] -= discount * new_tokens + 1  # it wins a tie
        best = self._least_load.cheapest(costs)
        replica = candidates[best]
        reason: Reason = "warm"
        if home and not popular < depths[best] >= new_tokens:
            reason = "ring" if replica is home else "least_load"
        elif depths[best] < deepest:
            reason = "overload"
        scores: tuple[Score, ...] = (Score(replica.name, loads[best], depths[best], costs[best]),)
        if len(costs) > 1:
            costs[best] = math.inf
            rival = costs.index(min(costs))
            scores += (Score(candidates[rival].name, loads[rival], depths[rival], costs[rival]),)
        return Choice(replica, reason, depths[best], scores, popular)

    def _ring_key(self, prompt: Prompt, known_tokens: int) -> int:
        """The first fingerprint that nobody holds, unless later turns would change it."""
        if prompt.opening and known_tokens + self._stride > prompt.opening_tokens:
            return prompt.opening
        last = len(prompt.chain) // WIDTH - 1
        return fingerprint_at(prompt.chain, min(known_tokens // self._stride, last))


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
