"""Other routers' rules, rebuilt from their descriptions, and a pooled cache, to compare with."""

import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from router.lab.engine.scheduler import BlockStore, Engine, EngineSpec
from router.prompt.chain import WIDTH, Prompt, fingerprint_at
from router.routing.occupancy import Match
from router.routing.placement import Listener, Placer
from router.routing.policies import Choice, Tuning
from router.routing.replica import Replica
from router.routing.ring import Ring


@dataclass(slots=True)
class View:
    """What a rule may know. Engine state is exact here, though a real router's would be stale."""

    prompt: Prompt
    held: Mapping[Replica, int]
    replicas: Sequence[Replica]
    engines: Mapping[str, Engine]
    ring: Ring
    stride: int

    def uncached(self, replica: Replica) -> int:
        return max(1, self.prompt.tokens - self.held.get(replica, 0))


Score = Callable[[Replica], float]  # lowest wins


def _least_requests(view: View) -> Score:
    return lambda r: r.requests


def _bounded_hash(view: View) -> Score:
    depth = min(max(1, 512 // view.stride), len(view.prompt.chain) // WIDTH)
    home = view.ring.home(fingerprint_at(view.prompt.chain, depth - 1), view.replicas)
    bound = 1.25 * (sum(r.requests for r in view.replicas) + 1) / len(view.replicas)
    return (lambda r: r is not home) if home.requests < bound else _least_requests(view)


def _match_threshold(view: View) -> Score:
    loads = [r.requests for r in view.replicas]
    uneven = max(loads) - min(loads) > 64 and max(loads) > 1.5 * min(loads)
    if uneven or max(view.held.values(), default=0) <= 0.3 * view.prompt.tokens:
        return _least_requests(view)
    return view.uncached


def _weighted(view: View) -> Score:
    queues = [len(engine.waiting) for engine in view.engines.values()]
    shortest, spread = min(queues), max(queues) - min(queues) or 1

    def score(replica: Replica) -> float:
        engine = view.engines[replica.name]
        miss = view.uncached(replica) / view.prompt.tokens
        queue = (len(engine.waiting) - shortest) / spread
        return 3 * miss + 2 * queue + 2 * engine.cache.in_use / engine.cache.capacity

    return score


def _sticky(view: View) -> Score:
    warm = {r for r in view.replicas if view.uncached(r) <= 0.2 * view.prompt.tokens}
    cold = [r for r in view.replicas if r not in warm]
    if warm and cold:
        behind = min(r.prefill for r in warm) - min(r.prefill for r in cold)
        if behind > 18 * view.engines[cold[0].name].spec.prefill_tokens_per_s:
            warm = set()
    return lambda r: r.prefill + view.uncached(r) + (1e12 if warm and r not in warm else 0)


def _product(view: View) -> Score:
    return lambda r: (r.prefill + view.uncached(r)) * (r.requests + 1)


PEER_RULES: dict[str, Callable[[View], Score]] = {
    "least-requests": _least_requests,
    "bounded-hash": _bounded_hash,  # KubeAI, and SMG's prefix_hash
    "match-threshold": _match_threshold,  # SGLang and vllm-router
    "weighted": _weighted,  # llm-d, earlier
    "sticky": _sticky,  # llm-d, now
    "product": _product,  # LMetric
}
NEVER_EVICTS = ("match-threshold",)  # its index does not model the replicas' caches
POOLED = "pooled"


class PeerPolicy:
    def __init__(self, rule: str, placer: Placer, engines: Mapping[str, Engine], seed: int) -> None:
        self._rule, self._placer, self._engines = PEER_RULES[rule], placer, engines
        self._random = random.Random(seed).random

    def __call__(self, prompt: Prompt, match: Match, candidates: Sequence[Replica]) -> Choice:
        ring, stride = self._placer.ring, self._placer.occupancy.stride
        score = self._rule(View(prompt, match.held, candidates, self._engines, ring, stride))
        replica = min(candidates, key=lambda r: (score(r), self._random()))
        return Choice(replica, "least_load", match.held.get(replica, 0))


class PooledEngine(Engine):
    """The pool is one cache as large as all the replicas', and free to read from any of them."""

    def __init__(self, spec: EngineSpec, pool: BlockStore) -> None:
        super().__init__(spec)
        self._pool = pool

    def hit_blocks(self, blocks: Sequence[int]) -> int:
        hit = max(super().hit_blocks(blocks), self._pool.match(blocks))
        self._pool.use(blocks)
        return hit


class PooledPlacer(Placer):
    def __init__(self, pool: BlockStore, stride: int, listener: Listener | None) -> None:
        super().__init__("least-load", Tuning(in_flight_cost=0.05), stride, listener)
        self._pool = pool

    def match(self, prompt: Prompt) -> Match:
        held = self._pool.match(memoryview(prompt.chain).cast("Q")) * self.occupancy.stride
        return Match(dict.fromkeys(self.replicas.values(), held), 0)
