"""Opens config files that an earlier release took. CHANGELOG.md names each change."""

from typing import Any

from router.config.base import as_list


def current_permissions(allow: Any) -> Any:
    """`mm_payload` opened nothing."""
    allow = as_list(allow)
    return [name for name in allow if name != "mm_payload"] if isinstance(allow, list) else allow


def current_routing(routing: Any) -> Any:
    """Two settings have lost their mechanisms, and two prices are no longer learnt if null."""
    if not isinstance(routing, dict):
        return routing
    gone = {"churn_cost", "slow_start_s"}
    gone |= {name for name in ("in_flight_cost", "stall_cost") if routing.get(name) is None}
    return {name: value for name, value in routing.items() if name not in gone}
