"""The few statistics that the tools report."""

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean, stdev

_T_95 = (12.706, 4.303, 3.182, 2.776, 2.571)  # by degrees of freedom


def percentile(values: Sequence[float], percent: float) -> float | None:
    """By nearest rank."""
    return sorted(values)[max(0, math.ceil(len(values) * percent / 100) - 1)] if values else None


def percentiles_ms(seconds: Sequence[float]) -> dict[str, float | None]:
    found = {f"p{percent}": percentile(seconds, percent) for percent in (50, 90, 99)}
    return {name: None if s is None else round(1000 * s, 1) for name, s in found.items()}


def percentiles_s(seconds: Sequence[float]) -> dict[str, float | None]:
    return {name: ms and round(ms / 1000, 1) for name, ms in percentiles_ms(seconds).items()}


def reuse(prompt_and_cached: Sequence[tuple[int, int]]) -> tuple[float | None, float | None]:
    """Token-weighted and request-weighted."""
    tokens = sum(prompt for prompt, _ in prompt_and_cached)
    if not tokens:
        return None, None
    hits = [cached for _, cached in prompt_and_cached]
    return sum(hits) / tokens, sum(map(bool, hits)) / len(hits)


def margin_95(values: Sequence[float]) -> float | None:
    """Half the width of the mean's 95% interval."""
    return _t_95(len(values) - 1) * _standard_error(values) if len(values) > 1 else None


def difference_margin_95(first: Sequence[float], second: Sequence[float]) -> float | None:
    """The same for a difference of means, with the smaller sample's degrees of freedom."""
    freedom = min(len(first), len(second)) - 1
    if freedom < 1:
        return None
    return _t_95(freedom) * math.hypot(_standard_error(first), _standard_error(second))


def upper_bound_95(events: int, trials: int) -> float:
    """The highest rate that would show so few events one time in twenty (Clopper-Pearson)."""
    low, high = 0.0, 1.0
    for _ in range(40):
        rate = (low + high) / 2
        chance = sum(
            math.comb(trials, k) * rate**k * (1 - rate) ** (trials - k) for k in range(events + 1)
        )
        low, high = (rate, high) if chance > 0.05 else (low, rate)
    return high


def signed_rank_p(differences: Sequence[float]) -> float:
    """The exact one-sided Wilcoxon test: how likely differences this positive are by chance."""
    ordered = sorted((d for d in differences if d), key=abs)
    observed = sum(rank for rank, d in enumerate(ordered, 1) if d > 0)
    ways = [1]  # of reaching each sum of ranks
    for rank in range(1, len(ordered) + 1):
        ways = [a + b for a, b in zip(ways + [0] * rank, [0] * rank + ways, strict=True)]
    return sum(ways[observed:]) / (1 << len(ordered))


def geometric_mean(values: Sequence[float]) -> float:
    return math.exp(fmean(map(math.log, values)))


def _standard_error(values: Sequence[float]) -> float:
    return stdev(values) / math.sqrt(len(values))


def _t_95(freedom: int) -> float:
    if freedom <= len(_T_95):
        return _T_95[freedom - 1]
    z = NormalDist().inv_cdf(0.975)
    return z + (z**3 + z) / (4 * freedom) + (5 * z**5 + 16 * z**3 + 3 * z) / (96 * freedom**2)
