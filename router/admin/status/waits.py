"""Warnings about requests that wait too long: in the router, in an engine, or until they give up."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from router.admin.status.engines import Engines
from router.admin.status.parts import Parts
from router.admin.status.problem import Problem, named, plural
from router.admin.status.traffic import Traffic
from router.admin.status.trailing import MINUTE_S, NOW_S
from router.admin.status.under_way import LONG_QUEUE_S, SLOW_START_S, Census, Stage, Waiters
from router.admin.status.words import model_name

_SHARE, _LEAST = 0.1, 3  # of requests, for slow starts or hang-ups to be more than chance
_MORE_REPLICAS = "Add replicas, or send less."

# What they wait for, what mends it, and the search that finds them.
_WAITS: dict[Stage, tuple[str, str, str]] = {
    "no_replica": (
        "queued until a replica is up",
        "Check the replicas and the autoscaler. `queue.wait_for_replica_s` bounds the wait.",
        "queued",
    ),
    "saturated": (
        "queued, since every replica is saturated",
        "Add replicas. `queue.max_wait_s` bounds the wait.",
        "queued",
    ),
    "no_room": (
        "held until a cache has room",
        "Add replicas or cache. `queue.max_hold_s` bounds the wait.",
        "held",
    ),
    "first_token": (
        f"without a first token after {SLOW_START_S:g} s",
        "Add replicas. If only some are slow, see their logs.",
        "waiting",
    ),
}


def of_waits(parts: Parts, census: Census, traffic: Traffic, engines: Engines) -> Iterator[Problem]:
    """One cause has several signs, so each model's plainest sign stands for the others."""
    told = set()
    for (stage, model), waiters in sorted(census.waiters.items()):
        pressure = parts.scheduler.pressure.get(model, 0) if stage == "no_room" else 0
        if waiters.longest_s >= LONG_QUEUE_S or stage == "no_replica" or pressure > 1:
            told.add(model)
            yield _of_waiters(stage, model, waiters, pressure)
    for model, problem in (*_of_engines(parts, engines), *_of_slow_starts(traffic)):
        if model not in told:
            told.add(model)
            yield problem
    yield from _of_hang_ups(traffic)


def _of_waiters(stage: Stage, model: str, waiters: Waiters, pressure: float) -> Problem:
    what, fix, search = _WAITS[stage]
    text = f"{plural(len(waiters), 'request')} {'is' if len(waiters) == 1 else 'are'} {what}"
    if stage == "first_token":
        text += f" on {named('replica', waiters.replicas)}"
    text += f". The longest wait is {waiters.longest_s:,.0f} s."
    if pressure > 1:
        text += f" Conversations need {pressure:.1f} times the caches' size."
    if tenants := named("tenant", waiters.tenants):
        text += f" This affects {tenants}."
    return Problem("warn", model_name(model), text, fix, search)


def _of_engines(parts: Parts, engines: Engines) -> Iterator[tuple[str, Problem]]:
    slow: defaultdict[str, dict[str, int]] = defaultdict(dict)
    for replica, backlog in engines.backlogs.items():
        if backlog.wait_s >= SLOW_START_S and (server := parts.fleet.server_of.get(replica)):
            slow[server.models.base][replica.name] = backlog.waiting
    for model, waiting in slow.items():
        text = (
            f"vLLM's own queue holds {plural(sum(waiting.values()), 'request')} on "
            f"{named('replica', waiting)}, and waits there are over {SLOW_START_S:g} s."
        )
        yield model, Problem("warn", model_name(model), text, _MORE_REPLICAS, "running")


def _of_slow_starts(traffic: Traffic) -> Iterator[tuple[str, Problem]]:
    slow: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for (model, replica), count in traffic.slow_starts.totals.items():
        slow[model][replica] = count
    for model, replicas in slow.items():
        if replicas.total() >= _SHARE * (starts := traffic.starts.totals[model]):
            text = (
                f"{replicas.total():,} of {plural(starts, 'first token')} in the last {NOW_S} s took "
                f"over {SLOW_START_S:g} s, on {named('replica', replicas)}."
            )
            yield model, Problem("warn", model_name(model), text, _MORE_REPLICAS)


def _of_hang_ups(traffic: Traffic) -> Iterator[Problem]:
    """Clients with short timeouts leave before any wait grows long, and no request fails."""
    tenants: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for (model, tenant), count in traffic.given_up.totals.items():
        tenants[model][tenant] = count
    requests = traffic.outcomes[MINUTE_S].totals.total()
    for model, counts in tenants.items():
        if counts.total() >= max(_LEAST, _SHARE * requests):
            text = f"In the last minute, {counts.total():,} clients hung up with no answer yet."
            if whose := named("tenant", counts):
                text += f" This affects {whose}."
            fix = "Add replicas, or raise the clients' timeouts."
            yield Problem("warn", model_name(model), text, fix, "hung up")
