"""Splits each kind of request evenly while no report has shown some engine's size.

Equal loads would send a replica more of one kind, to make up for a kind that only the others can
serve. If that replica is the small one, a batch then takes longer than with round robin.
"""

from collections.abc import Hashable, Sequence

from router.routing.replica import Replica

_BATCH_EACH = 8  # with fewer of a kind on a replica, their sizes matter more than their number


def is_blind(candidates: Sequence[Replica]) -> bool:
    """Reports come too late, or an engine is still in the first step of a burst."""
    return any(
        r.hides_senders or (r.requests > _BATCH_EACH and r.slots.running == 1) for r in candidates
    )


def within_part(candidates: Sequence[Replica], kind: Hashable) -> list[Replica]:
    """The replicas with no more than their part of this router's requests of a kind. Never none."""
    counts = [replica.kinds[kind] / replica.effective_weight for replica in candidates]
    most = max(_BATCH_EACH, min(counts), sum(counts) / len(counts))
    return [replica for replica, count in zip(candidates, counts, strict=True) if count <= most]
