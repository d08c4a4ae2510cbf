"""What this router's finished requests add up to."""

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate
from operator import attrgetter
from typing import Any

from router.admin.status.trailing import HISTORY_S, MINUTE_S, NOW_S, Trailing, Windows, share
from router.telemetry.record import CLIENT_GONE, Record

_BUCKETS_PER_E = 50  # first-token times are kept to within 1%
_OUTCOME = attrgetter("status", "error")


def is_failure(status: int) -> bool:
    return status >= 400 and status != CLIENT_GONE


def _is_fault(cause: str) -> bool:
    return cause not in ("busy", "not_served", "too_long") and not cause.startswith("status 4")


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
        measures = ("requests", "failed", "prompt", "output", "checked", "cached")
        self.by_tenant = {measure: Trailing[str](MINUTE_S, now) for measure in measures}

    def add(self, records: Sequence[Record], now: float) -> None:
        self.outcomes.add(Counter(map(_OUTCOME, records)), now)
        times = filter(None, (record.first_token_s for record in records))
        self.first_tokens.add(Counter(round(_BUCKETS_PER_E * math.log(s)) for s in times), now)
        placed = [record for record in records if record.replica]
        self.reasons.add(Counter(record.reason for record in placed), now)
        sources = [record.source for record in placed if record.transfer == "split"]
        self.by_replica.add(Counter([record.replica for record in placed] + sources), now)
        failed = (attempt for record in placed for attempt in record.failed_attempts)
        self.failed_attempts.add(
            Counter(name for name, cause, _ in failed if _is_fault(cause)), now
        )
        self.by_alias.add(Counter((r.alias, r.model) for r in records if r.alias and r.model), now)
        use = {measure: Counter[str]() for measure in self.by_tenant}
        for record in records:
            tenant, (prompt, output, _) = record.tenant, record.used()
            use["requests"][tenant] += 1
            if is_failure(record.status):
                use["failed"][tenant] += 1
            if prompt:
                use["prompt"][tenant] += prompt
                use["output"][tenant] += output
                if record.cached is not None:
                    use["checked"][tenant] += prompt
                    use["cached"][tenant] += record.cached
        for measure, gains in use.items():
            self.by_tenant[measure].add(gains, now)
        self.reported.add(
            +Counter(prompt=use["checked"].total(), cached=use["cached"].total()), now
        )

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


def _percentiles_ms(counts: Counter[int]) -> dict[str, float | None]:
    buckets = sorted(counts)
    ranks = list(accumulate(counts[bucket] for bucket in buckets))

    def at(percent: int) -> float:
        bucket = buckets[bisect_left(ranks, ranks[-1] * percent / 100)]
        return round(1000 * math.exp(bucket / _BUCKETS_PER_E), 1)

    return {f"first_token_p{p}_ms": at(p) if buckets else None for p in (50, 90, 99)}
