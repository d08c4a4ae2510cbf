"""The page's tenants, with their use and limits."""

from collections.abc import Iterable, Iterator
from heapq import nlargest
from itertools import chain, islice
from typing import Any

from router.admin.status.traffic import Traffic
from router.admin.status.trailing import share
from router.decision.decider import Decider
from router.tenancy.directory import Caller
from router.tenancy.ledger import Rate

MOST_SHOWN = 50

_PRIORITIES = {-1: "high", 0: "normal", 1: "low"}


def busiest(decider: Decider, traffic: Traffic, text: str) -> list[str]:
    """Those whose names hold the text. Idle ones fill up the list."""
    directory, counts = decider.tenants.directory, traffic.by_tenant["requests"].totals
    text = text.casefold()

    def matching(names: Iterable[str]) -> Iterator[str]:
        return (name for name in names if name and text in name.casefold())

    active = nlargest(MOST_SHOWN, matching(counts), key=counts.__getitem__)
    idle = islice(matching(directory.tenants if directory else ()), MOST_SHOWN)
    return list(dict.fromkeys(chain(active, idle)))[:MOST_SHOWN]


def describe_tenant(name: str, decider: Decider, traffic: Traffic) -> dict[str, Any]:
    use = {measure: trailing.totals[name] for measure, trailing in traffic.by_tenant.items()}
    directory = decider.tenants.directory
    caller = (directory and directory.caller_of(name)) or Caller(name)
    counted, rate = decider.limits.use_of(caller), caller.rate or Rate(0, 0)
    limits = (
        (counted.requests, rate.requests, "requests a minute"),
        (counted.tokens, rate.tokens, "tokens a minute"),
        (counted.in_flight, caller.max_in_flight, "in flight"),
    )
    return {
        "name": name,
        "requests": use["requests"],
        "failed": use["failed"],
        "prompt_tokens": use["prompt"],
        "output_tokens": use["output"],
        "token_reuse": share(use["cached"], use["checked"]),
        "priority": _PRIORITIES[caller.flow.priority],
        "limits": [{"used": n, "most": most, "unit": unit} for n, most, unit in limits if most],
    }
