"""What an engine's scrapes say of its speed, its queue, and load that no router has booked."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

from router.routing.replica import UNKNOWN_SENDER, Load, Replica

_SAMPLE_TOKENS = 4096  # fewer would measure the length of a step, not the speed of prefill
_SAMPLES, _TRUSTED_SAMPLES = 64, 8
_PROMPT_SCRAPE_S = 0.5  # slower scrapes would raise the limit on requests too slowly
_SAME_SPEED = 1.3  # measured speeds this close are noise
_LEAST_OFFLOAD_PRICE = 0.02  # so that a hit on the GPU always wins a tie


@dataclass(slots=True)
class EngineReport:
    running: float = 0
    waiting: float = 0  # for capacity
    deferred: float = 0  # waiting for something else, such as an adapter
    prefill_tokens: float = 0  # counters since the engine started
    prefill_seconds: float = 0
    prefills: float = 0
    generated_tokens: float = 0
    cache_usage: float = 0  # the share of the GPU's cache that running requests hold
    loaded_tokens: float = 0  # counters of hits in a tier, and of the time taken to load them
    load_seconds: float = 0
    hit_tokens: float | None = None  # a counter, over all tiers
    took_s: float = 0  # the scrape


class EngineStats:
    def __init__(self, replica: Replica) -> None:
        self.replica = replica
        self.typical_rate = 0.0  # of prefill, with whatever shared its steps
        self._sampled = EngineReport()
        self._rates: deque[float] = deque(maxlen=_SAMPLES)
        # The time of each recent sample, and the tokens computed by then.
        self._totals: deque[tuple[float, float]] = deque(maxlen=2 * _TRUSTED_SAMPLES)
        self._booked = self._unbooked = 0  # requests, at the last scrape
        self._queues: deque[bool] = deque(maxlen=3)
        self.report: EngineReport | None = None  # of the last scrape, unless it failed
        self.slots = 0.0  # the most that it has run, if a queue has stood behind that many
        self._most_running = 0.0

    @property
    def is_measured(self) -> bool:
        return len(self._rates) >= _TRUSTED_SAMPLES

    @property
    def best_rate(self) -> float:
        """In a saturated engine every prompt shares its steps, and only their sum shows the speed."""
        rate, totals = self.replica.prefill_rate, self._totals
        if totals and (seconds := totals[-1][0] - totals[0][0]) > 0:
            return max(rate, (totals[-1][1] - totals[0][1]) / seconds)
        return rate

    @property
    def refill_s(self) -> float:
        """The time that it takes to compute its whole GPU cache, or its tier if it has only that."""
        replica = self.replica
        tokens = replica.cache_tokens or replica.capacity_tokens
        return tokens / (self.typical_rate or replica.prefill_rate)

    def observe(self, report: EngineReport | None, booked_before: int, now: float) -> None:
        replica = self.replica
        self.report = report
        if report is None:
            self._forget()
            return
        shown = int(report.running + report.waiting + report.deferred)
        # Gauges lag the ledger, so a change in unknown senders' requests needs two scrapes.
        unbooked = max(0, shown - max(booked_before, replica.booked))
        unknown = sorted((unbooked, self._unbooked, replica.other(UNKNOWN_SENDER).requests))[1]
        self._unbooked, waiting = unbooked, int(report.waiting)
        each = int(report.prefill_tokens / (report.prefills or 1))
        replica.set_other(
            UNKNOWN_SENDER, Load(unknown, min(unknown, waiting) * each, unknown * each)
        )
        # The gauge of running requests leaves out those that take one step, as embeddings do.
        booked = min(booked_before, replica.booked)
        running, self._booked = max(shown, min(booked, self._booked)) - waiting, booked
        if not waiting and report.took_s > _PROMPT_SCRAPE_S:
            replica.running = math.inf
        elif waiting or not running <= replica.running < math.inf:
            replica.running = running
        # When a whole batch ends in one step, a full engine shows no queue for a moment.
        self._queues.append(waiting > 0)
        replica.has_queue = any(self._queues)
        if report.running > self._most_running:
            self._most_running, self.slots = report.running, 0
        elif report.running == self._most_running and sum(self._queues) == self._queues.maxlen:
            self.slots = report.running
        replica.deferred_backlog = replica.backlog if report.deferred and not waiting else 0
        self._learn_rate(report, now)
        if report.load_seconds and report.loaded_tokens >= _SAMPLE_TOKENS:
            price = replica.prefill_rate * report.load_seconds / report.loaded_tokens
            replica.offload_price = min(1, max(_LEAST_OFFLOAD_PRICE, price))

    def _forget(self) -> None:
        """A scrape has failed or come late. An old count must not keep requests waiting."""
        replica, self._unbooked = self.replica, 0
        self._queues.clear()
        replica.running, replica.has_queue, replica.deferred_backlog = math.inf, False, 0

    def _learn_rate(self, report: EngineReport, now: float) -> None:
        tokens = report.prefill_tokens - self._sampled.prefill_tokens
        seconds = report.prefill_seconds - self._sampled.prefill_seconds
        if tokens < 0:
            self._sampled = report
            self._totals.clear()
        elif tokens >= _SAMPLE_TOKENS and seconds > 0:
            self._sampled = report
            self._rates.append(tokens / seconds)
            # Sharing a step only ever makes prefill look slower, so the best sample is truest.
            self.replica.prefill_rate = max(self._rates)
            self.typical_rate = median(self._rates)
            self._totals.append((now, report.prefill_tokens))


def compare_speeds(engines: Sequence[EngineStats]) -> None:
    """For the engines of one model. One that has no sample yet takes the others' prefill rate."""
    sampled = [engine for engine in engines if engine.typical_rate] or engines
    usual_rate = median(engine.replica.prefill_rate for engine in sampled)
    usual_best = median(engine.best_rate for engine in sampled)
    usual_typical = median(engine.typical_rate for engine in sampled)
    for engine in engines:
        replica = engine.replica
        replica.speed = replica.weight
        if not engine.typical_rate:
            replica.prefill_rate = usual_rate
        elif engine.is_measured and replica.weight == 1:
            # A busy engine's best sample is luck and its typical one depends on its load, so only
            # a difference that both show is believed.
            speed = median((engine.best_rate / usual_best, engine.typical_rate / usual_typical, 1))
            if not 1 / _SAME_SPEED < speed < _SAME_SPEED:
                replica.speed = min(4, max(0.25, speed))


def guess_unknown_senders(engines: Sequence[EngineStats]) -> None:
    """Assumes that a replica with no scrape has as much load from unknown senders as the others.
    It would otherwise look the emptiest to every router."""
    shown = [engine.replica.other(UNKNOWN_SENDER) for engine in engines if engine.report]
    usual = Load(*(sum(part) // len(shown) for part in zip(*shown, strict=True)))
    for engine in engines:
        if not engine.report:
            engine.replica.set_other(UNKNOWN_SENDER, usual)
