"""Prices what each replica already carries, in tokens of prefill, for the policies to compare."""

import math
from collections.abc import Sequence
from operator import attrgetter, mul
from statistics import fmean

from router.routing.replica import NO_LOAD, UNKNOWN_SENDER, Load, Replica

# A replica is crowded by the requests that it has beyond this much of its part, and these few more.
_CROWDED, _SPARE_REQUESTS = 1.02, 2
_CROWDING_COST = 2000  # for each of them
_SAME_PACE = 1.3  # times for which slots are kept that are this close may be noise
# A step reads the weights once, which takes a GPU about as long as computing this many tokens.
_STEP_TOKENS = 250

_requests, _weight = attrgetter("requests"), attrgetter("effective_weight")
_unknown_drift, _guessed = attrgetter("unknown_drift"), attrgetter("guessed")
_running, _prefill = attrgetter("slots.running"), attrgetter("prefill")
_request_s, _prefill_rate = attrgetter("request_s"), attrgetter("prefill_rate")
_is_full, _held_s = attrgetter("slots.is_known"), attrgetter("slots.held_s")
_most_steps = attrgetter("most_steps")


def price_loads(
    candidates: Sequence[Replica], per_token: float, per_request: float, is_cold: bool
) -> list[float]:
    """Crowding is only a precaution, and not worth a cache hit, so it counts only `is_cold`."""
    loads = [
        (r.prefill + per_token * r.tokens + per_request * r.requests) / r.effective_weight
        for r in candidates
    ]
    if full := list(filter(_is_full, candidates)):
        counts = sure_requests(candidates)
        prefills = _follow_counts(loads, candidates, counts, per_token, per_request)
        _add_slot_waits(loads, candidates, full, counts, prefills)
        return loads
    counts = _likely_requests(candidates)
    if any(map(_guessed, candidates)):
        _follow_counts(loads, candidates, counts, per_token, per_request)
    if is_cold and max(counts) > _SPARE_REQUESTS:
        _add_crowding(loads, candidates, counts)
    return loads


def sure_requests(candidates: Sequence[Replica]) -> list[float]:
    """Each replica's requests, less any difference in unknown senders' that the ages of the reports
    could explain. Two routers with no Redis would otherwise both flock to the oldest report."""
    doubt, counts = 2 * max(map(_unknown_drift, candidates)), _likely_requests(candidates)
    if not doubt:
        return counts
    unknown = [(r.guessed or r.other(UNKNOWN_SENDER)).requests for r in candidates]
    usual = sum(unknown) / len(unknown)
    low, high = usual - doubt, usual + doubt
    return [
        requests - (-doubt if count < low else doubt if count > high else count - usual)
        for requests, count in zip(counts, unknown, strict=True)
    ]


def _likely_requests(candidates: Sequence[Replica]) -> list[float]:
    if not any(map(_guessed, candidates)):
        return list(map(_requests, candidates))
    return [replica.requests + (replica.guessed or NO_LOAD).requests for replica in candidates]


def _follow_counts(
    loads: list[float],
    candidates: Sequence[Replica],
    counts: list[float],
    per_token: float,
    per_request: float,
) -> list[float]:
    """Adds or takes away unknown senders' requests until each load is that of its count. Gives the
    prefills to match."""
    prefills: list[float] = list(map(_prefill, candidates))
    if counts == list(map(_requests, candidates)):
        return prefills
    shown = [replica.guessed or replica.other(UNKNOWN_SENDER) for replica in candidates]
    total = Load(*map(sum, zip(*shown, strict=True)))
    for index, (replica, unknown) in enumerate(zip(candidates, shown, strict=True)):
        requests, prefill, tokens = unknown if unknown.requests else total
        if more := counts[index] - replica.requests:
            each = (prefill + per_token * tokens) / requests + per_request
            loads[index] += more * each / replica.effective_weight
            prefills[index] += more * prefill / requests
    return prefills


def _add_slot_waits(
    loads: list[float],
    candidates: Sequence[Replica],
    full: list[Replica],
    counts: list[float],
    prefills: list[float],
) -> None:
    """Prices the wait for a slot. What the full replicas have shown is taken to hold for all, or
    one would look free only because it has not been measured yet."""
    usual_slots = sum(map(_running, full)) / len(full)
    tokens_per_round = sum(map(mul, map(_request_s, full), map(_prefill_rate, full))) / len(full)
    usual_held_s = fmean(list(filter(None, map(_held_s, candidates))) or [0])
    # Beyond its prefill, a round cannot last longer than its answers are allowed to.
    most_per_round = _STEP_TOKENS * fmean(
        list(filter(None, map(_most_steps, candidates))) or [math.inf]
    )
    most_slots = max(map(_running, candidates))
    # This runs for every replica in every decision, so it spares itself calls to min and max.
    for index, replica in enumerate(candidates):
        shown = replica.slots
        slots: float = shown.running
        if not shown.held_s and shown.is_rising:
            slots = most_slots  # or the last to report would look the largest
        elif not shown.is_known and slots < usual_slots:
            slots = usual_slots
        if not (shown.was_full or replica.is_deferring) and slots < shown.count < math.inf:
            # The count may rest on requests that were sent during a long step, and will not fit.
            slots = max(slots, min(shown.count, 2 * shown.running))
        if (ahead := counts[index] - slots) < 0:
            continue
        # Where prefill is the limit, an engine with more slots only keeps each for longer.
        pace, size = shown.held_s / usual_held_s if shown.held_s else 1, slots / usual_slots
        # A small difference counts only as far as it cancels one in slots.
        if 1 / _SAME_PACE < pace < _SAME_PACE and (pace - 1) * (size - pace) <= 0:
            pace = size if (size - 1) * (pace - 1) > 0 else 1
        # Requests that wait for prefill look the same, and that wait has been counted.
        rounds = (ahead + 1) / slots * pace
        if (wait := rounds * tokens_per_round - prefills[index]) > 0:
            most = rounds * most_per_round
            loads[index] += wait if wait < most else most


def _add_crowding(loads: list[float], candidates: Sequence[Replica], counts: list[float]) -> None:
    """Until an engine shows its limit, any request may be the one that finds no slot. So far more
    requests than the others have is a cost, however few tokens they hold."""
    usual = sum(counts) / sum(map(_weight, candidates))
    for index, replica in enumerate(candidates):
        excess = counts[index] - _CROWDED * usual * replica.effective_weight - _SPARE_REQUESTS
        if excess > 0:
            loads[index] += excess * _CROWDING_COST
