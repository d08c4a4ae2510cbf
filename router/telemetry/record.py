"""What is known of one request. It holds no prompt, key or salt, so any of it may be shown."""

import msgspec

CLIENT_GONE = 499


class Record(msgspec.Struct, gc=False):
    request_id: str
    started_at: float
    route: str = "other"
    status: int = CLIENT_GONE
    error: str = ""
    tenant: str = ""
    model: str = ""
    replica: str = ""
    reason: str = ""
    attempts: int = 0
    failed_attempts: tuple[tuple[str, str, float], ...] = ()  # replica, cause and seconds by then
    transfer: str = ""  # `split` or `pull`, if the attempt that answered got KV from `source`
    source: str = ""
    prefill_s: float | None = None  # how long the prefill leg took
    routing_s: float | None = None
    hold_s: float | None = None
    queue_s: float | None = None
    first_token_s: float | None = None
    total_s: float = 0.0
    tokens: int = 0  # the router's own count
    exact: bool = False
    predicted: int = 0
    reported_tokens: int | None = None
    cached: int | None = None
    output: int = 0
