"""What this router's finished requests add up to. A first token counts as soon as it comes."""

import math
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate
from operator import attrgetter
from typing import Any, NamedTuple

from router.admin.status.trailing import HISTORY_S, MINUTE_S, NOW_S, Windows, share
from router.admin.status.under_way import LONG_QUEUE_S, SLOW_START_S
from router.telemetry.record import CLIENT_GONE, Record
from router.trailing import Trailing

_BUCKETS_PER_E = 50  # first-token times are kept to within 1%
_TOKENS = ("prompt", "output", "checked", "cached")  # `checked` prompts had a report of `cached`


class Failure(NamedTuple):
    status: int
    error: str
    tenant: str
    model: str
    replica: str
    route: str
    limit: str  # the tenant's setting that refused it


def is_failure(status: int) -> bool:
    return status >= 400 and status != CLIENT_GONE


def failures_in(records: Sequence[Record]) -> list[Record]:
    return [r for r in records if r.status != 200 and is_failure(r.status) and not _is_stray(r)]


def _is_stray(record: Record) -> bool:
    """Scrapers and browsers try paths that were never offered, and nobody's work is lost by it."""
    return record.path.startswith(("GET ", "HEAD "))


def _failure_of(r: Record) -> Failure:
    limit = "max_in_flight" if r.error == "tenant_limit" else r.limit
    return Failure(r.status, r.error, r.tenant, r.model, r.replica, r.path or r.route, limit)


def _bucket(seconds: float) -> int:
    return round(_BUCKETS_PER_E * math.log(seconds))


def _is_fault(cause: str) -> bool:
    return cause not in ("busy", "not_served", "too_long") and "status 4" not in cause


