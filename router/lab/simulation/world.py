"""Routers and engines on one virtual clock."""

import heapq
import math
import random
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any, Literal, cast, get_args

import msgspec

from router.fleet.cache_sizes import sizes_of
from router.fleet.metrics_page import EnginePage
from router.lab.engine.profiles import DEFAULT_ENGINE
from router.lab.engine.scheduler import BlockStore, Engine, EngineSpec, Request
from router.lab.simulation import baselines
from router.lab.simulation.arrivals import Arrival
from router.lab.simulation.gpu import Gpu
from router.routing.bookings import Bookings
from router.routing.conversations import Conversation
from router.routing.dispatch import Dispatcher, QueueLimits
from router.routing.engine_stats import EngineStats, set_effective_weights
from router.routing.hold import TICK_S, Hold, Turn
from router.routing.patience import STREAM_S
from router.routing.placement import Lease, Placer
from router.routing.policies import PolicyName, Tuning
from router.routing.queue import Answer, Flow, Job
from router.routing.replica import Replica
from router.routing.splitting import SPLIT_ABOVE_TOKENS, book_prefill, unarrived_tokens

_OUR_POLICIES = get_args(PolicyName)
POLICIES = (*_OUR_POLICIES, *baselines.PEER_RULES, baselines.POOLED)

_SCRAPE_S = 1.0
_QUEUE_TICK_S = 0.05


@dataclass(frozen=True)
class Setup:
    replicas: int = 8
    policy: str = "warm"
    prefillers: int = 0  # of the replicas; the rest then decode
    split_above_tokens: int = SPLIT_ABOVE_TOKENS
    engine: EngineSpec = field(default_factory=lambda: replace(DEFAULT_ENGINE, block_tokens=512))
    tuning: Tuning = field(default_factory=Tuning)
    limits: QueueLimits = field(default_factory=QueueLimits)
    longest_hold_s: float = STREAM_S  # 0 turns the hold off
    routers: int = 1
    hint_delay_s: float | None = 0.02  # None if the routers share nothing
    speeds: tuple[float, ...] = (1.0,)  # dealt to the replicas in turn, for a mixed fleet
    tier_size: Literal["reported", "assumed", "ignored"] = "reported"  # what routers know of it
    seed: int = 1


@dataclass(slots=True, eq=False)
class Outcome:
    """What became of one request. Times count from its arrival."""

    arrival: Arrival
    at: float
    lease: Lease | None = None
    prefill: Lease | None = None  # if it was split
    turn: Turn | None = None
    hold: Hold | None = None
    held_s: float = 0.0
    first_token_s: float = math.inf  # stays so if it was refused
    total_s: float = math.inf
    cached: int = 0
    loaded: int = 0  # of those, from the CPU tier


