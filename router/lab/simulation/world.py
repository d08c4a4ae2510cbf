"""Routers and engines on one virtual clock."""

import heapq
import math
import random
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any

from router.hints.sharing import BATCH_GAP_S
from router.lab.engine.hybrid import engine_for
from router.lab.engine.scheduler import BlockStore, Request
from router.lab.simulation import baselines
from router.lab.simulation.arrivals import Arrival
from router.lab.simulation.gpu import Gpu
from router.lab.simulation.routers import SimRouter
from router.lab.simulation.setup import OUR_POLICIES, Setup
from router.prompt.chain import digest
from router.routing.job import Flow, Job
from router.routing.placement import Lease
from router.routing.queue import Answer

_SCRAPE_S = 1.0
_EARLY_SCRAPE_S = 0.25  # about what the router's ration of early scrapes allows
_SHORTEST_TICK_S = 0.05  # a router's own is shorter, which would only slow the simulation


@dataclass(slots=True, eq=False)
class Outcome:
    """What became of one request. Times count from its arrival."""

    arrival: Arrival
    at: float
    group: str = ""  # of the agents that sent it
    lease: Lease | None = None
    prefill: Lease | None = None  # if it was split
    job: Job | None = None
    first_token_s: float = math.inf  # stays so if it was refused
    total_s: float = math.inf
    cached: int = 0
    loaded: int = 0  # of those, from the CPU tier

    @property
    def held_s(self) -> float:
        return (self.job and self.job.held_s) or 0


