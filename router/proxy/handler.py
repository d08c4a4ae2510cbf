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
from router.decision.decider import Decider
from router.decision.request import Request
from router.proxy import headers
from router.proxy.forwarding import Forwarder
from router.proxy.reply import Reply, ReplyOptions
from router.proxy.upload import read_body
from router.proxy.wire.downstream import MuteConnections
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
    mute_connections: MuteConnections
    options: ReplyOptions
    router_key: bytes
    upload_timeout_s: float
    tracing: "Tracing | None" = None
    recorder: TraceRecorder | None = None

    async def __call__(self, http: web.BaseRequest) -> web.StreamResponse:
        record = Record(request_id(http.headers), time.monotonic())
        reply = Reply(http, record, self.options)
        self.mute_connections.heard_from(http)
        span, traceparent = self.tracing.start(http.headers) if self.tracing else (None, "")
        route, response_id = find_route(http.rel_url.raw_path)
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
        if self.options.is_draining() and not response.prepared:
            response.force_close()
        return response

    def _request(self, reply: Reply, route: Route | None, response_id: str) -> Request:
        http, record = reply.http, reply.record
        if route is None:
            raise ApiError(404, "unknown_route", "The router does not offer this route.")
        record.route = route.path
        if http.method != route.method:
            raise ApiError(405, "wrong_method", f"{route.path} takes {route.method}.", route.method)
        upload = partial(read_body, http, self.upload_timeout_s)
        return Request(
            route, http.headers, upload, record, http.remote, response_id, reply.keep_alive
        )

    async def _serve(self, reply: Reply, request: Request, traceparent: str) -> web.StreamResponse:
        http, record = reply.http, reply.record
        if request.route is MODELS and (cards := self.decider.list_models(request)) is not None:
            record.status = 200
            listing = b'{"object":"list","data":[%b]}' % b",".join(cards)
            own = {REQUEST_ID: record.request_id}
            return web.Response(body=listing, content_type="application/json", headers=own)
        decision = await self.decider.decide(request)
        try:
            lines = headers.upstream_headers(http, decision.caller, self.router_key, traceparent)
            response = await self.forwarder.forward(reply, decision, lines)
        finally:
            decision.settle()
        if self.recorder:
            self.recorder.write(record, decision.parsed.prompt.chain)
        return response


async def _refuse(reply: Reply, route: Route | None, error: ApiError) -> web.StreamResponse:
    guessed: Api = "messages" if "anthropic-version" in reply.http.headers else "openai"
    try:
        return await reply.refuse(error, route.api if route and route is not MODELS else guessed)
    except ConnectionError:
        return web.Response(status=CLIENT_GONE)
