"""The router's reasons and error codes in plain words."""

import os
import re

from router.fleet.fleet import UNLISTED_MODEL

_CONNECT_CALL = re.compile(r"(?:Error|Errno) (\d{1,3})\b.*Connect call failed.*")

# Why a request has not ended.
STAGES = {
    "no_replica": "It is queued, since no replica of its model is up.",
    "saturated": "It is queued, since every replica that could take it is saturated.",
    "no_room": "It is held until a replica's cache has room for its conversation.",
    "first_token": "It is at its replica, and has had no token yet.",
    "reading": "The router is still reading it.",
    "answering": "It is still running.",
}

REASONS = {
    "warm": "This replica had its prompt cached, and no other had more of it.",
    "overload": "The replica that held its prompt was so busy that computing it here was quicker.",
    "ring": "Its prompt was new, or had only a common opening, so it went where every router would send it.",
    "least_load": "It went where the load was least, since no cache was worth waiting for.",
    "no_prefix": "It had no prompt long enough to match, so it was placed by load.",
    "pinned": "It refers to a stored response, which only this replica has.",
    "admitted": "Its conversation had just been given room in this replica's cache.",
    "overdue": "No cache had room by the end of its hold, so it went on without.",
    "round_robin": "The policy is round-robin, and it was this replica's turn.",
}

# Why an attempt failed.
CAUSES = {
    "failed": "ended its stream with an error",
    "stopped": "was stopped",
    "refused": "refused the connection",
    "unreachable": "did not accept the connection in time",
    "reset": "closed the connection without an answer",
    "stale": "closed a reused connection",
    "timeout": "did not begin its answer in time",
    "frozen": "stopped responding",
    "shutdown": "was cut off as the router shut down",
    "busy": "said that it was busy",
    "not_served": "does not serve this model or route",
    "silence": "went silent",
    "no kv_transfer_params": "offered no KV to hand over",
    "too_long": "has too short a context for it",
}

_MORE_REPLICAS = "Add replicas, or raise"
_SEE_REPLICAS = "See the replicas' own logs."

# What happened, and what mends it.
ERRORS = {
    "context_length_exceeded": ("Its prompt was too long for the model.", "Shorten it."),
    "bad_body": ("The body was not a valid request.", "Mend the client."),
    "unknown_rank": ("No replica has that data-parallel rank.", "Mend the client's `X-data-parallel-rank`."),
    "invalid_api_key": ("The credential was missing or wrong.", "Check the client's key against `tenants`."),
    "invalid_token": ("The sign-in token was refused.", "The client got the reason; compare it with `oidc`."),
    "sign_in_unavailable": ("The sign-in provider's keys were not at hand.", "Check the provider, and `oidc`."),
    "route_not_allowed": ("That route is not open to this tenant.", "See `pass_routes`, and the tenant's `allow`."),
    "route_not_isolated": (
        "The route is closed to tenants, since the replicas do not keep their caches apart on it.",
        "Upgrade vLLM, or accept the leak with `canary.trust_routes`.",
    ),
    "unknown_route": ("That route is not offered.", "Check the client's base URL, or list it in `pass_routes`."),
    "model_not_found": (
        "No replica serves that model, or the tenant may not use it.",
        "Check the client's `model` and the tenant's `models`, or map the name under `aliases`.",
    ),
    "unknown_response": ("No stored response of this caller has that id.", "It is lost when its replica leaves."),
    "wrong_method": ("The route takes another method.", "Mend the client."),
    "upload_timeout": ("The body came too slowly.", "Raise `timeouts.upload_s`."),
    "body_too_large": ("The body was over the limit.", "Raise `limits.body_bytes`."),
    "queue_full": ("Every replica was saturated, and the queue was full.", f"{_MORE_REPLICAS} `queue.max_requests`."),
    "queue_timeout": ("Every replica stayed saturated for too long.", f"{_MORE_REPLICAS} `queue.max_wait_s`."),
    "tenant_limit": ("The tenant had too many requests in flight.", "Raise its `max_in_flight`."),
    "rate_limit_exceeded": (
        "The tenant was over its limit for the minute.",
        "Raise its `requests_per_minute` or `tokens_per_minute`.",
    ),
    "router_fault": ("The router met a bug of its own.", "Its log has the place, under the request's id."),
    "upstream_failed": ("The replica hung up without an answer.", _SEE_REPLICAS),
    "upstream_error": ("The replica refused the request after its stream had opened.", _SEE_REPLICAS),
    "upstream_key": ("The replica refused the router's key.", "Set `WARMROUTE_UPSTREAM_API_KEY` to its `--api-key`."),
    "upstream_timeout": (
        "The replica did not begin its answer, or froze.",
        "See its log; if it is only slow, raise `timeouts.first_byte_s`.",
    ),
    "stream_cut": ("The replica cut the stream short.", _SEE_REPLICAS),
    "echo_withheld": ("The replica's error quoted a secret, so its text was withheld.", _SEE_REPLICAS),
    "no_replica": ("No replica of the model was up.", "Start one, or check `replicas`, `dns` or `kubernetes`."),
    "canary_pending": (
        "No replica had yet shown that it keeps tenants apart on the route.",
        "The router's log says what its probes got.",
    ),
    "fail_open": (
        "Requests are refused, since a pool that fails open would let callers choose their salts.",
        "Set the InferencePool's `failureMode` to `FailClose`.",
    ),
    "gateway_unsupported": (
        "The gateway did not send the picker all of the request.",
        "Have it send both bodies as `FULL_DUPLEX_STREAMED`.",
    ),
    "buffers_full": ("The router had no room for the body.", "Raise `limits.buffered_bytes`."),
    "intake_failed": ("The process that reads large bodies failed.", "Give the router more memory."),
    "router_exhausted": ("The router ran out of open files.", "Raise its `ulimit -n`, or add routers."),
    "shutting_down": ("The router was shutting down.", "Raise `shutdown.deadline_s` to let requests finish."),
}  # fmt: skip


def model_name(model: str) -> str:
    """A name that no replica lists is the caller's own text, so it is never kept."""
    return "A model that no replica lists" if model in ("", UNLISTED_MODEL) else model


def explain_connection(cause: str) -> str:
    """asyncio says "Connect call failed" whatever went wrong, and only the number tells."""
    found = _CONNECT_CALL.search(cause)
    return os.strerror(int(found[1])).lower() if found else cause.strip(" .")


def explain_attempt(replica: str, cause: str) -> str:
    transfer, _, cause = cause.rpartition(": ")
    what = f"{replica} {CAUSES.get(cause) or f'failed with {cause}'}"
    return f"{what}, so the {transfer} was given up" if transfer else what


def explain_error(status: int, code: str) -> tuple[str, str]:
    if code:
        return ERRORS.get(code, (f"The router refused it with `{code}`.", ""))
    if status < 500:
        return "The replica refused it.", "The client got the replica's message."
    return "The replica answered with an error.", _SEE_REPLICAS