class _Router:
    def __init__(self, world: "World", name: str, pool: BlockStore) -> None:
        setup, self.name, self._world = world.setup, name, world
        grain, limits = setup.engine.block_tokens, QueueLimits(max_requests=0)
        if setup.policy == baselines.POOLED:
            self.placer: Placer = baselines.PooledPlacer(pool, grain)
        elif setup.policy in baselines.PEER_RULES:
            self.placer = Placer("least-load", setup.tuning, grain)
            engines = {name: gpu.engine for name, gpu in world.gpus.items()}
            self.placer.policy = baselines.PeerPolicy(
                setup.policy, self.placer, engines, setup.seed
            )
        else:
            self.placer = Placer(cast(PolicyName, setup.policy), setup.tuning, grain)
            limits = setup.limits
        size = 1 << 60 if setup.policy in baselines.NEVER_EVICTS else setup.engine.cache_tokens
        offload_tokens = setup.engine.offload_tokens * (setup.tier_size != "ignored")
        shown = EnginePage(caching=setup.engine.caching, offloads=bool(offload_tokens))
        shown.cpu_tokens = offload_tokens if setup.tier_size == "reported" else None
        self.replicas = [Replica(name) for name in world.gpus]
        for replica in self.replicas:
            replica.resize(*sizes_of(shown, size))
            replica.block_tokens = grain
        self.engines = [EngineStats(replica) for replica in self.replicas]
        self.placer.set_members(self.replicas)
        self.prefillers = self.replicas[: setup.prefillers]
        decoders = self.replicas[setup.prefillers :]
        self.dispatcher = Dispatcher(self.placer, limits, lambda constraint: decoders)
        # Each decoder's leases whose KV is with a prefiller, and the tokens that it had of each.
        self.awaited: dict[Replica, dict[Lease, int]] = {replica: {} for replica in decoders}
        self.hold: Hold | None = None
        if setup.policy == "warm" and setup.longest_hold_s and limits.max_requests:
            self.hold = Hold(Bookings(name, grain), self.dispatcher.candidates, limits.max_requests)
        if setup.routers > 1 and setup.hint_delay_s is not None:
            self.placer.listener = self
            if self.hold:
                self.hold.bookings.report = self._report

    def split(self, lease: Lease) -> Lease | None:
        """The prefill leg, if the router's rule wants one."""
        awaited, world = self.awaited[lease.replica], self._world
        unarrived = unarrived_tokens(lease, awaited.items())
        own_tokens, above = lease.cached - unarrived, world.setup.split_above_tokens
        prefill = book_prefill(self.placer, lease, self.prefillers, world.now, above, unarrived)
        if prefill:
            awaited[lease] = own_tokens
        return prefill

    def _report(self, conversation: Conversation, lost_tokens: int) -> None:
        def deliver(hold: Hold, report: Conversation) -> None:
            hold.hear(report, lost_tokens, self._world.now)

        for peer in self._world.routers:
            if peer is not self and peer.hold:
                twin = conversation.replica and peer.placer.replicas[conversation.replica.name]
                report = msgspec.structs.replace(conversation, replica=twin, router=self.name)
                self._world.after(self._world.setup.hint_delay_s or 0, deliver, peer.hold, report)

    def recorded(self, replica: Replica, chain: bytes, unnamed_tokens: int) -> None:
        self._tell_peers(
            replica,
            lambda peer, twin: peer.occupancy.record(
                twin, chain, unnamed_tokens, is_request=bool(chain)
            ),
        )

    def taken_back(self, replica: Replica, chain: bytes) -> None:
        self._tell_peers(replica, lambda peer, twin: peer.occupancy.take_back(twin, chain))

    def voided(self, replica: Replica) -> None:
        self._tell_peers(replica, lambda peer, twin: peer.occupancy.clear(twin))

    def emptied(self, replica: Replica, kept_tokens: int) -> None:
        self._tell_peers(
            replica, lambda peer, twin: peer.occupancy.clear(twin, kept_tokens, kept_tokens)
        )

    def load_changed(self, replica: Replica) -> None:
        load = replica.published
        self._tell_peers(replica, lambda peer, twin: twin.set_other(self.name, load))

    def _tell_peers(self, replica: Replica, apply: Callable[[Placer, Replica], object]) -> None:
        def deliver() -> None:
            for peer in self._world.routers:
                if peer is not self:
                    apply(peer.placer, peer.placer.replicas[replica.name])

        self._world.after(self._world.setup.hint_delay_s or 0, deliver)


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
            engine = baselines.PooledEngine(spec, pool) if pooled else Engine(spec)
            speed = setup.speeds[index % len(setup.speeds)]
            self.gpus[f"replica{setup.seed}-{index}"] = Gpu(self, engine, speed)
        self.routers = [_Router(self, f"router{n}", pool) for n in range(setup.routers)]
        self._has_room = False
        for router in self.routers:
            router.placer.on_room = self._note_room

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
        reported = outcome.cached if self.setup.policy in _OUR_POLICIES else None
        outcome.lease.close(output_tokens=request.output_tokens, now=now, cached_tokens=reported)
        self.ended(outcome)

    def ended(self, outcome: Outcome) -> None:
        if outcome.hold and outcome.turn:
            outcome.hold.ended(outcome.turn, self.now, outcome.cached)
            outcome.turn = None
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
        job = Job(outcome.arrival.prompt, flow=Flow(outcome.arrival.tenant))
        if router.hold:
            outcome.hold = router.hold
            outcome.turn = turn = router.hold.arrive(job, self.now, self.setup.longest_hold_s)
            if turn and turn.is_held:
                turn.resume = lambda: self.after(0, self._dispatch, outcome, router, job)
                return
        self._dispatch(outcome, router, job)

    def _play(self, coming: Iterator[Outcome]) -> None:
        due = next(coming, None)
        scrape_at = tick_at = hold_at = 0.0
        events = self._events
        while self._unfinished > 0:
            waiting = [router.dispatcher for router in self.routers if router.dispatcher.queue]
            if self._has_room or self.now >= tick_at:
                self._has_room, tick_at = False, self.now + _QUEUE_TICK_S
                for dispatcher in waiting:
                    dispatcher.release(self.now)
            holding = [router.hold for router in self.routers if router.hold and router.hold.held]
            if holding and self.now >= hold_at:
                hold_at = self.now + TICK_S
                for hold in holding:
                    hold.release(self.now)
            if self.now >= scrape_at:
                scrape_at = self.now + _SCRAPE_S
                self._scrape()
            next_at = min(events[0][0] if events else math.inf, tick_at if waiting else math.inf)
            next_at = min(next_at, hold_at) if holding else next_at
            if due and due.at <= next_at:
                self.now = due.at
                self.send(due)
                due = next(coming, None)
            elif events and events[0][0] == next_at:
                self.now, _, action, arguments = heapq.heappop(events)
                action(*arguments)
            else:
                self.now = next_at

    def _note_room(self) -> None:
        self._has_room = True

    def _scrape(self) -> None:
        if self.setup.policy not in _OUR_POLICIES:
            return
        for router in self.routers:
            for engine, gpu in zip(router.engines, self.gpus.values(), strict=True):
                engine.observe(gpu.report(), engine.booked(), self.now)
            set_effective_weights(router.engines[self.setup.prefillers :], self.now, 0)
            if router.prefillers:
                set_effective_weights(router.engines[: self.setup.prefillers], self.now, 0)

    def _dispatch(self, outcome: Outcome, router: _Router, job: Job) -> None:
        outcome.held_s = self.now - outcome.at
        if lease := router.dispatcher.submit(job, self.now):
            self._send(outcome, router, lease)
        else:
            job.deliver = lambda answer: self._send(outcome, router, answer)
            router.dispatcher.wait(job, self.now)

    def _send(self, outcome: Outcome, router: _Router, answer: Answer) -> None:
        if isinstance(answer, Exception):
            raise answer
        if not isinstance(answer, Lease):
            self.ended(outcome)
            return
        outcome.lease = answer
        if outcome.hold and outcome.turn:
            outcome.hold.placed(outcome.turn, answer)
        outcome.prefill = router.split(answer) if router.prefillers else None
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