class Traffic:
    def __init__(self, now: float) -> None:
        self.outcomes = Windows[tuple[int, str]](now, NOW_S, MINUTE_S, HISTORY_S)
        self.first_tokens = Windows[int](now, NOW_S, HISTORY_S)
        self._timed: dict[int, Record] = {}  # those under way whose first token is counted
        self.starts = Trailing[str](NOW_S, now)  # first tokens, by model
        self.slow_starts = Trailing[tuple[str, str]](NOW_S, now)  # by model and replica
        self.given_up = Trailing[tuple[str, str]](MINUTE_S, now)  # by model and tenant
        self.failed = Trailing[Failure](MINUTE_S, now)
        self.limited = Trailing[tuple[str, str]](MINUTE_S, now)  # by tenant and setting
        self.strays = Trailing[str](MINUTE_S, now)  # by path
        # Prompt and cached tokens of the replies that reported them.
        self.reported = Windows[str](now, NOW_S, HISTORY_S)
        self.reasons = Trailing[str](MINUTE_S, now)
        self.by_replica = Trailing[str](MINUTE_S, now)
        self.failed_attempts = Trailing[str](MINUTE_S, now)  # by replica
        self.by_alias = Trailing[tuple[str, str]](MINUTE_S, now)
        self.missed = Trailing[tuple[str, str, str]](HISTORY_S, now)  # by tenant, model and cause
        self.changed_at: dict[tuple[str, str], int] = {}  # the latest, by tenant and cause
        measures = ("requests", "failed", *_TOKENS)
        self.by_tenant = {measure: Trailing[str](MINUTE_S, now) for measure in measures}

    def add(self, records: Sequence[Record], now: float) -> None:
        """This runs for every request, so it leaves what loops it can to `map` and `Counter`."""

        def count(*fields: str, among: Iterable[Record] = records) -> Counter[Any]:
            return Counter(map(attrgetter(*fields), among))

        def having(field: str) -> list[Record]:
            return list(filter(attrgetter(field), records))

        strays = list(filter(_is_stray, having("path")))
        self.strays.add(count("path", among=strays), now)
        self.outcomes.add(count("status", "error") - count("status", "error", among=strays), now)
        started = [r for r in having("first_token_s") if not self._timed.pop(id(r), None)]
        self._add_first_tokens(started, now)
        self._add_trouble([r for r in records if r.status != 200], now)
        placed = [r for r in having("replica") if r.error != "model_not_found"]
        self.reasons.add(count("reason", among=placed), now)
        by_replica = count("replica", among=placed)
        by_replica.update(r.source for r in having("source") if r.transfer == "split")
        self.by_replica.add(by_replica, now)
        failed = (attempt for r in having("failed_attempts") for attempt in r.failed_attempts)
        self.failed_attempts.add(
            Counter(name for name, cause, _ in failed if _is_fault(cause)), now
        )
        self.by_alias.add(
            count("alias", "model", among=(r for r in having("alias") if r.model)), now
        )
        self.by_tenant["requests"].add(count("tenant"), now)
        self._add_tokens(placed, now)
        self._add_misses(having("missed"), now)

    def _add_misses(self, records: Sequence[Record], now: float) -> None:
        gains: defaultdict[tuple[str, str, str], int] = defaultdict(int)
        for record in records:
            for cause, tokens in record.missed:
                gains[record.tenant, record.model, cause] += tokens
                if record.changed_at is not None and cause.endswith("_changed"):
                    self.changed_at[record.tenant, cause] = record.changed_at
        self.missed.add(gains, now)
        if len(self.changed_at) > 2 * len(self.missed.totals):
            live = {(tenant, cause) for tenant, _, cause in self.missed.totals}
            self.changed_at = {key: at for key, at in self.changed_at.items() if key in live}

    def add_under_way(self, under_way: Mapping[int, Record], now: float) -> None:
        timed = self._timed
        fresh = {key: r for key, r in under_way.items() if r.first_token_s and key not in timed}
        timed |= fresh
        self._add_first_tokens(list(fresh.values()), now)

    def figures(self, seconds: float, tokenless_s: Iterable[float] = ()) -> dict[str, Any]:
        """`tokenless_s` has the ages of the streams that still wait for their first token."""
        trailing = self.outcomes[seconds]
        outcomes, reported = trailing.totals, self.reported[seconds].totals
        requests = outcomes.total()
        failed = sum(count for (status, _), count in outcomes.items() if is_failure(status))
        return {
            "seconds": round(trailing.span_s, 1),
            "requests": requests,
            "requests_per_s": round(requests / max(1, trailing.span_s), 2),
            "failed": failed,
            "failed_share": share(failed, requests),
            "hung_up": sum(n for (status, _), n in outcomes.items() if status == CLIENT_GONE),
            **_first_token_figures(self.first_tokens[seconds].totals, tokenless_s),
            "reported_reuse": share(reported["cached"], reported["prompt"]),
        }

    def failures(self, seconds: float) -> list[tuple[int, str, int]]:
        """Status, code and count, with the commonest first. A replica's own errors have no code."""
        outcomes = self.outcomes[seconds].totals.most_common()
        return [(status, code, count) for (status, code), count in outcomes if is_failure(status)]

    def _add_first_tokens(self, records: Sequence[Record], now: float) -> None:
        times = map(attrgetter("first_token_s"), records)
        self.first_tokens.add(Counter(map(_bucket, times)), now)
        self.starts.add(Counter(map(attrgetter("model"), records)), now)
        slow = [(r.model, r.replica) for r in records if (r.first_token_s or 0) >= SLOW_START_S]
        self.slow_starts.add(Counter(slow), now)

    def _add_trouble(self, records: Sequence[Record], now: float) -> None:
        failures = list(map(_failure_of, failures_in(records)))
        self.failed.add(Counter(failures), now)
        self.limited.add(Counter((f.tenant, f.limit) for f in failures if f.limit), now)
        self.by_tenant["failed"].add(Counter(failure.tenant for failure in failures), now)
        left = [r for r in records if r.status == CLIENT_GONE and r.first_token_s is None]
        self.given_up.add(
            Counter((r.model, r.tenant) for r in left if r.total_s >= LONG_QUEUE_S), now
        )

    def _add_tokens(self, records: Sequence[Record], now: float) -> None:
        tokens = {measure: defaultdict[str, int](int) for measure in _TOKENS}
        prompts, outputs, checked, cached = tokens.values()
        for record in records:
            tenant, (prompt, _, output, _) = record.tenant, record.bill
            prompts[tenant] += prompt
            outputs[tenant] += output
            if prompt and record.cached is not None:
                checked[tenant] += prompt
                cached[tenant] += record.cached
        for measure, gains in tokens.items():
            self.by_tenant[measure].add(gains, now)
        self.reported.add(+Counter(prompt=sum(checked.values()), cached=sum(cached.values())), now)


def _first_token_figures(counts: Counter[int], tokenless_s: Iterable[float]) -> dict[str, Any]:
    """A stream that still waits will take at least its age, so it may only raise a percentile."""
    figures = _percentiles_ms(counts)
    # Young streams say nothing yet, and would hide the old ones.
    least_s = min(LONG_QUEUE_S, (figures["first_token_p90_ms"] or math.inf) / 1000)
    waiting = Counter(_bucket(age_s) for age_s in tokenless_s if age_s > least_s)
    raised = _percentiles_ms(counts + waiting) if waiting else figures
    higher = {name: ms for name, ms in raised.items() if ms and ms > (figures[name] or 0)}
    return {**figures, **higher, "first_token_at_least": list(higher)}


def _percentiles_ms(counts: Counter[int]) -> dict[str, float | None]:
    buckets = sorted(counts)
    ranks = list(accumulate(counts[bucket] for bucket in buckets))

    def at(percent: int) -> float:
        bucket = buckets[bisect_left(ranks, ranks[-1] * percent / 100)]
        return round(1000 * math.exp(bucket / _BUCKETS_PER_E), 1)

    return {f"first_token_p{p}_ms": at(p) if buckets else None for p in (50, 90, 99)}
