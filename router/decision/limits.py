"""Holds each tenant to its limits: requests inside this router, and requests and tokens a minute.

A request reserves its prompt and its longest answer when it is admitted, and settles for what it
used. No request waits to hear from other routers. Instead a router spends only its share of what
is left until they have answered its news, so a burst that reaches all at once cannot multiply a limit.
"""

import math
from datetime import UTC, datetime
from typing import NamedTuple

from router.api.errors import ApiError
from router.api.routes import Api
from router.decision.parsing import ParsedBody
from router.decision.request import Request
from router.tenancy.directory import Caller
from router.tenancy.ledger import WINDOW_S, Ledger, Rate, Window

_SHARE_SLACK = 1.05
_SHARE_WAIT_S = 0.05  # routers hear from each other well within this

_KINDS = ("requests", "tokens")
_OPENAI_HEADER, _ANTHROPIC_HEADER = "x-ratelimit-{what}-{kind}", "anthropic-ratelimit-{kind}-{what}"


def _header_names(pattern: str) -> list[bytes]:
    return [pattern.format(kind=k, what=w).encode() for k in _KINDS for w in ("limit", "remaining")]


_OPENAI_NAMES, _ANTHROPIC_NAMES = _header_names(_OPENAI_HEADER), _header_names(_ANTHROPIC_HEADER)


class TenantUse(NamedTuple):
    in_flight: int
    requests: int
    tokens: int


class TenantLimits:
    def __init__(self) -> None:
        self.ledger = Ledger()
        self.in_flight = 0
        self._in_flight: dict[str, int] = {}

    def enter(self, caller: Caller) -> None:
        """Before the body is read."""
        count = self._in_flight.get(caller.tenant, 0)
        if caller.max_in_flight and count >= caller.max_in_flight:
            message = f"This tenant already has its {caller.max_in_flight} requests in flight."
            raise ApiError(429, "tenant_limit", message)
        self._in_flight[caller.tenant] = count + 1
        self.in_flight += 1

    def reserve(self, tenant: str, rate: Rate, request: Request, parsed: ParsedBody) -> None:
        ledger, (most_requests, most_tokens) = self.ledger, rate
        second = int(ledger.now())
        window, tokens = ledger.window(tenant, second), parsed.prompt.tokens
        if tokens:
            # A guess at the answer's length holds others back, but never refuses its own request.
            room = max(0, min(most_tokens // 10, most_tokens - window.tokens - tokens))
            longest = parsed.max_output_tokens * parsed.choices
            tokens += longest if longest > 0 else min(room, int(window.typical_output))
        requests_left = most_requests - window.requests - 1
        tokens_left = most_tokens - window.tokens - tokens
        if (most_requests and requests_left < 0) or (most_tokens and tokens and tokens_left < 0):
            raise self._over_limit(window, rate, tokens)
        if ledger.routers > 1 and (
            self._is_over_share(window.unheard_requests, 1, requests_left, most_requests)
            or self._is_over_share(window.unheard_tokens, tokens, tokens_left, most_tokens)
        ):
            ledger.on_news()
            message = "This burst is more than one router's share of the tenant's limit. Try again."
            raise self._refusal(window, rate, message, _SHARE_WAIT_S)
        ledger.book(window, rate, second, 1, tokens)
        request.reserved = second, tokens
        request.record.limit_headers = _headers(request.route.api, rate, requests_left, tokens_left)

    def leave(self, caller: Caller, request: Request) -> None:
        if count := self._in_flight.pop(caller.tenant) - 1:
            self._in_flight[caller.tenant] = count
        self.in_flight -= 1
        if request.reserved and caller.rate:
            self._settle(caller.tenant, caller.rate, request, *request.reserved)

    def use_of(self, caller: Caller) -> TenantUse:
        """Its requests in this router, and what counts toward its limits for the minute."""
        window = caller.rate and self.ledger.window(caller.tenant, int(self.ledger.now()))
        requests, tokens = (window.requests, window.tokens) if window else (0, 0)
        return TenantUse(self._in_flight.get(caller.tenant, 0), requests, tokens)

    def _settle(self, tenant: str, rate: Rate, request: Request, then: int, reserved: int) -> None:
        ledger, record = self.ledger, request.record
        second = int(ledger.now())
        window = ledger.window(tenant, second)
        prompt, output, is_estimate = record.used()
        if is_estimate and record.status == 200 and not output:
            return  # it was served and did not say what it used, as in the background
        if output:
            window.typical_output += (output - window.typical_output) / 8
        change = prompt + output - reserved
        ledger.book(
            window, rate, second if change > 0 else then, 0 if record.replica else -1, change
        )

    def _is_over_share(self, unheard: int, asked: int, left: int, limit: int) -> bool:
        if not (limit and asked and unheard > 0):
            return False
        own = unheard + asked
        return own * self.ledger.routers > left + own + (_SHARE_SLACK - 1) * limit

    def _over_limit(self, window: Window, rate: Rate, tokens: int) -> ApiError:
        if 0 < rate.tokens < tokens:
            message = (
                f"This request's prompt and longest answer are {tokens:,} tokens, and the tenant's "
                f"limit is {rate.tokens:,} tokens a minute. Shorten the prompt or lower max_tokens."
            )
            error = self._refusal(window, rate, message, WINDOW_S)
            error.headers["x-should-retry"] = "false"
            return error
        requests_over = rate.requests and window.requests + 1 - rate.requests
        tokens_over = rate.tokens and tokens and window.tokens + tokens - rate.tokens
        wait_s = window.frees_at(requests_over, tokens_over) - self.ledger.now()
        if requests_over > 0:
            message = f"This tenant has used its {rate.requests:,} requests a minute."
        else:
            message = (
                f"This tenant has used {window.tokens:,} of its {rate.tokens:,} tokens a minute, "
                f"and this request's prompt and longest answer are {tokens:,}."
            )
        return self._refusal(window, rate, message, min(WINDOW_S, max(_SHARE_WAIT_S, wait_s)))

    def _refusal(self, window: Window, rate: Rate, message: str, wait_s: float) -> ApiError:
        error, now = ApiError(429, "rate_limit_exceeded", message), self.ledger.now()
        headers = {
            "Retry-After": f"{math.ceil(wait_s)}",
            "retry-after-ms": f"{math.ceil(1e3 * wait_s)}",
        }
        used = window.requests, window.tokens
        empty_at = max(now, window.frees_at(*used))
        resets = {
            _OPENAI_HEADER: f"{math.ceil(empty_at - now)}s",
            _ANTHROPIC_HEADER: f"{datetime.fromtimestamp(empty_at, UTC):%Y-%m-%dT%H:%M:%SZ}",
        }
        for kind, limit, count in zip(_KINDS, rate, used, strict=True):
            for pattern, reset in resets.items() if limit else ():
                values = {"limit": limit, "remaining": max(0, limit - count), "reset": reset}
                headers |= {pattern.format(kind=kind, what=w): str(v) for w, v in values.items()}
        error.headers = headers
        return error


def _headers(
    api: Api, rate: Rate, requests_left: int, tokens_left: int
) -> tuple[tuple[bytes, bytes], ...]:
    names = _ANTHROPIC_NAMES if api == "messages" else _OPENAI_NAMES
    requests = (names[0], b"%d" % rate.requests), (names[1], b"%d" % requests_left)
    tokens = (names[2], b"%d" % rate.tokens), (names[3], b"%d" % max(0, tokens_left))
    return (requests if rate.requests else ()) + (tokens if rate.tokens else ())
