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
    is_estimate: bool = False  # the reply had usage, but was cut before its final counts
    is_free: bool = False  # it fetches a stored response, whose usage has been counted already
    audio_s: int = 0
    user: str = ""  # any text of the caller's, as is `unlisted_model`
    unlisted_model: str = ""
    alias: str = ""  # as the config names it
    limit_headers: tuple[tuple[bytes, bytes], ...] = ()  # what is left of the tenant's limits

    def used(self) -> tuple[int, int, bool]:
        """The prompt and output tokens that the tenant has used, and if they are an estimate."""
        if self.reported_tokens is not None and not self.is_free:
            return self.reported_tokens, self.output, self.is_estimate
        has_run = self.first_token_s is not None or self.status in (200, CLIENT_GONE)
        if self.tokens and self.replica and has_run:
            return self.tokens, self.output, True
        return 0, 0, False
