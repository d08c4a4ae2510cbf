"""The API port's side of a request."""

from collections.abc import Awaitable
from dataclasses import dataclass
from functools import partial

from aiohttp import web

from router.api.errors import ApiError
from router.api.routes import Api, Route
from router.api.surface import Answer, Headers
from router.decision.decision import Decision
from router.decision.request import Request
from router.decision.shell import Shell
from router.proxy.forwarding import Forwarder
from router.proxy.headers import upstream_headers
from router.proxy.reply import Reply, ReplyOptions, own_response
from router.proxy.upload import read_body
from router.proxy.wire.downstream import SENT
from router.proxy.wire.listener import vouch_for
from router.telemetry.record import CLIENT_GONE, Record


@dataclass
class Proxy:
    shell: Shell
    forwarder: Forwarder
    options: ReplyOptions
    router_key: bytes
    upload_timeout_s: float

    async def __call__(self, http: web.BaseRequest) -> web.StreamResponse:
        exchange, path = _Exchange(self, http), http.rel_url.raw_path
        try:
            response = await self.shell.serve(exchange, http.method, path, http.headers)
        except ConnectionError:
            response = web.Response(status=CLIENT_GONE)
        if response is not SENT and self.options.is_draining() and not response.prepared:
            response.force_close()
        return response


class _Exchange:
    __slots__ = ("_http", "_proxy", "_reply")

    def __init__(self, proxy: Proxy, http: web.BaseRequest) -> None:
        self._proxy, self._http = proxy, http

    def answer(self, answer: Answer) -> web.StreamResponse:
        return own_response(answer)

    def begin(self, record: Record, cors: Headers) -> None:
        self._reply = Reply(self._http, record, self._proxy.options, cors)

    def request(self, route: Route, response_id: str) -> Request:
        http, reply = self._http, self._reply
        upload = partial(read_body, http, self._proxy.upload_timeout_s)
        return Request(
            route,
            http.headers,
            upload,
            reply.record,
            http.remote,
            response_id,
            reply.keep_alive,
            partial(vouch_for, http),
            may_be_direct=http.keep_alive,  # nginx sends no header of its own, but closes
        )

    def carry(self, decision: Decision, traceparent: str) -> Awaitable[web.StreamResponse]:
        lines = upstream_headers(self._http, decision.caller, self._proxy.router_key, traceparent)
        return self._proxy.forwarder.forward(self._reply, decision, lines)

    def refuse(self, error: ApiError, api: Api) -> Awaitable[web.StreamResponse]:
        return self._reply.refuse(error, api)
