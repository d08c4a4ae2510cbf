"""What is known of one request. It holds no prompt, key or salt, so any of it may be shown."""

from typing import NamedTuple

import msgspec

from router.routing.policies import Score

CLIENT_GONE = 499


class Bill(NamedTuple):
    """What a request has used of an engine. Limits, the usage log and the metrics all take this."""

    prompt: int = 0
    cached: int = 0
    output: int = 0
    is_estimate: bool = False  # some count is the router's, and not the engine's


class Record(msgspec.Struct, gc=False):
    request_id: str
    started_at: float
    route: str = "other"
    path: str = ""  # with its method, if the router does not offer it
    status: int = CLIENT_GONE
    error: str = ""
    limit: str = ""  # the tenant's setting that refused it, of those that count by the minute
    is_stream: bool = False
    tenant: str = ""
    model: str = ""
    replica: str = ""
    reason: str = ""
    scores: tuple[Score, ...] = ()  # of that replica, and of the next cheapest
    popular: int = 0  # tokens that counted as cached everywhere
    passed_over: int = 0  # replicas that had no room, or were saturated
    attempts: int = 0
    failed_attempts: tuple[tuple[str, str, float], ...] = ()  # replica, cause and seconds by then
    resumes: int = 0  # the attempts that went on with a cut stream
    not_resumed: str = ""  # what kept a cut stream from being resumed
    transfer: str = ""  # `split` or `pull`, if the attempt that answered got KV from `source`
    source: str = ""
    prefill_s: float | None = None  # how long the prefill leg took
    routing_s: float | None = None
    hold_s: float | None = None
    queue_s: float | None = None
    first_token_s: float | None = None
    total_s: float = 0.0
    tokens: int = 0  # as load, so it may include a guess
    exact: bool = False
    predicted: int = 0
    reported_tokens: int | None = None
    cached: int | None = None
    output: int = 0
    is_estimate: bool = False  # the reply had usage, but was cut before its final counts
    bill: Bill = Bill()
    is_running: bool = False  # in the background, so its bill is still to come
    audio_s: int = 0
    user: str = ""  # any text of the caller's, as is `unlisted_model`
    unlisted_model: str = ""
    alias: str = ""  # as the config names it
    limit_headers: tuple[tuple[bytes, bytes], ...] = ()  # what is left of the tenant's limits
    missed: tuple[tuple[str, int], ...] = ()  # why prompt tokens were not cached: cause and tokens
    changed_at: int | None = None  # the token near which a change spoilt a hit
