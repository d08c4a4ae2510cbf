"""What this router's finished requests add up to."""

import math
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from itertools import accumulate
from operator import attrgetter
from typing import Any

from router.admin.status.trailing import HISTORY_S, MINUTE_S, NOW_S, Windows, share
from router.telemetry.record import CLIENT_GONE, Record
from router.trailing import Trailing

_BUCKETS_PER_E = 50  # first-token times are kept to within 1%
_TOKENS = ("prompt", "output", "checked", "cached")  # `checked` prompts had a report of `cached`


def is_failure(status: int) -> bool:
    return status >= 400 and status != CLIENT_GONE


def failures_in(records: Sequence[Record]) -> list[Record]:
    return [record for record in records if record.status != 200 and is_failure(record.status)]


def _is_fault(cause: str) -> bool:
    return cause not in ("busy", "not_served", "too_long") and "status 4" not in cause


class Traffic:
    def __init__(self, now: float) -> None:
        self.outcomes = Windows[tuple[int, str]](now, NOW_S, MINUTE_S, HISTORY_S)
        self.first_tokens = Windows[int](now, NOW_S, HISTORY_S)
        # Prompt and cached tokens of the replies that reported them.
        self.reported = Windows[str](now, NOW_S, HISTORY_S)
        self.reasons = Trailing[str](MINUTE_S, now)
        self.by_replica = Trailing[str](MINUTE_S, now)
        self.failed_attempts = Trailing[str](MINUTE_S, now)  # by replica
        self.by_alias = Trailing[tuple[str, str]](MINUTE_S, now)
        measures = ("requests", "failed", *_TOKENS)
        self.by_tenant = {measure: Trailing[str](MINUTE_S, now) for measure in measures}

    def add(self, records: Sequence[Record], now: float) -> None:
        """This runs for every request, so it leaves what loops it can to `map` and `Counter`."""

        def count(*fields: str, among: Iterable[Record] = records) -> Counter[Any]:
            return Counter(map(attrgetter(*fields), among))

        def having(field: str) -> list[Record]:
            return list(filter(attrgetter(field), records))

        self.outcomes.add(count("status", "error"), now)
        times = filter(None, map(attrgetter("first_token_s"), records))
        self.first_tokens.add(Counter([round(_BUCKETS_PER_E * math.log(s)) for s in times]), now)
        placed = having("replica")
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
        self.by_tenant["failed"].add(count("tenant", among=failures_in(records)), now)
        self._add_tokens(placed, now)

    def figures(self, seconds: float) -> dict[str, Any]:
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
            **_percentiles_ms(self.first_tokens[seconds].totals),
            "reported_reuse": share(reported["cached"], reported["prompt"]),
        }

    def failures(self, seconds: float) -> list[tuple[int, str, int]]:
        """Status, code and count, with the commonest first. A replica's own errors have no code."""
        outcomes = self.outcomes[seconds].totals.most_common()
        return [(status, code, count) for (status, code), count in outcomes if is_failure(status)]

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


def _percentiles_ms(counts: Counter[int]) -> dict[str, float | None]:
    buckets = sorted(counts)
    ranks = list(accumulate(counts[bucket] for bucket in buckets))

    def at(percent: int) -> float:
        bucket = buckets[bisect_left(ranks, ranks[-1] * percent / 100)]
        return round(1000 * math.exp(bucket / _BUCKETS_PER_E), 1)

    return {f"first_token_p{p}_ms": at(p) if buckets else None for p in (50, 90, 99)}
