"""Counts each tenant's requests inside this router, and refuses those past its limit."""

from collections import Counter

from router.api.errors import ApiError
from router.decision.request import Request
from router.tenancy.directory import Caller


class TenantLimits:
    def __init__(self) -> None:
        self._in_flight: Counter[str] = Counter()
        self.in_flight = 0

    def enter(self, caller: Caller) -> None:
        if caller.max_in_flight and self._in_flight[caller.tenant] >= caller.max_in_flight:
            message = f"This tenant already has its {caller.max_in_flight} requests in flight."
            raise ApiError(429, "tenant_limit", message)
        self._in_flight[caller.tenant] += 1
        self.in_flight += 1

    def leave(self, caller: Caller, request: Request) -> None:
        self._in_flight[caller.tenant] -= 1
        self.in_flight -= 1
