"""What an engine's own counters say of its speed and of load that no router has booked."""

import math
from collections import deque
from dataclasses import dataclass
from statistics import fmean, median

from router.routing.churn import Churn, weigh
from router.routing.placement import ANSWER_TOKENS
from router.routing.prices import LEAST_PRICE, StepTimes
from router.routing.replica import UNKNOWN_SENDER, Load, Replica

_SAMPLE_TOKENS = 4096  # fewer would measure the length of a step, not the speed of prefill
_SAMPLES = 64
_SAMPLE_PREFILLS = 64
_TRUSTED_SAMPLES = 8
_SAME_SPEED = 1.3  # measured speeds this close are noise
_TYPICAL_PROMPT_TOKENS = 2000
_FIRST_SHARE = 0.1
_FEW_REQUESTS = 8
_LEAST_OFFLOAD_PRICE = 0.02  # so that a hit on the GPU always wins a tie


@dataclass(slots=True)
class EngineReport:
    running: float = 0
    waiting: float = 0
    prefill_tokens: float = 0  # counters since the engine started
    prefill_seconds: float = 0
    prefills: float = 0
    deferred: float | None = None  # of those waiting, not for capacity; None if it does not say
    token_gaps: float = 0  # counters of the times between output tokens
    token_gaps_s: float = 0
    loaded_tokens: float = 0  # counters of hits in a tier, and of the time taken to load them
    load_seconds: float = 0
    finished: float = 0  # counters of requests that have ended, and of their time in a slot
    slot_seconds: float = 0
    steps: float = 0  # a counter of those that gave any token
    first_tokens: float = 0  # a counter of requests that have had one, or their whole result


