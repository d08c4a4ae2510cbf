"""A run's figures. What the endpoint did not expose is None, and is never estimated."""

import math
from collections import Counter
from collections.abc import Sequence

import msgspec

from router.lab.bench.client import Result
from router.lab.statistics import percentiles_ms, reuse


class Reuse(msgspec.Struct):
    requests: int
    token_reuse: float | None
    request_reuse: float | None


class Summary(Reuse):
    failures: dict[str, int]
    seconds: float
    requests_per_s: float
    output_tokens_per_s: float | None
    prompt_tokens: int | None
    first_token_ms: dict[str, float | None]
    total_ms: dict[str, float | None]
    correct: float | None
    tenants: dict[str, Reuse]


def summarise(results: Sequence[Result], seconds: float | None = None) -> Summary:
    """Rates are over `seconds`, or else over the time until the last request ended."""
    good = [result for result in results if not result.error]
    seconds = (
        seconds or max((result.at + (result.total_s or 0) for result in results), default=0) or 1e-9
    )
    output = _total([result.output_tokens for result in good])
    checked = [result.correct for result in results if result.correct is not None]
    tenants = sorted({result.tenant for result in results} - {""})
    overall = _reuse(results)
    return Summary(
        requests=len(results),
        token_reuse=overall.token_reuse,
        request_reuse=overall.request_reuse,
        failures=dict(Counter(result.error for result in results if result.error)),
        seconds=seconds,
        requests_per_s=len(good) / seconds,
        output_tokens_per_s=None if output is None else output / seconds,
        prompt_tokens=_total([result.prompt_tokens for result in good]),
        first_token_ms=_finite(percentiles_ms(waits_s(results, "first_token_s"))),
        total_ms=_finite(percentiles_ms(waits_s(results, "total_s"))),
        correct=sum(checked) / len(checked) if checked else None,
        tenants={t: _reuse([r for r in results if r.tenant == t]) for t in tenants},
    )


def waits_s(results: Sequence[Result], kind: str) -> list[float]:
    """A failed request waits for ever. Left out, failures would make a run look faster."""
    waits = (math.inf if result.error else getattr(result, kind) for result in results)
    return [wait for wait in waits if wait is not None]


def _finite(times: dict[str, float | None]) -> dict[str, float | None]:
    return {name: None if ms == math.inf else ms for name, ms in times.items()}


def _total(counts: list[int | None]) -> int | None:
    return sum(filter(None, counts)) if counts and None not in counts else None


def _reuse(results: Sequence[Result]) -> Reuse:
    good = [result for result in results if not result.error]
    # Some servers leave the field out on a miss, but one that never sends it has told us nothing.
    if all(result.cached_tokens is None for result in good):
        return Reuse(len(results), None, None)
    return Reuse(len(results), *reuse([(r.prompt_tokens or 0, r.cached_tokens or 0) for r in good]))
