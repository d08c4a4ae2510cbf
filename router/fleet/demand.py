"""How many replicas each model needs, for an autoscaler. It has no I/O and no clock.

    needed = max(compute / 0.7, slots / 0.8, histories / 0.8, GPU cache) + backlog

Each part is in replicas' worth. They measure work and not latency, so the sum says about the same
whatever the pool's present size, and an autoscaler that follows it does not oscillate.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from statistics import fmean

from router.routing.engine_stats import EngineReport, EngineStats
from router.routing.replica import Replica
from router.routing.scheduler import Scheduler

SAMPLE_S = 1.0

_BUSY, _FULL = 0.7, 0.8  # the targets for an engine's time, and for its slots and cache
_MEAN_OVER_S = 60.0
_CATCH_UP_S = 120.0  # the time allowed for working off a backlog
_CACHE_READ_S = 0.02  # a decode step that reads a whole KV cache: about 60 GB at 3 TB/s
_LATE_S = 2.0  # a history matters fully if recomputing it would take this long
_MOST_PRESSURE = 2.0  # a backlog of prompts is not all needed in the caches at once
_IDLE_AFTER_S = 60.0


@dataclass
class _Mean:
    """A moving mean of amounts a second, which is a plain mean at first."""

    amount: float = 0.0
    seconds: float = 0.0

    def add(self, amount: float, seconds: float) -> None:
        kept = math.exp(-seconds / _MEAN_OVER_S)
        self.amount, self.seconds = kept * self.amount + amount, kept * self.seconds + seconds

    @property
    def value(self) -> float:
        return self.amount / self.seconds if self.seconds else 0.0


@dataclass
class _Use:
    """One model's, summed over its engines."""

    compute: _Mean = field(default_factory=_Mean)
    running: _Mean = field(default_factory=_Mean)
    gpu_cache: _Mean = field(default_factory=_Mean)
    answered: _Mean = field(default_factory=_Mean)
    pausing_tokens: _Mean = field(default_factory=_Mean)
    paused_token_s: float = 0.0  # the counter, at the last sample
    slots: float = math.inf  # of one engine
    placed: float = 0  # requests, by this router
    active_at: float = -math.inf
    needed: float = 0.0
    up: int = 0


class Demand:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._uses: dict[str, _Use] = {}
        self._reports: dict[Replica, EngineReport] = {}
        self._sampled_at: float | None = None

    def by_model(self) -> Iterator[tuple[str, int, float]]:
        """Each model that has replicas, with the servers that are up and that it needs."""
        return ((model, use.up, use.needed) for model, use in self._uses.items())

    def sample(self, now: float, up: list[Replica]) -> None:
        seconds = 0 if self._sampled_at is None else now - self._sampled_at
        engines: defaultdict[str, list[EngineStats]] = defaultdict(list)
        for replica in up:
            engines[replica.model].append(self._scheduler.stats_of(replica))
        self._uses = {model: self._uses.get(model) or _Use() for model in engines}
        for model, use in self._uses.items():
            self._measure(model, use, engines[model], seconds, now)
            use.up = sum(not engine.replica.rank for engine in engines[model]) or 1
            needed = self._needed(model, use, engines[model]) * use.up / len(engines[model])
            use.needed = round(max(needed, 1) if now < use.active_at + _IDLE_AFTER_S else 0, 2)
        self._reports = {e.replica: e.report for each in engines.values() for e in each if e.report}
        self._sampled_at = now

    def _measure(
        self, model: str, use: _Use, engines: list[EngineStats], seconds: float, now: float
    ) -> None:
        compute_s = answered = running = gpu_cache = placed = 0.0
        for engine in engines:
            replica, report = engine.replica, engine.report
            placed += replica.placed
            if not report:
                # With no metrics, an engine that has requests is taken to be needed.
                compute_s += _BUSY * seconds * bool(replica.requests)
                continue
            running += report.running
            gpu_cache += report.cache_usage
            before = self._reports.get(replica, report)
            if report.prefills >= before.prefills:  # or else it has restarted
                answered += report.prefills - before.prefills
                compute_s += _compute_s(replica, before, report)
        # The engines' counters would not do for this, since they count the canary.
        if placed != use.placed or any(engine.replica.requests for engine in engines):
            use.active_at, use.placed = now, placed
        if slots := [engine.slots for engine in engines if engine.slots]:
            use.slots = fmean(slots)
        if running > use.slots * len(engines):
            use.slots = math.inf
        paused_token_s = self._scheduler.placer.protection.pauses[model].paused_token_s
        use.pausing_tokens.add(paused_token_s - (use.paused_token_s or paused_token_s), seconds)
        use.paused_token_s = paused_token_s
        use.compute.add(compute_s, seconds)
        use.answered.add(answered, seconds)
        use.running.add(running * seconds, seconds)
        use.gpu_cache.add(gpu_cache * seconds, seconds)

    def _needed(self, model: str, use: _Use, engines: list[EngineStats]) -> float:
        scheduler, count = self._scheduler, len(engines)
        replicas = [engine.replica for engine in engines]
        recompute_s = scheduler.placer.protection.pauses[model].typical_tokens / fmean(
            replica.prefill_rate for replica in replicas
        )
        pausing = use.pausing_tokens.value * min(1, recompute_s / _LATE_S)
        histories = min(_MOST_PRESSURE, scheduler.pressure.get(model, 0)) * count
        histories += pausing / (fmean(replica.capacity_tokens for replica in replicas) or math.inf)
        room = max(use.running.value / use.slots, histories)
        needed = max(use.compute.value / _BUSY, room / _FULL, use.gpu_cache.value)
        in_routers = scheduler.waiting(model)
        waiting = in_routers + sum(engine.report.waiting for engine in engines if engine.report)
        if in_routers or waiting >= count:
            each = max(use.answered.value * _CATCH_UP_S, use.running.value, count) / count
            return max(count, needed + waiting / each)
        return needed


def _compute_s(replica: Replica, before: EngineReport, report: EngineReport) -> float:
    """Prefill, and the reading of context for each new token. The rest of a step is shared."""
    # The engine's gauge counts a shared prefix once, and our ledger leaves out the answer so far.
    share_of_cache = max(
        report.cache_usage / max(1, report.running),
        replica.tokens / max(1, replica.requests) / (replica.cache_tokens or math.inf),
    )
    decode_s = (report.generated_tokens - before.generated_tokens) * share_of_cache * _CACHE_READ_S
    return decode_s + (report.prefill_tokens - before.prefill_tokens) / replica.prefill_rate
