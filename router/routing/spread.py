"""Splits each kind of request evenly while no report has shown some engine's size.

Equal loads would send a replica more of one kind, to make up for a kind that only the others can
serve. If that replica is the small one, a batch then takes longer than with round robin.

An engine ends many requests in one step, so the last to have ended a step looks the emptiest, even
if the others are about to end theirs. Requests that have just ended therefore still count, as long
as that leaves no replica with much more than its part of those that are open.
"""

from collections.abc import Hashable, Sequence
from statistics import fmean

from router.routing.replica import Replica

_BATCH_EACH = 8  # with fewer of a kind on a replica, their sizes matter more than their number
_MOST_OPEN = 1.1  # times its part; with more, load swings between replicas and a slow one fills up


def is_blind(candidates: Sequence[Replica]) -> bool:
    """Reports come too late, or an engine is still in the first step of a burst."""
    return any(
        r.hides_senders or (r.requests > _BATCH_EACH and r.slots.running == 1) for r in candidates
    )


def within_part(candidates: Sequence[Replica], kind: Hashable, now: float) -> list[Replica]:
    """The replicas with no more than their part of this router's requests of a kind. Never none."""
    counts = [replica.kinds[kind] / replica.effective_weight for replica in candidates]
    if (part := fmean(counts)) <= _BATCH_EACH:
        return _up_to(_BATCH_EACH, candidates, counts)
    candidates = _up_to(_MOST_OPEN * part, candidates, counts)
    counts = [(r.kinds[kind] + r.endings.count(kind, now)) / r.effective_weight for r in candidates]
    return _up_to(max(_BATCH_EACH, fmean(counts)), candidates, counts)


def _up_to(most: float, candidates: Sequence[Replica], counts: list[float]) -> list[Replica]:
    most = max(most, min(counts))  # a mean of equal counts can be rounded to below them
    return [replica for replica, count in zip(candidates, counts, strict=True) if count <= most]
