"""The headers that the picker has the gateway change, in each direction."""

from router.api.headers import REQUEST_ID, SENT_FOR_TENANTS, SENT_WITH_PRIORITY
from router.decision.decision import Decision
from router.decision.request import RANK_HEADER
from router.telemetry.record import Record

# The router sets these itself, or has already acted on them. A compressed reply could not be read.
_NOT_SENT_ON = frozenset(("content-encoding", "accept-encoding", "expect", RANK_HEADER.lower()))
# The gateway needs these to carry the request, or does not let a picker touch them.
_GATEWAYS_OWN = frozenset(("host", "content-length", "transfer-encoding", "x-forwarded-proto"))
_GATEWAYS_PREFIXES = (":", "x-envoy-", "x-gateway-")


def upstream_changes(
    decision: Decision, body_bytes: int, router_key: str, traceparent: str
) -> tuple[dict[str, str], list[str]]:
    """The headers to set, and the names of those to remove."""
    request, caller = decision.request, decision.caller
    to_set = {REQUEST_ID.lower(): request.record.request_id}
    if request.route.method == "POST":
        to_set["content-type"] = decision.parsed.content_type or "application/json"
    if body_bytes or "content-length" in request.headers:
        to_set["content-length"] = str(body_bytes)
    if (rank := decision.lease.replica.rank) is not None:
        to_set[RANK_HEADER.lower()] = str(rank)
    if traceparent:
        to_set["traceparent"] = traceparent
    present = {name.lower() for name in request.headers}
    unwanted = present & _NOT_SENT_ON
    if caller.space:
        if router_key:
            to_set["authorization"] = f"Bearer {router_key}"
        allowed = SENT_WITH_PRIORITY if caller.may("priority") else SENT_FOR_TENANTS
        unwanted = {
            name
            for name in present - _GATEWAYS_OWN
            if name.encode(errors="replace") not in allowed
            and not name.startswith(_GATEWAYS_PREFIXES)
        }
    return to_set, [name for name in unwanted if name not in to_set]


def reply_additions(record: Record, shows_decision: bool) -> dict[str, str]:
    added = {REQUEST_ID: record.request_id}
    added.update((name.decode(), value.decode()) for name, value in record.limit_headers)
    if shows_decision:
        added["X-Warmroute-Replica"] = record.replica
        added["X-Warmroute-Reason"] = record.reason
        added["X-Warmroute-Predicted-Cached-Tokens"] = str(record.predicted)
    return added
