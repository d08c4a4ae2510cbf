"""Finds the rate that a fleet can keep up, and the fleet that can keep up with a rate.

Meeting the SLO for one run is not enough: a short run can end before a growing backlog breaks it.
So a run is made long enough to show that, its waits must not be growing, and no answer is less than
what computing the new tokens alone would take.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterable
from dataclasses import replace
from statistics import fmean

from router.config.base import ConfigError
from router.lab.engine.scheduler import EngineSpec
from router.lab.simulation.arrivals import Arrival, Scope
from router.lab.simulation.capacity import RESOLUTION, WARM_UP, Slo, highest, run_within
from router.lab.simulation.setup import Setup
from router.lab.simulation.traffic import Traffic
from router.lab.simulation.world import Outcome

MAX_REPLICAS = 1024
MOST_REQUESTS = 50_000  # that a run is lengthened to. A search then takes minutes.

_LEAST_S = 30.0
_LEAST_ANSWERS = 20  # a run lasts this many times as long as an answer takes on an idle engine
_LONGER = 1.25  # lengths rise in steps, so that the trials of one search share them
_GROWTH, _NOISE = 0.02, 0.1  # that waits may show: in seconds a second, and as a share of the SLO
_TRADES = 3


def prefill_s(arrivals: list[Arrival], engine: EngineSpec) -> float:
    """The mean time that a judged request's prefill would take with one endless cache."""
    seen: set[int] = set()
    times = []
    for arrival in arrivals:
        known = bisect_left(arrival.blocks, True, key=lambda block: block not in seen)
        seen.update(arrival.blocks[known:])
        hit = max(known * engine.block_tokens, arrival.recorded_hit) * engine.caching
        times.append(engine.prefill_s(max(1, arrival.prompt.tokens - hit), after=hit))
    return fmean(times[int(len(times) * WARM_UP) :])


