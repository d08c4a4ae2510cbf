"""Holds each tenant to its limits: requests inside this router, and requests and tokens a minute.

A request reserves its prompt and its longest answer when it is admitted, and settles for what it
used. No request waits to hear from other routers. Instead a router spends only its share of what
is left until they have answered its news, so a burst that reaches all at once cannot multiply a limit.
While Redis is away no answer comes, so each keeps to its share.
"""

import math
from datetime import UTC, datetime
from typing import NamedTuple

from router.api.errors import ApiError
from router.api.routes import Api, Route
from router.decision.billing import longest_output, prompt_tokens
from router.decision.parsing import ParsedBody
from router.decision.request import Request
from router.tenancy.directory import Caller
from router.tenancy.ledger import WINDOW_S, Ledger, Rate, Window

# Counting tokens or fetching a response uses no engine, and has limits apart, this much higher.
APART_TIMES = 10

_APART = "\0"  # ends the name of such an account
_SHARE_SLACK = 1.05
_SHARE_WAIT_S = 0.05  # routers hear from each other well within this

_KINDS = ("requests", "tokens")
_SETTINGS = ("requests_per_minute", "tokens_per_minute")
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

    def enter(self, caller: Caller, route: Route) -> None:
        """Before the body is read."""
        account, times = _account(caller, route)
        count = self._in_flight.get(account, 0)
        if caller.max_in_flight and count >= (most := caller.max_in_flight * times):
            message = f"This tenant already has its {most} {_kind(account)} in flight."
            raise ApiError(429, "tenant_limit", message)
        self._in_flight[account] = count + 1
        self.in_flight += 1

    def reserve(
        self, caller: Caller, request: Request, parsed: ParsedBody, context_tokens: int
    ) -> None:
        ledger, route, second = self.ledger, request.route, int(self.ledger.now())
        account, rate = _account(caller, route)[0], _rate(caller, route)
        most_requests, most_tokens = rate
        window, tokens = ledger.window(account, second), 0
        if route.may_run_model:
            # Even what we cannot count takes a token, so it waits while the limit is used up.
            tokens = max(1, prompt_tokens(parsed, context_tokens)) + longest_output(parsed)
            if route.answer_limits and not parsed.max_output_tokens:
                # A guess at the answers holds others back, but never refuses its own request.
                usual = int(window.typical_output) * parsed.choices * parsed.prompt.inputs
                tokens += max(
                    0, min(usual, most_tokens // 10, most_tokens - window.tokens - tokens)
                )
        requests_left = most_requests - window.requests - 1
        tokens_left = most_tokens - window.tokens - tokens
        if (most_requests and requests_left < 0) or (most_tokens and tokens and tokens_left < 0):
            request.record.limit = _SETTINGS[not (most_requests and requests_left < 0)]
            raise self._over_limit(window, rate, tokens)
        if ledger.routers > 1 and (
            self._is_over_share(window.unheard_requests, 1, requests_left, most_requests)
            or self._is_over_share(window.unheard_tokens, tokens, tokens_left, most_tokens)
        ):
            ledger.on_news()
            by_count = self._is_over_share(window.unheard_requests, 1, requests_left, most_requests)
            request.record.limit = _SETTINGS[not by_count]
            raise self._over_share(window, rate, tokens)
        ledger.book(window, rate, second, 1, tokens)
        request.reserved = second, tokens
        if route.may_run_model:
            request.record.limit_headers = _headers(route.api, rate, requests_left, tokens_left)

    def leave(self, caller: Caller, request: Request) -> None:
        """Once the request has its bill."""
        account = _account(caller, request.route)[0]
        if count := self._in_flight.pop(account) - 1:
            self._in_flight[account] = count
        self.in_flight -= 1
        if request.reserved:
            self._settle(account, _rate(caller, request.route), request, *request.reserved)

    def use_of(self, caller: Caller) -> TenantUse:
        """Its requests in this router, and what counts toward its limits for the minute."""
        window = caller.rate and self.ledger.window(caller.tenant, int(self.ledger.now()))
        requests, tokens = (window.requests, window.tokens) if window else (0, 0)
        return TenantUse(self._in_flight.get(caller.tenant, 0), requests, tokens)

    def _settle(self, tenant: str, rate: Rate, request: Request, then: int, reserved: int) -> None:
        ledger, record = self.ledger, request.record
        second = int(ledger.now())
        window = ledger.window(tenant, second)
        prompt, _, output, _ = record.bill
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

    def _over_share(self, window: Window, rate: Rate, tokens: int) -> ApiError:
        if not self.ledger.is_cut_off:
            message = "This burst is more than one router's share of the tenant's limit. Try again."
            return self._refusal(window, rate, message, _SHARE_WAIT_S)
        message = (
            "This router's share of the tenant's limit is used up, and it cannot ask for more."
        )
        wait_s = window.frees_at(1, tokens if rate.tokens else 0) - self.ledger.now()
        return self._refusal(window, rate, message, min(WINDOW_S, max(_SHARE_WAIT_S, wait_s)))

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
            message = f"This tenant has used its {rate.requests:,} {_kind(window.tenant)} a minute."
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


def _account(caller: Caller, route: Route) -> tuple[str, int]:
    """The name that a request is counted under, and how many times the tenant's limits that has."""
    return (caller.tenant, 1) if route.may_run_model else (caller.tenant + _APART, APART_TIMES)


def _rate(caller: Caller, route: Route) -> Rate:
    assert caller.rate
    return caller.rate if route.may_run_model else Rate(caller.rate.requests * APART_TIMES, 0)


def _kind(account: str) -> str:
    return "requests that run no model" if account.endswith(_APART) else "requests"


def _headers(
    api: Api, rate: Rate, requests_left: int, tokens_left: int
) -> tuple[tuple[bytes, bytes], ...]:
    names = _ANTHROPIC_NAMES if api == "messages" else _OPENAI_NAMES
    requests = (names[0], b"%d" % rate.requests), (names[1], b"%d" % requests_left)
    tokens = (names[2], b"%d" % rate.tokens), (names[3], b"%d" % max(0, tokens_left))
    return (requests if rate.requests else ()) + (tokens if rate.tokens else ())
