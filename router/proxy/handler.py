"""The API port's handler: it asks for a decision, has it carried out, and reports the request."""

import logging
import time
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from aiohttp import web

from router.api.errors import ApiError
from router.api.headers import REQUEST_ID, request_id
from router.api.routes import MODELS, Api, Route, find_route
from router.api.surface import Answer, Surface
from router.decision.decider import Decider
from router.decision.request import Request
from router.proxy import headers
from router.proxy.forwarding import Forwarder
from router.proxy.reply import Reply, ReplyOptions, own_response
from router.proxy.upload import read_body
from router.proxy.wire.downstream import SENT
from router.proxy.wire.listener import vouch_for
from router.telemetry.record import CLIENT_GONE, Record
from router.telemetry.recorder import TraceRecorder
from router.telemetry.reporter import Reporter

if TYPE_CHECKING:
    from router.telemetry.tracing import Tracing

log = logging.getLogger(__name__)


@dataclass
class Proxy:
    decider: Decider
    forwarder: Forwarder
    reporter: Reporter
    surface: Surface
    options: ReplyOptions
    router_key: bytes
    upload_timeout_s: float
    tracing: "Tracing | None" = None
    recorder: TraceRecorder | None = None

    async def __call__(self, http: web.BaseRequest) -> web.StreamResponse:
        route, response_id = find_route(http.rel_url.raw_path)
        if route is None or http.method != route.method:
            if answer := self.surface.answer(http.method, http.rel_url.raw_path, http.headers):
                return self._closing_if_draining(own_response(answer))
            route = route or self.surface.passed_route(http.method, http.rel_url.raw_path)
        record = Record(request_id(http.headers), time.monotonic())
        reply = Reply(http, record, self.options)
        if self.surface.origins:
            reply.cors = self.surface.cors_headers(http.headers)
        span, traceparent = self.tracing.start(http.headers) if self.tracing else (None, "")
        try:
            request = self._request(reply, route, response_id)
            response = await self._serve(reply, request, traceparent)
        except ApiError as error:
            response = await _refuse(reply, route, error)
        except ConnectionError:
            response = web.Response(status=CLIENT_GONE)
        except Exception:
            log.exception("request %s met a fault in the router", record.request_id)
            fault = ApiError(500, "router_fault", "The router failed; its log has the request id.")
            response = await _refuse(reply, route, fault)
        finally:
            record.total_s = time.monotonic() - record.started_at
            self.reporter.finished(record)
            if self.tracing and span:
                self.tracing.finish(span, record)
        if response is not SENT and self.options.is_draining() and not response.prepared:
            response.force_close()
        return response

    def _closing_if_draining(self, response: web.Response) -> web.Response:
        if self.options.is_draining():
            response.force_close()
        return response

    def _request(self, reply: Reply, route: Route | None, response_id: str) -> Request:
        http, record = reply.http, reply.record
        if route is None:
            raise ApiError(404, "unknown_route", "The router does not offer this route.")
        record.route = route.path
        if http.method != route.method and not (http.method == "HEAD" and route is MODELS):
            raise ApiError(405, "wrong_method", f"{route.path} takes {route.method}.", route.method)
        upload = partial(read_body, http, self.upload_timeout_s)
        return Request(
            *(route, http.headers, upload, record, http.remote, response_id, reply.keep_alive),
            on_identified=partial(vouch_for, http),
        )

    async def _serve(self, reply: Reply, request: Request, traceparent: str) -> web.StreamResponse:
        http, record = reply.http, reply.record
        if (
            request.route is MODELS
            and (cards := await self.decider.list_models(request)) is not None
        ):
            record.status = 200
            listing = b'{"object":"list","data":[%b]}' % b",".join(cards)
            own = (
                (b"Content-Type", b"application/json"),
                (REQUEST_ID.encode(), record.request_id.encode()),
            )
            return own_response(Answer(200, (*own, *reply.cors), listing))
        if request.route is MODELS and http.method == "HEAD":
            record.status = 200  # only a replica has the list, and it would send a body
            return own_response(Answer(200, reply.cors))
        decision = await self.decider.decide(request)
        try:
            lines = headers.upstream_headers(http, decision.caller, self.router_key, traceparent)
            try:
                response = await self.forwarder.forward(reply, decision, lines)
            except ApiError as error:
                await self.decider.outlast(decision, error)
                response = await self.forwarder.forward(reply, decision, lines)
        finally:
            decision.settle()
        if self.recorder:
            self.recorder.write(record, decision.parsed.prompt)
        return response


async def _refuse(reply: Reply, route: Route | None, error: ApiError) -> web.StreamResponse:
    guessed: Api = "messages" if "anthropic-version" in reply.http.headers else "openai"
    try:
        return await reply.refuse(error, route.api if route and route is not MODELS else guessed)
    except ConnectionError:
        return web.Response(status=CLIENT_GONE)