def keeps_up(outcomes: list[Outcome], slo: Slo) -> bool:
    """Whether requests at the end of a run wait about as long as those after its warm-up."""
    judged = [o for o in outcomes[int(len(outcomes) * WARM_UP) :] if o.lease]
    if not (quarter := len(judged) // 4):
        return True
    first, last = judged[:quarter], judged[-quarter:]
    between_s = fmean(o.at for o in last) - fmean(o.at for o in first)
    longer_s = fmean(o.first_token_s for o in last) - fmean(o.first_token_s for o in first)
    return longer_s <= _GROWTH * between_s + _NOISE * slo.first_token_s


def resized(setup: Setup, replicas: int) -> Setup:
    """A fleet of that size, with the same share of prefillers."""
    share = round(replicas * setup.prefillers / setup.replicas)
    prefillers = min(replicas - 1, max(1, share)) if setup.prefillers else 0
    return replace(setup, replicas=replicas, prefillers=prefillers)


class Sizing:
    """Searches on one traffic. The seed and the engine are those of the setup that each is given."""

    def __init__(self, traffic: Traffic, scope: Scope, slo: Slo, setup: Setup) -> None:
        self._traffic, self._scope, self._slo = traffic, scope, slo
        arrivals = self.arrivals(setup, 0)
        answer_s = setup.engine.step_s * fmean(arrival.output_tokens for arrival in arrivals)
        self.least_s = max(_LEAST_S, _LEAST_ANSWERS * answer_s)
        self.most_requests = max(MOST_REQUESTS, traffic.requests, traffic.allowed)
        self._prefill_s: dict[tuple[int, int], float] = {}
        self._held: dict[tuple[Setup, float], bool] = {}

    def arrivals(self, setup: Setup, rate: float) -> list[Arrival]:
        """Enough of them to judge that rate by."""
        requests = self._traffic.requests
        if rate and rate * self.least_s > requests:
            steps = math.ceil(math.log(rate * self.least_s / requests, _LONGER))
            requests = min(self.most_requests, math.ceil(requests * _LONGER**steps))
        return self._traffic.arrivals(requests, setup.seed, setup.engine.block_tokens, self._scope)

    def floor(self, setup: Setup, rate: float, lengthens: bool = True) -> int:
        """The replicas that prefill alone would keep busy."""
        arrivals = self.arrivals(setup, rate * lengthens)
        key = setup.seed, len(arrivals)
        if key not in self._prefill_s:
            self._prefill_s[key] = prefill_s(arrivals, setup.engine)
        return math.ceil(rate * self._prefill_s[key])

    def can_judge(self, rate: float) -> bool:
        return rate * self.least_s <= self.most_requests

    def holds(self, setup: Setup, rate: float) -> bool:
        if not self.can_judge(rate) or setup.replicas < self.floor(setup, rate):
            return False
        if (setup, rate) not in self._held:
            outcomes = run_within(setup, self.arrivals(setup, rate), rate, self._slo)
            self._held[setup, rate] = outcomes is not None and keeps_up(outcomes, self._slo)
        return self._held[setup, rate]

    def capacity(self, setup: Setup, near: float = 0) -> float:
        """To within 2%. It is 0 if no rate is carried, and infinite if too high to judge."""
        near = near if near < math.inf else 0
        guess = near or min(self._traffic.rate, self.most_requests / self.least_s)
        step = RESOLUTION if near else 1.5
        rate = guess * highest(lambda times: self.holds(setup, guess * times), step)
        return rate if self.can_judge(rate * RESOLUTION**2) else math.inf

    def replicas_needed(self, setup: Setup, near: int = 0) -> int | None:
        """With the setup's share of prefillers. None if no fleet will do."""
        rate = self._traffic.rate
        if not self.can_judge(rate):
            raise ConfigError(
                f"{rate:,.0f} requests a second cannot be judged in {self.most_requests:,} requests. "
                f"Prefill alone needs {self.floor(setup, rate, lengthens=False):,} replicas. Size "
                f"one of several equal pools, with a --rate of {self.most_requests // self.least_s:,.0f} "
                f"or less, or give --requests {math.ceil(rate * self.least_s)} and wait."
            )
        least = max(self.floor(setup, rate), 2 if setup.prefillers else 1)
        guess = near or least + least // 5
        return _fewest(lambda n: self.holds(resized(setup, n), rate), guess, least, MAX_REPLICAS)

    def capacities(self, setup: Setup, seeds: Iterable[int], near: float) -> dict[int, float]:
        rates = {}
        for seed in seeds:
            near = rates[seed] = self.capacity(replace(setup, seed=seed), near)
        return rates

    def replica_counts(self, setup: Setup, seeds: Iterable[int], near: int) -> dict[int, int]:
        """By seed. It is empty if no fleet will do for one of them."""
        counts = {}
        for seed in seeds:
            if not (near := self.replicas_needed(replace(setup, seed=seed), near) or 0):
                return {}
            counts[seed] = near
        return counts

    def best_division(self, setup: Setup, unsplit_rate: float) -> tuple[Setup, float]:
        """The share of prefillers with which this fleet carries most, and that rate."""
        first = min(setup.replicas - 1, self.floor(setup, unsplit_rate or self._traffic.rate))
        best = replace(setup, prefillers=first)
        rate, stride = self.capacity(best, unsplit_rate), max(1, setup.replicas // 16)
        for step in (stride, -stride):
            while rate < math.inf and 0 < best.prefillers + step < setup.replicas:
                other = replace(best, prefillers=best.prefillers + step)
                if rate and not self.holds(other, rate * RESOLUTION):
                    break
                best, rate = other, self.capacity(other, rate * RESOLUTION**2)
            if best.prefillers != first:
                break
        return best, rate

    def smallest_split(self, setup: Setup, unsplit: int | None) -> Setup | None:
        """The fewest decoders that do with plenty of prefillers, then the fewest prefillers."""
        rate = self._traffic.rate
        floor = self.floor(setup, rate)

        def fleet(prefillers: int, decoders: int) -> Setup:
            return replace(setup, replicas=prefillers + decoders, prefillers=prefillers)

        def prefillers_for(decoders: int, most: int) -> int | None:
            return _fewest(lambda n: self.holds(fleet(n, decoders), rate), floor, 1, most)

        plenty, guess = max(unsplit or 0, 2 * floor + 1), ((unsplit or 0) - floor) // 2
        most = 4 * plenty if unsplit else MAX_REPLICAS
        decoders = _fewest(lambda n: self.holds(fleet(plenty, n), rate), guess, 1, most)
        if decoders is None:
            return None
        prefillers = prefillers_for(decoders, plenty) or plenty
        # Decoders with a little to spare may save more than their number in prefillers.
        more = max(1, (prefillers + decoders) // 16)
        for _ in range(_TRADES):
            if not (fewer := prefillers_for(decoders + more, prefillers - more - 1)):
                break
            prefillers, decoders = fewer, decoders + more
        return fleet(prefillers, decoders)


def _fewest(suffices: Callable[[int], bool], guess: int, least: int, most: int) -> int | None:
    """Steps away from the guess, twice as far each time, and then halves. It is exact up to 100."""
    too_few, enough = least - 1, most + 1
    trial, step = max(least, min(most, guess)), max(1, guess // 32)
    while enough - too_few > (1 if enough > most else max(1, enough // 100)):
        too_few, enough = (too_few, trial) if suffices(trial) else (trial, enough)
        if enough > most:
            trial = min(most, too_few + step)
        elif too_few < least:
            trial = max(least, enough - step)
        else:
            trial = (too_few + enough) // 2
        step *= 2
    return enough if enough <= most else None
