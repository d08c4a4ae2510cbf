"""The headers that the picker has the gateway change, in each direction."""

from collections.abc import Mapping

from router.api.headers import REQUEST_ID, SENT_FOR_TENANTS, SENT_WITH_PRIORITY
from router.api.surface import Headers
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


def reply_changes(
    headers: Mapping[str, str], own: Headers, record: Record, shows_decision: bool
) -> tuple[Headers, list[str]]:
    """The same for a replica's reply. The body may change, so its length goes."""
    added, unwanted = own + record.limit_headers, ["content-length"]
    if headers[":status"] in ("429", "503") and "retry-after" not in headers:
        added += ((b"Retry-After", b"1"),)
    if shows_decision:
        added += (
            (b"X-Warmroute-Replica", record.replica.encode()),
            (b"X-Warmroute-Reason", record.reason.encode()),
            (b"X-Warmroute-Predicted-Cached-Tokens", b"%d" % record.predicted),
        )
    if len(own) > 1:  # the router's CORS headers take the place of the replica's
        unwanted += [name for name in headers if name.startswith("access-control-")]
    return added, unwanted
