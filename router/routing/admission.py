"""The two tests that a replica must pass before it is given a request: room, and no saturation.

Room is for the cache. With P as a replica's protected tokens, a prompt has room there if

    P + its uncached tokens <= capacity x (FILL + (FULL - FILL) x min(1, its hit / a typical prompt))

So a new conversation leaves space for the others to grow, and when they outgrow it, those with the
least to lose wait first.

Saturation is for order. A request in an engine's queue cannot be overtaken, so each engine is kept
only a little ahead, and the rest wait in the router. Nothing protects a history there, so while the
caches are contended, room alone limits the prompts that may be held.
"""

from collections.abc import Mapping, Sequence

from router.routing.replica import Replica

FILL = 0.7
FULL = 1.05  # over 1, since some protected histories are never continued

_LEAST_BACKLOG_TOKENS = 2048  # one engine step's budget; less would leave steps half empty
_SPARE_REQUESTS = 2
_GROWTH, _FIRST_REQUESTS = 1.5, 8


def with_room(
    candidates: Sequence[Replica], tokens: int, held: Mapping[Replica, int], typical_tokens: float
) -> list[Replica]:
    """A `typical_tokens` of 0 lets the prompt fill any replica."""
    found = []
    for replica in candidates:
        hit = held.get(replica, 0)
        share = FULL if hit >= typical_tokens else FILL + (FULL - FILL) * hit / typical_tokens
        protected = replica.protected_tokens
        if not protected or protected + tokens - hit <= share * replica.capacity_tokens:
            found.append(replica)
    return found


def most_requests(replica: Replica) -> float:
    """Enough to keep the engine's slots full until the next scrape."""
    if replica.has_queue:
        return replica.running + _SPARE_REQUESTS
    return _GROWTH * replica.running + _FIRST_REQUESTS


def is_saturated(replica: Replica, backlog_s: float, gives_way: bool) -> bool:
    """A router that `gives_way` leaves the margin to a peer that has a more deserving request."""
    if not replica.requests:
        return False
    most_tokens = max(_LEAST_BACKLOG_TOKENS, backlog_s * replica.prefill_rate)
    backlog, most = replica.backlog - replica.deferred_backlog, most_requests(replica)
    if gives_way:
        return backlog > 0 or replica.requests >= most - _SPARE_REQUESTS
    has_backlog, is_full = backlog > most_tokens, replica.requests >= most
    if not (has_backlog or is_full) or (senders := replica.senders) == 1:
        return has_backlog or is_full
    # An engine serves whoever is in its queue, so a router always sends its fair part.
    own, unknown = replica.published, replica.requests - replica.booked
    if own.requests < unknown:
        return False
    return (has_backlog and own.prefill > most_tokens / senders) or (
        is_full and own.requests >= most / senders
    )
