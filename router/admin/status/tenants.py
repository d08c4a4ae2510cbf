"""The page's tenants, with their use and limits."""

from collections import Counter
from collections.abc import Iterable, Iterator
from heapq import nlargest
from itertools import chain, islice
from typing import Any

from router.admin.status.traffic import Traffic
from router.admin.status.trailing import share
from router.admin.status.under_way import Census
from router.decision.decider import Decider
from router.tenancy.directory import Caller
from router.tenancy.ledger import Rate

MOST_SHOWN = 50

_PRIORITIES = {-1: "high", 0: "normal", 1: "low"}


def busiest(decider: Decider, traffic: Traffic, census: Census, text: str) -> list[str]:
    """Those whose names hold the text, with those in trouble first. Idle ones fill up the list."""
    directory = decider.tenants.directory
    counts = traffic.by_tenant["requests"].totals + census.by_tenant
    limited, failed = Counter[str](), traffic.by_tenant["failed"].totals
    for (tenant, _), count in traffic.limited.totals.items():
        limited[tenant] += count
    text = text.casefold()

    def matching(names: Iterable[str]) -> Iterator[str]:
        return (name for name in names if name and text in name.casefold())

    def trouble(name: str) -> tuple[int, int, int]:
        return limited[name], failed[name], counts[name]

    active = nlargest(MOST_SHOWN, matching(counts), key=trouble)
    idle = islice(matching(directory.tenants if directory else ()), MOST_SHOWN)
    return list(dict.fromkeys(chain(active, idle)))[:MOST_SHOWN]


def describe_tenant(
    name: str, decider: Decider, traffic: Traffic, census: Census
) -> dict[str, Any]:
    use = {measure: trailing.totals[name] for measure, trailing in traffic.by_tenant.items()}
    directory = decider.tenants.directory
    caller = (directory and directory.caller_of(name)) or Caller(name)
    counted, rate = decider.limits.use_of(caller), caller.rate or Rate(0, 0)
    limits = (
        (counted.requests, rate.requests, "requests a minute", "requests_per_minute"),
        (counted.tokens, rate.tokens, "tokens a minute", "tokens_per_minute"),
        (counted.in_flight, caller.max_in_flight, "in flight", "max_in_flight"),
    )
    return {
        "name": name,
        "requests": use["requests"],
        "failed": use["failed"],
        "waiting": census.waiting_by_tenant[name],
        "prompt_tokens": use["prompt"],
        "output_tokens": use["output"],
        "token_reuse": share(use["cached"], use["checked"]),
        "priority": _PRIORITIES[caller.flow.priority],
        "limits": [
            {
                "used": n,
                "most": most,
                "unit": unit,
                "refused": traffic.limited.totals[name, setting],
            }
            for n, most, unit, setting in limits
            if most
        ],
    }
