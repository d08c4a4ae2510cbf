"""What happens to every request, whichever front end took it: its route, decision and report."""

import logging
import time
from collections.abc import Awaitable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol, TypeVar

from router.api.errors import ApiError
from router.api.headers import REQUEST_ID, request_id
from router.api.paths import shown_path
from router.api.routes import MODELS, Api, Route, find_route
from router.api.surface import Answer, Headers, Surface
from router.decision.decider import Decider
from router.decision.decision import Decision
from router.decision.request import Request
from router.telemetry.record import Record
from router.telemetry.recorder import TraceRecorder
from router.telemetry.reporter import Reporter

if TYPE_CHECKING:
    from router.telemetry.tracing import Tracing

log = logging.getLogger(__name__)

_Ending_co = TypeVar("_Ending_co", covariant=True)


class Exchange(Protocol[_Ending_co]):
    """One request at a front end. Its methods raise `ConnectionError` once the caller has gone."""

    def answer(self, answer: Answer) -> _Ending_co:
        """The router's own reply."""

    def begin(self, record: Record, cors: Headers) -> None:
        """Every reply from here on gets the record's id and these headers."""

    def request(self, route: Route, response_id: str) -> Request: ...

    def carry(self, decision: Decision, traceparent: str) -> Awaitable[_Ending_co]:
        """Takes the request to its replica, and the reply back."""

    def refuse(self, error: ApiError, api: Api) -> Awaitable[_Ending_co]: ...


@dataclass
class Shell:
    decider: Decider
    surface: Surface
    reporter: Reporter
    tracing: "Tracing | None"
    recorder: TraceRecorder | None

    async def serve(
        self, exchange: Exchange[_Ending_co], method: str, path: str, headers: Mapping[str, str]
    ) -> _Ending_co:
        surface, (route, response_id) = self.surface, find_route(path)
        if route is None or method != route.method:
            if answer := surface.answer(method, path, headers):
                return exchange.answer(answer)
            route = route or surface.passed_route(method, path)
        record, decision = Record(request_id(headers), time.monotonic()), None
        cors = surface.cors_headers(headers) if surface.origins else ()
        span, traceparent = self.tracing.start(headers) if self.tracing else (None, "")
        try:
            self.reporter.under_way[id(record)] = record
            exchange.begin(record, cors)
            if route is None:
                record.path = shown_path(method, path)
                raise ApiError(404, "unknown_route", "The router does not offer this route.")
            record.route = route.path
            if method != route.method and not (method == "HEAD" and route is MODELS):
                message = f"{route.path} takes {route.method}."
                raise ApiError(405, "wrong_method", message, route.method)
            request = exchange.request(route, response_id)
            if route is MODELS and (answer := await self._models(request, method, cors)):
                return exchange.answer(answer)
            decision = await self.decider.decide(request)
            try:
                return await exchange.carry(decision, traceparent)
            finally:
                decision.settle()
        except ConnectionError:
            raise
        except Exception as fault:  # noqa: BLE001 - it is logged, unless it is a plain refusal
            error = fault if isinstance(fault, ApiError) else _logged(record)
            record.status, record.error = error.status, error.code
            return await exchange.refuse(error, _api_of(route, headers))
        finally:
            record.total_s = time.monotonic() - record.started_at
            self.reporter.finished(record)
            if self.recorder and decision:
                self.recorder.write(record, decision.parsed.prompt)
            if self.tracing and span:
                self.tracing.finish(span, record)

    async def _models(self, request: Request, method: str, cors: Headers) -> Answer | None:
        """None if only a replica has the list."""
        cards, record = await self.decider.list_models(request), request.record
        if cards is None and method != "HEAD":
            return None
        record.status = 200
        own = (
            (b"Content-Type", b"application/json"),
            (REQUEST_ID.encode(), record.request_id.encode()),
        )
        return Answer(200, (*own, *cors), b'{"object":"list","data":[%b]}' % b",".join(cards or ()))


def _api_of(route: Route | None, headers: Mapping[str, str]) -> Api:
    if route and route is not MODELS:
        return route.api
    return "messages" if "anthropic-version" in headers else "openai"


def _logged(record: Record) -> ApiError:
    log.exception("request %s met a fault in the router", record.request_id)
    return ApiError(500, "router_fault", "The router failed; its log has the request id.")