class World:
    def __init__(
        self, setup: Setup, on_end: Callable[[Outcome], bool] = lambda outcome: True
    ) -> None:
        """`on_end` hears of each request that ends, and returns False to stop the run."""
        self.setup, self._on_end = setup, on_end
        self.now = 0.0
        self._events: list[tuple[float, int, Callable[..., None], tuple[Any, ...]]] = []
        self._order = count()
        self._unfinished: float = 0
        self._deal = random.Random(setup.seed)
        spec = setup.engine
        pool = BlockStore(setup.replicas * spec.cache_tokens // spec.block_tokens)
        self.gpus: dict[str, Gpu] = {}
        for index in range(setup.replicas):
            pooled = setup.policy == baselines.POOLED
            engine = baselines.PooledEngine(spec, pool) if pooled else engine_for(spec)
            speed = setup.speeds[index % len(setup.speeds)]
            self.gpus[f"replica{setup.seed}-{index}"] = Gpu(self, engine, speed)
        engines = {name: gpu.engine for name, gpu in self.gpus.items()}
        self.routers = [SimRouter(setup, engines, pool) for _ in range(setup.routers)]
        self._tenants: set[str] = set()
        self._is_sharing = False
        self.sends_rollouts = False  # as on the token route

    def add_replica(self) -> None:
        name = f"replica{self.setup.seed}-{len(self.gpus)}"
        self.gpus[name] = Gpu(self, engine_for(self.setup.engine), 1)
        for router in self.routers:
            router.add_replica(name)

    def remove_replica(self) -> None:
        """The newest goes, as in a Deployment. It finishes its requests."""
        for router in self.routers:
            router.remove_replica()

    def at(self, time: float, action: Callable[..., None], *arguments: Any) -> None:
        heapq.heappush(self._events, (time, next(self._order), action, arguments))

    def after(self, delay: float, action: Callable[..., None], *arguments: Any) -> None:
        self.at(self.now + delay, action, *arguments)

    def prefilled(self, request: Request) -> None:
        outcome = request.owner
        if request.is_received:
            for router in self.routers:
                router.awaited.get(outcome.lease.replica, {}).pop(outcome.lease, None)
        else:
            outcome.cached, outcome.loaded = request.cached, request.loaded
        if request.is_received or not outcome.prefill:
            outcome.first_token_s = self.now - outcome.at
            outcome.lease.prefilled()

    def finished(self, request: Request) -> None:
        outcome, now = request.owner, self.now
        if outcome.prefill and not request.is_received:
            outcome.prefill.close(now=now, cached_tokens=request.cached)
            self._call(outcome, outcome.lease, outcome.arrival.output_tokens, is_received=True)
            return
        outcome.total_s = now - outcome.at
        # Only our own router corrects its record from what replies report.
        reported = outcome.cached if self.setup.policy in OUR_POLICIES else None
        outcome.lease.close(output_tokens=request.output_tokens, now=now, cached_tokens=reported)
        self.ended(outcome)

    def ended(self, outcome: Outcome) -> None:
        self._unfinished = self._unfinished - 1 if self._on_end(outcome) else -1

    def run(self, arrivals: list[Arrival], times: Iterable[float] = ()) -> list[Outcome]:
        """`times`, if given, replace the arrivals' own."""
        outcomes = list(map(Outcome, arrivals, times or (arrival.at for arrival in arrivals)))
        self._unfinished = len(outcomes)
        self._play(iter(outcomes))
        return outcomes

    def run_until(self, seconds: float) -> None:
        """For a caller that sends requests from events of its own."""
        self._unfinished = math.inf
        self.at(seconds, setattr, self, "_unfinished", 0)
        self._play(iter(()))

    def send(self, outcome: Outcome) -> None:
        router = self._deal.choice(self.routers)
        if self.setup.deals_by_tenant:
            router = self.routers[sum(outcome.arrival.tenant.encode()) % len(self.routers)]
        job = outcome.job = Job(outcome.arrival.prompt, flow=self._flow(outcome.arrival.tenant))
        job.max_hold_s, job.is_rollout = self.setup.longest_hold_s, self.sends_rollouts
        if answer := router.scheduler.submit(job, self.now):
            self._send(outcome, router, answer)
        else:
            job.deliver = partial(self._send, outcome, router)

    def _flow(self, tenant: str) -> Flow:
        """Traffic with several tenants stands for a config that lists them."""
        self._tenants.add(tenant)
        weight, priority = self.setup.tenants.get(tenant, (1, 0))
        return Flow(digest(tenant), weight, priority, has_rivals=len(self._tenants) > 1)

    def _play(self, coming: Iterator[Outcome]) -> None:
        due, events = next(coming, None), self._events
        scrape_at = early_at = tick_at = 0.0
        while self._unfinished > 0:
            if self.now >= early_at and self.setup.policy in OUR_POLICIES:
                self._scrape(is_early=self.now < scrape_at)
                early_at = self.now + _EARLY_SCRAPE_S
                scrape_at = scrape_at if self.now < scrape_at else self.now + _SCRAPE_S
            tick_at = self._tick(tick_at)
            if self.routers[0].outbox and not self._is_sharing:
                self._plan_sharing()
            next_at = min(events[0][0] if events else math.inf, tick_at)
            if due and due.at <= next_at:
                self.now = due.at
                self.send(due)
                due = next(coming, None)
            elif events and events[0][0] == next_at:
                self.now, _, action, arguments = heapq.heappop(events)
                action(*arguments)
            else:
                self.now = next_at

    def _tick(self, due_at: float) -> float:
        """Gives the time of the next tick."""
        next_at = math.inf
        for router in self.routers:
            while router.scheduler.queue.jobs and (router.has_changed or self.now >= due_at):
                router.has_changed = False
                router.scheduler.tick(self.now)
                if not router.has_changed:
                    break
            if router.scheduler.queue.jobs:
                next_at = min(next_at, self.now + max(_SHORTEST_TICK_S, router.scheduler.tick_s))
        return min(next_at, due_at) if self.now < due_at and next_at < math.inf else next_at

    def _scrape(self, is_early: bool) -> None:
        for router in self.routers:
            for replica in router.wanted_reports if is_early else router.replicas:
                report = self.gpus[replica.name].report()
                router.scheduler.observe(replica, report, replica.booked, self.now)
            router.wanted_reports.clear()

    def _plan_sharing(self) -> None:
        if any(router.outbox and router.outbox.has_news.is_set() for router in self.routers):
            self._is_sharing = True
            self.after(min(BATCH_GAP_S, self.setup.hint_delay_s or 0), self._share)

    def _share(self) -> None:
        self._is_sharing = False
        delay_s = max(0, (self.setup.hint_delay_s or 0) - BATCH_GAP_S)
        for router in self.routers:
            assert router.outbox
            batch = router.outbox.take(router.scheduler.peer_lines.news())
            for peer in self.routers:
                if peer is not router:
                    self.after(delay_s, peer.hear, batch, self.now + delay_s)

    def _send(self, outcome: Outcome, router: SimRouter, answer: Answer) -> None:
        if isinstance(answer, Exception):
            raise answer
        if not isinstance(answer, Lease):
            self.ended(outcome)
            return
        outcome.lease, outcome.prefill = answer, router.split(answer, self.now)
        if outcome.prefill:
            self._call(outcome, outcome.prefill, 1)
        else:
            self._call(outcome, answer, outcome.arrival.output_tokens)

    def _call(self, outcome: Outcome, lease: Lease, output: int, is_received: bool = False) -> None:
        arrival = outcome.arrival
        request = Request(
            arrival.blocks,
            arrival.prompt.tokens,
            output,
            outcome,
            is_received,
            arrival.recorded_hit,
        )
        self.after(self.setup.engine.overhead_s, self.gpus[lease.replica.name].add, request)