class EngineStats:
    def __init__(self, replica: Replica) -> None:
        self.replica = replica
        self.joined_at: float | None = None  # set if it joined a fleet that was already serving
        self.churn = Churn(replica)
        self.steps = StepTimes()
        self._sampled = EngineReport()
        self._rates: deque[float] = deque(maxlen=_SAMPLES)
        # The time of each recent sample, and the tokens computed by then.
        self._totals: deque[tuple[float, float]] = deque(maxlen=2 * _TRUSTED_SAMPLES)
        self.typical_rate = 0.0  # of prefill, with whatever shared its steps
        self.has_report = False
        self._unbooked = 0
        self._uncounted = 0  # of those, the ones that no second report has shown yet
        self._is_unused = False  # by any router that we hear from, at the last report
        self._last = EngineReport()
        self._batch = 0  # the mean number of requests in its latest steps
        self._turnover = 0.0  # and of those that ended in one

    @property
    def is_measured(self) -> bool:
        return len(self._rates) >= _TRUSTED_SAMPLES

    @property
    def needs_second_report(self) -> bool:
        """Other senders seem to have added much to our load. Until that is confirmed, this engine
        looks emptier than any that has reported twice."""
        return self._uncounted > max(_FEW_REQUESTS, self.replica.requests / 2)

    def start_gradually(self, now: float) -> None:
        self.joined_at = now
        self.replica.effective_weight = self.replica.weight * _FIRST_SHARE

    def booked(self) -> int:
        return self.replica.requests - self.replica.other(UNKNOWN_SENDER).requests

    def observe(self, report: EngineReport, booked_before: int, now: float = 0) -> None:
        """`booked_before` is `booked()` as it stood when the report was asked for."""
        replica = self.replica
        self.has_report, replica.hides_senders, replica.guessed = True, False, None
        has_stepped = self._learn_steps(report)
        foreign = self._count_foreign(int(report.running + report.waiting), booked_before)
        deferred = report.deferred
        if deferred is None:
            deferred = report.waiting if self._may_be_deferring(report) else 0
        waiting = max(0, int(report.waiting - deferred))
        was_deferring, replica.is_deferring = replica.is_deferring, deferred > 0 and not waiting
        if not replica.is_deferring:
            replica.deferred_backlog = 0
        elif has_stepped or not was_deferring:
            replica.deferred_backlog = replica.backlog
        in_flight = min(booked_before, self.booked()) + foreign
        # The gauge leaves out requests that ended in its step: for embeddings, all of them.
        running = max(int(report.running), self._batch)
        replica.slots.observe(running, int(deferred), waiting, in_flight, has_stepped)
        replica.slots.note_finished(report.finished, report.slot_seconds)
        self._uncounted = max(0, self._unbooked - foreign)
        replica.window.observe(
            replica.slots.running, int(deferred), waiting > 0, in_flight, self._uncounted
        )
        each = self._usual_prefill(report)
        load = Load(foreign, min(foreign, waiting) * each, foreign * each)
        replica.set_other(UNKNOWN_SENDER, load)
        self._learn_rate(report, now)
        if report.load_seconds and report.loaded_tokens >= _SAMPLE_TOKENS:
            price = replica.prefill_rate * report.load_seconds / report.loaded_tokens
            replica.offload_price = min(1, max(_LEAST_OFFLOAD_PRICE, price))
        self.steps.observe(report.token_gaps_s, report.token_gaps, replica.tokens, replica.requests)
        self.churn.count(report.prefill_tokens)

    def forget_report(self) -> None:
        self.has_report = False
        self._uncounted = 0
        self._unbooked = self.replica.unknown_drift = self.replica.deferred_backlog = 0
        self.replica.is_deferring = self.replica.is_shared = False
        self.replica.slots.forget()
        self.replica.window.forget()
        self.replica.set_other(UNKNOWN_SENDER, Load())
        self.churn.count(None)

    def note_late(self) -> None:
        self.replica.hides_senders = True

    def _may_be_deferring(self, report: EngineReport) -> bool:
        """For a vLLM that gives no reasons. Requests may be waiting for room among the loaded
        adapters, unless some for the base model wait too, since those would pass them."""
        replica = self.replica
        unshown = max(0, self.booked() - report.running - report.waiting)
        for_base = replica.own.requests - replica.adapter_requests - unshown
        return replica.has_adapters and for_base <= report.running

    def _usual_prefill(self, report: EngineReport) -> int:
        """A guess far from the truth would send a whole queue to the first replica to correct it."""
        own, tokens, prefills = self.replica.own, report.prefill_tokens, report.prefills
        if own.requests and (missing := _SAMPLE_PREFILLS - prefills) > 0:
            # The first few differ too much between engines, so ours make up the number.
            tokens += missing * (own.tokens / own.requests - ANSWER_TOKENS)
            prefills += missing
        size = tokens / prefills if prefills else 0
        return int(size) if size >= 1 else _TYPICAL_PROMPT_TOKENS

    def _learn_steps(self, report: EngineReport) -> bool:
        """Says whether any step has ended since the last report."""
        last, self._last = self._last, report
        if (steps := report.steps - last.steps) > 0:
            outputs = report.first_tokens + report.token_gaps - last.first_tokens - last.token_gaps
            self._batch = round(outputs / steps)
            self._turnover = max(0, report.finished - last.finished) / steps
        elif not (report.running or report.waiting):
            self._batch = 0
        return steps > 0

    def _count_foreign(self, shown: int, booked_before: int) -> int:
        """The requests of unknown senders. Gauges lag the ledger, so a change needs two reports."""
        replica, booked = self.replica, max(booked_before, self.booked())
        believed = replica.other(UNKNOWN_SENDER).requests
        # Ours from the last two steps are booked and not yet shown, so they can hide as many.
        hidden = min(booked, math.ceil(2 * self._turnover))
        unbooked = max(0, shown - booked, min(believed, shown - booked + hidden))
        replica.unknown_drift = max(abs(unbooked - self._unbooked), replica.unknown_drift // 2)
        foreign, self._unbooked = sorted((unbooked, self._unbooked, believed))[1], unbooked
        was_unused, self._is_unused = self._is_unused, not booked
        if was_unused and self._is_unused:  # none of them can be ours
            foreign = believed = unbooked
        replica.is_shared = foreign > 0 and believed > 0
        return foreign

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

    @property
    def best_rate(self) -> float:
        """In a saturated engine every prompt shares its steps, and only their sum shows the speed."""
        rate, totals = self.replica.prefill_rate, self._totals
        if totals and (seconds := totals[-1][0] - totals[0][0]) > 0:
            return max(rate, (totals[-1][1] - totals[0][1]) / seconds)
        return rate


def guess_unknown_senders(engines: list[EngineStats]) -> None:
    """Takes replicas with no report to carry the mean load that unknown senders put on the others.
    They would otherwise look the emptiest to every router."""
    if silent := [engine.replica for engine in engines if not engine.has_report]:
        shown = [engine.replica.other(UNKNOWN_SENDER) for engine in engines if engine.has_report]
        usual = Load(*(round(fmean(part)) for part in zip(*shown, strict=True)))
        for replica in silent:
            replica.guessed = usual if usual.requests else None


def set_effective_weights(engines: list[EngineStats], now: float, ramp_s: float) -> None:
    """Weighs replicas of one model by speed and churn, and a newcomer by its time in service."""
    measured = [engine for engine in engines if engine.is_measured]
    usual_best = median([engine.best_rate for engine in measured] or [0])
    usual_typical = median([engine.typical_rate for engine in measured] or [0])
    price = median([e.steps.price for e in engines if e.steps.price] or [LEAST_PRICE])
    _share_rate(engines)
    settled = []
    for engine in engines:
        replica = engine.replica
        replica.load_price, weight = price, replica.weight
        if engine.is_measured and weight == 1:
            # A busy engine's best sample is luck and its typical one depends on its load, so only
            # a difference that both show is believed.
            speed = median((engine.best_rate / usual_best, engine.typical_rate / usual_typical, 1))
            if not 1 / _SAME_SPEED < speed < _SAME_SPEED:
                weight = min(4, max(0.25, speed))
        age_s = math.inf if engine.joined_at is None else now - engine.joined_at
        replica.effective_weight = (
            weight * max(_FIRST_SHARE, age_s / ramp_s) if age_s < ramp_s else weight
        )
        if age_s < ramp_s or engine.churn.counter is None:
            engine.churn.leave_out()
        else:
            settled.append(engine.churn)
    weigh(settled)


def _share_rate(engines: list[EngineStats]) -> None:
    """An engine with no sample takes the others' speed. With a default far above that, its prompts
    would seem to be done at once, and it would look the emptiest."""
    if rates := [engine.replica.prefill_rate for engine in engines if engine.typical_rate]:
        usual = median(rates)
        for engine in engines:
            if not engine.typical_rate:
                engine.replica.prefill_rate = usual
