"""Compares what each replica's cache has lately taken in with its part of the whole.

Load alone cannot show this: a quiet fleet can thrash one cache and leave another empty.
"""

import math
from collections.abc import Sequence

from router.routing.replica import Replica

_EVEN = 0.05  # of a cache; a replica this near its part counts as even
_MOST_S = 1.25  # of prefill, which bounds the wait that evening out can add


class Churn:
    def __init__(self, replica: Replica) -> None:
        self.replica = replica
        self.counter: float | None = None  # the engine's prefilled tokens, while it reports them
        self.unweighed = 0.0
        self.recent: float | None = None  # over about one turnover of the fleet's caches

    def count(self, counter: float | None) -> None:
        if counter is not None and self.counter is not None:
            self.unweighed += max(0, counter - self.counter)
        self.counter = counter

    def leave_out(self) -> None:
        self.recent = None
        self.unweighed = self.replica.churn = 0


def weigh(churns: Sequence[Churn]) -> None:
    """Sets each replica's `churn`: the tokens by which it is over, or under, its part."""
    known = [churn.recent for churn in churns if churn.recent is not None]
    usual = sum(known) / max(1, len(known))  # a newcomer starts with nothing to make up
    sizes = [_sizes(churn.replica) for churn in churns]
    totals = [sum(column) for column in zip(*sizes, strict=True)]
    kept = math.exp(-sum(churn.unweighed for churn in churns) / totals[0]) if churns else 1
    recents = [(usual if c.recent is None else c.recent) * kept + c.unweighed for c in churns]
    whole = sum(recents)
    for churn, recent, size in zip(churns, recents, sizes, strict=True):
        replica, churn.recent, churn.unweighed = churn.replica, recent, 0
        parts = [whole * own / total for own, total in zip(size, totals, strict=True)]
        even, most = _EVEN * replica.capacity_tokens, _MOST_S * replica.prefill_rate
        over, under = recent - max(parts) - even, min(parts) - even - recent
        replica.churn = min(over, most) if over > 0 else -min(max(0, under), most)


def _sizes(replica: Replica) -> tuple[float, float, float]:
    """On mixed GPUs, a part that suits any of these is fair."""
    return max(1, replica.capacity_tokens), replica.effective_weight, replica.prefill_rate
