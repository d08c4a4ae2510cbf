"""How long a client will wait, and how long it can go without a byte. docs/agents.md has the table."""

import contextlib
import math
from collections.abc import Mapping
from typing import NamedTuple

from router.api.events import KEEP_ALIVE, KEEP_ALIVE_EVENT, PING
from router.api.headers import is_codex
from router.decision.request import Request

LONGEST_S = 300.0  # half of what the official SDKs wait
UNKNOWN_STREAM_S = 45.0  # an unknown client may limit the whole request, and not only its silence
PROXY_SILENCE_S = 60.0  # after which nginx and most cloud balancers give up
KEEP_ALIVE_S = 15.0

# The Python SDKs send the first, and the TypeScript ones the second.
_TIMEOUT_HEADERS = ("x-stainless-read-timeout", "x-stainless-timeout")
_PROXY_HEADERS = ("x-forwarded-for", "x-forwarded-proto", "x-forwarded-host", "x-real-ip",
                  "forwarded", "via", "x-envoy-expected-rq-timeout-ms")  # fmt: skip
_FETCH_SILENCE_S = 300.0  # JavaScript's fetch gives up then, whatever the SDK's timeout


class Limits(NamedTuple):
    """What hang-ups have shown of a client."""

    silence_s: float = math.inf
    total_s: float = math.inf


class Patience(NamedTuple):
    hold_s: float
    keep_alive_after_s: float  # the first one commits the reply to status 200


def patience_of(
    request: Request, streams: bool, max_hold_s: float | None, learnt: Limits
) -> Patience:
    """A hold takes at most half of any limit, which leaves the rest for the queue and the answer.

    `max_hold_s` is the operator's word, and replaces all that would only be assumed.
    """
    headers = request.headers
    stated_s = client_timeout_s(headers)
    total_s = min(stated_s or math.inf, learnt.total_s)
    silence_s = min(total_s, learnt.silence_s)
    if headers.get("x-stainless-lang") == "js":
        silence_s = min(silence_s, _FETCH_SILENCE_S)
    is_direct = request.may_be_direct and not any(map(headers.__contains__, _PROXY_HEADERS))
    if stated_s and is_direct:
        assumed_s, keep_alive_after_s = LONGEST_S, 0.75 * silence_s
    else:
        assumed_s, keep_alive_after_s = PROXY_SILENCE_S / 2, min(KEEP_ALIVE_S, silence_s / 2)
        if request.route.takes_ids and is_direct:
            assumed_s = LONGEST_S  # trainers set no timeout, or one of many minutes
        elif streams:
            is_known = stated_s or is_sdk(headers) or is_codex(headers)
            assumed_s = LONGEST_S if is_known else UNKNOWN_STREAM_S
    hold_s = assumed_s if max_hold_s is None else max_hold_s
    return Patience(min(hold_s, (total_s if streams else silence_s) / 2), keep_alive_after_s)


def is_sdk(headers: Mapping[str, str]) -> bool:
    return "x-stainless-lang" in headers


def keep_alive_for(request: Request) -> bytes:
    """Codex counts only events. OpenAI's SDKs count comments, and their stream helpers fail on an
    event that comes before `response.created`."""
    if request.route.api == "messages":
        return PING
    takes_events = request.route.api == "responses" and not is_sdk(request.headers)
    return KEEP_ALIVE_EVENT if takes_events else KEEP_ALIVE


def client_timeout_s(headers: Mapping[str, str]) -> float | None:
    """The shortest limit that the client states. The SDKs also send words such as NOT_GIVEN."""
    shortest = math.inf
    for text in filter(None, map(headers.get, _TIMEOUT_HEADERS)):
        with contextlib.suppress(ValueError):
            if 0 < float(text) < shortest:
                shortest = float(text)
    return shortest if shortest < math.inf else None
