"""Judges a simulated run against an SLO, and searches for the most that a fleet can carry."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from router.lab.simulation.arrivals import Arrival
from router.lab.simulation.setup import Setup
from router.lab.simulation.world import Outcome, World
from router.lab.statistics import percentiles_ms, reuse

WARM_UP = 0.2  # the share of a run that fills the caches, and is not judged
RESOLUTION = 1.02

# Empty caches at the full rate would build a backlog that outlasts the warm-up.
_GENTLE, _GENTLE_RATE = 0.15, 0.2  # the first share of a run, and its share of the rate
_SLOWEST, _FASTEST = 2**-10, 2**14


@dataclass(frozen=True)
class Slo:
    first_token_s: float = 2.0
    per_token_s: float = 0.05
    share: float = 0.9

    def is_met(self, outcome: Outcome) -> bool:
        decoding_s = outcome.total_s - outcome.first_token_s
        gaps = outcome.arrival.output_tokens - 1
        in_time = outcome.first_token_s <= self.first_token_s
        return in_time and (gaps < 1 or decoding_s <= self.per_token_s * gaps)


def rate_of(arrivals: list[Arrival]) -> float:
    return len(arrivals) / (arrivals[-1].at or 1)


def times_at(arrivals: list[Arrival], rate: float) -> list[float]:
    """Arrival times that reach `rate` within the warm-up."""
    stretch, full_from = rate_of(arrivals) / rate, arrivals[int(len(arrivals) * _GENTLE)].at
    return [stretch * (a.at + min(a.at, full_from) * (1 / _GENTLE_RATE - 1)) for a in arrivals]


def summarise(outcomes: list[Outcome], slo: Slo) -> dict[str, Any]:
    served = [outcome for outcome in outcomes if outcome.lease]
    leases = [outcome.lease for outcome in outcomes if outcome.lease]
    by_tokens, by_requests = reuse([(f.arrival.prompt.tokens, f.cached) for f in served])
    computing = [lease for o in outcomes if (lease := o.prefill or o.lease)]
    judged = outcomes[int(len(outcomes) * WARM_UP) :]
    return {
        "requests": len(outcomes),
        "refused": len(outcomes) - len(served),
        "rate": round(len(outcomes) / (outcomes[-1].at or 1), 3),
        "token_reuse": by_tokens,
        "offloaded_token_reuse": reuse([(f.arrival.prompt.tokens, f.loaded) for f in served])[0],
        "request_reuse": by_requests,
        "predicted_token_reuse": reuse([(x.prompt.tokens, x.cached) for x in computing])[0],
        "split_requests": sum(outcome.prefill is not None for outcome in served),
        **times_of(outcomes),
        "slo_met": sum(map(slo.is_met, judged)) / len(judged),
        "reasons": dict(Counter(lease.reason for lease in leases)),
    }


def times_of(outcomes: list[Outcome]) -> dict[str, Any]:
    served = [outcome for outcome in outcomes if outcome.lease]
    gaps = [
        (o.total_s - o.first_token_s) / (o.arrival.output_tokens - 1)
        for o in served
        if o.arrival.output_tokens > 1
    ]
    return {
        "first_token_ms": percentiles_ms([outcome.first_token_s for outcome in served]),
        "per_token_ms": percentiles_ms(gaps),
        "total_ms": percentiles_ms([outcome.total_s for outcome in served]),
    }


def carries(setup: Setup, arrivals: list[Arrival], rate: float, slo: Slo) -> bool:
    return run_within(setup, arrivals, rate, slo) is not None


def run_within(
    setup: Setup, arrivals: list[Arrival], rate: float, slo: Slo
) -> list[Outcome] | None:
    """None once too many requests miss the SLO. Refusing any is a failure, as it buys capacity."""
    warm_up = int(len(arrivals) * WARM_UP)
    allowed, judged_from = (len(arrivals) - warm_up) * (1 - slo.share), arrivals[warm_up].at

    def count(outcome: Outcome) -> bool:
        nonlocal allowed
        if outcome.lease is None:
            allowed = -1
        elif outcome.arrival.at >= judged_from and not slo.is_met(outcome):
            allowed -= 1
        return allowed >= 0

    outcomes = World(setup, count).run(arrivals, times_at(arrivals, rate))
    return outcomes if allowed >= 0 else None


def capacity(
    setup: Setup, arrivals: list[Arrival], slo: Slo, guess: float = 0, first_step: float = 1.5
) -> float:
    """The highest rate carried, to within 2%. 0 if none is; infinite if the run is too short."""
    guess = guess or rate_of(arrivals)
    return guess * highest(lambda x: carries(setup, arrivals, guess * x, slo), first_step)


def highest(passes: Callable[[float], bool], step: float) -> float:
    """The highest multiple of a guess that passes."""
    low, high, trial = 0.0, math.inf, 1.0
    while not low or high / low > RESOLUTION * 1.001:
        if not _SLOWEST < trial < _FASTEST:
            return math.inf if low else 0.0
        low, high = (trial, high) if passes(trial) else (low, trial)
        if low and high < math.inf:
            trial = math.sqrt(low * high)
        else:
            trial, step = low * step or high / step, min(2, step * step)
    return low
